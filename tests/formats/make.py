"""Writes the samples of the current format that are missing: `PYTHONPATH=tests python tests/formats/make.py`.

A sample that exists is never rewritten, because it stands for what users have stored.
The sample of an event log in Redis needs `redis-server` on the PATH.
"""

import json
import re
import shutil
import signal
import time
from contextlib import chdir
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
from formats.servers import ZONE, post, redis_commands, redis_server, served_outputs, serving
from pipeline.test_content import feed, write_text_model
from pipeline.test_requests import offers
from pyarrow import parquet
from support import LIVE, clicks, news, python, records, rich_clicks

import lowcross
from lowcross import synthetic
from lowcross.progress import Progress
from lowcross.stored import FORMAT

MACHINE = {"device": "cpu", "precision": "fp32"}
SMALL = {"label": "click", "tower": [4], "embedding_size": 2, "epochs": 3, "batch_size": 32} | MACHINE
# After a few steps from the default start, a network hardly notices its inputs, nor a mistake in them.
SENSITIVE = SMALL | {"embedding_init": 0.5, "learning_rate": 0.02, "rank": 2, "pairs": 1}
MODELS = {
    "default": {"time": "shown", "period": "30d", "pairs": 3},
    "dcn42": {"preset": "dcn42", "negative_rate": 0.5},
    "deepfm": {"model": "deepfm", "pairs": 1, "tower_norm": True},
    "full-rank": {"model": "full", "norm": "both", "input_norm": True, "counters": False},
    "vector": {"model": "vector", "arrangement": "cross-first", "counters": False},
    "tower-first": {"arrangement": "tower-first", "norm": "batch", "batch_norm_after": True, "pairs": 0},
}


class Stopper(Progress):
    """Sends SIGTERM as soon as training goes on from the first checkpoint of a stage."""

    def __init__(self, stage):
        self.checkpoint = Path(stage, "checkpoint.safetensors")

    def advance(self, rows):
        if self.checkpoint.exists():
            signal.raise_signal(signal.SIGTERM)


def train_and_stop(log, out, stage, **options):
    """Leave a checkpoint beside `out`, and return its step."""
    try:
        lowcross.train(log, out=out, progress=Stopper(Path(f"{out}.partial", stage)), **MACHINE | options)
    except KeyboardInterrupt as stop:
        return int(re.search(r"after step (\d+)", str(stop))[1])
    raise AssertionError("the run ended before it could be stopped")


def train(log, out="model", **options):
    model = lowcross.train(log, out=out, **options)
    Path(out, "report.html").unlink()
    return model


def outputs(model, rows, **options):
    return {name: scores.tolist() for name, scores in model.outputs(rows, **options).items()}


def write_json(path, content):
    Path(path).write_text(json.dumps(content))


def write_tables(**tables):
    for name, frame in tables.items():
        frame.to_csv(f"{name}.csv", index=False)


def write_model(log, out, scores, **options):
    write_json(scores, train(log, out, **SMALL | options).predict(log).round(7).tolist())


def small_feed(requests):
    """A news feed with few users and items, so that its live state is small."""
    events, (users, items) = news(requests, outcomes=True)
    return events.assign(user_id=events["user_id"] % 6, item_id=events["item_id"] % 9), users[:6], items[:9]


def write_ranker():
    """A model with side tables, live features and several labels, and a server's log of its later events."""
    events, (users, items) = news(80, outcomes=True)
    events = events.merge(items[["item_id", "words"]], how="left")
    write_tables(users=users, items=items.drop(columns="words"), log=events[:350], later=events[350:])
    options = {"label": "click,like,seconds", "given": "like=click", "blend": "click=1,like=5"}
    options |= {"position": "position", "history": 2, "attend": "recent_items=item_id", "pairs": 1, "rank": 2}
    model = train("log.csv", join=["users.csv", "items.csv"], **SMALL | LIVE | options)
    ids = records(events[["time", "user_id", "item_id"]][-10:])
    with serving(Path("model")) as client:
        post(client, "/events", {"id": "first", "rows": records(events[350:390])})
        served = served_outputs(client, ids)
    write_json(
        "outputs.json", {"replayed": outputs(model, "later.csv", replay=True), "ids": ids, "served": served}
    )


def send_around_a_snapshot(client, batches):
    """The first batch ends up only in the snapshot, the second in the log too, and the rest only there."""
    post(client, "/events", batches[0])
    time.sleep(8)
    post(client, "/events", batches[1])
    with (
        patch("lowcross.serving.follower.SNAPSHOT_ROWS", 1),
        patch("lowcross.eventlog.store.KEPT_SECONDS", 6),
    ):
        time.sleep(3)
    for batch in batches[2:]:
        post(client, "/events", batch)


