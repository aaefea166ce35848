"""NDCG@10 from the whole catalogue on logs of positives, beside simple rules and implicit's ALS.

    python benchmarks/recommend.py DATA [--logs retail,tweetings] [--seeds 3] [--peer-python PYTHON]

Each log is a folder of train, valid, test and items.parquet, with the columns time, user_id and item_id.
A request is one user's rows of one moment. It sees the events at least 60 seconds older, test rows included.
The rules and ALS choose their settings on the validation rows. Nothing but the lists comes from lowcross.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

DELAY, TOP_K, DAY, REFITS = 60, 10, 86400, 12
GAINS = 1 / np.log2(2 + np.arange(TOP_K))


def ndcg(listed, taken):
    hits = [item in taken for item in listed]
    return GAINS[: len(hits)] @ hits / GAINS[: len(taken)].sum()


class Log:
    def __init__(self, folder):
        parts = ("train", "valid", "test")
        rows = pd.concat(pd.read_parquet(folder / f"{part}.parquet").assign(part=part) for part in parts)
        self.rows = rows.assign(
            seconds=(rows["time"] - rows["time"].min()).dt.total_seconds(),
            user=rows["user_id"].factorize()[0],
            item=rows["item_id"].factorize()[0],
        ).sort_values("seconds", kind="stable")
        self.seconds, self.users, self.items = (self.rows[x].to_numpy() for x in ("seconds", "user", "item"))
        self.size = self.items.max() + 1
        self.repeats = rows.drop_duplicates(["time", "user_id", "item_id"]).duplicated(["user_id", "item_id"])

    def measure(self, part, ranker):
        """`ranker(known, user, history)` scores every item, from the first `known` events."""
        requests = self.rows[self.rows["part"] == part].groupby(["seconds", "user"])["item"].agg(set)
        histories, done, gains, returns = defaultdict(list), 0, [], self.repeats.mean() >= 0.05
        for (moment, user), taken in requests.items():
            known = self.seconds.searchsorted(moment - DELAY, "right")
            for event in range(done, known):
                histories[self.users[event]].append(event)
            done, scores = known, ranker(known, user, np.array(histories[user], int)).copy()
            if not returns:
                scores[self.items[histories[user]]] = -np.inf
            best = np.argpartition(-scores, TOP_K)[:TOP_K]
            gains.append(ndcg(best[np.argsort(-scores[best])], taken))
        return float(np.mean(gains))


def popularity(log, days):
    counts, done = np.zeros(log.size), 0

    def scores(known, *_):
        nonlocal done
        weights = np.exp2((log.seconds[done:known] - log.seconds[-1]).clip(-1000 * days * DAY) / (days * DAY))
        np.add.at(counts, log.items[done:known], weights)
        done = known
        return counts / counts.max()

    return scores


def history(log, days):
    popular = popularity(log, 3)

    def scores(known, user, events):
        weights = np.exp2((log.seconds[events] - log.seconds[known - 1]) / (days * DAY))
        return np.bincount(log.items[events], weights, log.size) + 1e-9 * popular(known)

    return scores


def als(log, factors):
    """It is fitted anew twelve times over the test rows. A user without events gets what is popular."""
    from implicit.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    popular, model, fitted = popularity(log, 3), None, -np.inf
    every = (log.rows["part"] == "test").sum() / REFITS

    def counts(users, events, rows):
        matrix = csr_matrix((np.ones(len(users), np.float32), (users, log.items[events])), (rows, log.size))
        return matrix.log1p()

    def scores(known, user, events):
        nonlocal model, fitted
        if known - fitted > every:
            model, fitted = (
                AlternatingLeastSquares(factors, 0.1, alpha=10, iterations=10, random_state=0),
                known,
            )
            model.fit(counts(log.users[:known], slice(known), log.users.max() + 1), show_progress=False)
        if not len(events):
            return popular(known)
        return model.item_factors @ model.recalculate_user(0, counts(0 * events, events, 1))

    return scores


def tuned(log, ranker, settings):
    best = max(settings, key=lambda setting: log.measure("valid", ranker(log, setting)))
    return log.measure("test", ranker(log, best))


def of_lowcross(folder, seed, threads):
    import lowcross

    started = time.perf_counter()
    model = lowcross.train(
        folder / "train.parquet",
        valid=folder / "valid.parquet",
        join=folder / "items.parquet",
        time="time",
        user="user_id",
        item="item_id",
        seed=seed,
        threads=threads,
    )
    seconds, request = time.perf_counter() - started, ["time", "user_id"]
    taken = pd.read_parquet(folder / "test.parquet").groupby(request)["item_id"].agg(set)
    lists = pd.DataFrame(model.recommend(folder / "test.parquet", top_k=TOP_K, replay=True))
    lists = lists.groupby(request)["item_id"].agg(list).reindex(taken.index)
    return np.mean(list(map(ndcg, lists, taken))), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", default="retail,tweetings")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--peer-python", help="an interpreter that has implicit, pandas and pyarrow")
    parser.add_argument("--only-als", action="store_true", help="print its figure for each log, as JSON")
    arguments = parser.parse_args()
    if arguments.only_als:
        print(json.dumps([tuned(Log(arguments.data / x), als, (16, 64)) for x in arguments.logs.split(",")]))
        return
    print("| log | popularity | own history | ALS | lowcross | each seed | seconds to train |")
    print("| --- " * 7 + "|")
    for name in arguments.logs.split(","):
        log, peer = Log(arguments.data / name), "-"
        if arguments.peer_python:
            command = [arguments.peer_python, sys.argv[0], arguments.data, "--logs", name, "--only-als"]
            peer = f"{json.loads(subprocess.check_output(command))[0]:.3f}"
        runs = [
            of_lowcross(arguments.data / name, seed, arguments.threads) for seed in range(arguments.seeds)
        ]
        gains, seconds = np.array(runs).T
        repeating = f"{tuned(log, history, (10, 30, 100, 300)):.3f}" if log.repeats.any() else "-"
        cells = [
            name,
            f"{tuned(log, popularity, (0.3, 1, 3, 10)):.3f}",
            repeating,
            peer,
            f"{gains.mean():.3f}",
        ]
        cells += [", ".join(f"{gain:.4f}" for gain in gains), f"{seconds.mean():.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
