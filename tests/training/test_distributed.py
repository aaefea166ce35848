import json

import numpy as np
import pytest
import torch
from support import QUICK_FLAGS, python, rich_clicks

import lowcross
from lowcross import synthetic
from lowcross.training.distributed import TorchGroup

LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def test_two_ranks_predict_as_one_process_does(run, tmp_path):
    frame = rich_clicks(1537)  # 25 steps an epoch; in the last, one rank has no row
    frame.to_csv("log.csv", index=False)
    command = ["train", "log.csv", "--valid", "log.csv", "--label", "click,visits", *QUICK_FLAGS, "--json"]
    command += ["--time", "shown", "--user", "user_id", "--position", "colour"]
    command += ["--batch-size", 64, "--dropout", 0, "--id-dropout", 0, "--out"]
    alone = run(*command, "one").json
    team = json.loads(python(*LAUNCHER, "-m", "lowcross", *command, "two"))
    assert (team["processes"], team["best"]["step"], alone["best"]["step"]) == (2, 50, 50)
    np.testing.assert_allclose(*(lowcross.load(name).predict(frame) for name in ("one", "two")), atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "one", "two"]


def test_two_ranks_share_the_files_and_rank_requests_as_one_process_does(run, tmp_path):
    events, _, items = synthetic.news_feed(600, end=1.72e9)
    items.to_pandas().to_csv("items.csv", index=False)
    frame = events.to_pandas().drop(columns=["position", "like", "seconds"])
    (tmp_path / "log").mkdir()
    for number, start in enumerate(range(0, len(frame), 750)):
        frame[start : start + 750].to_csv(f"log/{number}.csv", index=False)
    with (tmp_path / "log/3.csv").open("a") as file:
        file.write("a bad row\n")
    (tmp_path / "worker.py").write_text(
        """if True:
        import os, sys
        from lowcross.cli import main
        from lowcross.dataset import optional_inputs
        from lowcross.features import index
        from lowcross.tables.delimited import DelimitedFile

        def noted(self, names, block, parse=DelimitedFile._parse):
            with open("parsed-" + os.environ.get("RANK", "alone"), "a") as file:
                print(self.path.name, file=file)
            return parse(self, names, block)

        DelimitedFile._parse, index.LEAST_CODED = noted, 10
        optional_inputs.supported = lambda train, valid, groups: list(groups)
        sys.exit(main(sys.argv[1:]))
        """
    )
    command = ["worker.py", "train", "log", "--label", "click", "--join", "items.csv", *QUICK_FLAGS, "--json"]
    command += [
        "--user",
        "user_id",
        "--item",
        "item_id",
        "--skip-bad-rows",
        "--dropout",
        0,
        "--id-dropout",
        0,
    ]
    command += ["--cache"]
    python(*command, "rows-1", "--out", "one"), python(*LAUNCHER, *command, "rows-2", "--out", "two")

    # Each rank looks at the first file. The last has a row of which the leader must tell.
    parsed = [{*(tmp_path / f"parsed-{rank}").read_text().split()} - {"items.csv", "0.csv"} for rank in "01"]
    assert parsed == [{"2.csv", "3.csv"}, {"1.csv", "3.csv"}]
    for name in ("train/codes", "train/values", "valid/values", "live.safetensors"):
        (one,), (two,) = (tmp_path.glob(f"rows-{ranks}/*/{name}") for ranks in (1, 2))
        assert one.read_bytes() == two.read_bytes()
    one, two = map(lowcross.load, ("one", "two"))
    assert two._trained.pipeline.encoder.comparison and two._trained.pipeline.content.likenesses
    np.testing.assert_allclose(one.predict(frame), two.predict(frame), atol=1e-4)


def test_a_forked_worker_trains_and_scores_after_its_parent_has(tmp_path):
    rich_clicks(2000).to_csv(tmp_path / "log.csv", index=False)
    script = """if True:
        import multiprocessing, lowcross
        def score():
            options = {"epochs": 1, "batch_size": 600, "precision": "fp32", "device": "cpu"}
            return lowcross.train("log.csv", label="click", **options).predict("log.csv")
        expected = score()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(abs(pool.apply_async(score).get(150) - expected).max() < 1e-4)
    """
    assert python("-c", script, cwd=tmp_path) == "True\n"


def test_ranks_join_again_after_a_restart_and_hear_of_each_others_errors(tmp_path):
    (tmp_path / "worker.py").write_text(
        """if True:
        import os, pathlib, torch
        from lowcross.training.hardware import joined_group
        rank, attempt, seen = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], []
        for _ in range(2):
            with joined_group() as group:
                seen.append(int(group.sum(torch.ones(1))))
                if attempt == "0":
                    os._exit(1)
        try:
            with joined_group() as group:
                if rank == "1":
                    raise OSError("the disk is full")
                group.sum(torch.ones(1))
        except Exception as error:
            pathlib.Path(rank).write_text(f"{seen} {type(error).__name__}: {error}")
        """
    )
    python(*LAUNCHER, "--max-restarts=1", "worker.py", cwd=tmp_path)
    assert (tmp_path / "1").read_text() == "[2, 2] OSError: the disk is full"
    assert (tmp_path / "0").read_text() == "[2, 2] JobError: rank 1 failed with OSError: the disk is full"


@pytest.mark.parametrize(
    ("message", "lost"), [("Connection closed by peer", True), ("CUDA error: illegal memory access", False)]
)
def test_only_a_broken_connection_is_a_lost_worker(message, lost, monkeypatch):
    def failing(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.distributed, "all_reduce", failing)
    with pytest.raises(RuntimeError, match=message) as caught:
        TorchGroup(0, 2).sum(torch.ones(1))
    assert ("worker was lost" in str(caught.value)) == lost
