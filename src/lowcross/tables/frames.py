"""Reads tables that are in memory: pandas, Polars and Arrow tables, arrays, and Python's own containers."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.tables.chunk import chunk_rows, positional_names

FRAME_NAME = "the frame"  # what an error calls a table that has no path


@contextmanager
def converting(origin: str) -> Iterator[None]:
    """Report cells that Arrow cannot hold as the user's mistake."""
    try:
        yield
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise InputError(
            f"cannot read {origin}: {error}. Give columns of equal length, with valid text."
        ) from None


def frame_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The names and columns of a table of any kind."""
    if isinstance(frame, np.ndarray) and frame.ndim == 2:
        return list(zip(positional_names(frame.shape[1]), frame.T, strict=True))
    if isinstance(frame, Sequence) and all(isinstance(row, Mapping) for row in frame):
        keys = dict.fromkeys(key for row in frame for key in row)
        return [(key, [row.get(key) for row in frame]) for key in keys]
    if isinstance(frame, Mapping) or hasattr(frame, "iloc"):  # of pandas, only what is asked for is converted
        columns = list(frame.items())
        if any(isinstance(values, str | bytes) or not isinstance(values, Sized) for _, values in columns):
            raise InputError("this is one row, and not a table. Put it in a list, as in [dict(row)].")
        return columns
    if hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        return list(zip(table.column_names, table.columns, strict=True))
    raise InputError(f"cannot read a {type(frame).__name__}. Give paths, or a pandas, Polars or Arrow table.")


class Frame:
    """A table in memory, as one part of a `Source`."""

    decimal_comma = False

    def __init__(self, frame: Any, name: str) -> None:
        self.name, self.has_header, named = name, not isinstance(frame, np.ndarray), frame_columns(frame)
        self.columns = [str(name) for name, _ in named]
        self.values = {str(name): values for name, values in named}

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with converting(self.name):
            table = pa.table([to_arrow(self.values[name]) for name in names], names=names)
        yield from table.to_batches(chunk_rows(len(names)))

    def rename(self, names: list[str]) -> None:
        self.columns, self.values = names, dict(zip(names, self.values.values(), strict=True))

    def digest(self) -> str:
        total = hashlib.sha256()
        for batch in self.batches(self.columns):
            for name, values in zip(self.columns, batch, strict=True):
                total.update(pa.record_batch([values], names=[name]).serialize())
                if "dictionary<" in str(values.type):  # Only a stream holds the categories' names too.
                    with pa.ipc.new_stream(
                        sink := pa.BufferOutputStream(), pa.schema({name: values.type})
                    ) as stream:
                        stream.write(pa.record_batch([values], names=[name]))
                    total.update(sink.getvalue())
            total.update(batch.schema.serialize())
        return total.hexdigest()


def to_arrow(values: Any) -> Any:
    """A frame's column, or a list of cells, as an Arrow array."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        array = pa.array(values, from_pandas=True)
        untyped = getattr(values, "dtype", "O") == "O"
        if not (pa.types.is_floating(array.type) and untyped and bool in map(type, values)):  # False as 0.0
            return array
    except (pa.ArrowException, OverflowError):
        pass
    lists = [cell for cell in values if isinstance(cell, list)]
    if lists and len(lists) == sum(cell is not None for cell in values):
        return pa.array(
            [cell and [_printed(item) for item in cell] for cell in values], pa.list_(pa.string())
        )
    if any("," in str(item) for cell in lists for item in cell):  # printed, the item would part in two
        raise TypeError("a column mixes lists and text")
    # Mixed types: each cell is read as it would be printed in a file.
    return pa.array([_printed(cell) for cell in values], pa.string())


def _printed(cell: Any) -> str | None:
    return None if cell is None else str(cell)
