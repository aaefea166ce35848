import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from support import news, records

import lowcross
from lowcross.serving import event_log, feed
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

LATER = news()[0][5000:].reset_index(drop=True)
BATCH = {"id": "first", "rows": records(LATER[:500])}
PROBE = LATER[510:560].drop(columns="click")


@pytest.fixture
def place(live_folder, tmp_path):
    return shutil.copytree(live_folder, tmp_path / "model")


@pytest.fixture(scope="module")
def expected(live_folder):
    """The probe's scores before the batch, and after it."""
    model = lowcross.load(live_folder)
    before = model.predict(PROBE)
    model.observe(LATER[:500])
    assert np.abs(model.predict(PROBE) - before).max() > 0.01
    return before, model.predict(PROBE)


def serving(place, events=None, token=None, host="127.0.0.1"):
    return TestClient(create_app(Watcher(place, events=events), token), client=(host, 1))


def scores(client):
    return client.post("/predict", json={"rows": records(PROBE)}).json()["probabilities"]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_events_and_then_rank_agree_with_a_replay(place):
    replayed, sent = lowcross.load(place).predict(LATER, replay=True), 0
    with serving(place) as client:
        for start in range(50, len(LATER), 150):
            known = int((LATER["time"] <= LATER["time"][start] - pd.Timedelta(seconds=60)).sum())
            answer = client.post("/events", json={"rows": records(LATER[sent:known])})
            assert answer.json()["rows"] == known - sent
            request, sent = LATER[start : start + 5], known
            body = {
                "context": records(request[["time", "user_id"]])[0],
                "candidates": records(request[["item_id"]]),
            }
            ranking = client.post("/rank", json=body | {"top_k": 3}).json()["ranking"]
            best = np.argsort(-replayed[start : start + 5])[:3]
            assert [item["index"] for item in ranking] == best.tolist()
            np.testing.assert_allclose(
                [item["probability"] for item in ranking], replayed[start + best], atol=1e-5
            )


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_batch_counts_once_through_retries_and_restarts(place, expected, snapshots, monkeypatch):
    monkeypatch.setattr(feed, "SNAPSHOT_ROWS", 1 if snapshots else 10**6)
    monkeypatch.setattr(event_log, "KEPT_SECONDS", 0 if snapshots else 1000)
    watcher = Watcher(place)
    assert not watcher.feed.post(json.dumps(BATCH).encode()).content["duplicate"]
    watcher.feed.poll()
    assert len(watcher.feed.log.read(0)) == (not snapshots)
    with serving(place) as client:
        if not snapshots:
            assert client.post("/events", json=BATCH).json()["duplicate"]
        np.testing.assert_allclose(scores(client), expected[1], atol=1e-6)


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_model_that_is_swapped_in_takes_just_the_events_that_it_lacks(
    place, expected, trimmed, monkeypatch
):
    monkeypatch.setattr(feed, "SNAPSHOT_ROWS", 1 if trimmed else 10**6)
    monkeypatch.setattr(event_log, "KEPT_SECONDS", 0)
    watcher, successor = Watcher(place), lowcross.load(place)
    with TestClient(create_app(watcher), client=("127.0.0.1", 1)) as client:
        first = client.post("/events", json=BATCH).json()["model"]
        eventually(lambda: len(watcher.feed.log.read(0)) == (not trimmed))
        successor.observe(LATER[100:300])
        successor.save(place, overwrite=True)
        eventually(lambda: watcher.current.id != first)
        np.testing.assert_allclose(scores(client), expected[1], atol=1e-6)


def test_a_model_can_return_after_the_log_has_dropped_the_batches_of_its_snapshot(
    place, live_folder, expected, monkeypatch
):
    monkeypatch.setattr(feed, "SNAPSHOT_ROWS", 1)
    monkeypatch.setattr(event_log, "KEPT_SECONDS", 0)
    first, other = Watcher(place), lowcross.load(place)
    first.feed.post(json.dumps(BATCH).encode())
    first.feed.poll()
    other.observe(LATER[:10])
    other.save(place, overwrite=True)
    restarted = Watcher(place)
    shutil.rmtree(place)
    shutil.copytree(live_folder, place)
    swap = threading.Thread(target=restarted.check, daemon=True)
    swap.start()
    eventually(lambda: not swap.is_alive())
    assert restarted.current.id == first.current.id
    np.testing.assert_allclose(scores(TestClient(create_app(restarted))), expected[1], atol=1e-6)


