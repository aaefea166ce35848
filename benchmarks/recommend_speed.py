"""How long /recommend takes as the catalogue grows, and training as the log does.

    python benchmarks/recommend_speed.py [--items 100000,1000000] [--events 300000,3000000]

The time of a request is that of its handler, from the body to the answer, without the network.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import lowcross
from lowcross.serving.recommending import recommend
from lowcross.serving.watch import Watcher


def shop(events, items):
    """Half of the events are spread over the whole catalogue, and half go to a few popular items."""
    random = np.random.default_rng(0)
    users = random.integers(events // 20, size=events)
    popular = (random.zipf(1.3, events) + 100 * (users % 10)) % items
    log = {
        "time": 1_700_000_000 + np.sort(random.integers(90 * 86400, size=events)),
        "user_id": users,
        "item_id": np.where(random.random(events) < 0.5, popular, random.integers(items, size=events)),
    }
    table = {
        "item_id": np.arange(items),
        "category": np.char.add("c", (np.arange(items) // 100 % 50).astype(str)),
    }
    return pd.DataFrame(log), pd.DataFrame(table)


def milliseconds(served, users, **wishes):
    seconds = []
    for user in users.tolist():
        body, started = json.dumps({"context": {"user_id": user}, "top_k": 20, **wishes}), time.perf_counter()
        recommend(served, body.encode(), explore=0)
        seconds.append(time.perf_counter() - started)
    return f"{1000 * np.median(seconds):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", default="100000,1000000")
    parser.add_argument("--events", default="300000,3000000", help="for each of those catalogues")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    print(
        "| items | events | seconds to train | live state, MB | ms a request | with a cap | with a filter |"
    )
    print("| --- " * 7 + "|")
    for items, events in zip(
        *(map(int, x.split(",")) for x in (arguments.items, arguments.events)), strict=True
    ):
        with tempfile.TemporaryDirectory() as folder:
            (log, table), out, started = shop(events, items), Path(folder, "model"), time.perf_counter()
            names = {"time": "time", "user": "user_id", "item": "item_id"}
            lowcross.train(log, join=table, out=out, threads=arguments.threads, **names)
            seconds, served, users = (
                time.perf_counter() - started,
                Watcher(out).current,
                log["user_id"][-300:],
            )
            cells = [f"{items:,}", f"{events:,}", f"{seconds:.0f}", f"{served.live.state.nbytes / 1e6:.0f}"]
            cells += [milliseconds(served, users), milliseconds(served, users[:50], at_most={"category": 3})]
            cells.append(milliseconds(served, users[:50], where={"category": ["c7"]}))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
