import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from support import clicks, quick

import lowcross
from lowcross.features import seen

PAST, NEW = clicks(4000), clicks(3000, seed=1)


@pytest.fixture(scope="module")
def good():
    return quick(PAST, epochs=15)


def learned(model, rows):
    return [item["evidence"] for item in model.evaluate(rows)["findings"] if item["check"] == "seen-rows"]


def test_the_verdict_becomes_an_exit_status_and_heads_the_output(good, run):
    good.save("good")
    quick(PAST, features="colour").save("poor")
    NEW.to_csv("new.csv", index=False)
    for model, baseline, verdict, statuses in (
        ("good", "poor", "better", [0, 0]),
        ("poor", "good", "worse", [1, 1]),
        ("good", "good", "unclear", [1, 0]),
    ):
        command = ["evaluate", model, "new.csv", "--baseline", baseline]
        assert run(*command, "--json").json["verdict"] == verdict
        assert [run(*command, "--require", word).status for word in ("better", "not-worse")] == statuses
    assert run("evaluate", "poor", "new.csv", "--baseline", "good").out.startswith("The model is worse")
    assert run("evaluate", "good", "new.csv", "--require", "better").status == 2


def test_each_slice_and_the_group_auc_get_a_verdict(good):
    truth = expit(
        np.sin(NEW["user_id"])
        + NEW["colour"].map({"red": -0.2, "green": 0.8, "blue": 1.8}) * NEW["price"]
        - 0.5
    )
    rows = NEW.assign(old=np.where(NEW["colour"] == "blue", 1 - truth, good.predict(NEW)))
    found = good.evaluate(rows, baseline="old", by="colour", group="user_id")
    assert {part["value"]: part["verdict"] for part in found["slices"]} == {
        "blue": "better",
        "red": "unclear",
        "green": "unclear",
    }
    assert found["baseline"]["verdicts"] == dict.fromkeys(["auc", "logloss", "group_auc"], "better")
    groups = rows.assign(new=good.predict(NEW)).groupby("user_id")
    gains = groups.apply(
        lambda g: roc_auc_score(g["click"], g["new"]) - roc_auc_score(g["click"], g["old"])
    ).to_numpy()
    draws = np.random.default_rng(0).integers(30, size=(4000, 30))
    resampled = np.average(gains[draws], axis=1, weights=groups.size().to_numpy()[draws])
    assert found["baseline"]["group_auc_difference_interval"] == pytest.approx(
        np.quantile(resampled, [0.025, 0.975]), abs=0.003
    )


def test_rows_that_the_model_learned_are_noticed_in_any_order_and_form(good, tmp_path):
    PAST.sample(frac=1, random_state=0).to_csv(tmp_path / "shuffled.csv", float_format="%.5f", index=False)
    good.save(tmp_path / "model")
    assert "about 80%" in learned(lowcross.load(tmp_path / "model"), tmp_path / "shuffled.csv")[0]
    assert learned(good, pd.concat([NEW, PAST[:600]])) and not learned(good, NEW)
    assert good.evaluate(PAST.assign(old=0.5), baseline="old")["verdict"] == "unclear"
    successor = lowcross.train(NEW, init=good)
    assert (
        learned(successor, PAST) and learned(successor, NEW) and not learned(successor, clicks(3000, seed=2))
    )


def test_a_long_log_is_judged_by_a_sample_and_chance_repeats_raise_no_alarm(monkeypatch):
    few = quick(PAST, drop="price")
    assert not learned(few, NEW)
    rounded = quick(PAST.round(1))
    assert not learned(rounded, NEW.round(1)) and not learned(rounded, NEW.round(1)[:200])
    monkeypatch.setattr(seen, "KEPT", 200)
    model = quick(PAST)
    assert learned(model, PAST[::-2]) and not learned(model, NEW)
