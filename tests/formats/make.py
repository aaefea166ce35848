"""Writes the samples of the current format that are missing: `PYTHONPATH=tests python tests/formats/make.py`.

A sample that exists is never rewritten, because it stands for what users have stored.
"""

import json
import signal
from contextlib import suppress
from pathlib import Path

from support import rich_clicks
from surface import public_surface

import lowcross
from lowcross.progress import Progress, listener
from lowcross.scoring.folder import CONFIG, FORMAT, REPORT

MACHINE = {"device": "cpu", "precision": "fp32"}
SMALL = {"label": "click", "tower": [4], "embedding_size": 2, "epochs": 3, "batch_size": 32} | MACHINE
MODELS = {
    "default": {"time": "shown", "period": "30d", "pairs": 3},
    "dcn42": {"preset": "dcn42", "negative_rate": 0.5},
    "deepfm": {"model": "deepfm", "pairs": 1, "tower_norm": True},
    "full-rank": {"model": "full", "norm": "both", "input_norm": True, "counters": False},
    "vector": {"model": "vector", "arrangement": "cross-first", "counters": False},
    "tower-first": {"arrangement": "tower-first", "norm": "batch", "batch_norm_after": True, "pairs": 0},
}


class Stopper(Progress):
    def validated(self, record):
        if record["epoch"] == 2:
            signal.raise_signal(signal.SIGTERM)


def write_model(log, place, scores, **options):
    model = lowcross.train(log, out=place, **SMALL | options)
    (place / REPORT).unlink()
    scores.write_text(json.dumps(model.predict(log).round(7).tolist()))


def main(folder):
    log, config = folder / "log.csv", folder / CONFIG
    if not folder.exists():
        folder.mkdir()
        rich_clicks(150).to_csv(log, index=False)
        options = {"rank": 2, "pairs": 2, "norm": "both", "whiten": 0.01, "share": "history=item"}
        write_model(log, folder / "model", folder / "predictions.json", **options)
        (folder / "model" / CONFIG).rename(config)
        stopping = listener.set(Stopper())
        with suppress(KeyboardInterrupt):
            lowcross.train(log, config=config, out=folder / "stopped", **MACHINE)
        listener.reset(stopping)
    for name, options in MODELS.items():
        if not (place := folder / "models" / name).exists():
            write_model(log, place, place.with_suffix(".json"), **options)
    if not (surface := folder / "surface.txt").exists():
        surface.write_text("".join(f"{line}\n" for line in sorted(public_surface())), encoding="utf-8")


if __name__ == "__main__":
    main(Path(__file__).with_name(str(FORMAT)))
