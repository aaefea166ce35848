"""Walks forward through timed logs, and sets the daily command beside no update and training from scratch.

SETS holds the folders ebnerd, kuairand and ml100k. The first half of a log trains the first model.
The rest makes six periods. After each of the first five, every contender is measured on the next.
A model with live features that is never updated still observes the events. The small variant keeps only so
many users that a period has about 2,700 rows.
"""

import copy
import logging
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from harness import arguments, heading, row, timed_logs

import lowcross

PERIODS, SMALL_ROWS = 6, 2700


def periods(files, small):
    log = pd.concat(map(pd.read_parquet, files), ignore_index=True)
    if small:
        users = (
            log["user_id"].drop_duplicates().sample(frac=2 * PERIODS * SMALL_ROWS / len(log), random_state=0)
        )
        log = log[log["user_id"].isin(users)]
    starts = log["time"].quantile(np.linspace(0.5, 1, PERIODS, endpoint=False), interpolation="lower")
    return [rows for _, rows in log.groupby(np.searchsorted(starts, log["time"], "right"))]


def timed(data, **options):
    started = time.perf_counter()
    return lowcross.train(data, refit=True, **options), time.perf_counter() - started


def walk(parts, options):
    """By period: the daily model's log loss less the frozen one's, AUC less the fresh one's, and times."""
    daily = timed(parts[0], **options)[0]
    frozen, found = copy.deepcopy(daily), []
    for index in range(1, PERIODS):
        daily, daily_seconds = timed(parts[index], init=daily)
        fresh, fresh_seconds = timed(pd.concat(parts[: index + 1]), **options)
        if "user" in options:
            frozen.observe(parts[index])
        ours, never, scratch = (model.evaluate(parts[index + 1]) for model in (daily, frozen, fresh))
        found.append(
            [ours["logloss"] - never["logloss"], ours["auc"] - scratch["auc"], daily_seconds, fresh_seconds]
        )
    return np.array(found).T


def main():
    options = arguments(__doc__, sets=Path, only=[""])
    logging.getLogger("lowcross").setLevel(logging.ERROR)
    heading(
        "log",
        "rows a period",
        "live",
        "log loss, less never updated",
        "at worst",
        "AUC, less from scratch",
        "share of its time",
    )
    for (name, files, common, keys), small, live in product(
        timed_logs(options.sets, options.only), (False, True), (False, True)
    ):
        parts = periods(files, small)
        losses, aucs, ours, theirs = walk(parts, common | (keys if live else {}))
        row(
            name,
            f"{len(parts[1]):,}",
            "yes" if live else "no",
            *(f"{x:+.4f}" for x in (losses.mean(), losses.max(), aucs.mean())),
            f"{ours.sum() / theirs.sum():.2f}",
        )


if __name__ == "__main__":
    main()
