import sys

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import QUICK_FLAGS, clicks, python

TRAIN = ["train", "log.csv", "--label", "click", *QUICK_FLAGS, "--out", "model"]


@pytest.fixture
def log(run):
    clicks().to_csv("log.csv", index=False)


def test_train_predict_evaluate_explain_and_export(run, log):
    trained = run(*TRAIN, "--test", "log.csv", "--json").json
    assert trained["parameters"] > 0 and trained["rows_per_second"] > 0
    assert run("predict", "model", "log.csv", "--out", "scores.csv", "--keep", "click").status == 0
    scores, measured = pd.read_csv("scores.csv"), run("evaluate", "model", "log.csv", "--json").json
    for found in (trained["test"], measured):
        assert found["auc"] == pytest.approx(roc_auc_score(scores["click"], scores["probability"]), abs=1e-6)
        assert found["logloss"] == pytest.approx(log_loss(scores["click"], scores["probability"]), abs=1e-6)
    for command, word in [
        ("evaluate model log.csv --by colour --group user_id --baseline model --report r.html", "green"),
        ("explain model log.csv", "colour × price"),
        ("explain model", "weights alone"),
        ("export model --out model.onnx", "user_id"),
        ("plan log.csv --label click", "Peak memory"),
        ("compare log.csv --label click --models lr,fm --epochs 1 --seeds 1", "Counters were on"),
        ("tune log.csv --label click --epochs 1 --minutes 0.01 --out tuned", "--config"),
    ]:
        assert word in run(*command.split()).out, command


def test_a_flag_beats_the_config_which_beats_the_preset(run, log, tmp_path):
    (tmp_path / "run.toml").write_text('preset = "dcn42"\ndropout = 0.1\ncross-layers = 5\n')
    found = run(
        "plan", "log.csv", "--label", "click", "--config", "run.toml", "--cross-layers", 1, "--json"
    ).json
    assert [found["settings"][name] for name in ("cross_layers", "dropout", "norm")] == [1, 0.1, "batch"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.csv --label click --out model", "missing.csv"),
        ("train log.csv --label clik --out model", "'click'"),
        ("train log.csv --label click --out model --rank 0", "--rank"),
        ("train log.csv --label click --out model --epoch 2", "--epochs"),
        ("train log.csv --label click --out model --device cuda:99", "--device cpu"),
        ("train log.csv --label click --out log.csv", "log.csv"),
        ("train log.csv --out model", "--label"),
        ("predict nowhere log.csv --out scores.csv --device cuda:99", "--device cpu"),
        ("predict nowhere log.csv --out scores.csv", "nowhere"),
    ],
)
def test_a_mistake_exits_with_one_line_and_leaves_nothing(run, log, command, message, tmp_path):
    status, out, err = run(*command.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_missing_extra_is_named(run, folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "lowcross.export", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "lowcross[onnx]" in run("export", folder, "--out", "model.onnx").err


def test_help_loads_no_heavy_library():
    code = "import atexit, sys; from lowcross.cli import main; atexit.register(lambda: print(*sys.modules))"
    words = python("-c", f"{code}; main(['train', '--help'])").split()
    assert "--rank" in words and not {"torch", "numpy", "pyarrow"} & set(words)


def test_the_help_does_not_depend_on_docstrings():
    assert python("-OO", "-m", "lowcross", "train", "--help") == python("-m", "lowcross", "train", "--help")


def test_the_demo_finds_its_planted_crosses_and_warns_of_nothing(run, tmp_path):
    ran = run("demo", "--json")
    assert list(ran.json["planted"].values()) == [True] * 3 and "warning" not in ran.err.lower()
    assert (tmp_path / ran.json["report"]).exists()
