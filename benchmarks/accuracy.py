"""Accuracy and time of the default, beside CatBoost.

With `--keep DIR` both models of each set stay in that folder, for scoring.py and serving.py.
"""

import statistics
from pathlib import Path

import pandas as pd
from harness import arguments, data_sets, heading, in_scratch, lowcross, mean, parts, row
from peer_trees import fit_catboost, read_set, tree_metrics
from sklearn.metrics import roc_auc_score


def main(folder):
    options = arguments(__doc__, sets=Path, seeds=3, only=[""], keep=folder)
    names = "AUC", "CatBoost", "log loss", "CatBoost", "seconds", "CatBoost", "share", "findings"
    heading("set", "rows", *names)
    for place in data_sets(options.sets, options.only):
        (train, valid, test), frames, model = parts(place), read_set(place), options.keep / place.name
        command = ["train", train, "--valid", valid, "--test", test, "--label", "label", "--out", model]
        command += ["--overwrite", "--device", options.device]
        runs = [lowcross(*command, "--seed", seed) for seed in range(options.seeds)]
        lowcross("predict", model, test, "--out", folder / "scores.csv")
        checked = roc_auc_score(frames[2]["label"], pd.read_csv(folder / "scores.csv")["probability"])
        assert abs(checked - runs[-1]["test"]["auc"]) < 1e-6, "scikit-learn finds another AUC"
        trees, took = fit_catboost(*frames[:2], options.device)
        trees.save_model(model.with_suffix(".cbm"))
        (auc, loss), wall = tree_metrics(trees, frames[2]), statistics.median(run["wall"] for run in runs)
        row(
            *(place.name, f"{runs[0]['training_rows']:,}"),
            *(mean([run["test"]["auc"] for run in runs]), f"{auc:.4f}"),
            *(mean([run["test"]["logloss"] for run in runs]), f"{loss:.4f}"),
            *(f"{wall:.0f}", f"{took:.0f}", f"{wall / took:.2f}"),
            ", ".join(sorted({finding["check"] for run in runs for finding in run["findings"]})) or "none",
        )


if __name__ == "__main__":
    in_scratch(main)
