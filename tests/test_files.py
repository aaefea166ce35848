import errno
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
from support import QUICK_FLAGS, clicks, quick, rich_clicks

import lowcross
from lowcross import files
from lowcross.cli import commands
from lowcross.errors import Interrupted

linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's /proc and limits.")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def replace_folder(path):
    with files.new_folder(path) as draft:
        for name in "ab":
            (draft / name).write_text("new")


@pytest.mark.parametrize("atomic", [True, False])
def test_a_kill_at_any_moment_leaves_the_old_folder_or_the_new(atomic, tmp_path, monkeypatch):
    """A copy of the disk, taken before each change to it, is what a kill at that moment would leave."""
    place, numbers, copying = tmp_path / "live" / "model", count(), []
    place.mkdir(parents=True)
    for name, text in (("a", "old"), ("b", "old"), ("notes", "mine")):
        (place / name).write_text(text)

    def copied_first(change):
        def changing(*arguments, **keywords):
            if not copying:
                copying.append(True)
                shutil.copytree(place.parent, tmp_path / "kills" / str(next(numbers)))
                copying.clear()
            return change(*arguments, **keywords)

        return changing

    with monkeypatch.context() as patch:
        patch.setattr(files, "_exchange", copied_first(files._exchange if atomic else lambda *_: False))
        for name in ("rename", "unlink", "fsync"):
            patch.setattr(os, name, copied_first(getattr(os, name)))
        replace_folder(place)
    versions, missing = set(), 0
    monkeypatch.setattr(files, "_LOCKING_SECONDS", -1)
    for disk in (tmp_path / "kills").iterdir():
        missing += not (disk / "model").exists()
        found = contents(files.located(disk / "model"))
        versions.add((found["a"], found["b"]))
        replace_folder(disk / "model")
        assert contents(disk / "model") == {"a": b"new", "b": b"new", "notes": b"mine"}
        assert [path.name for path in disk.iterdir()] == ["model"]
    assert versions == {(b"old", b"old"), (b"new", b"new")}
    assert missing == (0 if atomic and sys.platform == "linux" else 1)


def test_a_model_that_was_moved_aside_is_loaded_and_not_overwritten_unasked(model, folder):
    (aside := folder.with_name(".lowcross-drafts-0") / "old").mkdir(parents=True)
    folder.rename(aside / folder.name)
    assert lowcross.load(folder).columns == model.columns
    with pytest.raises(lowcross.InputError, match="--overwrite"):
        model.save(folder)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_living_writers_draft_is_left_alone(tmp_path):
    with files.new_file(tmp_path / "first") as draft:
        draft.write_text("one")
        files.write_text(tmp_path / "second", "two")
    assert contents(tmp_path) == {"first": b"one", "second": b"two"}


def test_no_output_replaces_a_file_of_a_model(run, folder):
    rich_clicks(50).to_csv("log.csv", index=False)
    Path("link.onnx").symlink_to(folder / "weights.safetensors")
    before = contents(shutil.copytree(folder, Path("other")))
    for command in (
        "predict model log.csv --out model/weights.safetensors",
        "predict model log.csv --out other/../other/config.toml",
        "evaluate model log.csv --report model/manifest.json",
        "export model --out link.onnx",
        "compare log.csv --label click --report other/encoder.json",
    ):
        status, _, err = run(*command.split())
        assert status == 2 and "belongs to the model" in err, command
    assert contents(folder) == contents(Path("other")) == before
    assert run("predict", "model", "log.csv", "--out", "model/scores.csv").status == 0
    assert run("explain", "model", "--report", "model/report.html").status == 0


@linux
@pytest.mark.parametrize(
    "command",
    [
        "predict model log.csv --out out.csv",
        "predict model log.csv --out out.parquet",
        "explain model --report out.html",
        "export model --out out.onnx",
        f"train log.csv --label click {' '.join(QUICK_FLAGS)} --out out",
    ],
)
def test_a_write_past_a_size_limit_names_the_path(command, run, folder):
    import resource

    rich_clicks(400).to_csv("log.csv", index=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        status, _, err = run(*command.split(), "--quiet")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and command.split()[-1] in err and os.strerror(errno.EFBIG) in err
    assert ".lowcross" not in err and sorted(path.name for path in Path().iterdir()) == ["log.csv", "model"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), Interrupted("Pass --resume.", signal.SIGTERM)])
def test_only_train_and_tune_speak_of_resuming(stop, run, monkeypatch):
    def stopped(*_):
        raise stop

    monkeypatch.setattr(commands, "run", stopped)
    for command in (
        "train a --out b",
        "tune a --out b --minutes 1",
        "predict a b --out c",
        "compare a",
        "demo",
    ):
        status, _, err = run(*command.split())
        assert status > 128 and ("--resume" in err) == command.startswith("t")


@linux
def test_nothing_open_or_mapped_is_renamed_or_deleted_as_windows_demands(tmp_path, monkeypatch):
    refused = []

    def refusing(change):
        def changing(path, *arguments, **keywords):
            parent = keywords.get("dir_fd")
            place = (Path(f"/proc/self/fd/{parent}" if parent else "") / path).resolve()
            held = [link.resolve() for link in Path("/proc/self/fd").iterdir() if link.is_file()]
            held += [
                Path(line.split()[-1])
                for line in Path("/proc/self/maps").read_text().splitlines()
                if str(tmp_path) in line
            ]
            if any(file.is_relative_to(place) for file in held):
                refused.append(place.name)
                raise PermissionError(errno.EACCES, "The file is in use", str(place))
            return change(path, *arguments, **keywords)

        return changing

    with monkeypatch.context() as patch:
        patch.setattr(files, "_exchange", lambda *_: False)
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, refusing(getattr(os, name)))
        quick(clicks(200), out=tmp_path / "model", epochs=1)
        quick(
            clicks(200, seed=1), init=tmp_path / "model", out=tmp_path / "model", overwrite=True, refit=True
        )
    assert set(refused) == {files.LOCK} and {path.stem for path in tmp_path.iterdir()} == {"model"}
