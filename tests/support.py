"""Generated tables and shortcuts that the tests share."""

import json
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa

import lowcross
from lowcross import synthetic
from lowcross.dataset.log_files import open_log
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import Progress
from lowcross.schema.config import parse_options, with_preset
from lowcross.tables import cells
from lowcross.tables.layouts import lists_like
from lowcross.tables.source import Source
from lowcross.training import loop
from lowcross.training.defaults import resolve
from lowcross.training.job import Job

QUICK = {"epochs": 2, "tower": (16,), "embedding_size": 4, "rank": 4, "precision": "fp32", "device": "cpu"}
QUICK_FLAGS = "--epochs 2 --tower 16 --embedding-size 4 --rank 4 --precision fp32 --device cpu".split()


def clicks(rows=600, seed=0):
    """A small log with an id, a category, a number and a cross of the last two."""
    random = np.random.default_rng(seed)
    user, colour, price = (
        random.integers(30, size=rows),
        random.integers(3, size=rows),
        random.normal(size=rows),
    )
    logits = np.sin(user) + (colour - 1) * price + 0.8 * price - 0.5
    return pd.DataFrame(
        {
            "user_id": user,
            "colour": np.array(["red", "green", "blue"])[colour],
            "price": price.round(3),
            "click": (random.logistic(size=rows) < logits).astype(int),
        }
    )


def rich_clicks(rows=600, seed=0):
    """The same, with a column of every other kind, blanks, and text that is not ASCII."""
    frame, random = clicks(rows, seed), np.random.default_rng(seed + 1)
    return frame.assign(
        城市=random.choice(["北京", "上海", "São Paulo", None], rows),
        item=random.integers(40, size=rows),
        history=[
            "|".join(map(str, random.integers(40, size=size))) for size in random.integers(5, size=rows)
        ],
        visits=np.where(random.random(rows) < 0.1, np.nan, random.poisson(3, rows)),
        shown=(np.datetime64("2023-01-01T00:00:00") + random.integers(500 * 86400, size=rows)).astype(str),
    )


LIVE = {"time": "time", "user": "user_id", "item": "item_id"}


def news(requests=1200, seed=0, outcomes=False):
    """The events of a news feed in time order, and its side tables."""
    events, *tables = (table.to_pandas() for table in synthetic.news_feed(requests, seed))
    return events if outcomes else events.drop(columns=["position", "like", "seconds"]), tables


def records(frame):
    """Rows as a request sends them."""
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def quick(data, **options):
    """Train a tiny model."""
    return lowcross.train(data, **{"label": "click"} | QUICK | options)


def roles(data, **options):
    """What each column is taken for."""
    return {
        column["name"]: column["role"]
        for column in lowcross.plan(data, **{"label": "click"} | options)["columns"]
    }


def cells_of(data, names=None, read=cells.text, **options):
    """Each column's cells as a source reads them: as text, or as lists of text."""
    source = Source(data, **{"expected": ["click"]} | options)
    found = {name: [] for name in names or source.columns}
    for chunk in source.chunks(list(found)):
        for name, column in found.items():
            if cells.is_list(values := chunk[name]) and cells.is_usable(values):
                values = lists_like(values, read(values.flatten()))
            column += (values if pa.types.is_nested(values.type) else read(values)).to_pylist()
    source.report_omissions(0)
    return found


def joined_rows(data, join=None, outcomes=None, **options):
    """A log's rows as training reads them, with the columns of its side tables."""
    files = open_log(
        data, None, None, with_preset(parse_options({"label": "click"} | options)), join, outcomes=outcomes
    )
    names, log = files.header.columns, files.sources[0]
    chunks = (batch.chunk for batch in Pipeline(tables=files.tables).read(log, names))
    return pd.concat(pa.table({name: chunk[name] for name in names}).to_pandas() for chunk in chunks)


def checks(model):
    """The names of the health checks that fired."""
    return {finding["check"] for finding in model.report["findings"]}


def python(*arguments, **options):
    """Run Python in a new process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def prepared(data, folder, valid=None, **options):
    """The encoded rows of a job, and its settings."""
    settings = with_preset(parse_options({"label": "click"} | QUICK | options))
    job = Job(open_log(data, valid, None, settings), folder / "job", Progress())
    return job.prepare(), job.settings


def trainer(data, folder, engine=None, **options):
    """A trainer that has taken no step. It validates on its training rows."""
    dataset, settings = prepared(data, folder, valid=data, **options)
    with patch.object(loop, "engine_for", lambda *_: engine) if engine else nullcontext():
        return loop.Trainer(
            dataset, resolve(settings, dataset.encoder, len(dataset.train)), folder, Progress()
        )


def steps_of(run):
    """The rows of each step of the first epoch."""
    size = run.batches.share_rows
    return [
        block.rows(step * size, (step + 1) * size)
        for block, count in run.batches.epoch(0)
        for step in range(count)
    ]
