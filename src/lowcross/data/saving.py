"""An encoder as two files: its description in JSON, and its vocabularies and counts as flat arrays.

Nothing is compressed, so a file cannot ask for more memory than its own size suggests.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from lowcross.data import times
from lowcross.data.counters import Counters
from lowcross.data.encoder import KNOTS, Encoder, Field, Vocabulary
from lowcross.data.roles import Column
from lowcross.data.target import Target
from lowcross.files import writing

FILES = DESCRIPTION, ARRAYS = "encoder.json", "encoder.safetensors"
_COUNTER_ARRAYS = ("slots", "sizes", "pairs", "pair_keys", "counts")


def save_encoder(encoder: Encoder, target: Target, folder: Path) -> None:
    """Write the two files."""
    arrays = {}
    for index, vocabulary in enumerate(encoder.vocabularies):
        arrays[f"{index}.counts"] = vocabulary.counts
        if vocabulary.values.type == pa.string():  # the blank is the empty string
            _, offsets, data = vocabulary.values.fill_null("").cast(pa.large_string()).buffers()
            ends = arrays[f"{index}.offsets"] = np.frombuffer(offsets, np.int64, len(vocabulary.values) + 1)
            arrays[f"{index}.text"] = np.frombuffer(data or b"", np.uint8, ends[-1])
        else:
            arrays[f"{index}.numbers"] = vocabulary.values.to_numpy(zero_copy_only=False)
    if encoder.counters:
        arrays |= {f"counters.{name}": getattr(encoder.counters, name) for name in _COUNTER_ARRAYS}
    with writing(folder / ARRAYS):
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / ARRAYS)
    description = {
        "target": asdict(target),
        "columns": [asdict(column) for column in encoder.columns.values()],
        "fields": [asdict(item) for item in encoder.fields],
        "embedded": [vocabulary.embedded for vocabulary in encoder.vocabularies],
        "counter_base_rate": encoder.counters and encoder.counters.base_rate,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")


def load_encoder(folder: Path) -> tuple[Encoder, Target]:
    """Read the two files. Kernels check no bounds, so whatever they will index by is checked here."""
    description, arrays = json.loads((folder / DESCRIPTION).read_bytes()), load_file(folder / ARRAYS)
    vocabularies = [_vocabulary(arrays, *entry) for entry in enumerate(description["embedded"])]
    columns = [Column(**column) for column in description["columns"]]
    fields = [Field(**item) for item in description["fields"]]
    for item in fields:
        _check_field(item, len(vocabularies))
    counters = None
    if (base_rate := description["counter_base_rate"]) is not None:
        slots, sizes, pairs, keys, counts = (arrays[f"counters.{name}"] for name in _COUNTER_ARRAYS)
        whole = counts.shape == (1 + sizes.sum() + len(keys), 2) and np.isfinite(counts).all()
        if not (whole and counts.min() >= 0 and 0 < base_rate < 1):
            raise ValueError("the counters are incomplete")
        counters = Counters(slots, sizes, pairs, keys, counts, base_rate)
    encoder = Encoder(columns, fields, vocabularies, counters)
    if counters and [len(encoder.vocabulary_at(slot).values) for slot in slots] != sizes.tolist():
        raise ValueError("the counters do not fit the vocabularies")
    return encoder, Target(**description["target"])


def _vocabulary(arrays: dict[str, np.ndarray], index: int, embedded: int) -> Vocabulary:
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


def _check_field(item: Field, vocabularies: int) -> None:
    with np.errstate(over="ignore"):
        numbers = np.array([*item.knots, *item.levels, item.median], np.float32)
    shares = np.array([item.blank_share, item.unknown_share], np.float32)
    scaled = len(item.knots) == len(item.levels) <= KNOTS and sorted(set(item.knots)) == item.knots
    looked_up = item.vocabulary in range(vocabularies) and item.slots >= 1
    if not (
        item.kind in ("id", "list", "number", *times.PARTS)
        and (scaled and np.isfinite(numbers).all() and np.isfinite(shares).all())
        and (looked_up or (item.kind not in ("id", "list") and item.slots == 0))
        and (item.slots <= 1 or item.kind == "list")
    ):
        raise ValueError(f"field {item.name!r} is impossible")
