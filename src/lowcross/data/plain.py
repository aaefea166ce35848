"""A short cut for a few rows of Python objects: all ids are converted in one call, and all numbers in one.

It takes only cells that need no interpreting. For anything else it gives None, and `Source` reads the rows.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.data.encoder import Cells, Encoder, read_numbers
from lowcross.data.source import Chunk, to_arrow

MOST_CELLS = 30_000  # past this, converting column by column is as quick


def read_plain(data: Any, encoder: Encoder) -> Cells | None:
    """The cells of a small list of dicts or pandas frame."""
    try:
        if type(data) is list and 0 < len(data) * len(encoder.inputs) <= MOST_CELLS:
            if all(type(row) is dict for row in data):
                return _read(lambda names: [row[name] for name in names for row in data], len(data), encoder)
        elif (
            hasattr(data, "iloc")
            and data.ndim == 2
            and 0 < data.size <= MOST_CELLS
            and data.columns.is_unique
        ):
            columns = dict(zip(data.columns.tolist(), data.to_numpy(object).T.tolist(), strict=True))
            return _read(lambda names: list(chain(*(columns[name] for name in names))), len(data), encoder)
    except (pa.ArrowException, KeyError, TypeError, ValueError, OverflowError):
        pass
    return None


def _read(gathered: Callable[[list[str]], list[Any]], rows: int, encoder: Encoder) -> Cells:
    """`gathered` gives the cells of some columns, one column after another."""
    ids = gathered(encoder.id_columns)
    if int in map(type, ids):
        ids = [str(cell) if type(cell) is int else cell for cell in ids]
    plain = [item.column for item in encoder.numbers if item.kind == "number"]
    numbers = pa.array(gathered(plain), pa.float64(), from_pandas=True).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        numbers = numbers.astype(np.float32).reshape(len(plain), rows)
    rest = [name for name in encoder.inputs if encoder.columns[name].role in ("multi", "time")]
    chunk = Chunk({name: to_arrow(gathered([name])) for name in rest}, "the rows", np.arange(rows) + 1)
    if times := [item for item in encoder.numbers if item.kind != "number"]:
        order = np.argsort([item.kind != "number" for item in encoder.numbers], kind="stable")
        numbers = np.vstack([numbers, read_numbers(chunk, times, encoder.columns)])[np.argsort(order)]
    return Cells(numbers, pa.array(ids, pa.string(), from_pandas=True), chunk)
