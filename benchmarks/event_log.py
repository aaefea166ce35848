"""What a large event log costs a server: its start, a swap, `/rank` during snapshots, and `/events`.

Each stored batch holds one event of the demo's news feed. The last of them lie after the snapshot, as many
as a kill can leave there. The snapshots fail because the server may not write a file of over 1 MB.
"""

import json
import resource
import shutil
import socket
import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from multiprocessing import get_context

import numpy as np
from harness import (
    TOKEN,
    Client,
    alternate,
    arguments,
    heading,
    in_scratch,
    ratio,
    row,
    seconds,
    served,
    spread,
)

import lowcross
from lowcross import synthetic
from lowcross.api.folders import swap
from lowcross.eventlog.entries import EVENTS, Entry
from lowcross.eventlog.store import position_at
from lowcross.network.cpu import CpuBackend
from lowcross.serving import feed, follower, server
from lowcross.serving.intake import take_events
from lowcross.serving.watch import Watcher

END = 1_710_000_000  # of the training log
WEEK = 7 * 86400


def events(count, week):
    """Rows as a sender gives them, of a week after the training log."""
    rows = synthetic.news_feed(count // 5 + 1, seed=week, end=END + week * WEEK)[0][:count]
    rows = rows.select(["time", "request_id", "user_id", "item_id", "click"])
    for part in rows.to_batches(1000):
        yield json.loads(json.dumps(part.to_pylist(), default=str))


def store(place, count, week):
    """Store batches of one event as the server would, but in one transaction."""
    watcher, now = Watcher(place), time.time()
    with closing(sqlite3.connect(watcher.feed.log.path)) as sql, sql:
        position = position_at(now)
        for rows in events(count, week):
            whole = take_events(rows, watcher.current, watcher.feed.log, now).entry
            for index, event in enumerate(whole.rows):
                at = slice(index, index + 1)
                entry = Entry(EVENTS, now, [event], whole.names[at], whole.times[at], whole.negatives)
                position += 1
                sql.execute("INSERT INTO batches VALUES (?, NULL, ?, ?)", (position, now, entry.encode()))


def start(place):
    started = time.perf_counter()
    with served(place) as (process, port):
        Client(port).call("/health")
        process.kill()  # before it stores a snapshot
        return time.perf_counter() - started


def starts_and_swaps(small, large, candidate, rounds):
    heading("seconds", "no stored batch", "with them", "ratio")
    times = alternate({place: lambda place=place: start(place) for place in (small, large)}, rounds)
    row("start", *(spread(values, ".2f") for values in times.values()), ratio(times[large], times[small]))

    def swapper(place):
        watcher, previous = Watcher(place), place.with_suffix(".previous")

        def timed():
            swap(previous if previous.exists() else candidate, place)
            return seconds(watcher.check)

        return timed

    times = alternate({place: swapper(place) for place in (small, large)}, rounds)
    row("swap", *(spread(values, ".3f") for values in times.values()), ratio(times[large], times[small]))


def run_server(place, port, snapshots):
    """With `snapshots`, one is always due."""
    follower.SNAPSHOT_ROWS, feed._RESTS = 0 if snapshots else np.inf, 0
    if snapshots == "fail":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    server.serve(place, "127.0.0.1", port, CpuBackend(), TOKEN)


@contextmanager
def client_of(place, snapshots):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = get_context("spawn").Process(target=run_server, args=(place, port, snapshots))
    process.start()
    try:
        while process.is_alive():
            with suppress(ConnectionError):
                (client := Client(port)).call("/health")
                break
            time.sleep(0.1)
        yield client
    finally:
        process.kill()
        process.join()


def latencies(place, duration):
    heading("snapshots", "median of /rank with 500 ids (ms)", "p99", "p99 over that without", "/health")
    body = {"context": {"user_id": 7}, "candidates": [{"item_id": index % 280} for index in range(500)]}
    usual = None
    for snapshots in (None, "are written", "fail"):
        with client_of(place, snapshots) as client:
            times = [seconds(lambda: client.call("/rank", body))]
            while sum(times[1:]) < duration:
                times.append(seconds(lambda: client.call("/rank", body)))
            median, slow = 1e3 * np.quantile(times[1:], [0.5, 0.99])
            usual, status = usual or slow, client.call("/health")["status"]
            row(snapshots or "none", f"{median:.1f}", f"{slow:.1f}", f"{slow / usual:.2f}×", status)


def throughput(place, count):
    bodies = [json.dumps({"rows": rows}).encode() for rows in events(count, week=3)]
    with served(place) as (_, port):
        client = Client(port)
        taken = seconds(lambda: [client.call("/events", body) for body in bodies])
    print(f"\n/events takes {count / taken:,.0f} rows a second, in batches of 1,000.")


def main(folder):
    options = arguments(__doc__, batches=1_000_000, rows=500_000, rounds=3, duration=20.0)
    log, *tables = synthetic.news_feed(8000, end=END)
    keys = {"time": "time", "user": "user_id", "item": "item_id", "drop": "position,like,seconds"}
    small, large, candidate = folder / "small", folder / "large", folder / "candidate"
    lowcross.train(log[:35_000], label="click", join=tables, epochs=1, out=small, **keys)
    lowcross.train(log[35_000:], init=small, epochs=1, out=candidate)
    shutil.copytree(small, large)

    tail = min(follower.SNAPSHOT_ROWS // (1 + follower.ENTRY_ROWS) - 1, options.batches // 2)
    store(large, options.batches - tail, week=1)
    started, watcher = time.perf_counter(), Watcher(large)
    print(
        f"Without a snapshot, {options.batches - tail:,} batches take {time.perf_counter() - started:.1f} s."
    )
    watcher.feed.save_if_due(stopping=True)
    del watcher
    store(large, tail, week=2)
    starts_and_swaps(small, large, candidate, options.rounds)
    latencies(large, options.duration)
    throughput(large, options.rows)


if __name__ == "__main__":
    in_scratch(main)
