"""Metrics within groups compare rows at one moment, and the model is set beside simple rules."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from support import LIVE, quick

import lowcross
from lowcross.scoring import rules as simple_rules


def feed(rows, shown_together=1):
    """Users come back a few times each. The items' appeal changes every day."""
    random, requests = np.random.default_rng(0), rows // shown_together
    seconds = np.sort(random.choice(6 * 86400, requests, replace=False)).repeat(shown_together)
    user = (seconds // 86400) * 1000 + random.integers(rows // 50, size=requests).repeat(shown_together)
    item = random.integers(20, size=rows)
    appeal = 0.5 * random.normal(size=20)[item] + 1.5 * random.normal(size=(6, 20))[seconds // 86400, item]
    frame = pd.DataFrame({"time": pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds, "s")})
    clicked = random.random(rows) < expit(0.7 * appeal + 1.5 * random.normal(size=7000)[user])
    return frame.assign(user_id=user, item_id=item, click=clicked.astype(int))


def within(frame, scores, key):
    """The mean AUC within groups, from every pair of a click and a non-click."""
    rows = frame[[key, "click"]].assign(score=scores)
    pairs = rows[rows["click"] == 1].merge(rows[rows["click"] == 0], on=key)
    aucs = (np.sign(pairs["score_x"] - pairs["score_y"]) / 2 + 0.5).groupby(pairs[key]).mean()
    return np.average(aucs, weights=rows[key].value_counts()[aucs.index])


def running_rate(frame):
    clicks = frame.groupby("user_id")["click"]
    return (clicks.cumsum() - frame["click"] + 1) / (clicks.cumcount() + 2)


LOG = feed(9000)
PAST, NEW = LOG[:7500], LOG[7500:]
TABLE = NEW["item_id"].map(PAST.groupby("item_id")["click"].mean())


@pytest.fixture(scope="module")
def live():
    return quick(PAST, **LIVE, epochs=4)


@pytest.fixture(scope="module")
def only_the_user():
    options = {"time": "time", "user": "user_id", "features": "user_id", "group": "user_id"}
    return quick(PAST, test=NEW, counters=False, **options)


def test_a_model_of_a_users_running_click_rate_orders_none_of_their_rows(only_the_user, live):
    assert within(NEW, only_the_user.predict(NEW, replay=True), "user_id") < 0.35
    assert only_the_user.report["test"]["group_auc"] == pytest.approx(0.5, abs=0.02)
    figures = only_the_user.evaluate(NEW.sample(frac=1, random_state=0))
    assert figures["group_auc"] == pytest.approx(only_the_user.report["test"]["group_auc"], abs=1e-6)
    compared = live.evaluate(NEW, group="user_id", baseline=only_the_user)
    assert compared["baseline"]["group_auc"] == pytest.approx(figures["group_auc"])


def test_the_gate_by_user_prefers_a_live_model_to_a_table_of_click_rates(live):
    figures = live.evaluate(NEW.assign(table=TABLE), group="user_id", baseline="table")
    assert figures["baseline"]["group_auc"] == pytest.approx(within(NEW, TABLE, "user_id"))
    assert figures["baseline"]["verdicts"]["group_auc"] == figures["verdict"] == "better"


def test_a_column_that_follows_the_users_labels_gets_one_half_or_no_group_auc(live):
    rows = NEW.assign(running=running_rate(NEW), mixed=0.7 * TABLE + 0.3 * running_rate(NEW))
    assert live.evaluate(rows, group="user_id", baseline="running")["baseline"]["group_auc"] == 0.5
    mixed = live.evaluate(rows, group="user_id", baseline="mixed")["baseline"]
    assert mixed["group_auc"] is None and "group_auc" not in mixed["verdicts"]


def test_a_warm_start_does_not_gain_on_a_live_model_by_how_groups_are_measured(only_the_user):
    assert "group_auc" not in lowcross.train(NEW, init=only_the_user).report["test"]["baseline"]["verdicts"]


@pytest.fixture(scope="module")
def lists():
    log = feed(9000, 5).assign(request_id=np.arange(9000) // 5)
    return quick(log[:7500]), log[7500:]


@pytest.mark.parametrize("group", [None, "user_id", "request_id"])
def test_rows_are_ranked_within_their_requests_where_there_are_any(lists, group):
    model, rows = lists
    constant = np.random.default_rng(0).random(1800)[rows["request_id"]]
    figures = model.evaluate(rows.assign(constant=constant), group=group, baseline="constant")
    assert figures["within"] == model.report["test"]["within"] == "requests"
    assert figures["group_auc"] == pytest.approx(within(rows, model.predict(rows), "request_id"))
    assert figures["baseline"]["group_auc"] == 0.5


def test_groups_that_cut_across_requests_are_ranked_whole(lists):
    model, rows = lists
    figures = model.evaluate(rows, group="item_id")
    assert figures["group_auc"] == pytest.approx(within(rows, model.predict(rows), "item_id"))


def test_the_headline_says_when_an_items_recent_clicks_beat_the_model(lists, run):
    model, rows = lists
    rules = {rule["rule"]: rule for rule in model.evaluate(rows)["rules"]}
    seconds, items, clicks = (
        (rows["time"] - rows["time"].min()).dt.total_seconds().to_numpy(),
        *rows[["item_id", "click"]].to_numpy().T,
    )
    ages = seconds[:, None] - seconds - 60
    known = (items[:, None] == items) & (ages > 0) & (ages <= rules["recent_clicks"]["window"])
    assert rules["recent_clicks"]["auc"] == pytest.approx(roc_auc_score(clicks, known @ clicks))
    assert rules["recent_clicks"]["group_auc"] == pytest.approx(within(rows, known @ clicks, "request_id"))
    model.save("model")
    rows.to_parquet("new.parquet")
    headline = run("evaluate", "model", "new.parquet", "--report", "report.html").out.splitlines()[2]
    assert "each item_id's click rate in the last" in headline and "The model is worse" in headline
    assert "It is worse than ranking by each item_id" in Path("report.html").read_text(encoding="utf-8")


def test_rules_that_are_measured_on_a_sample_agree_with_those_on_all_rows(lists, monkeypatch):
    model, rows = lists
    exact = model.evaluate(rows)
    monkeypatch.setattr(simple_rules, "MOST_ROWS", 1000)
    sampled = model.evaluate(rows)["rules"][0]
    assert (
        sampled["group_auc"]
        != exact["rules"][0]["group_auc"]
        == pytest.approx(sampled["group_auc"], abs=0.03)
    )
    assert sampled["group_auc"] + sampled["group_auc_difference"] == pytest.approx(exact["group_auc"])


def test_a_table_without_items_is_set_beside_its_best_column():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: random.integers(size, size=4000) for name, size in {"a": 900, "b": 6, "c": 3}.items()}
    )
    frame = ("v" + frame.astype(str)).assign(click=random.random(4000) < expit(frame["b"] / 2 - 1))
    (rule,) = quick(frame[:3000], valid=frame[3000:]).report["valid"]["rules"]
    rates = frame["b"][3000:].map(frame[:3000].groupby("b")["click"].mean())
    assert (rule["column"], rule["auc"]) == ("b", pytest.approx(roc_auc_score(frame["click"][3000:], rates)))
