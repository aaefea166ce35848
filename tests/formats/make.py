"""Writes a new format's samples from generated rows: `PYTHONPATH=tests python tests/formats/make.py`."""

import json
import signal
from contextlib import suppress
from pathlib import Path

from support import rich_clicks

import lowcross
from lowcross.model.folder import CONFIG, FORMAT, REPORT
from lowcross.progress import Progress, listener


class Stopper(Progress):
    def validated(self, record):
        if record["epoch"] == 2:
            signal.raise_signal(signal.SIGTERM)


folder = Path(__file__).with_name(str(FORMAT))
folder.mkdir()  # a released format's samples are never rewritten
log, config = folder / "log.csv", folder / CONFIG
rich_clicks(150).to_csv(log, index=False)
small = {"tower": [4], "embedding_size": 2, "rank": 2, "epochs": 3, "batch_size": 32, "pairs": 2}
options = {"norm": "both", "whiten": 0.01, "share": "history=item", "device": "cpu", "precision": "fp32"}
model = lowcross.train(log, label="click", out=folder / "model", **small, **options)
(folder / "model" / REPORT).unlink()
(folder / "model" / CONFIG).rename(config)
(folder / "predictions.json").write_text(json.dumps(model.predict(log).round(7).tolist()))
listener.set(Stopper())
with suppress(KeyboardInterrupt):
    lowcross.train(log, config=config, device="cpu", precision="fp32", out=folder / "stopped")
