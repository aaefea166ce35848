import json

import numpy as np
import pytest
import torch
from support import QUICK_FLAGS, python, rich_clicks

import lowcross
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
