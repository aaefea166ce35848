import json

import numpy as np
from support import QUICK_FLAGS, python, rich_clicks

import lowcross


def test_two_ranks_predict_as_one_process_does(run, tmp_path):
    frame = rich_clicks(1537)  # 25 steps an epoch; in the last, one rank has no row
    frame.to_csv("log.csv", index=False)
    command = ["train", "log.csv", "--valid", "log.csv", "--label", "click", *QUICK_FLAGS, "--json"]
    command += ["--batch-size", 64, "--dropout", 0, "--id-dropout", 0, "--out"]
    alone = run(*command, "one").json
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    team = json.loads(python(*launcher, "-m", "lowcross", *command, "two"))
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
