import numpy as np
import pandas as pd
import pytest
from support import LIVE, QUICK_FLAGS, news, quick

import lowcross

LOG = news(300)[0].drop(columns="request_id").assign(time=lambda log: log["time"].dt.tz_localize(None))
TIME, RANDOM, ROWS = LOG["time"], np.random.default_rng(0), len(LOG)
BARE = LOG.drop(columns="time")


def seconds(most, size=ROWS):
    return pd.to_timedelta(RANDOM.integers(1, most, size), "s")


def of_each(column, years):
    return pd.Timestamp("2024-01-01") - seconds(years * 365 * 86400, 1000)[LOG[column]]


CUSTOMERS = BARE.rename(columns={"user_id": "customer_id"}).assign(customer_id=np.arange(ROWS))
SOME_TIME = pd.Timestamp("2024-01-01") - seconds(10**8)
TABLES = {  # each with its clock
    "beside a sign-up and a publication": (
        BARE.assign(a=of_each("user_id", 3), b=TIME, c=of_each("item_id", 1)),
        "b",
    ),
    "beside an outcome's time": (BARE.assign(a=TIME + seconds(300), b=TIME), "b"),
    "beside a named outcome's time": (BARE.assign(click_time=TIME + seconds(10**5), b=TIME), "b"),
    "beside the visit before": (BARE.assign(a=TIME - seconds(10**6), b=TIME), "b"),
    "beside its own date": (BARE.assign(date=TIME.dt.date, b=TIME), "b"),
    "beside the export's time": (BARE.assign(date=TIME.dt.date, updated_at=TIME + seconds(10**6)), "date"),
    "dates only": (BARE.assign(b=TIME.dt.date), "b"),
    "a spreadsheet's day numbers": (
        BARE.assign(time=(TIME - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)),
        "time",
    ),
    "a log of clicks": (BARE.assign(click_time=TIME), "click_time"),
    "visitors who come once": (LOG.assign(user_id=np.arange(ROWS) // 5), "time"),
    "only a sign-up": (BARE.assign(a=of_each("user_id", 3)), None),
    "only a publication": (BARE.assign(created_at=of_each("item_id", 3)), None),
    "only birthdays": (BARE.drop(columns="user_id").assign(a=(SOME_TIME - seconds(2 * 10**9)).date), None),
    "a row for each customer": (CUSTOMERS.assign(created_at=SOME_TIME.sort_values()), None),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_the_rows_own_time_is_told_from_other_dates(name, shuffled):
    table, clock = TABLES[name]
    rows = table.sample(frac=1, random_state=0) if shuffled else table
    assert lowcross.plan(rows, label="click", counters=False)["settings"]["time"] == clock


@pytest.mark.parametrize("written", [lambda hours: hours, lambda hours: [f"{hour}:30" for hour in hours]])
def test_a_date_and_an_hour_split_a_log_of_two_days(written):
    hours = RANDOM.permutation(np.arange(1600) % 40)
    log = BARE.sample(1600, replace=True, random_state=0).assign(
        date=20240301 + hours // 24, hour=written(hours % 24)
    )
    plan = lowcross.plan(log, label="click", counters=False)
    assert plan["settings"]["time"] == "date" and plan["training_rows"] == (hours < 32).sum()


@pytest.mark.parametrize("epochs", [False, True])
def test_stray_times_harm_neither_the_split_nor_the_counters(epochs):
    log = news(1200)[0]
    strays = log[:2].assign(time=pd.to_datetime(["1970-01-02", "2025-03-09"], utc=True), request_id=[-1, -2])
    logs = [log, pd.concat([strays, log])]
    if epochs:
        logs = [rows.assign(time=rows["time"].map(pd.Timestamp.timestamp)) for rows in logs]
    clean, spoiled = (quick(rows).report for rows in logs)
    assert spoiled["data"]["dates"] == clean["data"]["dates"] and spoiled["counters"]
    assert abs(spoiled["training_rows"] - clean["training_rows"]) <= 6
    assert spoiled["valid"]["auc"] == pytest.approx(clean["valid"]["auc"], abs=0.03)


def test_the_flags_for_live_features_are_printed_until_they_are_given(run):
    LOG.rename(columns={"user_id": "User ID", "item_id": "videoId"}).to_csv("log.csv", index=False)
    printed = run("train", "log.csv", "--label", "click", "--out", "model", *QUICK_FLAGS).out
    assert "--time time --user 'User ID' --item videoId" in printed
    assert "live_flags" not in lowcross.plan(LOG, label="click", **LIVE)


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
