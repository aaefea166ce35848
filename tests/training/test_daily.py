from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import quick

import lowcross


def day(rows, number):
    """Many users with weak tastes, so that a small day is easy to overfit. One item gains favour each day."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(number + 1)
    user, item = random.integers(1000, size=rows), random.integers(200, size=rows)
    logits = (
        0.6 * fixed.normal(size=1000)[user] + 0.6 * fixed.normal(size=200)[item] + 0.5 * (item < 5 * number)
    )
    return pd.DataFrame(
        {
            "user_id": user,
            "item_id": item,
            "noise": random.normal(size=rows),
            "click": random.logistic(size=rows) < logits,
        }
    )


@pytest.fixture(scope="module")
def first():
    return lowcross.train(day(12_000, 0), label="click", tower=(16,), precision="fp32")


def test_the_daily_command_helps_and_can_be_undone(first, run):
    first.save("model")
    for number in (1, 2, 3):
        day(2000, number).to_csv("today.csv", index=False)
        before = lowcross.load("model")
        report = run(
            "train", "today.csv", "--init", "model", "--out", "model", "--overwrite", "--refit", "--json"
        ).json
        assert report["previous"]["logloss"] == pytest.approx(before.evaluate("today.csv")["logloss"])
        assert report["test"]["verdict"] != "worse" and report["history"][0]["epoch"] == 0
        tomorrow = day(20_000, number + 1)
        assert lowcross.load("model").evaluate(tomorrow)["logloss"] < first.evaluate(tomorrow)["logloss"]
    newest = lowcross.load("model").predict(tomorrow)
    assert run("swap", "model.previous", "model").status == 0
    np.testing.assert_array_equal(lowcross.load("model").predict(tomorrow), before.predict(tomorrow))
    np.testing.assert_array_equal(lowcross.load("model.previous").predict(tomorrow), newest)


def test_the_earlier_weights_are_kept_when_training_only_harms(first):
    rows = day(3000, 0)[["user_id", "item_id"]].assign(noise=0.0)
    model = lowcross.train(day(3000, 1), init=first, learning_rate=0.5, embedding_rate=3, refit=True)
    assert (
        model.report["best"]["epoch"] == 0
        and np.corrcoef(model.predict(rows), first.predict(rows))[0, 1] > 0.9
    )


def test_counted_rows_that_come_back_shuffled_restart_the_counters(first, caplog):
    lowcross.train(day(12_000, 0).sample(3000, random_state=0), init=first)
    assert "already counted" in caplog.text


def test_swap_refuses_a_damaged_model_and_only_a_successor_leaves_a_previous_one(first, run):
    first.save("model")
    quick(day(500, 1), out="model", overwrite=True)
    assert not Path("model.previous").exists()
    first.save("candidate")
    assert run("swap", "candidate", "model").status == 0
    assert "already holds" in run("swap", "candidate", "model").err
    Path("model.previous/weights.safetensors").write_bytes(b"")
    assert "cut off" in run("swap", "model.previous", "model").err
    assert lowcross.load("model").report == first.report
