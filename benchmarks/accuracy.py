"""Accuracy and time of the default, beside CatBoost.

SETS is a folder of data sets, each a folder with train, valid and test.csv.gz and the column `label`.
"""

import statistics
import tempfile
from pathlib import Path

from harness import arguments, heading, lowcross, mean, row
from peer_trees import fit_catboost, read_set, tree_metrics


def main(folder):
    options = arguments(__doc__, sets=Path, seeds=3, only=[""], peer="catboost")
    heading(
        "set", "rows", "AUC", "CatBoost", "log loss", "CatBoost", "seconds", "CatBoost", "share", "findings"
    )
    for place in sorted(path.parent for path in options.sets.glob("*/test.csv.gz")):
        if any(options.only) and place.name not in options.only:
            continue
        train, valid, test = (place / f"{part}.csv.gz" for part in ("train", "valid", "test"))
        command = [
            "train",
            train,
            "--valid",
            valid,
            "--test",
            test,
            "--label",
            "label",
            "--device",
            options.device,
        ]
        runs = [
            lowcross(*command, "--seed", seed, "--out", folder / "model", "--overwrite")
            for seed in range(options.seeds)
        ]
        wall, peer = statistics.median(run["wall"] for run in runs), [float("nan")] * 3
        if options.peer == "catboost":
            parts = read_set(place)
            trees, took = fit_catboost(*parts[:2], options.device)
            peer = [*tree_metrics(trees, parts[2]), took]
        row(
            place.name,
            f"{runs[0]['training_rows']:,}",
            mean([run["test"]["auc"] for run in runs]),
            f"{peer[0]:.4f}",
            mean([run["test"]["logloss"] for run in runs]),
            f"{peer[1]:.4f}",
            *(f"{wall:.0f}", f"{peer[2]:.0f}", f"{wall / peer[2]:.2f}"),
            ", ".join(sorted({finding["check"] for run in runs for finding in run["findings"]})) or "none",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
