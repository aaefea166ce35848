"""Reads tables that are in memory: pandas, Polars and Arrow tables, arrays, and Python's own containers."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.tables import structs
from lowcross.tables.chunk import chunk_rows, folded, positional_names
from lowcross.tables.objects import converting, holds_objects, to_arrow
from lowcross.tables.part import Part

FRAME_NAME = "the frame"  # what an error calls a table that has no path
_POLARS_ONLY = ("Object", "Int128", "UInt128")  # Arrow refuses these types, or takes addresses for the cells.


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
        return [(name, _unwrapped(values)) for name, values in columns]
    if hasattr(frame, "get_columns"):
        return [(series.name, _unwrapped(series)) for series in frame.get_columns()]
    if hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        return list(zip(table.column_names, table.columns, strict=True))
    raise InputError(f"cannot read a {type(frame).__name__}. Give paths, or a pandas, Polars or Arrow table.")


def _index_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The named levels of a pandas frame's index. A column of the same name wins."""
    if not hasattr(frame, "iloc") or frame.ndim != 2:
        return []
    taken = {folded(str(name)) for name in frame.columns}
    return [
        (name, _unwrapped(frame.index.get_level_values(level).to_series()))
        for level, name in enumerate(frame.index.names)
        if name is not None and folded(str(name)) not in taken
    ]


def _unwrapped(values: Any) -> Any:
    """The Arrow array inside a Polars series, or inside a pandas series of an Arrow type."""
    if type(values).__module__.startswith("polars"):
        return values.to_list() if str(values.dtype) in _POLARS_ONLY else pa.chunked_array(values)
    return pa.array(values) if hasattr(getattr(values, "dtype", None), "pyarrow_dtype") else values


class Frame(Part):
    """A table in memory."""

    def __init__(self, frame: Any, name: str) -> None:
        self.name = name
        self.has_header = not isinstance(frame, np.ndarray)
        with converting(name):
            given = [*_index_columns(frame), *frame_columns(frame)]
            members = [(keys, cells) for key, cells in given for keys in self._members(key, cells)]
        self.columns = [structs.dotted(keys) for keys, _ in members]
        self._values = [(cells, keys[1:]) for keys, cells in members]
        self.structs = structs.parents(keys for keys, _ in members)

    def _members(self, key: Any, cells: Any) -> list[structs.Keys]:
        if isinstance(cells, pa.Array | pa.ChunkedArray):
            return [keys for keys, _ in structs.typed_members((key,), cells.type)]
        if not holds_objects(cells):
            return [(key,)]
        kinds = set(map(type, cells))
        if not (kinds <= {type(None), float} or any(issubclass(kind, Mapping) for kind in kinds)):
            return [(key,)]
        members = dict(structs.python_members((key,), cells))
        blank = {structs.dotted(keys) for keys, filled in members.items() if not filled}
        self.open_structs = self.open_structs | structs.parents(members) | blank
        return list(members)

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        values = dict(zip(self.columns, self._values, strict=True))
        with converting(self.name):
            columns = {name: structs.member(*values[name]) for name in names}
            columns |= {
                name: structs.without_dicts(columns[name])
                for name in self.open_structs & self.structs & set(names)
            }
            table = pa.table(list(map(to_arrow, columns.values())), names=names)
        yield from table.to_batches(chunk_rows(len(names)))

    def digest(self) -> str:
        total = hashlib.sha256()
        for batch in self.batches(self.columns):
            for name, values in zip(self.columns, batch, strict=True):
                total.update(pa.record_batch([values], names=[name]).serialize())
                if "dictionary<" in str(values.type):  # Only a stream holds the categories' names too.
                    sink = pa.BufferOutputStream()
                    with pa.ipc.new_stream(sink, pa.schema({name: values.type})) as stream:
                        stream.write(pa.record_batch([values], names=[name]))
                    total.update(sink.getvalue())
            total.update(batch.schema.serialize())
        return total.hexdigest()
