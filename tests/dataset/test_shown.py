from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_twin import live_features
from support import LIVE, QUICK_FLAGS, joined_rows, news, quick

import lowcross
from lowcross import InputError
from lowcross.dataset import outcome_table
from lowcross.dataset.click_log import read_log
from lowcross.dataset.fit import fit_pipeline
from lowcross.dataset.log_files import open_log
from lowcross.progress import Progress
from lowcross.schema.settings import Settings
from lowcross.tables.source import Source

FLAT = (
    news(150, outcomes=True)[0]
    .drop(columns=["like", "seconds"])
    .sort_values(["time", "request_id", "position"])
)
FLAT = FLAT.drop_duplicates(["request_id", "item_id"]).reset_index(drop=True)
FLAT["position"] = FLAT.groupby("request_id").cumcount() + 1
SHOWN, KEY = FLAT.drop(columns="click"), ["request_id", "item_id"]
CLICKS = FLAT[FLAT["click"] == 1][KEY]
REQUESTS = SHOWN.groupby(["time", "request_id", "user_id"], as_index=False, sort=False).agg(list)


def as_text(write):
    return REQUESTS.assign(**{name: REQUESTS[name].map(write) for name in ("item_id", "position")})


def assert_flat(rows, names=("item_id", "position", "click")):
    for name in names:
        np.testing.assert_array_equal(rows[name].astype(float), FLAT[name], name)


@pytest.mark.parametrize(
    "log",
    [
        SHOWN,
        REQUESTS,
        REQUESTS.rename(columns={"item_id": "shown_items"}),
        as_text(str),
        as_text(lambda values: str(np.array(values))),
        *(as_text(lambda values, mark=mark: mark.join(map(str, values))) for mark in ("|", " ", ", ")),
    ],
    ids=["flat", "lists", "plural", "printed", "numpy", "bars", "spaces", "commas"],
)
def test_a_row_that_matches_an_outcome_is_a_positive_and_the_others_are_negatives(log):
    assert_flat(joined_rows(log, outcomes=CLICKS))


@pytest.mark.parametrize(
    "outcomes",
    [
        pd.concat([CLICKS, CLICKS[:9], CLICKS[:9].assign(item_id=-5)]).sample(frac=1, random_state=0),
        CLICKS.groupby("request_id", as_index=False).agg(list),
        FLAT[[*KEY, "click"]],
        FLAT[KEY].assign(event=np.where(FLAT["click"], "Click", "view")),
        FLAT.loc[CLICKS.index, ["time", "user_id", "item_id"]],
        CLICKS.assign(time=FLAT["time"] - pd.Timedelta(seconds=3), dwell=5),
        CLICKS.astype(str).rename(columns=str.upper),
    ],
    ids=["repeats and strays", "lists", "a column", "kinds", "by time", "an early clock", "spelling"],
)
def test_outcomes_may_be_kept_in_many_ways(outcomes):
    rows = joined_rows(REQUESTS, outcomes=outcomes)
    assert_flat(rows)
    assert {*rows} == {*FLAT}


def test_lists_need_no_outcomes_and_may_give_the_position_and_the_request():
    log = (
        FLAT.drop(columns="position").groupby(["request_id", "user_id"], as_index=False, sort=False).agg(list)
    )
    rows = joined_rows(log.drop(columns=["request_id", "time"]), item="item_id", position="position")
    assert_flat(rows)
    np.testing.assert_array_equal(pd.factorize(rows["request(row)"])[0], pd.factorize(FLAT["request_id"])[0])


def test_a_list_of_the_whole_request_stays_a_list():
    rows = joined_rows(REQUESTS.assign(history=[[1, 2, 3, 4, 5]] * len(REQUESTS)), outcomes=CLICKS)
    assert set(rows["history"].map(tuple)) == {(1, 2, 3, 4, 5)}


