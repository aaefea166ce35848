"""The server: latency and throughput, then a minute of 32 connections with a swap and malformed requests.

MODEL is a model folder, and SET its data set. The clients share the server's cores.
"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from harness import arguments, heading, in_scratch, resident, row, served
from peer_trees import read_set

import lowcross

MALFORMED = [b"{", b"[]", b'{"rows": [{}]}', b'{"rows": [1]}', b"\xff\xfe"]


def client(port, bodies, duration):
    """Post bodies on one connection. Returns each one's index, seconds, status and answer."""
    connection, end, found = HTTPConnection("127.0.0.1", port), time.perf_counter() + duration, []
    while (started := time.perf_counter()) < end:
        index = random.randrange(len(bodies))
        connection.request("POST", "/predict", bodies[index])
        response = connection.getresponse()
        answer = response.read()
        found.append((index, time.perf_counter() - started, response.status, answer))
    return found


def latency(port, bodies, pool):
    def together(body, duration):
        return sum(map(len, pool.map(lambda _: client(port, [body], duration), range(8)))) / duration

    together(bodies[500], 10)  # The server starts its workers under this load.
    heading("rows a request", "p50 (ms)", "p99 (ms)", "requests a second", "with 8 connections")
    for count, body in bodies.items():
        times = np.array([taken for _, taken, _, _ in client(port, [body], 8)])
        p50, p99 = 1e3 * np.quantile(times, [0.5, 0.99])
        row(count, f"{p50:.1f}", f"{p99:.1f}", f"{1 / times.mean():,.0f}", f"{together(body, 5):,.0f}")


def storm(server, port, bodies, pool, models, place):
    expected = [[model.predict(json.loads(body)["rows"]) for body in bodies] for model in models]
    first_id = json.loads(client(port, bodies, 0.01)[0][3])["model"]
    clients, memory = [pool.submit(client, port, bodies + MALFORMED, 60) for _ in range(32)], []
    for step in range(6):
        time.sleep(9.5)
        memory.append(f"{resident(server.pid)[1] / 1e6:.0f}")
        if step == 1:
            models[1].save(place, overwrite=True)
    outcomes = Counter()
    for index, _, status, text in (entry for future in clients for entry in future.result()):
        answer = json.loads(text)
        swapped = answer["model"] != first_id
        if index < len(bodies):
            assert status == 200 and np.allclose(answer["probabilities"], expected[swapped][index], atol=1e-6)
        else:
            assert 400 <= status < 500
        outcomes["refused" if status != 200 else "right, new model" if swapped else "right, old model"] += 1
    print(f"\nAnswers: {dict(outcomes)}.")
    print(f"The main process's memory every 10 s, with the swap at 20: {', '.join(memory)} MB.")


def main(folder):
    options, place = arguments(__doc__, set=Path, model=Path), folder / "model"
    train, valid, test = read_set(options.set)
    models = [lowcross.load(options.model), lowcross.train(train, valid=valid, label="label", epochs=1)]
    models[0].save(place)
    bodies = {count: f'{{"rows": {test[:count].to_json(orient="records")}}}'.encode() for count in (1, 500)}
    with served(place) as (server, port), ThreadPoolExecutor(32) as pool:
        latency(port, bodies, pool)
        storm(server, port, list(bodies.values()), pool, models, place)


if __name__ == "__main__":
    in_scratch(main)
