"""Slow and stalled clients, against a real server on a thread of this process."""

import http.client
import json
import select
import socket
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress

import pytest
from support import rich_clicks

from lowcross.serving import answers, bodies, connections, server
from lowcross.serving.watch import Watcher

ROW = json.loads(rich_clicks(1).to_json(orient="records"))[0]
BODY = json.dumps({"rows": [ROW]}).encode()
PATIENCE = 30  # seconds after which a test gives up


def head(size):
    return b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % size


def eventually(condition):
    for _ in range(100 * PATIENCE):
        if condition():
            return True
        time.sleep(0.01)
    return False


def status(client):
    with closing(http.client.HTTPResponse(client)) as answer:
        answer.begin()
        answer.read()
        return answer.status


def is_cut(client):
    with suppress(ConnectionError):
        return client.recv(1) == b""
    return True


class Running:
    def __init__(self, folder, stack):
        self.stack, self.listener = stack, stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.address = self.listener.getsockname()
        self.server = server.http_server(server.create_app(Watcher(folder)))
        self.thread = threading.Thread(target=self.server.run, args=([self.listener],), daemon=True)
        self.thread.start()
        assert eventually(lambda: self.server.started)
        self.connections = self.server.server_state.connections

    def send(self, data):
        client = self.stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(PATIENCE)
        client.connect(self.address)
        client.sendall(data)
        return client

    def post(self, body=BODY):
        return self.send(head(len(body)) + body)

    def stop(self):
        self.server.should_exit = True  # as its handler of SIGTERM does
        self.thread.join(PATIENCE)
        return not self.thread.is_alive()


@pytest.fixture
def held(monkeypatch):
    """The server's bodies in hand."""
    held = bodies.Bodies()
    monkeypatch.setattr(server, "Bodies", lambda: held)
    return held


@pytest.fixture
def running(folder, held, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 10 * PATIENCE)
    with ExitStack() as stack:
        running = Running(folder, stack)
        monkeypatch.setattr(connections, "GRACE_SECONDS", 0.1)
        yield running
        assert running.stop()


@pytest.fixture
def gate(monkeypatch):
    """Holds up scoring until it is set, and lists the bodies that got that far."""
    gate, predict = threading.Event(), answers.predict
    gate.reached = []

    def waiting(served, body):
        gate.reached.append(body)
        assert gate.wait(PATIENCE)
        return predict(served, body)

    monkeypatch.setattr(answers, "predict", waiting)
    return gate


def test_clients_that_stall_or_drip_are_timed_out(running, held, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0.5)
    silent, half_head, half_body = map(running.send, (b"", head(9)[:20], head(9) + b"{"))
    dripping = running.send(head(10**6))
    for _ in range(20 * PATIENCE):
        if select.select([dripping], [], [], 0.05)[0]:
            break
        dripping.sendall(b" ")
    else:
        pytest.fail("a dripping body was never timed out")
    assert status(half_body) == 408 and all(map(is_cut, (silent, half_head, half_body)))
    assert eventually(lambda: (held.count, held.size, len(running.connections)) == (0, 0, 0))


def test_an_idle_connection_outlasts_a_load_balancers_but_its_next_request_may_not_stall(
    running, monkeypatch
):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0.5)
    assert running.server.config.timeout_keep_alive > 60
    client = running.post()
    assert status(client) == 200
    assert not select.select([client], [], [], 1.2)[0]
    client.sendall(head(len(BODY)) + BODY)
    assert status(client) == 200
    client.sendall(head(9)[:20])
    assert is_cut(client)


@pytest.mark.parametrize("count", [1, 3])
def test_a_client_that_never_reads_its_answers_is_cut_off(running, count, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_SECONDS", 0.5)
    body = json.dumps({"context": ROW, "candidates": [{}] * 3000}).encode()
    client = running.send((head(len(body)).replace(b"predict", b"rank") + body) * count)
    assert client.recv(12) == b"HTTP/1.1 200"
    assert eventually(lambda: not running.connections)


def test_forty_stalled_bodies_take_bounded_memory_and_shut_nobody_out(running, held, monkeypatch):
    monkeypatch.setattr(bodies, "MEMORY_BYTES", 1 << 20)
    half = b" " * (1 << 20)
    assert status(running.post()) == 200
    tracemalloc.start()
    try:
        for _ in range(40):
            running.send(head(2 * len(half)) + half)
        assert eventually(lambda: held.size == 40 * len(half))
        assert tracemalloc.get_traced_memory()[0] < 20 * len(half)
    finally:
        tracemalloc.stop()
    assert status(running.post(half + BODY)) == 200
    monkeypatch.setattr(bodies, "ROOM_BYTES", 40 * len(half))
    assert (status(running.post(half + BODY)), status(running.post())) == (503, 200)


def test_the_longest_stalled_connection_gives_way_to_a_new_one(running, held, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    first, second = running.send(head(9)), running.send(b"")
    assert eventually(lambda: len(running.connections) == 2)
    assert status(running.send(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")) == 200 and is_cut(first)
    second.sendall(head(len(BODY)) + BODY)
    assert status(second) == 200


def test_health_answers_during_scoring_and_an_abandoned_request_is_not_scored(running, held, gate):
    slow = running.post()
    assert eventually(lambda: gate.reached)
    abandoned = running.post(BODY + b" ")
    assert eventually(lambda: held.count == 2)
    abandoned.close()
    assert eventually(lambda: len(running.connections) == 1)
    assert status(running.send(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")) == 200
    gate.set()
    assert status(slow) == 200 and eventually(lambda: held.count == 0) and gate.reached == [BODY]


def test_a_stop_finishes_the_request_in_hand_and_cuts_stalled_clients(running, held, gate, monkeypatch):
    monkeypatch.setattr(connections, "GRACE_SECONDS", 1.5)
    good, stalled = running.post(), running.send(head(9) + b"{")
    assert eventually(lambda: gate.reached and held.count == 2)
    running.server.should_exit = True
    assert eventually(lambda: running.listener.fileno() == -1)
    gate.set()
    assert status(good) == 200 and is_cut(stalled) and running.stop()
