"""Scoring raw rows, beside CatBoost: a million from file to file, and a few in process.

MODEL is a folder that `accuracy.py --keep` left, with MODEL.cbm beside it, and SET is its data set.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from catboost import CatBoostClassifier, Pool
from harness import alternate, arguments, heading, in_scratch, lowcross, output, ratio, row, seconds, spread
from peer_trees import read_set, with_text

from lowcross import load

# CatBoost's own reader, which is quicker than pandas, and Arrow's writer.
PEER = """
import sys, catboost, pyarrow, pyarrow.csv
model, data, roles, out = sys.argv[1:]
pool = catboost.Pool(data, column_description=roles, delimiter=",", has_header=True)
scores = catboost.CatBoostClassifier().load_model(model).predict_proba(pool)[:, 1]
pyarrow.csv.write_csv(pyarrow.table({"probability": scores}), out)
"""


def from_file(options, frame, trees, folder):
    data, roles, out = folder / "rows.csv", folder / "roles.cd", folder / "scores.csv"
    frame.sample(1_000_000, replace=True, random_state=0).to_csv(data, index=False, float_format="%.10g")
    roles.write_text("".join(f"{index}\tCateg\n" for index in trees.get_cat_feature_indices()))
    peer = partial(output, sys.executable, "-c", PEER, options.model.with_suffix(".cbm"), data, roles, out)
    ours = partial(lowcross, "predict", options.model, data, "--out", out)
    times = alternate({work: partial(seconds, work) for work in (ours, peer)}, options.rounds)
    heading("a million rows, file to file", "lowcross", "CatBoost", "as fast")
    row("seconds", spread(times[ours], ".1f"), spread(times[peer], ".1f"), ratio(times[peer], times[ours]))


def in_process(options, frame, trees, folder):
    model = load(options.model)
    kinds = model.export(folder / "model.onnx")["inputs"]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    heading("rows", "contender", "ms", "against CatBoost's quicker")
    for count in (1, 500):
        rows = frame[:count]
        arrays = {
            name: rows[name].to_numpy(np.float32 if kinds[name] == "float32" else object) for name in kinds
        }
        calls = {
            "lowcross, dicts": partial(model.predict, rows.to_dict("records")),
            "lowcross, pandas": partial(model.predict, rows),
            "its export in ONNX Runtime, arrays": partial(session.run, None, arrays),
            "CatBoost, lists": partial(trees.predict_proba, rows.to_numpy().tolist()),
            "CatBoost, pandas": partial(trees.predict_proba, rows),
        }
        times = alternate({name: partial(seconds, call, least=0.4) for name, call in calls.items()}, 7)
        best = min(times["CatBoost, lists"], times["CatBoost, pandas"], key=np.median)
        for name, taken in times.items():
            row(count, name, spread(1e3 * np.array(taken), ".2f"), ratio(best, taken))


def explaining(options, frame, trees, folder):
    model, rows = load(options.model), frame[:1000]
    calls = {
        "lowcross's contributions": partial(model.contributions, rows),
        "lowcross's three reasons, to a file": partial(model.predict_to, rows, folder / "why.csv", reasons=3),
        "CatBoost's SHAP values": partial(
            trees.get_feature_importance,
            Pool(rows, cat_features=trees.get_cat_feature_indices()),
            type="ShapValues",
        ),
    }
    model.contributions(rows[:1])
    heading("1,000 rows", "rows a second")
    for name, taken in alternate(
        {name: partial(seconds, call) for name, call in calls.items()}, options.rounds
    ).items():
        row(name, spread(len(rows) / np.array(taken)))


def main(folder):
    options = arguments(__doc__, set=Path, model=Path, rounds=3)
    trees = CatBoostClassifier().load_model(options.model.with_suffix(".cbm"))
    text = [trees.feature_names_[index] for index in trees.get_cat_feature_indices()]
    frame = with_text(read_set(options.set)[2], text)[trees.feature_names_]
    in_process(options, frame, trees, folder)
    from_file(options, frame, trees, folder)
    explaining(options, frame, trees, folder)


if __name__ == "__main__":
    in_scratch(main)
