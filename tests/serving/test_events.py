"""Events and side tables' rows, as a server takes them."""

import shutil

import numpy as np
import pandas as pd
import pytest
from serving.clients import LATER, PROBE, Server, assert_scores, eventually, scores_after
from support import LIVE, news, quick, records

import lowcross
from lowcross.api.folders import observe_in_place, swap
from lowcross.eventlog import store
from lowcross.eventlog.store import Unavailable
from lowcross.serving import follower
from lowcross.serving.feed import Feed


def test_events_and_then_rank_agree_with_a_replay(place):
    replayed, server = lowcross.load(place).predict(LATER, replay=True), Server(place)
    for start in range(50, len(LATER), 150):
        request = LATER[start : start + 5]
        server.send(LATER[LATER["time"] < LATER["time"][start]].drop(columns="click"))
        server.send(LATER[LATER["time"] <= LATER["time"][start] - pd.Timedelta(seconds=60)])
        context, candidates = records(request[["time", "user_id"]])[0], records(request[["item_id"]])
        ranking = server.post("/rank", context=context, candidates=candidates, top_k=3)["ranking"]
        best = np.argsort(-replayed[start : start + 5])[:3]
        assert [item["index"] for item in ranking] == best.tolist()
        np.testing.assert_allclose(
            [item["probability"] for item in ranking], replayed[start + best], atol=1e-5
        )


def test_the_servers_events_and_observed_ones_of_the_same_hours_both_count(place, live_folder):
    server, expected = Server(place), scores_after(live_folder, LATER)
    assert np.abs(scores_after(live_folder, LATER[::2]) - expected).max() > 0.01
    server.send(LATER[::2])
    observe_in_place(place, LATER[1::2])
    server.tick()
    assert_scores(server, expected)
    assert_scores(Server(place), expected)


def test_a_change_of_model_while_stopped_keeps_the_snapshots_events_and_late_ones(
    place, live_folder, monkeypatch
):
    server, late = Server(place), LATER[100:200:3]
    server.send(LATER[:50])
    with monkeypatch.context() as patched:
        patched.setattr(store, "KEPT_SECONDS", -1)
        server.feed.save_if_due(stopping=True)
    server.send(late)
    assert len(server.feed.log.read(0)) == 1
    observe_in_place(place, LATER[50:].drop(late.index))
    assert_scores(Server(place), scores_after(live_folder, LATER))


def test_rows_of_the_training_file_that_come_after_the_swap_count_once(place):
    server = Server(place)
    lowcross.train(LATER, init=place, epochs=1, out=place.with_name("candidate"))
    swap(place.with_name("candidate"), place)
    server.tick()
    server.send(pd.concat([news()[0][4900:5000], LATER[-200:]]))
    assert_scores(server, scores_after(place))


def test_a_model_with_other_live_features_replays_the_log(place):
    server = Server(place)
    server.send(news()[0][4000:5500])
    quick(news()[0][:4500], epochs=1, out=place, overwrite=True, **LIVE)
    server.tick()
    assert_scores(server, scores_after(place, news()[0][4500:5500]))


def test_a_batch_without_an_id_or_times_counts_once_when_it_is_sent_again_after_a_503(place, monkeypatch):
    server, rows = Server(place), [{"user_id": "new", "item_id": 1, "click": 1}] * 3
    append = server.feed.log.append

    def unanswered(key, entry):
        append(key, entry)
        raise Unavailable("timed out")

    with monkeypatch.context() as patched:
        patched.setattr(server.feed.log, "append", unanswered)
        server.post("/events", 503, rows=rows)
    assert server.post("/events", rows=rows)["duplicate"]
    assert not server.post("/events", rows=rows)["duplicate"]
    served = server.watcher.current
    seen = lowcross.Model(served.model, served.live).onnx_inputs([rows[0] | {"time": None}])["live(user_id)"]
    assert seen[0, served.live.spec.statistics.index("count_ever")] == pytest.approx(6, abs=0.02)


def soon(**ahead):
    return (pd.Timestamp.now("UTC") + pd.Timedelta(**ahead)).isoformat()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"click": "maybe"}, "column 'click'"),
        ({"time": soon(minutes=50)}, "lies in the future"),
        ({"time": soon(hours=14)}, "lies in the future"),
        ({"time": (LATER["time"][0] + pd.Timedelta(days=100)).isoformat()}, "far after all other events"),
        ({"time": "soon"}, "is not a time"),
        ({"words": "many"}, "column 'words'"),
        ({"item_id": [1, 2]}, "column 'item_id'"),
        ({"request": "r-" + 24 * "0"}, "has no request"),
    ],
)
def test_a_bad_batch_is_refused_whole(place, cells, message):
    server, rows = Server(place), records(LATER[:100])
    detail = server.post("/events", 422, id="first", rows=[*rows, rows[0] | cells])["detail"]
    assert "rows[100]" in detail and message in detail
    assert_scores(server, scores_after(place))
    assert not server.post("/events", id="first", rows=rows)["duplicate"]


