"""The default's accuracy and its time to a model, beside CatBoost, LightGBM and Vowpal Wabbit.

With `--keep DIR` our model and CatBoost's stay in that folder, for scoring.py and serving.py.
"""

import statistics
from pathlib import Path

import pandas as pd
from harness import arguments, data_sets, heading, in_scratch, lowcross, mean, parts, row
from matplotlib import pyplot
from peer_learners import lightgbm_result, vowpal_wabbit_result
from peer_trees import fit_catboost, read_set, tree_metrics
from sklearn.metrics import roc_auc_score


def plot(results, path):
    """Test AUC against seconds, with a panel for each set."""
    figure, panels = pyplot.subplots(-(-len(results) // 4), 4, figsize=(11, 5.2), layout="constrained")
    for panel, (name, contenders) in zip(panels.flat, results.items(), strict=False):
        for (contender, (auc, took)), marker in zip(contenders.items(), "osD^", strict=True):
            panel.plot(took, auc, marker, label=contender)
        panel.set(title=name, xscale="log", xlim=(0.03, 1000))
        panel.margins(y=0.15)
        panel.grid(alpha=0.3)
    figure.supxlabel("seconds to a model")
    figure.supylabel("test AUC")
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def main(folder):
    options = arguments(__doc__, sets=Path, seeds=3, only=[""], keep=folder, plot=folder / "time.png")
    heading("set", "rows", "AUC", "CatBoost", "log loss", "CatBoost", "findings")
    results = {}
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
        (auc, loss), aucs = tree_metrics(trees, frames[2]), [run["test"]["auc"] for run in runs]
        row(
            *(place.name, f"{runs[0]['training_rows']:,}", mean(aucs), f"{auc:.4f}"),
            *(mean([run["test"]["logloss"] for run in runs]), f"{loss:.4f}"),
            ", ".join(sorted({finding["check"] for run in runs for finding in run["findings"]})) or "none",
        )
        results[place.name] = {
            "lowcross": (statistics.mean(aucs), statistics.median(run["wall"] for run in runs)),
            "CatBoost": (auc, took),
            "LightGBM": lightgbm_result(*frames),
            "Vowpal Wabbit": vowpal_wabbit_result(*frames, folder),
        }
    heading("set", *(f"{name}: AUC, seconds" for name in results[place.name]), "sooner than CatBoost")
    for name, own in results.items():
        cells = (f"{auc:.4f}, {took:.1f}" for auc, took in own.values())
        row(name, *cells, f"{own['CatBoost'][1] / own['lowcross'][1]:.1f}×")
    plot(results, options.plot)


if __name__ == "__main__":
    in_scratch(main)
