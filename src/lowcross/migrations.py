"""Brings what earlier releases stored to today's form, as it is loaded.

Each function changes plain values in place, before anything is built from them. The files stay as they are.
Config files have kept their form since their release.
"""

import json
import sqlite3
import struct
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import numpy as safetensors

from lowcross.arrays import Arrays
from lowcross.features.counters import OWNER_BITS, new_salts
from lowcross.features.label import spellings
from lowcross.schema.presets import PRESETS
from lowcross.schema.settings import Settings
from lowcross.stored import METADATA, Files


def upgrade_model(files: Files, format: int) -> None:
    """The files of a model folder."""
    if format < 2:
        _encoder_to_format_2(files)
        files["settings.json"].setdefault("identity_start", False)
        if "pairwise" in (weights := files["weights.safetensors"]):  # one number, for the one label
            weights["pairwise"] = weights["pairwise"].reshape(-1)
    if format < 3:
        _pipeline_to_format_3(files)
        _report_to_format_3(files["training.json"])
        _name_the_rank(files["settings.json"], files["weights.safetensors"])
    if invocation := files["training.json"]["origin"]["invocation"]:
        upgrade_invocation(invocation)


def upgrade_dataset(files: Files) -> None:
    """The files of a checkpoint's encoded rows, other than the rows themselves."""
    summary = files["dataset.json"]
    if "base_rate" in summary:  # Format 1 had one label.
        summary |= {"base_rates": [summary["base_rate"]], "balance": [1.0], "findings": []}
        _encoder_to_format_2(files)
        for name, store in files.items():
            if name.endswith("store.json") and store["rows"]:
                store["arrays"]["labels"][1] = [1]
    if "pipeline.json" not in files:
        _pipeline_to_format_3(files)


def upgrade_checkpoint(state: dict[str, Any]) -> None:
    """What a checkpoint holds besides its arrays."""
    state["settings"].setdefault("identity_start", False)
    if "course" in state:  # format 1
        state["history"] = {"records": state["course"].pop("history"), **state.pop("course")}


def upgrade_invocation(invocation: Any) -> None:
    """What a run was asked to do. A setting that did not exist yet stands at its default."""
    given = invocation["settings"]
    if invocation["format"] < 3 and given.get("live_memory") == 256e6:  # which was the default
        del given["live_memory"]
    invocation["settings"] = Settings(**PRESETS[given["preset"]]).as_json() | given


def upgrade_batch(batch: bytes) -> tuple[float, list[dict[str, Any]]]:
    """An event log's entry. Format 2 stored the time at which it came, and then the request's body."""
    return struct.unpack_from("<d", batch)[0], list(json.loads(batch[8:])["rows"])


def upgrade_snapshot(content: bytes) -> Arrays:
    """The live state in a snapshot of format 2, which does not know its events' names."""
    arrays = safetensors.load(content)
    return arrays | {"ledger.floor": arrays["newest"]}


def sqlite_bookmark(sql: sqlite3.Connection, model: str) -> tuple[int, int, bytes] | None:
    """Format 2 kept for each model the position at which it was first served, and a snapshot with its own."""
    if not sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'bookmarks'").fetchall():
        return None
    query = "SELECT start, position, snapshot FROM bookmarks WHERE model = ?"
    return next(iter(sql.execute(query, (model,)).fetchall()), None)


def redis_bookmark(client: Any, model: str) -> tuple[int, int, bytes] | None:
    """The same in Redis."""
    if not client.info("cluster").get("cluster_enabled"):  # Format 2 did not run on a cluster.
        start, position, snapshot = client.hmget(f"lowcross:model:{model}", "start", "position", "snapshot")
        if start is not None:
            return int(start), int(position or 0), snapshot or b""
    return None


def upgrade_redis(client: Any, keys: str) -> None:
    """Format 2 gave each batch's id a key that could be evicted. They move into the hash `keys`."""
    if not client.info("cluster").get("cluster_enabled") and client.exists("lowcross:models"):
        move = "redis.call('DEL', KEYS[1]) redis.call('HSET', KEYS[2], ARGV[1], '0-0')"
        for key in client.scan_iter("lowcross:key:*", count=1000):
            client.eval(move, 2, key, keys, key.removeprefix(b"lowcross:key:"))
        client.delete("lowcross:models")