def test_several_labels_come_from_columns_or_from_kinds_of_events():
    bought = CLICKS[::3]
    expected = FLAT.index.isin(bought.index)
    events = pd.concat([CLICKS.assign(type="click"), bought.assign(type="buy")])
    rows = joined_rows(REQUESTS, outcomes=events, label="click,buy")
    assert_flat(rows)
    np.testing.assert_array_equal(rows["buy"], expected)
    rows = joined_rows(FLAT, outcomes=bought.assign(revenue=2.5), label="click,buy,revenue")
    assert_flat(rows)
    np.testing.assert_array_equal(rows[["buy", "revenue"]], np.outer(expected, [1, 2.5]))


@pytest.mark.parametrize(("bought", "expected"), [("03-02 11:00", 1), ("03-03 09:00", 1), ("03-03", 2)])
def test_without_a_request_an_outcome_goes_to_the_last_showing_before_it(bought, expected):
    hours = ["01 08:00", "02 10:00", "03 12:00", "04 14:00"]
    log = pd.DataFrame({"time": [f"2024-03-{hour}" for hour in hours], "user": 1, "item": 2, "id": range(4)})
    outcomes = pd.DataFrame({"user": [1], "item": 2, "bought_at": f"2024-{bought}", "id": 77})
    rows = joined_rows(log, outcomes=outcomes, time="time")
    assert rows["click"].tolist() == [row == expected for row in range(4)]


