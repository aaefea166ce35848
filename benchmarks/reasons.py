"""The error of contributions against exact Shapley values, and their speed, on real tables.

Up to ten players, every coalition is scored with every background row. With more, the reference takes
random orders for every background row, and its own error is given. Models in `--keep` are used again.
"""

import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import arguments, data_sets, heading, in_scratch, parts, row, seconds, timed_logs

import lowcross
from lowcross.model.swaps import NOBODY, Swaps
from lowcross.pipeline.batch import Batch
from lowcross.tables.source import Source

MOST_ENUMERATED, ORDERS = 10, 4


def worths(swaps, rows, background, coalitions):
    """Each row's output for coalitions of shape (donors, any, players), through the plain network."""
    each = coalitions.shape[1]

    def donors_of(_, mixes):
        donors, places = np.divmod(mixes, each)
        return np.where(coalitions[donors, places], NOBODY, donors[:, None])

    outputs = swaps.outputs(rows, background, len(coalitions) * each, donors_of)
    return outputs.reshape(-1, len(coalitions), each)


def enumerated(swaps, rows, background):
    count = len(swaps.players)
    coalitions = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    shares = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)] + [0])
    sizes = coalitions.sum(axis=1, keepdims=True)
    every = np.broadcast_to(coalitions, (len(background[0]), *coalitions.shape))
    means = worths(swaps, rows, background, every).mean(axis=1)
    return means @ np.where(coalitions, shares[sizes - 1], -shares[sizes])


def sampled(swaps, rows, background, random):
    """From one order for each background row, taken both ways."""
    count, values = len(swaps.players), 0
    forward = random.permuted(np.tile(np.arange(count), (len(background[0]), 1)), axis=1)
    for turns in (forward, count - 1 - forward):
        outputs = worths(swaps, rows, background, turns[:, None] < np.arange(count + 1)[:, None])
        values += np.take_along_axis(np.diff(outputs), turns[None], axis=2).mean(axis=1) / 2
    return values


def measure(name, model, frame, count):
    trained, frame = model._trained, frame[:2000].sample(100, random_state=0)
    swaps = Swaps(trained.pipeline, trained.scorer, trained.scorer.explained(None))
    chunk = next(Source(frame[:count]).chunks(trained.pipeline.columns))
    rows = trained.pipeline.apply(Batch.of(chunk), model._live)[1][:2]
    if len(swaps.players) <= MOST_ENUMERATED:
        reference, kind = enumerated(swaps, rows, trained.background), "exact"
    else:
        draws = [sampled(swaps, rows, trained.background, np.random.default_rng(x)) for x in range(ORDERS)]
        reference = np.mean(draws, axis=0)
        own_error = np.abs(draws - reference).mean() / math.sqrt(ORDERS - 1) / np.abs(reference).mean()
        kind = f"sampled, ± {own_error:.1%}"
    reference = reference @ [[(x in player) / len(player) for x in swaps.columns] for player in swaps.players]
    started = time.perf_counter()
    found = pd.DataFrame(trained.reasons().contributions(rows))[swaps.columns].to_numpy()
    waiting, taken = time.perf_counter() - started, seconds(lambda: model.contributions(frame))
    error = np.abs(found - reference).sum() / np.abs(reference).sum()
    row(name, len(swaps.players), f"{error:.1%}", kind, f"{len(frame) / taken:,.0f}", f"{waiting:.1f}")


def main(folder):
    only = ["magic", "frappe", "ml1m", "jobs", "bank", "criteo", "ml100k"]
    options = arguments(__doc__, sets=Path, only=only, keep=folder, rows=12)
    logs = [
        (place.name, parts(place), {"label": "label"}, {}) for place in data_sets(options.sets, options.only)
    ]
    heading("set", "players", "error", "reference", "rows a second", "seconds for the first call")
    for name, (train, valid, test), settings, keys in [*logs, *timed_logs(options.sets, options.only)]:
        if not (options.keep / name).exists():
            lowcross.train(train, valid=valid, out=options.keep / name, **settings, **keys)
        frame = pd.read_parquet(test) if keys else pd.read_csv(test, dtype=str)
        measure(name, lowcross.load(options.keep / name), frame, options.rows)


if __name__ == "__main__":
    in_scratch(main)
