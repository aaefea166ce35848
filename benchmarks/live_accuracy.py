"""What live features add on logs that are split by time, and what is left when the events stop.

SETS holds the folders ebnerd, kuairand, ml100k and mind. To cut the events off, the test rows of each day
are scored by a model that has seen no event of that day.
"""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
from harness import arguments, heading, mean, row, timed_logs
from sklearn.metrics import roc_auc_score

import lowcross


def cut_off(model, test):
    scores = []
    for _, day in test.groupby((test["time"] - test["time"].min()).dt.days):
        scores.append(model.predict(day))
        model.observe(day)
    return np.concatenate(scores)


def main():
    options = arguments(__doc__, sets=Path, seeds=3, only=[""])
    logging.getLogger("lowcross").setLevel(logging.ERROR)
    heading("log", "live", "cut off for a day", "without live features")
    for name, (train, valid, test), common, keys in timed_logs(options.sets, options.only):
        test, aucs = pd.read_parquet(test), []
        for seed in range(options.seeds):
            live, plain = (
                lowcross.train(train, valid=valid, seed=seed, **common, **own) for own in (keys, {})
            )
            scores = live.predict(test, replay=True), cut_off(live, test), plain.predict(test)
            aucs.append([roc_auc_score(test[common["label"]], found) for found in scores])
        row(name, *map(mean, zip(*aucs, strict=True)))


if __name__ == "__main__":
    main()