def test_outcomes_that_end_long_before_the_log_are_refused():
    clicks = FLAT[FLAT["click"] == 1][[*KEY, "time"]]
    assert joined_rows(SHOWN, outcomes=clicks[:-3], time="time")["click"].sum() == len(clicks) - 3
    with pytest.raises(InputError, match="were shown after the last outcome"):
        joined_rows(SHOWN, outcomes=clicks[: len(clicks) // 2], time="time")


def test_outcomes_that_come_before_their_showings_suggest_a_zone():
    clicks = FLAT[FLAT["click"] == 1][["time", "user_id", "item_id"]].reset_index(drop=True)
    early = clicks.assign(time=clicks["time"] - pd.to_timedelta(8 * (clicks.index >= 10), unit="h"))
    with pytest.raises(InputError, match=r"come before their item was shown.*--timezone"):
        joined_rows(SHOWN, outcomes=early, time="time")


@pytest.mark.parametrize(
    ("log", "outcomes", "options", "message"),
    [
        (SHOWN, CLICKS.assign(item_id="x"), {}, "0 of the .* outcomes .* match a row"),
        (SHOWN, CLICKS.rename(columns={"item_id": "sku"}), {}, "does not tell which item"),
        (SHOWN, CLICKS.add_prefix("my_"), {}, "no column in common"),
        (FLAT, CLICKS, {}, "has the label 'click' already"),
        (SHOWN, CLICKS, {"label": "click,buy"}, "does not tell 'click', 'buy' apart"),
        (
            REQUESTS.assign(position=[*REQUESTS["position"][:-1], [1]]),
            CLICKS,
            {},
            "row 150, column 'position'",
        ),
    ],
    ids=range(6),
)
def test_outcomes_that_cannot_be_joined_are_refused_with_the_cause(log, outcomes, options, message):
    with pytest.raises(InputError, match=message):
        joined_rows(log, outcomes=outcomes, **options)


def test_too_many_outcomes_are_refused(monkeypatch):
    monkeypatch.setattr(outcome_table, "MOST_OUTCOMES", 10)
    with pytest.raises(InputError, match="has over 10 rows"):
        joined_rows(SHOWN, outcomes=CLICKS)


def test_two_tables_give_what_the_flat_log_gives_in_every_command(run):
    is_old = FLAT["request_id"].isin(REQUESTS["request_id"][:110])
    old, new = FLAT[is_old], FLAT[~is_old]
    text = as_text(lambda values: "|".join(map(str, values)))
    text[:110].to_csv("old.csv", index=False)
    text[110:].to_csv("new.csv", index=False)
    CLICKS.to_csv("clicks.csv", index=False)
    flags = "--label click --time time --user user_id --item item_id --position position --out model".split()
    given = ["--outcomes", "clicks.csv"]
    assert run("train", "old.csv", *given, *flags, *QUICK_FLAGS).status == 0
    assert 'outcomes = ["clicks.csv"]' in Path("model/config.toml").read_text()
    flat, model = quick(old, position="position", **LIVE), lowcross.load("model")
    assert run("predict", "model", "new.csv", "--replay", *given, "--out", "scores.csv").status == 0
    np.testing.assert_allclose(
        pd.read_csv("scores.csv")["probability"], flat.predict(new, replay=True), atol=1e-5
    )
    assert model.evaluate(REQUESTS[110:], outcomes=CLICKS)["auc"] == pytest.approx(flat.evaluate(new)["auc"])
    for requests in ("new.csv", REQUESTS[110:]):
        np.testing.assert_allclose(model.predict(requests), flat.predict(new), atol=1e-5)
    CLICKS[1:].to_csv("fewer.csv", index=False)
    resumed = run("train", "old.csv", "--outcomes", "fewer.csv", *flags, *QUICK_FLAGS, "--resume")
    assert "the outcomes data differs" in resumed.err
    assert run("observe", "model", "new.csv", *given).status == 0
    flat.observe(new)
    np.testing.assert_allclose(lowcross.load("model").predict(new), flat.predict(new), atol=1e-5)


def test_a_model_reads_lists_as_its_log_held_them_although_no_item_was_named(tmp_path):
    requests = as_text(lambda values: " ".join(map(str, values))).rename(columns={"item_id": "items"})
    quick(requests, outcomes=CLICKS).save(tmp_path / "model")
    model = lowcross.load(tmp_path / "model")
    np.testing.assert_array_equal(model.predict(requests), model.predict(SHOWN))


WAITS = pd.to_timedelta(np.random.default_rng(0).choice([5, 3600, 86400, 30 * 86400], len(FLAT)), "s")
TIMED = FLAT.assign(clicked_at=FLAT["time"] + WAITS)
LATE_CLICKS = TIMED.loc[CLICKS.index, [*KEY, "clicked_at"]]


@pytest.mark.parametrize("keys", [LIVE, {"time": "time", "item": "item_id"}], ids=["both", "only the item"])
def test_live_features_know_an_outcome_only_from_its_own_time_and_the_model_keeps_all(keys, monkeypatch):
    monkeypatch.setattr("lowcross.dataset.live_walk.STALE_SHARE", 1e-12)
    files = open_log(
        REQUESTS, None, None, Settings(label="click", drop=("position",), **keys), outcomes=LATE_CLICKS
    )
    walk = fit_pipeline(read_log(files, Progress())).walk
    spec, rows = walk.timeline.spec, np.arange(100, len(FLAT), 37)
    for row, seen in zip(rows, walk.timeline.readings(rows).statistics, strict=True):
        known = TIMED.assign(click=TIMED["click"] * (TIMED["clicked_at"] < TIMED["time"][row]))
        expected = list(live_features(spec, known, FLAT[row : row + 1]).values())
        np.testing.assert_allclose(seen, np.concatenate(expected), rtol=1e-3, atol=1e-4)
    later = FLAT[:20].assign(time=FLAT["time"].max() + pd.Timedelta(minutes=2))
    seen = walk.live.state.read(spec.values(next(Source(later).chunks(spec.needs)))).statistics
    expected = np.stack(list(live_features(spec, FLAT, later).values()), axis=1)
    np.testing.assert_allclose(seen, expected, rtol=1e-3, atol=1e-4)


def test_a_replay_does_not_know_the_outcomes_that_are_yet_to_come():
    model, new = quick(FLAT[:400], position="position", **LIVE), SHOWN[450:]
    never = LATE_CLICKS[LATE_CLICKS["clicked_at"] < FLAT["time"].max()]
    scores = model.predict(new, replay=True, outcomes=LATE_CLICKS)
    np.testing.assert_allclose(scores, model.predict(new, replay=True, outcomes=never), atol=1e-6)
    assert np.abs(scores - model.predict(new, replay=True, outcomes=CLICKS)).max() > 1e-4
