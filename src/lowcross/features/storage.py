"""Saves the labels, and an encoder: its description in JSON, and its vocabularies and counts as flat arrays.

Nothing is compressed, so a file cannot ask for more memory than its own size suggests.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays, save_arrays
from lowcross.features.comparison import Comparison
from lowcross.features.counters import Counters
from lowcross.features.encoder import Encoder
from lowcross.features.kinds import KINDS
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.label import Label, Labels
from lowcross.features.position import Positions
from lowcross.features.vocabulary import Vocabulary
from lowcross.schema.layout import KNOTS, QUANTILE_SHARES, Field
from lowcross.stored import Files, write_json

FILES = DESCRIPTION, ARRAYS, LABELS = "encoder.json", "encoder.safetensors", "labels.json"
_COUNTER_ARRAYS = ("slots", "sizes", "combinations", "salts", "keys", "counts")


def save_encoder(encoder: Encoder, folder: Path) -> None:
    """Write the two files."""
    arrays: Arrays = {}
    for index, vocabulary in enumerate(encoder.vocabularies):
        arrays |= {f"{index}.{name}": array for name, array in _vocabulary_arrays(vocabulary).items()}
    if encoder.counters:
        arrays |= {f"counters.{name}": getattr(encoder.counters, name) for name in _COUNTER_ARRAYS}
    save_arrays(arrays, folder / ARRAYS)
    description = {
        "columns": [asdict(column) for column in encoder.columns.values()],
        "embedded": [vocabulary.embedded for vocabulary in encoder.vocabularies],
        "comparison": encoder.comparison and asdict(encoder.comparison),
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


def load_encoder(files: Files) -> Encoder:
    """Read the two files. Kernels check no bounds, so whatever they will index by is checked here."""
    description, arrays = files[DESCRIPTION], files[ARRAYS]
    vocabularies = [_vocabulary(arrays, *entry) for entry in enumerate(description["embedded"])]
    columns = [_column(saved, len(vocabularies)) for saved in description["columns"]]
    rates, labels = description["counter_base_rates"], files[LABELS]["items"]
    comparison = description["comparison"] and Comparison(**description["comparison"])
    if comparison:
        sizes, shifts = (
            [comparison.smallest_size, comparison.largest_size],
            np.array(comparison.alone_shifts, np.float32),
        )
        if not all(1 <= int(size) == size < 2**31 for size in sizes) or np.isfinite(shifts).sum() != len(
            labels
        ):
            raise ValueError("the comparison is impossible")
    counters = None if rates is None else _counters(arrays, rates, len(labels))
    encoder = Encoder(columns, vocabularies, counters, comparison)
    if counters:
        sizes = [len(encoder.vocabulary(encoder.layout.slot_fields[slot]).values) for slot in counters.slots]
        if sizes != counters.sizes.tolist():
            raise ValueError("the counters do not fit the vocabularies")
    if not all(isinstance(name, str) for name in encoder.columns):
        raise ValueError("a column's name is not text")
    return encoder


def save_labels(labels: Labels, folder: Path) -> None:
    """Write the one file."""
    write_json(folder / LABELS, asdict(labels))


def load_labels(files: Files) -> Labels:
    """Read and check what `save_labels` wrote."""
    weight, positions = files[LABELS]["weight"], files[LABELS].get("positions")
    items = tuple(Label(**item) for item in files[LABELS]["items"])
    labels = Labels(items, weight, Positions(**positions) if positions else None)
    names = [
        weight or "",
        *(text for label in labels.items for text in (label.column, label.positive, label.negative)),
    ]
    scales = np.array([(label.low, label.scale) for label in labels.items], np.float32)
    if not (all(isinstance(name, str) for name in names) and np.isfinite(scales).all() and labels.conditions):
        raise ValueError("the labels are impossible")
    return labels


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
