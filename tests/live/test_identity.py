"""The live state is a function of the set of events, on one clock."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from serving.clients import Server
from support import LIVE, checks, news, quick

import lowcross
from lowcross import InputError
from lowcross.live.records import Records
from lowcross.live.state import LiveState

EVENTS = news()[0]
PAST, LATER = EVENTS[:5000], EVENTS[5000:].reset_index(drop=True)
PROBE = LATER[::20].assign(time=LATER["time"].max() + pd.Timedelta(minutes=2))


def counts(model, rows, column="live(item_id)"):
    """How many events each row's key has had."""
    return model.onnx_inputs(rows)[column][:, model._live.spec.statistics.index("count_ever")].round()


def scores_after(folder, *logs):
    model = lowcross.load(folder)
    for rows in logs:
        model.observe(rows)
    return model.predict(PROBE)


def test_neither_overlaps_nor_late_clicks_count_an_event_again(live_folder):
    expected, clicks = scores_after(live_folder, LATER), LATER[LATER["click"] == 1]
    for logs in (
        [LATER[400:], news()[0][4000:5000], LATER[:600], pd.concat([LATER, LATER])],
        [LATER.assign(click=0), clicks, clicks],
        [LATER.assign(click=None), LATER, LATER.assign(click=0)],
    ):
        np.testing.assert_allclose(scores_after(live_folder, *logs), expected, atol=1e-5)


def test_an_event_is_known_by_its_id_at_another_time_and_by_its_name_without_one():
    numbered = EVENTS.assign(event_id=[f"e{number}" for number in range(len(EVENTS))])
    model = quick(numbered[:5000], epochs=1, **LIVE)
    model.observe(numbered[5000:])
    model.observe(numbered[4500:].assign(time=numbered["time"] + pd.Timedelta(minutes=5)))
    model.observe(EVENTS[4500:])
    model.observe(twins := numbered[-100:].assign(event_id=range(100)))
    expected = pd.concat([EVENTS, twins])["item_id"].value_counts()[PROBE["item_id"]]
    assert counts(model, PROBE).tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{"item": "item_id"}, {"user": "user_id", "item": "item_id"}])
def test_events_that_only_coarse_times_make_equal_all_count_but_not_twice(options, tmp_path):
    log = EVENTS.assign(time=EVENTS["time"].dt.floor("h"), item_id=EVENTS["item_id"] % 4).drop(
        columns="request_id"
    )
    model, probe = quick(log[:5000], time="time", epochs=1, out=tmp_path / "model", **options), log[-20:]
    first = int((log["time"] <= log["time"][4999]).sum())
    expected = pd.concat([log[:5000], log[first:]])["item_id"].value_counts()[probe["item_id"]].tolist()
    server = Server(tmp_path / "model")
    for start in range(first, len(log), 37):
        server.send(log[start : start + 37])
    for _ in range(2):
        model.observe(log[first:])
    served = server.watcher.current.live
    served.state = served.state.merged(model._live.state)
    assert (
        counts(model, probe).tolist()
        == counts(lowcross.Model(model._trained, served), probe).tolist()
        == expected
    )


def test_a_full_ledger_stays_bounded_and_still_counts_nothing_twice(live_folder):
    spec = replace(
        lowcross.load(live_folder)._live.spec,
        keys=[["user_id"], ["item_id"]],
        showing_half_lives=[],
        memory=2e6,
    )
    numbers = np.random.default_rng(0).permutation(50_000)
    values = {"time": numbers * 1.0, "user_id": 1 + numbers % 7, "item_id": 1 + numbers % 11}
    state, events = LiveState(spec), Records.of(spec, values, np.ones((50_000, 1)))
    delivery = state.new_delivery()
    for start in range(0, 50_000, 10_000):
        state.observe(events.select(slice(start, start + 10_000)), delivery)
    state.observe(events)
    state = LiveState(spec, state.arrays()).merged(state)
    assert state.events == 50_000 and state.ledger.floor > 0 and state.ledger.nbytes <= spec.memory / 4


def test_a_log_of_clicks_alone_is_refused(live_folder):
    model = lowcross.load(live_folder)
    with pytest.raises(InputError, match="Every score would rise"):
        model.observe(LATER[LATER["click"] == 1])
    assert np.array_equal(model.predict(PROBE), scores_after(live_folder))


@pytest.mark.parametrize("rows", [10, 1000])
def test_a_stray_time_in_an_observed_log_moves_nothing(live_folder, rows, caplog):
    stray = LATER[:1].assign(time=LATER["time"][0] + pd.Timedelta(days=365))
    scores = scores_after(live_folder, pd.concat([stray, LATER[:rows]]))
    assert np.array_equal(scores, scores_after(live_folder, LATER[:rows])) and "row 1." in caplog.text


