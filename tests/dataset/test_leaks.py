from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import LIVE, QUICK_FLAGS, checks, clicks, news, quick

import lowcross
from lowcross.sklearn import DCNClassifier

BASE = clicks(4000)
RANDOM = np.random.default_rng(7)
CLICK, ROWS = BASE["click"].to_numpy(), len(BASE)
TIME = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(ROWS) * 151, "s")
LOG = BASE.assign(time=TIME, item_id=RANDOM.integers(100, size=ROWS))


def verdicts(frame, **options):
    """The columns that are left out, and those that are kept with a warning."""
    plan = lowcross.plan(frame, **{"label": "click", "counters": False} | options)
    left_out, doubted = (
        [name for item in plan["findings"] if item["check"] == check for name in item["columns"]]
        for check in ("outcome", "leak")
    )
    assert set(left_out) <= {column["name"] for column in plan["columns"] if column["role"] == "dropped"}
    return left_out, doubted


def chance(share):
    return RANDOM.random(ROWS) < share


STRONG = {
    "a": RANDOM.exponential(size=ROWS) * np.where(CLICK, 300, 1),  # It nearly gives the label.
    "b": (CLICK & chance(0.3)) * 1,
    "c": np.where(CLICK & chance(0.1), "2024-03-01 10:00:00", None),
    "d": np.where(CLICK & chance(0.5), "thanks", RANDOM.choice(["home", "search"], ROWS)),
    "e": (1 - CLICK) * chance(0.3),
    "f": (CLICK | chance(0.7)) * RANDOM.exponential(size=ROWS),
}
NAMED = {
    "is_like": chance(0.03 + 0.06 * CLICK) * 1,
    "dwellSeconds": RANDOM.exponential(1 + CLICK),
    "stars": RANDOM.normal(size=ROWS) + 1.5 * CLICK,
    "position": CLICK * RANDOM.integers(1, 9, ROWS),
}
HONEST = {
    "clicks_before": RANDOM.poisson(1 + CLICK),
    "strong": RANDOM.normal(size=ROWS) + 1.8 * CLICK,
    "rating": np.sin(BASE["user_id"]).round(),  # It is fixed for each id.
    "duration": RANDOM.exponential(1 + CLICK / 2),
    "cart_value": RANDOM.exponential(1 + CLICK / 2),
    "in_stock": (CLICK | chance(0.8)) * 1,
    "rare_id": RANDOM.integers(1500, size=ROWS),
}


def test_a_log_loses_every_outcome_and_a_plain_table_only_those_that_are_named_so():
    columns = STRONG | NAMED | HONEST
    assert verdicts(LOG.assign(**columns)) == ([*STRONG, *NAMED], [])
    assert verdicts(LOG.assign(**columns), time=False) == ([*STRONG, *NAMED], [])
    assert verdicts(BASE.assign(**columns)) == (list(NAMED), list(STRONG))


NOISE = RANDOM.lognormal(3, 1, (2, ROWS))
LENGTH = RANDOM.lognormal(3, 2, 100)[LOG["item_id"]]
OTHER_ITEM = (LOG["item_id"] + RANDOM.integers(1, 100, ROWS)) % 100
COIN = chance(0.5)
TOGETHER = {  # the honest columns, and the outcomes
    "a difference": ({"balance_before": NOISE[0].round()}, {"x": NOISE[0].round() - CLICK}),
    "a ratio": ({"length": LENGTH}, {"x": LENGTH * (CLICK + RANDOM.random(ROWS))}),
    "two times": ({}, {"x": TIME + pd.to_timedelta(30 * CLICK + RANDOM.integers(20, size=ROWS), "s")}),
    "equal ids": ({}, {"chosen_id": np.where(CLICK, LOG["item_id"], OTHER_ITEM)}),
    "a list": (
        {},
        {
            "x": [
                [a, 100 + b]
                for a, b in zip(np.where(CLICK, LOG["item_id"], OTHER_ITEM), OTHER_ITEM, strict=True)
            ]
        },
    ),
    "two flags": ({}, {"x": COIN * 1, "y": COIN ^ CLICK}),
    "noisy copies": ({}, {name: RANDOM.normal(size=ROWS) + 1.5 * CLICK for name in "wxyz"}),
}


@pytest.mark.parametrize("kind", TOGETHER)
def test_columns_that_give_the_label_away_only_together_are_left_out(kind):
    honest, outcomes = TOGETHER[kind]
    assert verdicts(LOG.assign(**honest, **outcomes)) == (list(outcomes), [])


@pytest.mark.parametrize("items", [100, 1500])
def test_totals_from_the_logs_own_rows_are_left_out_and_older_ones_are_kept(items):
    random = np.random.default_rng(items)
    rates, shares = random.beta(2, 5, items), random.dirichlet(np.full(items, 3))

    def period():
        shown = random.choice(items, ROWS, p=shares)
        return pd.DataFrame({"item_id": shown, "click": random.random(ROWS) < rates[shown]})

    log = period().assign(price=BASE["price"])
    old, new = (rows.groupby("item_id")["click"].agg(["sum", "size", "mean"]) for rows in (period(), log))
    honest = {"total_clicks": old["sum"], "views": old["size"], "ctr": old["mean"], "truth": pd.Series(rates)}
    late = {"w": new["sum"], "x": new["mean"].round(2), "y": np.log1p(new["sum"])}
    late["z"] = (new["sum"] + 1) / (new["size"] + 10)
    for columns, expected in ((honest, []), (late, list(late))):
        table = pd.DataFrame(columns).rename_axis("item_id").reset_index()
        assert verdicts(log, join=table) == (expected, [])
        assert verdicts(log.merge(table, how="left")) == (expected, [])