def test_an_unexpected_error_does_not_stop_the_server_from_following_the_log(place, expected, monkeypatch):
    failed = threading.Event()

    def fail(follower, log):
        failed.set()
        raise MemoryError

    monkeypatch.setattr(feed.Follower, "save_if_due", fail)
    with serving(place) as client:
        eventually(failed.is_set)
        Watcher(place).feed.post(json.dumps(BATCH).encode())
        eventually(lambda: np.allclose(scores(client), expected[1], atol=1e-6))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"click": "maybe"}, "column 'click'"),
        ({"click": None}, "has no label"),
        ({"time": "2190-01-01T00:00:00Z"}, "lies in the future"),
        ({"time": "soon"}, "is not a time"),
        ({"item_id": [1, 2]}, "column 'item_id'"),
    ],
)
def test_a_bad_batch_is_refused_whole(place, expected, cells, message):
    with serving(place) as client:
        answer = client.post("/events", json=BATCH | {"rows": [*BATCH["rows"], BATCH["rows"][0] | cells]})
        assert answer.status_code == 422 and "rows[500]" in answer.text and message in answer.text
        np.testing.assert_allclose(scores(client), expected[0], atol=1e-6)
        assert not client.post("/events", json=BATCH).json()["duplicate"]


def test_events_need_the_token_or_else_loopback(place):
    with serving(place, host="192.0.2.7") as client:
        assert client.post("/events", json=BATCH).status_code == 403
        assert client.post("/predict", json={"rows": records(PROBE)}).status_code == 200
    with serving(place) as client:
        assert client.post("/events", json=BATCH, headers={"x-forwarded-for": "192.0.2.7"}).status_code == 403
    with serving(place, token="sesame", host="192.0.2.7") as client:
        for header, status in (("", 401), ("Bearer open", 401), ("Bearer sesame", 200)):
            assert client.post("/events", json=BATCH, headers={"authorization": header}).status_code == status


def test_rows_without_a_time_happen_now_and_the_metrics_tell_of_age_and_unknown_ids(place):
    body = {"context": {"user_id": 1}, "candidates": [{"item_id": "liked"}, {"item_id": "ignored"}]}
    rows = [
        {"user_id": u, "item_id": item, "click": int(item == "liked")}
        for u in range(40)
        for item in ("liked", "ignored")
    ]

    def metric(name):
        return float(client.get("/metrics").text.split(f"\nlowcross_{name} ")[1].split()[0])

    with serving(place) as client:
        client.post("/rank", json=body)
        assert client.get("/health").json()["stale"] and metric("newest_event_age_seconds") > 1e6
        client.post("/events", json={"rows": rows})
        liked, ignored = client.post("/rank", json=body).json()["ranking"]
        assert liked["index"] == 0 and liked["probability"] > 1.5 * ignored["probability"]
        assert not client.get("/health").json()["stale"] and metric("newest_event_age_seconds") < 100
        assert (
            metric('unknown_keys_total{column="item_id"}')
            == metric('unknown_ids_total{column="item_id"}')
            == 4
        )


def test_a_model_without_live_features_takes_no_events_and_makes_no_log(folder):
    with serving(folder) as client:
        assert "no live features" in client.post("/events", json=BATCH).text
    assert [path.name for path in folder.parent.iterdir()] == ["model"]


@contextmanager
def redis_server(folder, port):
    flags = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always".split()
    flags += ["--dir", folder]
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_replicas_agree_through_redis_and_outlive_it(place, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "SNAPSHOT_ROWS", 200)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, halves = f"redis://127.0.0.1:{port}/0", [{"id": n, "rows": BATCH["rows"][n::2]} for n in (0, 1)]
    with serving(place, url) as one, serving(place, url) as other:
        with redis_server(tmp_path, port):
            assert one.post("/events", json=halves[0]).status_code == 200
            assert other.post("/events", json=halves[0]).json()["duplicate"]
        assert other.post("/events", json=halves[1]).status_code == 503
        assert scores(one) == scores(other) and other.get("/health").json()["event_log"] != "ok"
        with redis_server(tmp_path, port):
            eventually(lambda: other.post("/events", json=halves[1]).status_code == 200)
            eventually(lambda: scores(one) == scores(other))
            with serving(place, url) as newcomer:
                for client in (one, newcomer):
                    np.testing.assert_allclose(scores(client), expected[1], atol=1e-6)
