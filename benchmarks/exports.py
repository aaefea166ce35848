"""Every kind of model on every set, exported and scored where neither PyTorch nor lowcross is installed.

The figure is the largest difference from the library, over test rows with unseen ids and blanks mixed in.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import arguments, data_sets, heading, in_scratch, output, parts, row

import lowcross
from lowcross.schema.settings import MODELS

SCORE = """
import importlib.util, json, sys, numpy, onnxruntime
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("lowcross")
session, rows = onnxruntime.InferenceSession(sys.argv[1]), json.load(open(sys.argv[2]))
arrays = {
    item.name: numpy.array(rows[item.name], object) if "string" in item.type
    else numpy.array([float(cell or "nan") for cell in rows[item.name]], numpy.float32)
    for item in session.get_inputs()
}
print(json.dumps(session.run(["probability"], arrays)[0].tolist()))
"""


def main(folder):
    options, random = arguments(__doc__, sets=Path, only=[""]), np.random.default_rng(0)
    python, exported, cells = folder / "bare/bin/python", folder / "model.onnx", folder / "rows.json"
    output(sys.executable, "-m", "venv", folder / "bare")
    output(python, "-m", "pip", "install", "onnxruntime")
    heading("set", *MODELS)
    for place in data_sets(options.sets, options.only):
        data, valid, test = parts(place)
        rows = pd.read_csv(test, dtype=str, nrows=2000).fillna("").replace(r"^(-?\d+)\.0$", r"\1", regex=True)
        rows = rows.mask(random.random(rows.shape) < 0.05, "").mask(
            random.random(rows.shape) < 0.05, "9876543"
        )
        cells.write_text(json.dumps(rows.to_dict("list")))
        differences = []
        for name in MODELS:
            model = lowcross.train(
                data, valid=valid, label="label", model=name, epochs=1, cache=folder / "rows"
            )
            model.export(exported)
            scores = json.loads(output(python, "-I", "-c", SCORE, exported, cells))
            differences.append(np.abs(scores - model.predict(rows)).max())
        row(place.name, *(f"{difference:.0e}" for difference in differences))


if __name__ == "__main__":
    in_scratch(main)
