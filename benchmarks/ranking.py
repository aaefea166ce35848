"""The order within requests: by default, with a text model, and in requests of other sizes than the log's.

SETS holds the folders ebnerd and mind.
"""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
from harness import arguments, heading, mean, row, timed_logs

import lowcross

REQUEST, ADDED_ITEMS, CROWDED_REQUESTS = "impression_id", 200, 1000


def within_requests(rows, scores):
    """The mean AUC of the requests that have both a click and a non-click."""
    clicked = rows.assign(rank=pd.Series(scores, rows.index).groupby(rows[REQUEST]).rank() * rows["click"])
    sums = clicked.groupby(REQUEST).agg(
        size=("click", "size"), clicks=("click", "sum"), ranks=("rank", "sum")
    )
    return sums.eval("(ranks - clicks * (clicks + 1) / 2) / (clicks * (size - clicks))").dropna().mean()


def in_crowds(model, test, item):
    """The order of the items that were shown, when each request also has other items of the last day."""
    random, requests = np.random.default_rng(0), list(test.groupby(REQUEST))
    chosen = [requests[place][1] for place in random.choice(len(requests), CROWDED_REQUESTS, replace=False)]
    scores, known = [], test["time"].min()
    chosen.sort(key=lambda shown: shown["time"].iloc[0])
    for shown in chosen:
        now = shown["time"].iloc[0]
        news = test[test["time"].between(known - pd.Timedelta("60s"), now, "left")]
        if len(news):
            model.observe(news.assign(click=news["click"].where(news["time"] <= now - pd.Timedelta("60s"))))
        recent = test[item][(test["time"] - now).abs() < pd.Timedelta(days=1)]
        others = random.permutation(np.setdiff1d(recent, shown[item]))[:ADDED_ITEMS]
        crowd = pd.concat([shown, shown.iloc[[0] * len(others)].assign(**{item: others})])
        scores.append(model.predict(crowd)[: len(shown)])
        known = now
    return within_requests(pd.concat(chosen), np.concatenate(scores))


def main():
    options = arguments(
        __doc__, sets=Path, seeds=3, only=["ebnerd", "mind"], encoder="Xenova/all-MiniLM-L6-v2"
    )
    logging.getLogger("lowcross").setLevel(logging.ERROR)
    heading(
        "log",
        "flags",
        "AUC within requests",
        "calibration",
        "AUC of rows alone",
        "their calibration",
        "in crowds",
    )
    for name, (train, valid, test), common, keys in timed_logs(options.sets, options.only):
        test, variants = pd.read_parquet(test), {"": {}, "--no-request-features": {"request_features": False}}
        if name == "mind":
            variants["--text-model"] = {"text_model": options.encoder}
        for flags, changes in variants.items():
            figures, rate = [], test["click"].mean()
            for seed in range(options.seeds):
                model = lowcross.train(train, valid=valid, seed=seed, **common, **keys, **changes)
                together = model.predict(test, replay=True)
                alone = model.predict(test.drop(columns=REQUEST), replay=True)
                figures.append([
                    within_requests(test, together), together.mean() / rate,
                    within_requests(test, alone), alone.mean() / rate,
                    in_crowds(model, test, keys["item"]) if name == "ebnerd" else 0.0,
                ])  # fmt: skip
            row(name, flags, *(mean(values) if any(values) else "" for values in zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
