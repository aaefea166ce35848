"""Saves an encoder as two files: a description in JSON, and its vocabularies and counts as flat arrays.

Nothing is compressed, so a file cannot ask for more memory than its own size suggests.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file

from lowcross.arrays import Arrays, save_arrays
from lowcross.features.counters import OWNER_BITS, Counters, new_salts
from lowcross.features.encoder import Encoder
from lowcross.features.kinds import KINDS
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.label import Label, Labels
from lowcross.features.position import Positions
from lowcross.features.vocabulary import Vocabulary
from lowcross.schema.layout import KNOTS, QUANTILE_SHARES, Field

FILES = DESCRIPTION, ARRAYS = "encoder.json", "encoder.safetensors"
_COUNTER_ARRAYS = ("slots", "sizes", "combinations", "salts", "keys", "counts")


def save_encoder(encoder: Encoder, labels: Labels, folder: Path) -> None:
    """Write the two files."""
    arrays: Arrays = {}
    for index, vocabulary in enumerate(encoder.vocabularies):
        arrays |= {f"{index}.{name}": array for name, array in _vocabulary_arrays(vocabulary).items()}
    if encoder.counters:
        arrays |= {f"counters.{name}": getattr(encoder.counters, name) for name in _COUNTER_ARRAYS}
    save_arrays(arrays, folder / ARRAYS)
    description = {
        "labels": asdict(labels),
        "columns": [asdict(column) for column in encoder.columns.values()],
        "embedded": [vocabulary.embedded for vocabulary in encoder.vocabularies],
        "counter_base_rates": encoder.counters and encoder.counters.base_rates,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")


def _vocabulary_arrays(vocabulary: Vocabulary) -> Arrays:
    if vocabulary.numeric:
        return {"counts": vocabulary.counts, "numbers": vocabulary.values.to_numpy(zero_copy_only=False)}
    _, ends, text = vocabulary.values.fill_null("").cast(pa.large_string()).buffers()  # "" is the blank
    offsets = np.frombuffer(ends, np.int64, len(vocabulary.values) + 1)
    text = np.frombuffer(text or b"", np.uint8, offsets[-1])
    return {"counts": vocabulary.counts, "offsets": offsets, "text": text}


def load_encoder(folder: Path) -> tuple[Encoder, Labels]:
    """Read the two files. Kernels check no bounds, so whatever they will index by is checked here."""
    description, arrays = json.loads((folder / DESCRIPTION).read_bytes()), load_file(folder / ARRAYS)
    if "target" in description:
        description = _from_format_1(description)
        arrays |= _salted(arrays) if "counters.pairs" in arrays else {}
    vocabularies = [_vocabulary(arrays, *entry) for entry in enumerate(description["embedded"])]
    columns = [_column(saved, len(vocabularies)) for saved in description["columns"]]
    labels, rates = _labels(**description["labels"]), description["counter_base_rates"]
    encoder = Encoder(columns, vocabularies, None if rates is None else _counters(arrays, rates, len(labels)))
    if counters := encoder.counters:
        sizes = [len(encoder.vocabulary(encoder.layout.slot_fields[slot]).values) for slot in counters.slots]
        if sizes != counters.sizes.tolist():
            raise ValueError("the counters do not fit the vocabularies")
    if not all(isinstance(name, str) for name in encoder.columns):
        raise ValueError("a column's name is not text")
    return encoder, labels


def _labels(
    items: list[dict[str, Any]], weight: str | None, positions: dict[str, Any] | None = None
) -> Labels:
    labels = Labels(
        tuple(Label(**item) for item in items), weight, Positions(**positions) if positions else None
    )
    names = [
        weight or "",
        *(text for label in labels.items for text in (label.column, label.positive, label.negative)),
    ]
    scales = np.array([(label.low, label.scale) for label in labels.items], np.float32)
    if not (all(isinstance(name, str) for name in names) and np.isfinite(scales).all() and labels.conditions):
        raise ValueError("the labels are impossible")
    return labels


def _from_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gave every column the attributes of every kind, and listed the fields apart from them."""
    renamed = {"numeric": {"words": "words"}, "multi": {"separator": "form"}, "time": {"form": "form"}}
    columns = {}
    for old in description["columns"]:
        column = columns[old["name"]] = {key: old[key] for key in ("name", "role", "reason")}
        if old["role"] in KINDS:
            column |= {key: old[old_key] for key, old_key in renamed.get(old["role"], {}).items()}
            column |= {"forced": old["forced"], "fields": []}
        if old["role"] == "numeric":
            column["raw_durations"] = True
    for item in description["fields"]:
        columns[item["column"]]["fields"].append(item)
    label, rate = description["target"], description["counter_base_rate"]
    labels = {"weight": label.pop("weight"), "items": [label]}
    return description | {
        "labels": labels,
        "columns": list(columns.values()),
        "counter_base_rates": None if rate is None else [rate],
    }


