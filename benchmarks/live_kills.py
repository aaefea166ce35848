"""Kills a server that is taking events, and checks that each acknowledged event counts exactly once.

Four senders repeat each batch, with its id, until it is acknowledged. Afterwards the server's state is
rebuilt from its log and compared with what was sent. Given `redis-server`, it then times two replicas.
"""

import random
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from types import SimpleNamespace

from harness import Client, arguments, in_scratch, served, spread

import lowcross
from lowcross import synthetic
from lowcross.serving.watch import Watcher

ROWS = 200  # in a batch


def post(port, route, content):
    return Client(port).call(route, content)


def batch(name):
    return {"id": name, "rows": [{"user_id": name, "item_id": 1, "click": 1}] * ROWS}


def send(sender, shared):
    """The names of the acknowledged batches, and how many of them had been stored by an earlier try."""
    names, duplicates = [], 0
    while shared.running:
        names.append(f"sender {sender}, batch {len(names)}")
        while True:
            with suppress(OSError, HTTPException):
                duplicates += post(shared.port, "/events", batch(names[-1]))["duplicate"]
                break
            time.sleep(0.02)
    return names, duplicates


def kills(place, count):
    shared = SimpleNamespace(running=True, port=None)
    with ThreadPoolExecutor(4) as pool:
        for kill in range(count + 1):
            with served(place) as (server, shared.port):
                if not kill:
                    senders = [pool.submit(send, sender, shared) for sender in range(4)]
                time.sleep(random.uniform(0.4, 1))
                if kill < count:
                    server.kill()
                    continue
                shared.running = False
                names, duplicates = zip(*(sender.result() for sender in senders), strict=True)
    rows = [{"time": None, "user_id": name, "item_id": 1} for sent in names for name in sent]
    model = lowcross.Model(*Watcher(place).current[:2])
    counts = model.onnx_inputs(rows)["live(user_id)"][:, model._live.spec.statistics.index("count_ever")]
    print(
        f"{count} kills, {len(rows) * ROWS:,} events acknowledged, {sum(duplicates)} batches sent twice."
        f" Batches lost: {(counts < ROWS - 0.5).sum()}. Counted twice: {(counts > ROWS + 0.5).sum()}."
    )


def replicas(place):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", place.parent]
    command += ["--appendonly", "yes", "--appendfsync", "always"]
    words, waits = (place, "--events", f"redis://127.0.0.1:{port}"), []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
        try:
            with served(*words) as (_, one), served(*words) as (_, other):
                for number in range(30):
                    time.sleep(random.random() / 10)
                    post(one, "/events", batch(str(number)))
                    started, probe = (
                        time.perf_counter(),
                        {"rows": [{"time": "2100-01-01T00:00:00Z", "user_id": str(number), "item_id": 1}]},
                    )
                    expected = post(one, "/predict", probe)
                    while post(other, "/predict", probe) != expected:
                        pass
                    waits.append(1e3 * (time.perf_counter() - started))
        finally:
            redis.kill()
    print(f"Two replicas on one Redis agree after {spread(waits)} ms.")


def main(folder):
    options, place = arguments(__doc__, kills=20), folder / "model"
    events = synthetic.news_feed(2000)[0].select(["time", "user_id", "item_id", "click"])
    lowcross.train(events, label="click", time="time", user="user_id", item="item_id", epochs=2, out=place)
    kills(place, options.kills)
    if shutil.which("redis-server"):
        replicas(place)


if __name__ == "__main__":
    in_scratch(main)
