"""The recipe's claims and its five models, each trained to its early stop at its own best learning rate.

Every model's embeddings start equally small. The rate is chosen on the first seed's validation rows.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import tables
from harness import arguments, data_sets, heading, in_scratch, lowcross, mean, parts, row
from peer_trees import categorical, read_set

from lowcross import InputError, train

FAIR = {"preset": "dcn42", "embedding_init": 0.01, "epochs": 100, "validations": 2, "patience": 1.5}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
MODELS = ("lr", "fm", "deepfm", "full", "lowrank")
# Each claim's number, and the changes to the recipe that test it.
CHANGES = [("all", {})]
CHANGES += [(4, {"cross_layers": count}) for count in (1, 6)] + [(4, {"cross_layers": 6, "norm": "both"})]
CHANGES += [(5, {"learning_rate": rate}) for rate in RATES[:3]]
CHANGES += [(5, {"input_norm": True, "learning_rate": rate}) for rate in RATES[:3]]
CHANGES += [(6, {"batch_norm_after": True}), (7, {"embedding_size": 32}), (8, {"cross_dropout": 0.3})]
CHANGES += [(9, {"arrangement": "tower-first"}), (10, {"batch_size": 256, "accumulate": 4})]
CHANGES += [(10, {"precision": "bf16"})] + [(11, {"rank": rank}) for rank in (2, "sqrt", 64)]


def flags(changes):
    """Settings as one would type them."""
    words = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in changes.items())
    return " ".join(words)


@cache
def id_columns(place):
    return categorical(read_set(place)[0])


@cache
def report(place, folder, device, changes, rate, seed):
    """The report of one run, or None if it diverged."""
    (data, valid, test), settings = parts(place), FAIR | dict(changes) | {"learning_rate": rate}
    settings |= {"categorical": id_columns(place), "seed": seed, "device": device}
    try:
        return train(data, valid=valid, test=test, label="label", cache=folder, **settings).report
    except InputError:
        return None


def best_rate(run, thorough):
    """The best of four rates. Where that takes too long, step from 0.003 for as long as the AUC rises."""

    def auc(index):
        found = run(RATES[index], 0) if 0 <= index < len(RATES) else None
        return found["valid"]["auc"] if found else 0

    if thorough:
        return RATES[max(range(2, 6), key=auc)]
    index = RATES.index(3e-3)
    direction = 1 if auc(index + 1) > auc(index) else -1
    while auc(index + direction) > auc(index):
        index += direction
    return RATES[index]


def measured(options, folder, place, changes):
    """The cells of a row of the table."""
    others = tuple((name, value) for name, value in changes.items() if name != "learning_rate")
    run = partial(report, place, folder, options.device, others)
    rate = changes.get("learning_rate") or best_rate(run, thorough=place.name == options.set)
    reports = [run(rate, seed) for seed in range(options.seeds)]
    return (
        f"{rate:g}",
        f"{np.mean([own['best']['epoch'] for own in reports]):.1f}",
        mean([own["test"]["auc"] for own in reports]),
        f"{np.mean([own['test']['logloss'] for own in reports]):.4f}",
        f"{reports[0]['parameters'] - reports[0]['embedding_parameters']:,}",
        ", ".join(sorted({item["check"] for own in reports for item in own["findings"]})),
    )


COLUMNS = "rate", "best epoch", "test AUC", "log loss", "dense weights", "findings"


def models(options, folder):
    heading("set", "model", *COLUMNS)
    for place in data_sets(options.sets, options.large):
        for model in MODELS:
            row(place.name, model, *measured(options, folder, place, {"model": model}))


def claims(options, folder):
    heading("claim", "change", *COLUMNS)
    for claim, changes in CHANGES:
        cells = measured(options, folder, options.sets / options.set, changes)
        row(claim, f"`{flags(changes)}`" if changes else "the recipe", *cells)


def wide(options, folder):
    """The claims about time and memory, for which two epochs are enough."""
    heading("claim", "width", "change", "weights", "s an epoch", "peak MB")
    for claim, fields, changes in (
        *((2, 125, {"model": model}) for model in ("lowrank", "full")),
        (7, 125, {"embedding_size": 32}),
        (10, 125, {"precision": "bf16"}),
        *((3, 320, {"model": model}) for model in ("lowrank", "full")),
    ):
        data = folder / f"{fields}.parquet"
        tables.many_ids(12_800, fields, np.random.default_rng(0)).to_parquet(data)
        words = [
            "train",
            data,
            "--label",
            "label",
            *flags({"preset": "dcn42", "epochs": 2} | changes).split(),
        ]
        words += ["--device", options.device, "--out", folder / "model", "--overwrite"]
        runs = [lowcross(*words, "--seed", seed) for seed in range(options.seeds)]
        row(
            *(claim, f"{runs[0]['width']:,}", f"`{flags(changes)}`"),
            f"{runs[0]['parameters']:,}",
            f"{np.median([run['training_rows'] / run['rows_per_second'] for run in runs]):.1f}",
            f"{np.median([run['resident'] for run in runs]) / 1e6:,.0f}",
        )


def main(folder):
    every = {table.__name__: table for table in (models, claims, wide)}
    large = ["criteo", "frappe", "ml1m"]
    options = arguments(__doc__, sets=Path, set="criteo", large=large, seeds=3, tables=list(every))
    for name in options.tables:
        every[name](options, folder)


if __name__ == "__main__":
    in_scratch(main)