def _salted(arrays: Arrays) -> Arrays:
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
    return {
        "counters.combinations": pairs,
        "counters.salts": salts,
        "counters.keys": salts[entries].sum(axis=0) + (owners << OWNER_BITS),
    }


def _column(saved: dict[str, Any], vocabularies: int) -> Column:
    if saved["role"] not in KINDS:
        return Column(**saved)
    saved["fields"] = [Field(**item) for item in saved["fields"]]
    feature = KINDS[saved["role"]](**saved)
    for item in feature.fields:
        if not _is_possible(item, feature, vocabularies):
            raise ValueError(f"field {item.name!r} is impossible")
    return feature


def _is_possible(item: Field, feature: Feature, vocabularies: int) -> bool:
    shares = (item.blank_share, item.unknown_share, item.new_share, item.zero_share)
    with np.errstate(over="ignore"):
        numbers = np.array([*item.knots, *item.levels, *item.quantiles, item.median, *shares], np.float32)
    scaled = len(item.knots) == len(item.levels) <= KNOTS and sorted(set(item.knots)) == item.knots
    looked_up = item.vocabulary in range(vocabularies) and item.slots >= 1
    return bool(
        item.column == feature.name
        and len(item.quantiles) in (0, len(QUANTILE_SHARES))
        and (scaled and np.isfinite(numbers).all())
        and (looked_up or (feature.NUMERIC and item.slots == 0))
        and (item.slots <= 1 or feature.POOLED)
    )


def _vocabulary(arrays: Arrays, index: int, embedded: int) -> Vocabulary:
    counts = arrays[f"{index}.counts"]
    if f"{index}.numbers" in arrays:
        values = pa.array(arrays[f"{index}.numbers"], pa.float32(), from_pandas=True)
    else:
        offsets = arrays[f"{index}.offsets"]
        filled = np.packbits(np.diff(offsets) > 0, bitorder="little")
        buffers = [pa.py_buffer(array) for array in (filled, offsets, arrays[f"{index}.text"])]
        values = pa.Array.from_buffers(pa.large_string(), len(counts), buffers)
        values.validate(full=True)
        values = values.cast(pa.string())
    if not (isinstance(embedded, int) and 0 <= embedded <= len(values) == len(counts)):
        raise ValueError(f"vocabulary {index} is incomplete")
    return Vocabulary(values, counts, embedded)


def _counters(arrays: Arrays, base_rates: list[float], labels: int) -> Counters:
    slots, sizes, combinations, salts, keys, counts = (arrays[f"counters.{name}"] for name in _COUNTER_ARRAYS)
    shaped = counts.shape == (len(salts) + len(keys), 2 * labels) and salts.shape == (1 + sizes.sum(),)
    typed = salts.dtype == combinations.dtype == np.int64 and combinations.ndim == 2
    possible = np.isfinite(counts).all() and counts.min() >= 0 and (combinations < len(slots)).all()
    if not (
        shaped
        and typed
        and possible
        and len(base_rates) == labels
        and all(0 < rate < 1 for rate in base_rates)
    ):
        raise ValueError("the counters are incomplete")
    return Counters(slots, sizes, combinations, salts, keys, counts, base_rates)