def test_an_outcome_is_no_live_key_nor_needed_in_scoring_and_trust_brings_it_back(run):
    log = news(300, outcomes=True)[0]
    model = quick(log, **LIVE)
    assert model.columns == ["time", "user_id", "item_id", "position"]
    assert not [
        column for column in model.report["columns"] if "(" in column["name"] and "like" in column["name"]
    ]
    log.to_csv("log.csv", index=False)
    command = ["train", "log.csv", "--label", "click", *QUICK_FLAGS, "--out", "model", "--overwrite"]
    ran = run(*command)
    assert ran.err.index("--trust like,seconds.") < ran.err.index("epoch")
    assert "Left out, as not known when a row is scored: 'like', 'seconds'." in ran.out
    run(*command, "--features", "like,seconds,user_id")
    assert lowcross.load("model").columns == ["user_id", "like", "seconds"]
    assert "both --features and --label" in run(*command, "--features", "click").err
    trusting = quick(log[:1000], trust="like")
    assert "like" in trusting.columns and "seconds" not in trusting.columns
    assert lowcross.train(log[1000:], init=trusting, trust="seconds").columns == trusting.columns


def test_the_headline_names_a_strong_column_that_a_plain_table_keeps(run):
    BASE.assign(a=STRONG["a"]).to_csv("table.csv", index=False)
    ran = run("train", "table.csv", "--label", "click", *QUICK_FLAGS, "--out", "model")
    assert "far too good: they rest on 'a'" in ran.out and "a" in lowcross.load("model").columns
    assert "nothing wrong" not in Path("model/report.html").read_text()


def test_the_estimator_uses_the_columns_that_it_is_given():
    rows = LOG.drop(columns="click").assign(is_like=STRONG["b"])[:600]
    assert "is_like" in DCNClassifier(epochs=1).fit(rows, CLICK[:600]).model_.columns


@pytest.mark.parametrize("on_clicks, on_others", [("place", None), (0, "place"), ("place", 0)])
def test_a_position_that_tells_the_clicks_is_not_used(on_clicks, on_others):
    place = RANDOM.integers(1, 6, ROWS)
    position = np.where(CLICK, *(place if side == "place" else side for side in (on_clicks, on_others)))
    model = quick(BASE.assign(slot=position), position="slot")
    assert "outcome" in checks(model) and "with_position" not in model.report["test"]
    np.testing.assert_array_equal(model.predict(BASE), quick(BASE).predict(BASE))


def test_other_labels_are_no_suspects_and_each_label_is_guarded():
    frame = LOG.assign(b=STRONG["b"], later=chance(0.3) * 1).assign(echo=lambda rows: rows["later"] * 5)
    assert verdicts(frame, label="click,b,later") == (["echo"], [])


@pytest.mark.parametrize("name, stray", [("click", 2), ("click", -1), ("buy", 9)])
def test_a_stray_cell_does_not_turn_one_of_several_labels_into_a_number(name, stray):
    frame = BASE.assign(buy=STRONG["b"])
    frame.loc[16, name] = stray
    with pytest.raises(lowcross.InputError, match=f"row 17, column '{name}'.*'{stray}' is neither"):
        lowcross.plan(frame, label="click,buy")
    assert lowcross.plan(frame, label="click,buy", value_label=name)["training_rows"]


@pytest.mark.parametrize("price", [LENGTH, NOISE[0]])
def test_a_price_may_decide_the_revenue_but_what_only_buyers_have_may_not(price):
    log = LOG.assign(price=price, revenue=np.where(CLICK, price, np.nan), fee=CLICK * price / 9)
    roles = lowcross.plan(log, label="click,revenue", given="revenue=click")["columns"]
    assert [x["name"] for x in roles if "an outcome" in x["reason"]] == ["fee"]


def test_what_decides_a_number_with_a_property_or_copies_it_is_still_left_out():
    share = RANDOM.random(ROWS)
    watch = np.where(np.arange(ROWS) < 2, np.nan, LENGTH**0.3 * share)
    for name, cells in {"part": share, "elapsed": 1000 * LENGTH**0.3 * share}.items():
        log = LOG.assign(length=LENGTH**0.3, watch=watch, **{name: cells})
        roles = lowcross.plan(log, label="click,watch")["columns"]
        assert [x["name"] for x in roles if "an outcome" in x["reason"]] == [name]


def test_a_label_that_only_clicks_have_asks_for_its_condition(caplog):
    log = LOG.assign(revenue=np.where(CLICK, NOISE[0], np.nan))
    lowcross.plan(log.fillna({"revenue": 0}), label="click,revenue")
    lowcross.plan(log, label="click,revenue", given="revenue=click")
    assert "filled only where" not in caplog.text
    lowcross.plan(log, label="click,revenue")
    assert "'revenue' is filled only where 'click' happened" in caplog.text