def _encoder_to_format_2(files: Files) -> None:
    """Format 1 gave every column the attributes of every kind, and listed the fields apart from them."""
    encoder = files["encoder.json"]
    renamed = {
        "categorical": {},
        "numeric": {"words": "words"},
        "multi": {"separator": "form"},
        "time": {"form": "form"},
    }
    columns = {}
    for old in encoder["columns"]:
        column = columns[old["name"]] = {key: old[key] for key in ("name", "role", "reason")}
        if old["role"] in renamed:
            column |= {key: old[old_key] for key, old_key in renamed[old["role"]].items()}
            column |= {"forced": old["forced"], "fields": []}
        if old["role"] == "numeric":
            column["raw_durations"] = True
    for field in encoder.pop("fields"):
        columns[field["column"]]["fields"].append(field)
    label, rate = encoder.pop("target"), encoder.pop("counter_base_rate")
    label["positive"], label["negative"] = spellings(
        pa.array([label["positive"], label["negative"]])
    ).to_pylist()
    encoder["labels"] = {"weight": label.pop("weight"), "items": [label]}
    encoder["columns"] = list(columns.values())
    encoder["counter_base_rates"] = None if rate is None else [rate]
    if "counters.pairs" in files["encoder.safetensors"]:
        _salt_the_pairs(files["encoder.safetensors"])


def _salt_the_pairs(arrays: Arrays) -> None:
    """Format 1 counted only pairs, and kept a key's two entries in its two halves."""
    sizes, pairs, keys = (arrays[f"counters.{name}"] for name in ("sizes", "pairs", "pair_keys"))
    if sizes.min(initial=0) < 0 or sizes.sum() >= len(arrays["counters.counts"]):
        raise ValueError("the counters are incomplete")
    salts = new_salts(sizes)
    entries = np.stack([keys >> 32, keys & 0xFFFFFFFF])
    owners = np.zeros(len(keys), np.int64)
    fields = np.searchsorted(np.cumsum(sizes), entries)
    for index, pair in enumerate(pairs):
        owners[(fields == pair[:, None]).all(axis=0)] = index
    arrays["counters.combinations"], arrays["counters.salts"] = pairs, salts
    arrays["counters.keys"] = salts[entries].sum(axis=0) + (owners << OWNER_BITS)


def _pipeline_to_format_3(files: Files) -> None:
    """Format 2 kept the labels with the encoder, and the live features' spec with their state."""
    files["labels.json"] = files["encoder.json"].pop("labels")
    files["encoder.json"]["comparison"] = None
    for column in files["encoder.json"]["columns"]:
        if column.pop("raw_durations", False):
            column["duration_unit"] = "own"
    seen = files.setdefault("seen.safetensors", {"keys": np.empty(0, np.int64), "chance": np.array(0.0)})
    of_format_1 = files.get("training.json", {}).get("origin", {}).get("fingerprints")
    seen["complete"] = np.array(bool(len(seen["keys"])) and not of_format_1)
    spec = None
    if state := files.get("live.safetensors"):
        description = json.loads(state[METADATA]["live"])
        spec = description.pop("spec")
        spec["usual_wait"] = spec.pop("patience")
        spec["zone"] = None if spec.pop("naive") else "UTC"
        spec["repeatable"] = True  # It counted every row.
        roles = {column["name"].casefold(): column["role"] for column in files["encoder.json"]["columns"]}
        if roles.get("event_id", "dropped") != "dropped":
            spec["event"] = "lowcross_event_id"
        del description["periods"]
        state[METADATA]["live"] = json.dumps(description)
        for prefix in ("", "trained.") if "trained.newest" in state else ("",):
            state[f"{prefix}ledger.floor"] = state[f"{prefix}newest"]  # It does not know its events' names.
    tables = sum(name.startswith("side-") for name in files)
    files["pipeline.json"] = {"request": [], "event": [], "tables": tables, "live": spec}


def _report_to_format_3(report: dict[str, Any]) -> None:
    origin = report["origin"]
    origin["invocation"] = origin.pop("request")
    origin["rows"] = origin.get("rows") or report["training_rows"]
    for name in ("marks", "fingerprints"):
        origin.pop(name, None)
    if report["counters"]:
        report["counters"].setdefault("combinations", [])


def _name_the_rank(settings: dict[str, Any], weights: Arrays) -> None:
    """Format 1 left the rank at `auto`, for which a warm start would now choose another number."""
    ranks = [array.shape[1] for name, array in weights.items() if name.endswith(".down")]
    if settings["rank"] == "auto" and settings["preset"] == "default" and ranks:
        settings["rank"] = ranks[0]