def write_snapshots():
    """A live model whose times have no zone, and its events around a snapshot, in SQLite and in Redis."""
    events, _, items = small_feed(80)
    # The feed ends now on the server's clock, because the rows of one batch come without their time.
    now = pd.Timestamp.now("UTC").tz_localize(None).floor("s") + pd.Timedelta(hours=8)
    events = events.assign(time=now + (events["time"] - events["time"].max()))[[*LIVE.values(), "click"]]
    write_tables(items=items, log=events[:300], later=events[300:])
    options = {"history": 3, "attend": "recent_items=item_id", "identity_start": False, "timezone": ZONE}
    model = train("log.csv", join="items.csv", **SENSITIVE | LIVE | options)
    batches = {
        "dropped": events[300:325],
        "first": events[325:350],
        "later": events[350:375],
        "untimed": events[375:385].drop(columns="time"),
    }
    batches = [{"id": name, "rows": records(rows)} for name, rows in batches.items()]
    ids = records(events[-20:].drop(columns="click").assign(time=now + pd.Timedelta(minutes=30)))
    expected = {"replayed": outputs(model, "later.csv", replay=True), "ids": ids}
    with serving(Path("model")) as client:
        send_around_a_snapshot(client, batches)
        expected["served"] = served_outputs(client, ids)
    with redis_server() as url, serving(Path("model"), url) as client:
        send_around_a_snapshot(client, batches)
        expected["served_from_redis"] = served_outputs(client, ids)
        write_json("model.events.redis.json", redis_commands(url))
    write_json("outputs.json", expected)


def write_typed_model():
    """A model of Parquet with a duration, a decimal label, weights, and a word among a column's numbers."""
    frame, random = clicks(300), np.random.default_rng(1)
    columns = {
        "click": pa.array(map(Decimal, frame["click"].tolist()), pa.decimal128(20, 10)),
        "waited": random.integers(5000 + 4000 * frame["click"]).astype("timedelta64[ms]"),
        "weight": random.integers(1, 4, len(frame)),
        "size": np.where(
            random.random(len(frame)) < 0.05, "unknown", random.random(len(frame)).round(2).astype(str)
        ),
        "floor": random.integers(5, size=len(frame)),
    }
    parquet.write_table(pa.table(frame.to_dict("list") | columns), "log.parquet")
    model = train("log.parquet", positive="1", weight="weight", categorical="floor", **SENSITIVE)
    write_json("predictions.json", model.predict("log.parquet").round(7).tolist())


def write_replayed(log, split, **options):
    """A live model of a log's first rows, with its scores of the others."""
    write_tables(log=log[:split], later=log[split:])
    model = train("log.csv", **SENSITIVE | LIVE | options)
    write_json("outputs.json", {"replayed": outputs(model, "later.csv", replay=True)})
    return model._trained.pipeline


def write_requests():
    """A model that compares rows within requests, and counts showings."""
    pipeline = write_replayed(offers(220), 1200, numbers="scaled")
    assert pipeline.encoder.comparison and pipeline.live.shown_keys