def test_observe_takes_late_outcomes_without_the_first_label():
    log = news(400, outcomes=True)[0].drop(columns=["position", "seconds"])
    whole = quick(log[:1500], label="click,like", given="like=click", epochs=1, **LIVE)
    parts = lowcross.Model(whole._trained, whole._live.in_zone("UTC"))
    whole.observe(log[1500:])
    parts.observe(log[1500:].assign(like=0))
    assert (
        parts.observe(log[1500:].query("like == 1").drop(columns="click"))["new"]
        == log["like"][1500:].sum()
        > 0
    )
    probe = log[-50:].assign(time=log["time"].max() + pd.Timedelta(minutes=2))
    for name, expected in whole.onnx_inputs(probe).items():
        if name.startswith("live("):
            np.testing.assert_allclose(parts.onnx_inputs(probe)[name], expected, atol=1e-5)


def test_a_number_is_one_key_however_it_is_spelled(tmp_path):
    log = EVENTS[:3000].assign(price=np.array([19.9, 5.5, 100.0, 0.25])[EVENTS["item_id"][:3000] % 4])
    log.to_csv(tmp_path / "log.csv", index=False, float_format="%.2f")
    model, probe = quick(tmp_path / "log.csv", numeric="price", epochs=1, **LIVE), log[-30:]
    expected = log.groupby(["user_id", "price"])["click"].transform("size")[-30:].tolist()
    for price in (probe["price"], probe["price"].astype("float32"), probe["price"].map("{:.3f}".format)):
        assert counts(model, probe.assign(price=price), "live(user_id,price)").tolist() == expected


def test_training_and_health_tell_of_a_full_state(live_folder, tmp_path):
    model = quick(PAST, live_memory="1MB", epochs=1, out=tmp_path / "model", **LIVE)
    assert "live-memory" in checks(model) and Server(tmp_path / "model").health()["live_memory"] == "full"
    assert "live-memory" not in checks(lowcross.load(live_folder))
    assert Server(live_folder, str(tmp_path / "log")).health()["live_memory"] == "ok"


@pytest.fixture
def machine_zone(monkeypatch):
    def change(zone):
        monkeypatch.setitem(os.environ, "TZ", zone)
        time.tzset()

    yield change
    monkeypatch.undo()
    time.tzset()


def test_the_same_events_give_the_same_scores_in_any_zone_and_spelling(tmp_path, machine_zone):
    # The clocks of Paris go forward amid the later events.
    log = EVENTS.assign(time=EVENTS["time"] - EVENTS["time"][5500] + pd.Timestamp("2024-03-31 01:00Z"))
    paris = log["time"].dt.tz_convert("Europe/Paris")
    spellings = [
        paris.dt.strftime("%Y-%m-%d %H:%M:%S.%f"),
        paris.map(pd.Timestamp.isoformat),
        log["time"].dt.tz_convert("Asia/Shanghai").map(pd.Timestamp.isoformat),
        (log["time"] - pd.Timestamp(0, tz="UTC")) // pd.Timedelta(milliseconds=1),
    ]
    model = quick(
        log.assign(time=spellings[0])[:5000], timezone="Europe/Paris", out=tmp_path / "model", **LIVE
    )
    model.observe(log[5000:5900])
    for zone, written in zip(["PST8PDT", "CST-8", "UTC0", "CET-1CEST"], spellings, strict=True):
        machine_zone(zone)
        server = Server(tmp_path / "model", str(tmp_path / zone))
        server.send(log.assign(time=written)[4900:5900])
        server.send(log.assign(time=spellings[1])[5400:5600])
        np.testing.assert_allclose(
            server.scores(log.assign(time=written)[5950:5955]), model.predict(log[5950:5955]), atol=1e-6
        )
        server.post("/events", rows=[{"user_id": 1, "item_id": 1, "click": 1}])
        assert server.watcher.current.live.state.newest == pytest.approx(time.time(), abs=600)


def test_a_zone_is_stored_without_any_events(run, live_folder):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/2/snapshots", "sample")
    assert "time zone Asia/Shanghai" in run("observe", f"{sample}/model", "--timezone", "Asia/Shanghai").out
    assert "has stored its zone" in run("observe", f"{sample}/model", "--timezone", "+01:00").err


def test_an_older_model_takes_a_zone_keeps_its_scores_and_then_honours_offsets(run, live_folder):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/2/snapshots", "sample")
    rows, older = pd.read_csv(f"{sample}/later.csv"), lowcross.load(f"{sample}/model")
    older.observe(rows[:50])
    zoned = rows.assign(
        time=pd.to_datetime(rows["time"]).dt.tz_localize("Asia/Shanghai").dt.tz_convert("UTC")
    )
    zoned[:50].to_csv("first.csv", index=False)
    assert run("observe", f"{sample}/model", "first.csv", "--timezone", "Asia/Shanghai").status == 0
    for spelled in (rows, zoned):
        np.testing.assert_allclose(
            lowcross.load(f"{sample}/model").predict(spelled[50:]), older.predict(rows[50:]), atol=1e-5
        )
    assert "has stored its zone" in run("observe", live_folder, "first.csv", "--timezone", "+01:00").err