def test_an_unexpected_error_does_not_stop_the_server_from_following_the_log(place, monkeypatch, caplog):
    poll, calls = Feed.poll, []

    def failing_once(feed):
        calls.append(feed)
        if len(calls) == 1:
            raise MemoryError
        poll(feed)

    server, other, expected = Server(place), Server(place), scores_after(place, LATER)
    monkeypatch.setattr(Feed, "poll", failing_once)
    with server.client:
        eventually(lambda: "MemoryError" in caplog.text)
        other.send(LATER)
        eventually(lambda: np.allclose(server.scores(), expected, atol=1e-5))


def test_rows_without_a_time_happen_now_and_the_metrics_tell_of_age_and_unknown_ids(place):
    server, items = Server(place), ("liked", "ignored")
    body = {"context": {"user_id": 1}, "candidates": [{"item_id": item} for item in items]}
    rows = [
        {"user_id": u, "item_id": item, "click": int(item == "liked")} for u in range(40) for item in items
    ]

    def metric(name):
        return float(server.client.get("/metrics").text.split(f"\nlowcross_{name} ")[1].split()[0])

    server.post("/rank", **body)
    assert server.health()["stale"] and metric("newest_event_age_seconds") > 1e6
    server.post("/events", rows=rows)
    liked, ignored = server.post("/rank", **body)["ranking"]
    assert liked["index"] == 0 and liked["probability"] > 1.2 * ignored["probability"]
    assert not server.health()["stale"] and metric("newest_event_age_seconds") < 100
    assert (
        metric('unknown_keys_total{column="item_id"}') == metric('unknown_ids_total{column="item_id"}') == 4
    )


def test_a_model_without_live_features_takes_no_events_and_makes_no_log(folder):
    server = Server(folder)
    assert "no live features" in server.send(LATER[:5], 422)["detail"]
    server.tick()
    assert [path.name for path in folder.parent.iterdir()] == ["model"]


def test_rows_for_side_tables_reach_every_replica_and_outlive_trimming_and_swaps(place, events, monkeypatch):
    users, items = (table.copy() for table in news()[1])
    one, other, rows = Server(place, events), Server(place, events), PROBE.assign(item_id=[9999, 3] * 20)
    changed = items[items["topic"] != items["topic"][3]][:2].assign(item_id=[9999, 3])
    users["age"] = 80 - users["age"]
    tables = [users, pd.concat([items[items["item_id"] != 3], changed])]
    expected = lowcross.load(place, join=tables).predict(rows)
    assert np.abs(one.scores(rows) - expected).max() > 0.01

    assert "rows[0]" in one.post("/users", 422, rows=[{"user_id": 1, "age": "old"}])["detail"]
    assert "'item_id' is missing" in one.post("/items", 422, rows=[{"topic": "sport"}])["detail"]
    assert one.post("/items", rows=records(changed))["rows"] == 2
    one.post("/users", rows=records(users))
    monkeypatch.setattr(store, "KEPT_SECONDS", -1)
    monkeypatch.setattr(follower, "SNAPSHOT_ROWS", 1)
    one.tick()
    other.tick()
    assert not one.feed.log.read(0)
    shutil.copy(
        place / "settings.json", place / "mine.json"
    )  # The folder has changed, so it is loaded again.
    one.tick()
    for server in (one, other, Server(place, events)):
        np.testing.assert_allclose(server.scores(rows), expected, atol=1e-5)


def test_rows_sent_for_two_tables_and_for_two_versions_outlive_a_restart(tmp_path):
    events, (_, items) = news()
    dated = items[["item_id", "words"]].assign(valid_from=pd.Timestamp("2020-01-01"))
    dated = pd.concat([dated, dated[:9].assign(words=77, valid_from=pd.Timestamp("2022-01-01"))])
    quick(events[:5000], join=[items[["item_id", "topic"]], dated], out=tmp_path / "model", **LIVE)
    server, rows = Server(tmp_path / "model"), PROBE.assign(item_id=9999)
    expected = server.scores(rows.assign(topic="sport", words=150))
    server.post("/items", 422, rows=[{"item_id": 5, "topic": "sport", "words": "many"}])
    for cells in (
        {"topic": "sport"},
        {"words": 150, "valid_from": "2021-01-01"},
        {"words": 1900, "valid_from": "2025-01-01"},
    ):
        server.post("/items", rows=[{"item_id": 9999} | cells])
    for running in (server, Server(tmp_path / "model")):
        np.testing.assert_allclose(running.scores(rows), expected, atol=1e-6)
