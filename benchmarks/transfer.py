"""The default on other tables, beside CatBoost: generated ones, small samples, and shuffled labels."""

from pathlib import Path

import numpy as np
import tables
from harness import arguments, data_sets, heading, row
from peer_trees import fit_catboost, read_set, tree_metrics

import lowcross

GENERATED = [(tables.census, 5_000), (tables.census, 20_000), (tables.survey, 5_000), (tables.survey, 15_000)]
GENERATED += [(tables.measurements, 5_000), (tables.measurements, 15_000)]
GENERATED += [(tables.integer_ids, 5_000), (tables.integer_ids, 20_000)]
GENERATED += [(tables.rare_ids, 15_000), (tables.panel, 8_000), (tables.rules, 6_600)]
SAMPLE_ROWS, TEST_ROWS = 8_000, 20_000


def contests(options):
    """A name, and the train, valid and test frames."""
    for make, rows in GENERATED:
        frame = make(rows + rows // 8 + TEST_ROWS, np.random.default_rng([options.seed, rows]))
        yield make.__name__.replace("_", " "), frame[:rows], frame[rows:-TEST_ROWS], frame[-TEST_ROWS:]
    for place in data_sets(options.sets):
        train, valid, test = read_set(place)
        if len(train) > 2 * SAMPLE_ROWS:
            train = train.sample(SAMPLE_ROWS, random_state=options.seed)
            valid = valid.sample(SAMPLE_ROWS // 8, random_state=options.seed)
            yield f"{place.name}, sampled", train, valid, test


def main():
    options = arguments(__doc__, sets=Path, seed=0, shuffled="frappe")
    heading("table", "rows", "AUC", "CatBoost", "difference", "log loss", "CatBoost")
    for name, train, valid, test in contests(options):
        ours = lowcross.train(train, valid=valid, test=test, label="label", device=options.device)
        auc, loss = (ours.report["test"][key] for key in ("auc", "logloss"))
        peer = tree_metrics(fit_catboost(train, valid, options.device)[0], test)
        figures = f"{auc:.4f}", f"{peer[0]:.4f}", f"{auc - peer[0]:+.4f}", f"{loss:.4f}", f"{peer[1]:.4f}"
        row(name, f"{len(train):,}", *figures)
    random = np.random.default_rng(options.seed)
    train, valid, test = (
        frame.assign(label=random.permutation(frame["label"]))
        for frame in read_set(options.sets / options.shuffled)
    )
    found = lowcross.train(train, valid=valid, test=test, label="label", device=options.device).report["test"]
    low, high = found["auc_interval"]
    print(f"\n{options.shuffled} with shuffled labels: AUC {found['auc']:.4f} ({low:.4f} to {high:.4f}).")


if __name__ == "__main__":
    main()
