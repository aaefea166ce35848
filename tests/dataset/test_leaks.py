from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import QUICK_FLAGS, clicks, news, quick

import lowcross

BASE = clicks(4000)
RANDOM = np.random.default_rng(0)
CLICK, ROWS = BASE["click"].to_numpy(), len(BASE)


def suspects(frame, **options):
    findings = lowcross.plan(frame, **{"label": "click"} | options)["findings"]
    return [name for item in findings if item["check"] == "leak" for name in item["columns"]]


def chance(share):
    return RANDOM.random(ROWS) < share


LEAKS = {
    "a": RANDOM.exponential(size=ROWS) * np.where(CLICK, 300, 1),  # It nearly gives the label.
    "b": (CLICK & chance(0.3)) * 1,
    "c": np.where(CLICK & chance(0.1), "2024-03-01 10:00:00", None),
    "d": np.where(CLICK & chance(0.5), "thanks", RANDOM.choice(["home", "search"], ROWS)),
    "e": (1 - CLICK) * chance(0.3),
    "f": (CLICK | chance(0.7)) * RANDOM.exponential(size=ROWS),
    "is_like": chance(0.03 + 0.06 * CLICK) * 1,
    "dwellSeconds": RANDOM.exponential(1 + CLICK),
}
HONEST = {
    "clicks_before": RANDOM.poisson(1 + CLICK),
    "strong": RANDOM.normal(size=ROWS) + 1.8 * CLICK,
    "rating": np.sin(BASE["user_id"]).round(),  # It is fixed for each id.
    "purchased": chance(0.1) * 1,  # It has nothing to do with the label.
    "rare_id": RANDOM.integers(1500, size=ROWS),
}


def test_plan_names_every_leak_at_once_and_no_honest_column():
    assert suspects(BASE.assign(**LEAKS, **HONEST)) == list(LEAKS)
    assert suspects(BASE.assign(**HONEST)) == []


def test_the_advice_comes_before_training_and_ends_the_warning(run):
    BASE.assign(**LEAKS).to_csv("log.csv", index=False)
    command = ["train", "log.csv", "--label", "click", *QUICK_FLAGS, "--out", "model", "--overwrite"]
    ran = run(*command, "--drop", "colour")
    assert ran.err.index("--drop colour,a,b,c,d,e,f,is_like,dwellSeconds.") < ran.err.index("epoch")
    assert "far too good" in ran.out and "nothing wrong" not in Path("model/report.html").read_text()
    kept = run(*command, "--features", "user_id,pri*", "--json").json
    assert "leak" not in [item["check"] for item in kept["findings"]] and lowcross.load("model").columns == [
        "user_id",
        "price",
    ]
    assert "both --features and --label" in run(*command, "--features", "click").err


def test_other_labels_are_no_suspects_and_each_label_is_guarded():
    frame = BASE.assign(b=LEAKS["b"], later=chance(0.3) * 1).assign(echo=lambda rows: rows["later"] * 5)
    assert suspects(frame, label="click,b,later") == ["echo"]


def impressions(name):
    """A log in which a request's rows share their luck, and its items soon give way to new ones."""
    events, _ = news(2400)
    lucky = np.random.default_rng(1).random(2400).repeat(5) < 0.3
    return events.assign(click=events["click"] * lucky).rename(columns={"request_id": name})


@pytest.mark.parametrize("name", ["impression_id", "token"])
def test_a_random_split_keeps_requests_whole(name):
    log = impressions(name).astype({name: str}).sample(frac=1, random_state=0)
    log[name] = "r" + log[name]
    model = quick(log, group=name, epochs=6, time=False)
    report = model.report
    assert name not in model.columns and report["training_rows"] % 5 == report["test"]["rows"] % 5 == 0
    assert report["test"]["auc"] < 0.7 and report["split"] == {"time": None, "request": name}


def test_a_log_with_times_is_split_by_time_unless_that_is_turned_off(run):
    random = np.random.default_rng(0)
    hour = np.sort(random.integers(200, size=6000))
    item = hour + random.integers(3, size=6000)
    time = pd.Timestamp("2024-03-01") + pd.to_timedelta(3600 * hour + random.integers(3600, size=6000), "s")
    log = pd.DataFrame(
        {"at": time, "item_id": item, "click": random.random(6000) < random.beta(1, 2, 203)[item]}
    )
    model = quick(log, epochs=5)
    assert model.report["test"]["auc"] < 0.6 and model.settings["time"] == "at"
    np.testing.assert_array_equal(model.predict(log), quick(log, epochs=5, time="at").predict(log))
    log.to_csv("log.csv", index=False)
    flattered = run(
        "train", "log.csv", "--label", "click", "--no-time", "--out", "model", *QUICK_FLAGS, "--json"
    ).json
    assert flattered["test"]["auc"] > 0.7 and flattered["split"]["time"] is None
    assert lowcross.plan(log, config="model/config.toml")["settings"]["time"] is False
    assert lowcross.plan(log, label="click", no_time=True)["settings"]["time"] is False


def test_a_user_who_returns_stays_a_feature_in_a_log_that_is_sorted_by_user():
    events, _ = news()
    assert (
        "user_id"
        in quick(events.sort_values("user_id").drop(columns=["time", "request_id"]), group="user_id").columns
    )


@pytest.mark.parametrize("name", ["published_at", "created_at"])
def test_a_time_that_belongs_to_the_item_is_no_clock(name):
    events, _ = news()
    stamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(events["item_id"] * 86_413, "s")
    model = quick(events.drop(columns=["time", "request_id"]).assign(**{name: stamps}))
    assert "item_id" in model.columns and not any(model.report["split"].values())
