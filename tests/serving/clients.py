"""Servers that a test moves step by step, and a Redis that it can kill."""

import shutil
import socket
import subprocess
import time

import numpy as np
import pytest
import redis
from fastapi.testclient import TestClient
from formats.servers import DURABLE
from support import news, records

import lowcross
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

LATER = news()[0][5000:].reset_index(drop=True)  # the rows that follow those of `live_folder`
PROBE = LATER[::25].assign(time=LATER["time"].max() + np.timedelta64(2, "m"), request_id=-1)[:40]
PROBE = PROBE.assign(request_id=-1 - np.arange(len(PROBE)), user_id=np.arange(len(PROBE)))
needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


class Server:
    """It has no threads, so dropping it is like a kill."""

    def __init__(self, folder, events=None, **options):
        self.watcher = Watcher(folder, events=events, **options)
        self.feed = self.watcher.feed
        self.client = TestClient(create_app(self.watcher, "token"), headers={"Authorization": "Bearer token"})

    def post(self, route, status=200, **body):
        answer = self.client.post(route, json=body)
        assert answer.status_code == status, answer.text
        return answer.json()

    def send(self, rows, status=200, **body):
        return self.post("/events", status, rows=records(rows), **body)

    def record(self, rows):
        """Show one request's rows. Returns its id, and those rows in the order of the ranking."""
        context, candidates = records(rows[["time", "user_id"]])[0], records(rows[["item_id"]])
        answer = self.post("/rank", context=context, candidates=candidates, record=True)
        return answer["request"], rows.iloc[[item["index"] for item in answer["ranking"]]]

    def click(self, request, rows):
        """Send only the clicks among a recorded request's rows."""
        items = rows.loc[rows["click"] == 1, "item_id"].tolist()
        return self.post(
            "/events", rows=[{"request": request, "item_id": item, "click": 1} for item in items]
        )

    def tick(self):
        """What its threads would do within a second."""
        self.watcher.check()
        self.feed.poll()
        self.feed.save_if_due()

    def scores(self, rows=PROBE):
        return self.post("/predict", rows=records(rows.drop(columns="click")))["probabilities"]

    def health(self):
        return self.client.get("/health").json()


def scores_after(folder, *logs):
    """The probe's scores once a model has observed each of these logs."""
    model = lowcross.load(folder)
    for rows in logs:
        model.observe(rows)
    return model.predict(PROBE)


def assert_scores(server, expected):
    np.testing.assert_allclose(server.scores(), expected, atol=1e-5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Redis:
    """A server that keeps its port and its files through a kill."""

    def __init__(self, folder, flags=DURABLE):
        folder.mkdir()
        self.folder, self.flags, self.port = folder, flags, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2)

    def __enter__(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder]
        self.process = subprocess.Popen([*command, *self.flags.split()], stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self.process.stdout)
        return self

    def __exit__(self, *_):
        self.client.close()
        with self.process:
            self.process.kill()
