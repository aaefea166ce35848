"""The speed of live features: the walk through a shuffled log, `/events`, and `/rank` by ids.

The log is the demo's news feed. `/rank` is set beside 500 whole rows of a model of Criteo's shape.
"""

import json
from itertools import count

import numpy as np
from harness import Client, alternate, arguments, heading, in_scratch, row, seconds, served, spread
from logs import criteo_table

import lowcross
from lowcross import synthetic
from lowcross.live.memory import LiveMemory
from lowcross.live.state import LiveState
from lowcross.pipeline.events import replay
from lowcross.progress import Progress
from lowcross.tables.source import Source


def walks(model, rows, rounds):
    """Times the whole walk: reading, joining and hashing the keys, sorting, and the kernel."""
    heading("events", "thousand rows a second")
    trained, empty = model._trained, LiveMemory(LiveState(model._live.spec), None)
    for size in (rows, 10 * rows):
        source = Source(synthetic.news_feed(size // 5, end=1.72e9)[0].take(np.random.permutation(size)))

        def walk(source=source):
            replay(trained.pipeline, trained.labels, empty, source, Progress())

        row(f"{size:,}", spread([size / seconds(walk) / 1e3 for _ in range(rounds)]))


def poster(port, route, content):
    """A function that gives the milliseconds of one request. Each has new ids in the place of NUMBER."""
    body, numbers = json.dumps(content, default=str).encode(), count()

    def timed():
        client = Client(port)
        return 1e3 * seconds(
            lambda: client.call(route, body.replace(b"NUMBER", b"%d" % next(numbers))), least=0.7
        )

    return timed


def main(folder):
    options = arguments(__doc__, rows=500_000, rounds=3, criteo=100_000)
    events, *tables = synthetic.news_feed(20_000)
    keys = {"time": "time", "user": "user_id", "item": "item_id", "drop": "position,like,seconds"}
    model = lowcross.train(events, label="click", join=tables, epochs=1, out=folder / "live", **keys)
    print(f"Keys: {', '.join(model._live.spec.key_columns)}")
    walks(model, options.rows, options.rounds)
    criteo = criteo_table(options.criteo)
    lowcross.train(criteo, label="label", epochs=1, out=folder / "criteo")
    batch = events.select(["time", "user_id", "item_id", "click"])[-1000:].to_pylist()
    batch = [event | {"request_id": f"NUMBER-{index}"} for index, event in enumerate(batch)]
    by_id = {"context": {"user_id": 7}, "candidates": [{"item_id": index % 280} for index in range(500)]}
    with served(folder / "live") as (_, live), served(folder / "criteo") as (_, plain):
        contenders = {
            "/events, 1,000 rows": poster(live, "/events", {"rows": batch}),
            "/rank, 500 ids": poster(live, "/rank", by_id),
            "/predict, 500 whole rows": poster(plain, "/predict", {"rows": criteo[:500].to_pylist()}),
        }
        heading("request", "ms")
        for name, times in alternate(contenders, 5).items():
            row(name, spread(times, ".1f"))


if __name__ == "__main__":
    in_scratch(main)
