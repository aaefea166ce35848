import numpy as np
import pandas as pd
import pytest
from support import quick

import lowcross


def log(seed, kept=1.0):
    random = np.random.default_rng(seed)
    whole = pd.DataFrame({"slot": random.choice(list("abcd"), 40_000), "page": np.arange(40_000) // 20})
    whole["truth"] = whole["slot"].map({"a": 0.01, "b": 0.02, "c": 0.04, "d": 0.08})
    whole["click"] = random.random(40_000) < whole["truth"]
    rows = whole[whole["click"] | (random.random(40_000) < kept)]
    return rows.assign(w=np.where(rows["click"], 1, 1 / kept))


@pytest.fixture(scope="module")
def sampled():
    return quick(log(0, 0.1), features="slot", group="page", negative_rate=0.1, epochs=6)


@pytest.mark.parametrize("kept", [1, 0.1])
def test_a_log_is_measured_as_whole_or_as_sampled_by_its_own_click_rate(sampled, kept):
    figures = sampled.evaluate(log(1, kept), baseline="truth", by="slot")
    assert figures["negative_rate"] == kept and figures["calibration"] == pytest.approx(1, abs=0.1)
    assert figures["click_rate"] == pytest.approx(log(1)["click"].mean(), rel=0.05)
    assert figures["baseline"]["logloss_difference"] == pytest.approx(0, abs=0.002)
    for part in (figures, figures["baseline"], figures["slices"][0]):
        assert (part["ndcg"] is None) == (part["mrr"] is None) == (kept < 1)
    assert sampled.report["test"]["ndcg"] is None


def test_sampling_that_weights_undo_gives_true_rates_and_no_ndcg():
    model = quick(log(0, 0.1), features="slot", group="page", weight="w", epochs=6)
    assert model.predict(log(1)).mean() == pytest.approx(log(1)["click"].mean(), rel=0.1)
    assert model.report["test"]["ndcg"] is None and model.evaluate(log(1))["ndcg"] > 0


def test_a_model_of_a_whole_log_knows_its_baselines_rate_and_notices_any_other(sampled):
    model, rows = quick(log(0), features="slot", group="page"), log(1, 0.1)
    assert model.evaluate(rows, baseline=sampled)["calibration"] == pytest.approx(1, abs=0.15)
    alone = model.evaluate(rows)
    assert alone["ndcg"] is None and "--negative-rate 0.1" in alone["findings"][0]["advice"]


@pytest.mark.parametrize("kept", [1, 0.1])
def test_a_warm_start_measures_and_learns_either_kind_of_log_at_its_true_rate(sampled, kept):
    model = lowcross.train(log(1, kept), init=sampled)
    assert model.report["previous"]["negative_rate"] == kept
    assert model.report["previous"]["calibration"] == pytest.approx(1, abs=0.1)
    assert model.report["test"]["click_rate"] == pytest.approx(log(1)["click"].mean(), rel=0.25)
    assert model.predict(log(2)).mean() == pytest.approx(log(2)["click"].mean(), rel=0.1)