def write_content():
    """A model with words, a text model, vectors, likeness to the history, and a table with versions."""
    (log, items), vectors = feed("english", 900), feed("vector", 900)[1]["about"]
    log["user_id"] %= 6
    items["vector"] = [vector[:4].round(2).tolist() for vector in vectors]
    starts = 1_699_990_000 + 30_000 * np.arange(4)
    users = pd.DataFrame({"user_id": np.arange(24) // 4, "valid_from": np.tile(starts, 6)})
    write_tables(items=items, users=users.assign(level=np.arange(24) % 5))
    with TemporaryDirectory() as folder:
        Path("encoder").symlink_to(write_text_model(Path(folder, "encoder")))  # No absolute path is stored.
        pipeline = write_replayed(log, 800, join=["items.csv", "users.csv"], text_model="encoder")
        Path("encoder").unlink()
    assert pipeline.content.likenesses and pipeline.content.meanings and pipeline.tables[1].versions


def write_shop():
    """A model of purchases alone, with its lists."""
    purchases, items = (table.to_pandas() for table in synthetic.shop(1000))
    write_tables(items=items, log=purchases[:950], later=purchases[950:])
    options = {name: value for name, value in SENSITIVE.items() if name != "label"}
    model = train("log.csv", "recommender", join="items.csv", **options | LIVE | {"batch_size": 512})
    assert not model._trained.pipeline.retrieval.rule
    lists = model.recommend("later.csv", replay=True, top_k=3)
    write_json("lists.json", {name: np.asarray(lists[name]).tolist() for name in ("item_id", "score")})


def send_visits(client, visits):
    """A new item, recorded requests that hold it, their outcomes, and a batch of whole events."""
    post(client, "/items", {"rows": [{"item_id": 900, "topic": "sport", "words": 350}]})
    for visit in records(visits[:20:5]):
        context = {name: visit[name] for name in ("time", "user_id")}
        candidates = [{"item_id": item} for item in (900, 1, 2)]
        request = post(client, "/rank", {"context": context, "candidates": candidates, "record": True})[
            "request"
        ]
        post(client, "/events", {"rows": [{"request": request, "item_id": 900, "click": 1}]})
    post(client, "/events", {"id": "first", "rows": records(visits[20:])})


def write_recorded():
    """Event logs of recorded requests and of a new item, in SQLite and in Redis, and the rows of each."""
    events, _, items = small_feed(70)
    events = events[[*LIVE.values(), "click"]]
    write_tables(items=items, log=events[:300], later=events[300:])
    model = train("log.csv", join="items.csv", **SENSITIVE | LIVE | {"delay": 1})
    ids = records(events[-10:].drop(columns="click").assign(time=events["time"].max(), item_id=[900, 1] * 5))
    expected = {"replayed": outputs(model, "later.csv", replay=True), "ids": ids}
    with redis_server() as url:
        for log, served in (("model.events.sqlite", "served"), (url, "served_from_redis")):
            with serving(Path("model"), log) as client:
                send_visits(client, events[300:])
                time.sleep(2)
                expected[served] = served_outputs(client, ids)
            python("-m", "lowcross", "events", log, "--out", f"{served}.csv")
        write_json("model.events.redis.json", redis_commands(url))
    write_json("outputs.json", expected)


def write_checkpoint(stage, options, scored="log.csv", replay=False, **data):
    """A run that is stopped in one of its stages, with its config and the scores of an unbroken run."""
    with TemporaryDirectory() as folder:
        finished = train("log.csv", Path(folder, "model"), **options, **data)
        shutil.copy(Path(folder, "model", "config.toml"), ".")
    step = train_and_stop("log.csv", "stopped", stage, config="config.toml", **data)
    expected = {"data": data, "step": step, "scored": scored, "replay": replay}
    write_json("outputs.json", expected | {"finished": outputs(finished, scored, replay=replay)})


def write_stopped_ranker():
    """A checkpoint of a run with side tables, live features, several labels and --valid."""
    events, users, items = small_feed(44)
    events = events.drop(columns="like")
    write_tables(users=users, items=items, log=events[:140], valid=events[140:190], later=events[190:])
    options = {"label": "click,seconds", "given": "seconds=click", "blend": "click=1,seconds=0.01"}
    options |= {"position": "position", "group": "request_id", "join": ["users.csv", "items.csv"]}
    options |= {"epochs": 4, "learning_rate": 0.005, "numbers": "scaled"}
    write_checkpoint("measured", SENSITIVE | LIVE | options, "later.csv", replay=True, valid="valid.csv")


def write_stopped_refit():
    """A checkpoint of the second run of --refit."""
    write_tables(log=clicks(400))
    write_checkpoint(
        "refit", SMALL | {"refit": True, "epochs": 5, "rank": 2, "pairs": 1, "learning_rate": 0.01}
    )


SAMPLES = {
    "ranker": write_ranker,
    "snapshots": write_snapshots,
    "typed": write_typed_model,
    "requests": write_requests,
    "content": write_content,
    "shop": write_shop,
    "recorded": write_recorded,
    "checkpoints/ranker": write_stopped_ranker,
    "checkpoints/refit": write_stopped_refit,
}


def write_sample(folder, write):
    """Work inside the sample's folder, so that it stores no absolute path. A failure leaves nothing."""
    folder.mkdir(parents=True)
    try:
        with chdir(folder):
            write()
    except BaseException:
        shutil.rmtree(folder)
        raise


def write_first_samples():
    """A log, a model of it with its config, and a checkpoint of the same run."""
    write_tables(log=rich_clicks(150))
    options = {"rank": 2, "pairs": 2, "norm": "both", "whiten": 0.01, "share": "history=item"}
    write_model("log.csv", "model", "predictions.json", **options)
    Path("model/config.toml").rename("config.toml")
    train_and_stop("log.csv", "stopped", "measured", config="config.toml")


def main(folder):
    if not folder.exists():
        write_sample(folder, write_first_samples)
    with chdir(folder):
        for name, options in MODELS.items():
            if not (out := Path("models", name)).exists():
                write_model("log.csv", out, out.with_suffix(".json"), **options)
    for name, write in SAMPLES.items():
        if not (folder / name).exists():
            write_sample(folder / name, write)


if __name__ == "__main__":
    main(Path(__file__).resolve().with_name(str(FORMAT)))
