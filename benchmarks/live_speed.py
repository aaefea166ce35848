"""The speed of live features: the walk through a shuffled log, `/events`, and `/rank` by ids.

The log is the demo's news feed. `/rank` is set beside 500 whole rows of a model of Criteo's shape.
"""

import json
from http.client import HTTPConnection

import numpy as np
from harness import alternate, arguments, heading, in_scratch, row, seconds, served, spread
from logs import criteo_table
from lowcross.scoring.inputs import Inputs

import lowcross
from lowcross import synthetic
from lowcross.progress import Progress
from lowcross.tables.source import Source


def walks(model, rows, rounds):
    """Times the whole walk: reading, joining and hashing the keys, sorting, and the kernel."""
    heading("events", "thousand rows a second", "keys", "state (MB)")
    scorer = model._trained.scorer
    for count in (rows, 10 * rows):
        events = synthetic.news_feed(count // 5, end=1.72e9)[0]
        source, states = Inputs(scorer).joined(Source(events.take(np.random.permutation(count)))), []

        def walk(source=source, states=states):
            timeline, _ = scorer.live.replay(source, scorer.labels, 1.0, Progress())
            timeline.walk(Progress())
            states[:] = [timeline.state]

        speeds = [count / seconds(walk) / 1e3 for _ in range(rounds)]
        row(f"{count:,}", spread(speeds), f"{len(states[0]):,}", f"{states[0].nbytes / 1e6:.0f}")


def poster(port, route, content):
    """A function that gives the milliseconds of one request."""
    body = json.dumps(content, default=str).encode()

    def post(connection):
        connection.request("POST", route, body)
        response = connection.getresponse()
        assert response.status == 200 and response.read()

    def timed():
        connection = HTTPConnection("127.0.0.1", port)
        return 1e3 * seconds(lambda: post(connection), least=0.7)

    return timed


def main(folder):
    options = arguments(__doc__, rows=500_000, rounds=3)
    events, *tables = synthetic.news_feed(20_000)
    keys = {"time": "time", "user": "user_id", "item": "item_id", "drop": "position,like,seconds"}
    model = lowcross.train(events, label="click", join=tables, epochs=1, out=folder / "live", **keys)
    print(f"Keys: {', '.join(model._live.spec.key_columns)}")
    walks(model, options.rows, options.rounds)
    criteo = criteo_table(100_000)
    lowcross.train(criteo, label="label", epochs=1, out=folder / "criteo")
    batch = events.select(["time", "user_id", "item_id", "click"])[-1000:].to_pylist()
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
