"""Writes the samples of the current format that are missing: `PYTHONPATH=tests python tests/formats/make.py`.

A sample that exists is never rewritten, because it stands for what users have stored.
"""

import json
import re
import signal
import sqlite3
from contextlib import chdir, closing, suppress
from pathlib import Path

from fastapi.testclient import TestClient
from support import LIVE, news, records, rich_clicks
from surface import public_surface

import lowcross
from lowcross.model.folder import CONFIG, FORMAT, REPORT
from lowcross.progress import Progress, listener
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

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
# Private base classes, and keys that appear only if training happens to go a certain way.
UNPROMISED = r" is a _|\.findings\[\]|\.worse_labels"


class Stopper(Progress):
    def validated(self, record):
        if record["epoch"] == 2:
            signal.raise_signal(signal.SIGTERM)


def write_model(log, place, scores, **options):
    model = lowcross.train(log, out=place, **SMALL | options)
    (place / REPORT).unlink()
    scores.write_text(json.dumps(model.predict(log).round(7).tolist()))


def write_ranker():
    """A model with side tables, live features and several labels, and a server's log of its later events."""
    events, (users, items) = news(80, outcomes=True)
    events = events.merge(items[["item_id", "words"]], how="left")
    tables = {
        "users": users,
        "items": items.drop(columns="words"),
        "log": events[:350],
        "later": events[350:],
    }
    for name, frame in tables.items():
        frame.to_csv(f"{name}.csv", index=False)
    options = {"label": "click,like,seconds", "given": "like=click", "blend": "click=1,like=5"}
    options |= {"position": "position", "history": 2, "attend": "recent_items=item_id", "pairs": 1, "rank": 2}
    lowcross.train("log.csv", join=["users.csv", "items.csv"], out="model", **SMALL | LIVE | options)
    Path("model", REPORT).unlink()
    replayed = lowcross.load("model").outputs("later.csv", replay=True)
    ids = records(events[["time", "user_id", "item_id"]][-10:])
    with TestClient(create_app(Watcher(Path("model")), "token")) as client:
        batch = {"id": "first", "rows": records(events[350:390])}
        client.post("/events", json=batch, headers={"Authorization": "Bearer token"}).raise_for_status()
        served = client.post("/predict", json={"rows": ids}).json()["outputs"]
    with closing(sqlite3.connect("model.events.sqlite")) as log:
        log.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for path in Path().glob("model.events.sqlite-*"):
        path.unlink()
    expected = {
        "replayed": {name: own.tolist() for name, own in replayed.items()},
        "ids": ids,
        "served": served,
    }
    Path("outputs.json").write_text(json.dumps(expected))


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
    if not (ranker := folder / "ranker").exists():
        ranker.mkdir()
        with chdir(ranker):
            write_ranker()
    if not (surface := folder / "surface.txt").exists():
        lines = sorted(line for line in public_surface() if not re.search(UNPROMISED, line))
        surface.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(__file__).resolve().with_name(str(FORMAT)))
