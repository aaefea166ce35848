import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score
from support import clicks, quick, rich_clicks

from lowcross import InputError
from lowcross.features.outputs import sigmoid
from lowcross.scoring import accumulator, metrics
from lowcross.scoring.metrics import Scored
from lowcross.scoring.verdict import against


def scored(rows, seed=0, groups=None):
    random = np.random.default_rng(seed)
    logits = random.normal(size=rows).round(1)  # with ties
    labels = (random.logistic(size=rows) < logits).astype(float)
    labels[:2] = 0, 1
    return Scored(logits, labels, random.integers(1, 4, rows).astype(float), groups)


@given(st.integers(2, 300), st.integers(0, 1000))
def test_auc_and_log_loss_equal_scikit_learn_and_weights_equal_repeats(count, seed):
    rows = scored(count, seed)
    figures, repeated = metrics.summary(rows), np.repeat(np.arange(count), rows.weights.astype(int))
    assert figures["auc"] == pytest.approx(roc_auc_score(rows.labels[repeated], rows.logits[repeated]))
    assert figures["logloss"] == pytest.approx(
        log_loss(rows.labels[repeated], sigmoid(rows.logits[repeated]))
    )


def test_group_auc_skips_groups_with_one_class():
    rows = scored(300, groups=np.arange(300) % 7)
    rows.labels[rows.groups == 6] = 0
    groups = [rows.select(rows.groups == group) for group in range(6)]
    each = [roc_auc_score(group.labels, group.logits, sample_weight=group.weights) for group in groups]
    assert (rows.group_auc()[0], rows.mixed_groups()) == (
        pytest.approx(np.average(each, weights=[group.weights.sum() for group in groups])),
        6,
    )


def test_a_paired_interval_matches_resampling_whole_groups():
    random, groups = np.random.default_rng(1), np.arange(2000) // 20
    rows = scored(2000, groups=groups)
    other = Scored(
        rows.logits + random.normal(size=100)[groups] * (1 + rows.labels), rows.labels, rows.weights, groups
    )
    draws = [(20 * random.integers(100, size=100)[:, None] + np.arange(20)).ravel() for _ in range(600)]
    spread = np.std([rows.select(draw).auc()[0] - other.select(draw).auc()[0] for draw in draws])
    assert np.ptp(against(rows, other)["baseline"]["auc_difference_interval"]) == pytest.approx(
        2 * 1.96 * spread, rel=0.12
    )


def test_huge_logits_on_the_wrong_label_give_a_finite_loss():
    assert Scored(np.array([100.0, -100.0]), np.array([0, 1]), np.ones(2)).logloss()[0] == pytest.approx(100)


def test_calibration_recovers_a_slope_and_a_shift():
    random = np.random.default_rng(0)
    logits = random.normal(size=100_000)
    rows = Scored(logits, (random.logistic(size=100_000) < 0.6 * logits - 1).astype(float), np.ones(100_000))
    assert metrics.fit_calibration(rows) == pytest.approx((0.6, -1), abs=0.03)


def test_past_its_limit_an_evaluation_keeps_few_rows_and_the_same_headline(model, monkeypatch):
    frame = rich_clicks(16_000, seed=4)
    exact = model.evaluate(frame)
    monkeypatch.setattr(accumulator, "MOST_ROWS", 5000)
    bounded = model.evaluate(frame)
    assert bounded["rows"] == 16_000 and bounded["sampled_rows"] <= 5000
    for name in ("auc", "logloss"):
        assert bounded[name] == pytest.approx(exact[name], abs=1e-5)
    assert bounded["auc_interval"] == pytest.approx(exact["auc_interval"], abs=5e-4)


def test_evaluate_gives_slices_deciles_and_the_difference_from_a_baseline(model, folder):
    frame = rich_clicks(900, seed=5)
    scores = model.predict(frame)
    frame["production"] = np.clip(scores + np.random.default_rng(0).normal(0, 0.3, 900), 0.01, 0.99)
    figures = model.evaluate(frame, by="colour", baseline="production", group="user_id")
    red = frame["colour"] == "red"
    assert {part["value"]: part["auc"] for part in figures["slices"]}["red"] == pytest.approx(
        roc_auc_score(frame["click"][red], scores[red])
    )
    gain = roc_auc_score(frame["click"], scores) - roc_auc_score(frame["click"], frame["production"])
    assert (
        figures["baseline"]["auc_difference"] == pytest.approx(gain)
        and figures["baseline"]["auc_difference_interval"][0] > 0
    )
    assert figures["lift"] == pytest.approx(
        frame["click"][np.argsort(-scores)[:90]].mean() / frame["click"].mean()
    )
    assert model.evaluate(frame, baseline=folder)["baseline"]["logloss_difference"] == 0
    with pytest.raises(InputError, match="is not a probability"):
        model.evaluate(frame, baseline="item")


def test_one_click_in_a_thousand_and_a_validation_set_with_one_class():
    frame = clicks(4000).assign(click=np.arange(4000) % 1000 == 0)
    model = quick(frame, valid=frame[1:200], batch_size=32, epochs=1, group="colour")
    assert model.report["valid"]["auc"] is None and model.report["valid"]["group_auc"] is None
    assert 0 < model.predict(frame).mean() < 0.01
