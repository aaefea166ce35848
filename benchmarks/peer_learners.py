"""LightGBM and Vowpal Wabbit. Each tries a few settings, and only the run that validates best is timed.

Each function takes the train, valid and test frames, and returns the test AUC and the seconds of fitting.
"""

import time

import lightgbm
import numpy as np
import pandas as pd
import vowpalwabbit
from peer_trees import categorical
from sklearn.metrics import roc_auc_score


def _best(runs, valid, test):
    """Each run is its seconds, and its scores of the validation and the test rows."""
    took, _, scores = max(runs, key=lambda run: roc_auc_score(valid["label"], run[1]))
    return roc_auc_score(test["label"], scores), took


def lightgbm_result(train, valid, test):
    kinds = {name: pd.CategoricalDtype(train[name].dropna().unique()) for name in categorical(train)}
    x = [
        part.drop(columns="label").apply(
            lambda own: (
                own.where(own.isin(kinds[own.name].categories)).astype(kinds[own.name])
                if own.name in kinds
                else own
            )
        )
        for part in (train, valid, test)
    ]

    def run(**settings):
        started, rows = time.perf_counter(), lightgbm.Dataset(x[0], train["label"])
        model = lightgbm.train(
            {"objective": "binary", "verbose": -1} | settings,
            rows,
            num_boost_round=1000,
            valid_sets=[rows.create_valid(x[1], valid["label"])],
            callbacks=[lightgbm.early_stopping(30, verbose=False)],
        )
        return time.perf_counter() - started, model.predict(x[1]), model.predict(x[2])

    return _best([run(), run(cat_smooth=100, cat_l2=50, colsample_bytree=0.5)], valid, test)


def _write_examples(frame, train, path):
    """One namespace of indicators. A number is cut into 32 ranges, which suits a linear model best."""
    lines, names = frame["label"].map({0: "-1 |f", 1: "1 |f"}), categorical(train)
    for index, name in enumerate(train.columns.drop("label")):
        if name in names:
            codes = pd.Index(train[name].unique()).get_indexer(frame[name])
        else:
            codes = np.searchsorted(np.unique(train[name].quantile(np.linspace(0, 1, 33))), frame[name])
        lines += f" c{index}_" + codes.astype(str).astype(object)
    path.write_text("\n".join(lines) + "\n")


def vowpal_wabbit_result(train, valid, test, folder):
    paths = [folder / f"{name}.vw" for name in ("train", "valid", "test")]
    for frame, path in zip((train.sample(frac=1, random_state=0), valid, test), paths, strict=True):
        _write_examples(frame, train, path)

    def call(*words):
        vowpalwabbit.Workspace(arg_list=["--quiet", *map(str, words)]).finish()

    def run(flags):
        started, model, out = time.perf_counter(), folder / "model.vw", folder / "scores.txt"
        call(
            "-d", paths[0], "-f", model, *f"--loss_function logistic -b 23 -c -k --passes 10 {flags}".split()
        )
        took, scores = time.perf_counter() - started, []
        for path in paths[1:]:
            call("-t", "-i", model, "-d", path, "-p", out)
            scores.append(np.loadtxt(out))
        return took, *scores

    return _best(map(run, ("-l 0.1", "-l 0.5", "-q ff -l 0.1", "-q ff -l 0.5")), valid, test)
