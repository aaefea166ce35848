"""`demo`: writes made-up logs, trains on one of them, and checks that its planted crosses are found."""

import json
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv

import lowcross
from lowcross import synthetic
from lowcross.analysis import wording
from lowcross.errors import InputError
from lowcross.files import new_file, write_text
from lowcross.progress import Progress

_ROWS, _NEW_ROWS, _PURCHASES = 40_000, 10_000, 12_000
_BATCHES = {"news/yesterday.json": slice(6000), "news/this-morning.json": slice(6000, 8000)}  # for /events


def _tables() -> dict[str, pa.Table]:
    """Each file of the demo. The news feed ends now, so that a server can go on from it."""
    ads = synthetic.click_log(_ROWS + _NEW_ROWS)
    outcomes, users, items = synthetic.news_feed((_ROWS + _NEW_ROWS) // 5, end=time.time())
    events = outcomes.drop_columns(["position", "like", "seconds"])
    purchases, goods = synthetic.shop(_PURCHASES, end=time.time())
    return {
        "clicks.csv": ads[:_ROWS],
        "new-clicks.csv": ads[_ROWS:],
        "news/events.csv": events[:_ROWS],
        "news/new-events.csv": events[_ROWS:],
        "news/outcomes.csv": outcomes[:_ROWS],
        "news/users.csv": users,
        "news/items.csv": items,
        "shop/purchases.csv": purchases[: _PURCHASES * 9 // 10],
        "shop/new-purchases.csv": purchases[_PURCHASES * 9 // 10 :],
        "shop/items.csv": goods,
    }


def run_demo(place: Path, progress: Progress) -> tuple[dict[str, Any], list[str]]:
    """The explanation with the demo's own results, and some closing sentences."""
    started, tables, marker = time.perf_counter(), _tables(), place / ".lowcross-demo"
    if any((place / name).exists() for name in (*tables, *_BATCHES, "model")) and not marker.exists():
        raise InputError(f"{place} holds files that the demo would replace. Give another --out.")
    place.mkdir(parents=True, exist_ok=True)
    marker.touch()
    for name, rows in tables.items():
        with new_file(place / name) as draft:
            csv.write_csv(rows, draft)
    for name, rows in _BATCHES.items():
        events = tables["news/new-events.csv"][rows].to_pylist()
        write_text(place / name, json.dumps({"rows": events}, default=str))

    clicks, new, report = place / "clicks.csv", place / "new-clicks.csv", place / "model" / "report.html"
    trained = lowcross.train(clicks, label="click", out=report.parent, overwrite=True, progress=progress)
    metrics, explanation = trained.evaluate(new), trained.explain(new, report=report)
    top = [set(cross["fields"]) for cross in explanation["crosses"][: len(synthetic.PLANTED)]]
    detected = {" × ".join(pair): set(pair) in top for pair in synthetic.PLANTED}
    planted = ", ".join(f"{name} ({'found' if seen else 'missed'})" for name, seen in detected.items())
    return {"evaluation": metrics, "planted": detected, "report": str(report)} | explanation, [
        wording.verdict(metrics, "newer rows"),
        f"The log has three planted crosses: {planted}.",
        f"That took {time.perf_counter() - started:.0f} seconds. The report is in {report}",
        f"To do the same yourself: lowcross train {clicks} --label click --out my-model",
        f"{place / 'news'} holds a news feed with side tables, on which the manual shows live features.",
        f"{place / 'shop'} holds purchases alone, from which the manual recommends.",
    ]
