"""Recorded requests, their outcomes, and the log as a table that trains the next model."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from serving.clients import LATER, Server
from support import LIVE, news, quick, records, rich_clicks

import lowcross
from lowcross import InputError
from lowcross.api.logs import write_events
from lowcross.eventlog import store

REQUESTS = [rows for _, rows in LATER.groupby("request_id", sort=False)]


def play(server, requests):
    for rows in requests:
        server.click(*server.record(rows))


def table_of(events, tmp_path):
    write_events(events, tmp_path / "table.parquet")
    return pd.read_parquet(tmp_path / "table.parquet")


def test_recorded_requests_and_their_clicks_give_the_scores_of_a_replay(place):
    start = LATER["time"][0]
    rows = LATER[:300].assign(time=start + pd.to_timedelta(np.arange(300) // 5 * 25, "s"))  # within the delay
    replayed, server = lowcross.load(place).predict(rows, replay=True), Server(place)
    for first in range(0, len(rows), 5):
        request = rows[first : first + 5]
        np.testing.assert_allclose(server.scores(request), replayed[first : first + 5], atol=1e-5)
        play(server, [request])
        if first == 150:
            server.feed.save_if_due(stopping=True)
            server = Server(place)


def test_the_table_has_each_shown_item_once_with_its_position_model_and_outcome(place, events, tmp_path):
    server = Server(place, events)
    shown = [server.record(rows) for rows in REQUESTS[:10]]
    for _ in range(2):
        server.send(LATER[50:100].assign(page="front"))
        for request, rows in shown:
            Server.click(server, request, rows)
    server.send(LATER[:50].drop(columns="request_id"))
    table, expected = table_of(events, tmp_path), pd.concat([*(rows for _, rows in shown), LATER[50:100]])
    columns = ["user_id", "item_id", "click"]
    assert table[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    assert (pd.to_datetime(table["time"]).to_numpy() == expected["time"].to_numpy()).all()
    assert table["position"][:50].tolist() == [1, 2, 3, 4, 5] * 10 and set(table["chance"][:50]) == {1}
    assert table["request"][:50:5].tolist() == [request for request, _ in shown]
    assert set(table["model"][:50]) == {server.health()["model"]} and set(table["page"][50:]) == {"front"}


def test_only_what_is_returned_is_recorded_and_it_has_no_label_before_the_delay(place, tmp_path):
    server, candidates = Server(place), [{"item_id": item} for item in range(6)]
    answer = server.post("/rank", context={"user_id": 1}, candidates=candidates, top_k=3, record=True)
    best, request = [item["index"] for item in answer["ranking"]], answer["request"]
    hidden = min(set(range(6)) - set(best))
    assert (
        "did not show"
        in server.post("/events", 422, rows=[{"request": request, "item_id": hidden, "click": 1}])["detail"]
    )
    assert (
        "no label" in server.post("/events", 422, rows=[{"request": request, "item_id": best[0]}])["detail"]
    )
    server.post("/events", rows=[{"request": request, "item_id": str(best[1]), "click": True}])
    table = table_of(place.with_name("model.events.sqlite"), tmp_path)
    assert table["item_id"].tolist() == best and table["click"].fillna(-1).tolist() == [-1, 1, -1]
    with pytest.raises(InputError, match="delay has passed"):
        lowcross.train(place.with_name("model.events.sqlite"), init=place)


def test_more_candidates_than_anybody_is_shown_are_not_recorded(place):
    server, candidates = Server(place), [{"item_id": item} for item in range(5000)]
    rank = partial(server.post, "/rank", context={"user_id": 1}, candidates=candidates, record=True)
    assert 'Set "top_k"' in rank(422)["detail"] and 'Set "top_k"' in rank(422, top_k=5000)["detail"]
    assert "Did you mean 'top_k'" in rank(422, candidates=candidates[:8], topk=2)["detail"]
    assert not server.feed.log.read(0)
    assert len(rank(top_k=300)["ranking"]) == 300 and len(server.feed.log.read(0)) == 1


def test_a_purchase_implies_its_click_and_positions_count_as_in_training(tmp_path):
    log = news(400, outcomes=True)[0]
    options = {"label": "click,like,seconds", "given": "like=click", "position": "position", "epochs": 1}
    quick(
        log[:1900].assign(position=log["position"] - log["position"].min()),
        out=tmp_path / "model",
        **LIVE | options,
    )
    server = Server(tmp_path / "model")
    request, rows = server.record(log[1900:1905])
    first, second = ({"request": request, "item_id": item} for item in rows["item_id"][:2].tolist())
    server.post("/events", rows=[first | {"like": 1}, second | {"click": 1, "seconds": 3.5}])
    server.post("/events", rows=[second | {"seconds": 9}, first | {"click": 0}])
    table = table_of(tmp_path / "model.events.sqlite", tmp_path)
    expected = [[0, 1, 1, 0], [1, 1, 0, 9], [2, 0, 0, 0], [3, 0, 0, 0], [4, 0, 0, 0]]
    assert table[["position", "click", "like", "seconds"]].to_numpy().tolist() == expected
    offline = lowcross.load(tmp_path / "model")
    offline.observe(table)
    probe = rows.assign(time=rows["time"] + pd.Timedelta(minutes=2))
    np.testing.assert_allclose(server.scores(probe), offline.predict(probe), atol=1e-5)


def test_each_training_learns_just_the_rows_that_are_new_to_it(place, run, monkeypatch):
    server, log = Server(place), "model.events.sqlite"
    server.send(news()[0][3000:3200])  # The first model learned these from its file.
    server.post("/items", rows=[{"item_id": 9999, "topic": "sport", "words": 123}])
    play(server, REQUESTS[:60])
    first = run("train", log, "--init", "model", "--out", "first", "--epochs", 1, "--json")
    rows = lowcross.load(place)._trained.provenance.rows
    assert lowcross.load("first")._trained.provenance.rows == rows + 300 and "no place for" not in first.err
    assert lowcross.load("first").onnx_inputs(LATER[:1].assign(item_id=9999))["words"].tolist() == [123]
    assert "has not learned" in run("train", log, "--init", "first", "--out", "second").err

    server.send(LATER[200:300].drop(columns="request_id"))
    server.send(LATER[300:700])
    measured = run("evaluate", "first", log, "--baseline", "model", "--json").json
    assert measured["rows"] == 400
    assert measured["logloss"] == pytest.approx(lowcross.load("first").evaluate(LATER[300:700])["logloss"])
    arms = run("evaluate", "model", log, "--by", "model", "--json").json["slices"]
    assert sorted(arm["rows"] for arm in arms) == [300, 400]

    monkeypatch.setattr(store, "KEPT_SECONDS", -1)
    server.feed.save_if_due(stopping=True)
    server.send(LATER[700:])
    second = run("train", log, "--init", "first", "--out", "second", "--epochs", 1)
    assert "trimmed" in second.err and lowcross.load("second")._trained.provenance.rows == rows + 600


def test_a_model_without_live_features_records_and_a_new_one_trains_from_its_log(tmp_path):
    frame = rich_clicks(300)[["user_id", "item", "price", "click"]]
    quick(frame, epochs=1, delay="0s", out=tmp_path / "model")
    server, log = Server(tmp_path / "model"), tmp_path / "model.events.sqlite"
    for start in range(0, 300, 10):
        rows = frame[start : start + 10].assign(slot=range(10))
        request = server.post("/rank", candidates=records(rows.drop(columns="click")), record=True)["request"]
        server.post(
            "/events", rows=records(rows.query("click == 1")[["slot", "click"]].assign(request=request))
        )
    table = table_of(log, tmp_path)
    assert sorted(zip(table["item"], table["click"], strict=True)) == sorted(
        zip(frame["item"], frame["click"], strict=True)
    )
    assert pd.to_datetime(table["time"]).is_monotonic_increasing
    assert set(quick(log, epochs=1, drop="slot").columns) == {"user_id", "item", "price"}
    lowcross.train(log, init=tmp_path / "model", epochs=1, out=tmp_path / "next")
    with pytest.raises(InputError, match="has not learned"):
        lowcross.train(log, init=tmp_path / "next")


def test_an_outcome_may_name_its_request_as_the_log_does(place, tmp_path):
    server = Server(place)
    request, shown = server.record(LATER[:5])
    server.post(
        "/events", rows=[{"request_id": request, "item_id": int(shown["item_id"].iloc[0]), "click": 1}]
    )
    assert write_events(server.feed.log.place, tmp_path / "events.csv")["rows"] == 5
    assert pd.read_csv(tmp_path / "events.csv")["click"].sum() == 1
