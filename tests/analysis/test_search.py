import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import QUICK, QUICK_FLAGS, clicks, quick

import lowcross
from lowcross.schema.settings import MODELS
from lowcross.training.defaults import LOOSE, SHARP


def test_compare_tabulates_every_network_as_train_would_measure_it(run, tmp_path):
    clicks(1500).to_csv("log.csv", index=False)
    command = [
        "compare",
        "log.csv",
        "--label",
        "click",
        *QUICK_FLAGS,
        "--seeds",
        1,
        "--models",
        ",".join(MODELS),
    ]
    found = run(*command, "--report", "report.html", "--json").json
    models = {model["name"]: model for model in found["models"]}
    assert set(models) == set(MODELS) and found["counters"]
    reports = [quick("log.csv", **settings).report for settings in ({}, LOOSE)]
    preferred = min(reports, key=lambda report: report["valid"]["logloss"])
    assert models["lowrank"]["auc"] == pytest.approx(preferred["test"]["auc"], abs=1e-6)
    assert models["lr"]["parameters"] < models["lowrank"]["parameters"] < models["full"]["parameters"]
    best, *others = found["models"]
    assert best["auc_difference_interval"] == [0, 0] and all(model["auc"] <= best["auc"] for model in others)
    assert "deepfm" in (tmp_path / "report.html").read_text()


def test_the_interval_of_a_difference_equals_a_paired_bootstrap():
    frame, test, options = clicks(1000), clicks(1000, seed=1), {"counters": False, "id_dropout": 0}
    found = lowcross.compare(frame, test=test, label="click", models="lr,mlp", seeds=1, **QUICK, **options)
    best, other = (quick(frame, test=test, model=m["name"], **options).predict(test) for m in found["models"])
    samples, labels = np.random.default_rng(0).integers(1000, size=(400, 1000)), test["click"].to_numpy()
    differences = [
        roc_auc_score(labels[rows], other[rows]) - roc_auc_score(labels[rows], best[rows]) for rows in samples
    ]
    low, high = found["models"][1]["auc_difference_interval"]
    assert (low, high) == pytest.approx(np.quantile(differences, [0.025, 0.975]), abs=0.1 * (high - low))


def test_compare_shows_that_a_linear_model_cannot_cross():
    options = {"epochs": 15, "counters": False, "models": "lr,lowrank", "seeds": 2, "split": "6:1:3"}
    best, worse = lowcross.compare(clicks(6000), label="click", **QUICK | options)["models"]
    assert best["name"] == "lowrank" and worse["auc_difference_interval"][1] < 0


def test_tune_starts_from_the_default_resumes_and_leaves_its_best(tmp_path):
    frame, out = clicks(), tmp_path / "best"
    options = {"label": "click", "out": out, "epochs": 2, "rank": 4}
    first = lowcross.tune(frame, minutes=0.03, **options).report["trials"]
    default = lowcross.train(frame, label="click", epochs=2, rank=4)
    assert first[0]["settings"].items() <= default.settings.items() and "rank" not in first[0]["settings"]
    model = lowcross.tune(frame, minutes=0.02, resume=True, **options)
    trials = model.report["trials"]
    assert trials[: len(first)] == first and len(trials) > len(first)
    best = min(trials, key=lambda trial: trial.get("logloss", np.inf))
    assert model.report["valid"]["logloss"] == pytest.approx(best["logloss"], abs=1e-5)
    assert lowcross.train(frame, config=out / "config.toml").settings.items() >= best["settings"].items()
    with pytest.raises(lowcross.InputError, match="data differs"):
        lowcross.tune(clicks(seed=1), minutes=1, resume=True, **options)


def test_a_model_that_diverges_costs_only_its_own_row(caplog):
    found = lowcross.compare(
        clicks(), label="click", models="lr,full", seeds=1, **QUICK, init_scale=1e12, identity_start=False
    )
    assert [model["name"] for model in found["models"]] == ["lr"] and found["failed"] == ["full"]
    assert "diverged" in caplog.text


def test_compare_and_tune_make_the_sharper_run_that_train_makes(tmp_path):
    random = np.random.default_rng(0)
    x = random.integers(3, size=(3, 1500))
    frame = {f"c{i}": np.char.add("v", c.astype(str)) for i, c in enumerate(x)}
    frame["click"] = (x.sum(axis=0) % 2 == 0) ^ (random.random(1500) < 0.005)
    model = lowcross.train(frame, label="click")
    assert model.settings["dropout"] == SHARP["dropout"]
    (compared,) = lowcross.compare(frame, label="click", models="lowrank", seeds=1)["models"]
    assert compared["logloss"] == pytest.approx(model.report["test"]["logloss"], abs=1e-6)
    trials = []
    while len(trials) < 3:
        tuned = lowcross.tune(frame, label="click", out=tmp_path / "best", minutes=0.05, resume=True)
        trials = tuned.report["trials"]
    assert trials[1]["settings"].items() >= SHARP.items() and trials[2]["settings"].keys() >= SHARP.keys()
