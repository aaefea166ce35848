import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pytest
from support import QUICK_FLAGS, clicks, python, quick, rich_clicks

import lowcross
from lowcross import synthetic
from lowcross.errors import Interrupted
from lowcross.progress import Progress
from lowcross.tables.source import Source
from lowcross.training import checkpoint, job, workspace
from lowcross.training.fused import FusedEngine
from lowcross.training.loop import Trainer

OPTIONS = {"epochs": 3, "batch_size": 32, "norm": "batch", "dropout": 0.3, "tower": (16, 8)}


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


@pytest.fixture
def stop_at(monkeypatch):
    """Sends this process a signal, once, during a step."""

    def stop_at(step, number=signal.SIGTERM):
        original, pending = Trainer.step, [number]

        def stepping(self, batch):
            original(self, batch)
            if self.steps == step and pending:
                signal.raise_signal(pending.pop())

        monkeypatch.setattr(Trainer, "step", stepping)
        monkeypatch.setattr(FusedEngine, "most_steps", 1)

    return stop_at


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, {}),
        (signal.SIGINT, {"norm": "layer", "whiten": 0.1}),
        (signal.SIGTERM, {"preset": "dcn42"}),
        (signal.SIGTERM, {"refit": True}),
        (
            signal.SIGTERM,
            {
                "refit": True,
                "label": "click,visits",
                "position": "colour",
                "time": "shown",
                "user": "user_id",
            },
        ),
    ],
)
def test_a_signal_saves_and_resuming_gives_the_same_bits(number, options, stop_at, tmp_path, caplog):
    frame, options = rich_clicks(), OPTIONS | options
    quick(frame, out=tmp_path / "whole", **options)
    stop_at(22, number)
    with pytest.raises(Interrupted, match="--resume"):
        quick(frame, out=tmp_path / "broken", resume=True, **options)
    assert not (tmp_path / "broken").exists()
    with caplog.at_level("INFO", "lowcross"):
        quick(frame, out=tmp_path / "broken", resume=True, **options)
    assert "Resuming after step 22" in caplog.text
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_a_run_with_request_and_content_features_resumes_exactly(stop_at, tmp_path, monkeypatch):
    events, _, items = synthetic.news_feed(400, end=1.72e9)
    monkeypatch.setattr("lowcross.dataset.optional_inputs.supported", lambda train, valid, groups: [*groups])
    options = OPTIONS | {
        "user": "user_id",
        "item": "item_id",
        "join": [items],
        "drop": "position,like,seconds",
    }
    whole = quick(events, out=tmp_path / "whole", **options)
    assert whole._trained.pipeline.encoder.comparison and whole._trained.pipeline.content.likenesses
    stop_at(70)
    with pytest.raises(Interrupted):
        quick(events, out=tmp_path / "broken", resume=True, **options)
    resumed = quick(events, out=tmp_path / "broken", resume=True, **options)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    np.testing.assert_array_equal(resumed.predict(events[-200:]), whole.predict(events[-200:]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "whole"]


def test_killed_in_mid_epoch_and_resumed_in_a_process_with_other_hashes(tmp_path):
    rich_clicks(2000).to_csv(tmp_path / "log.csv", index=False)
    command = ["-m", "lowcross", "train", tmp_path / "log.csv", "--label", "click", *QUICK_FLAGS, "--resume"]
    command += [
        "--batch-size",
        "16",
        "--tower",
        "16,8",
        "--epochs",
        "20",
        "--patience",
        "20",
        "--checkpoint-every",
        "0.05s",
        "--out",
    ]
    python(*command, tmp_path / "whole", env=os.environ | {"PYTHONHASHSEED": "1"})
    with subprocess.Popen(
        [sys.executable, *command, tmp_path / "broken"], stderr=subprocess.DEVNULL
    ) as victim:
        while victim.poll() is None and not workspace.has_checkpoint(tmp_path / "broken.partial"):
            time.sleep(0.01)
        time.sleep(0.1)
        victim.kill()
    assert victim.returncode == -signal.SIGKILL and not (tmp_path / "broken").exists()
    python(*command, tmp_path / "broken", env=os.environ | {"PYTHONHASHSEED": "2"})
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_another_seed_gives_another_model():
    frame = clicks()
    first, again, other = (quick(frame, valid=frame, seed=seed).predict(frame) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.allclose(first, other)


def test_another_request_is_refused_and_the_checkpoint_is_kept(stop_at, tmp_path):
    out = tmp_path / "model"
    stop_at(3)
    with pytest.raises(Interrupted):
        quick(clicks(), out=out)
    for frame, options, message in [
        (clicks(), {"resume": True, "rank": 8}, "--rank was 4 and is now 8"),
        (clicks(seed=1), {"resume": True}, "the train data differs"),
        (clicks(), {}, "--resume"),
    ]:
        with pytest.raises(lowcross.InputError, match=message):
            quick(frame, out=out, **options)
    path = tmp_path / "model.partial" / "measured" / checkpoint.NAME
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(lowcross.InputError, match=r"damaged.*--overwrite"):
        quick(clicks(), out=out, resume=True)
    quick(clicks(), out=out, overwrite=True)
    written = (out / "weights.safetensors").stat().st_mtime_ns
    quick(clicks(), out=out, resume=True)
    assert (out / "weights.safetensors").stat().st_mtime_ns == written


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    original = checkpoint.save_arrays

    def filling(tensors, path, metadata):
        if workspace.has_checkpoint(tmp_path / "broken.partial"):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        original(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoint, "save_arrays", filling)
        quick(clicks(), out=tmp_path / "broken", **OPTIONS)
    for name in ("broken", "whole"):
        quick(clicks(), out=tmp_path / name, resume=True, **OPTIONS)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_two_runs_cannot_write_one_folder(tmp_path):
    with workspace.claimed(tmp_path / "model"), pytest.raises(lowcross.InputError, match="another run"):
        quick(clicks(), out=tmp_path / "model")


def test_cached_rows_serve_until_the_data_or_its_encoding_changes(tmp_path, monkeypatch):
    calls, original = [], job.encode_log
    monkeypatch.setattr(job, "encode_log", lambda *arguments: calls.append(1) or original(*arguments))
    frame = clicks()
    fresh, cached, _ = (quick(frame, cache=tmp_path, rank=rank).predict(frame) for rank in (4, 4, 2))
    assert len(calls) == 1 and np.array_equal(fresh, cached)
    quick(frame, cache=tmp_path, min_count=5)
    quick(clicks(seed=1), cache=tmp_path)
    assert len(calls) == 3


def test_a_file_that_cannot_grow_is_a_plain_error(folder):
    script = """if True:
        import resource, signal, sys, lowcross
        model = lowcross.load(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            model.save(sys.argv[1], overwrite=True)
        except OSError:
            print(lowcross.load(sys.argv[1]).columns == model.columns)
    """
    assert python("-c", script, folder) == "True\n"


def test_refitting_keeps_the_settings_that_were_measured(monkeypatch):
    monkeypatch.setattr("lowcross.training.defaults.LARGE", 550)
    assert lowcross.train(clicks(600), label="click", epochs=1, refit=True).settings["tower"] == (128, 64)


@pytest.mark.parametrize("nested", [False, True])
def test_renamed_categories_are_other_data(nested):
    def digests(*names):
        column = pa.DictionaryArray.from_arrays([0, 1, 1], names)
        return Source(
            pa.table({"a": pa.ListArray.from_arrays([0, 1, 3], column) if nested else column})
        ).digests()

    assert digests("red", "blue") == digests("red", "blue") != digests("blue", "red")


def test_a_run_without_a_folder_keeps_only_its_best_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    kept = []

    class Counting(Progress):
        def validated(self, record):
            kept.append((record["best"], len(list(tmp_path.rglob("best-*")))))

    quick(clicks(), epochs=6, progress=Counting())
    assert sum(best for best, _ in kept) > 2 and {files for _, files in kept} == {1}
