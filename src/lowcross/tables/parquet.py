"""Reads a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.files import DataPath
from lowcross.tables import structs
from lowcross.tables.chunk import chunk_rows
from lowcross.tables.part import Part


class ParquetFile(Part):
    """As in a frame, the named levels of an index that pandas saved are the first columns."""

    def __init__(self, path: DataPath) -> None:
        self.path, self.name = path, str(path)
        with self._opened() as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
            # Spark, Hive and Impala write instants in this type, which has no way to say that it is UTC.
            self._instants = {column.path for column in file.schema if column.physical_type == "INT96"}
        if any((f.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.") for f in schema):
            _register_pandas_types()
            with self._opened() as file:
                schema = file.schema_arrow
        members = [keys for field in schema for keys, _ in structs.typed_members((field.name,), field.type)]
        self._keys = {structs.dotted(keys): keys for keys in members}
        index, self._ranges = _named_index(schema, rows)
        self.columns = [*index, *(name for name in map(structs.dotted, members) if name not in index)]
        self.structs = structs.parents(members)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow import parquet  # slow to import, and text files do not need it

        try:
            with parquet.ParquetFile(
                self.path,
                buffer_size=1 << 16,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Nanoseconds would overflow after the year 2262.
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path} is cut off or damaged ({error}). Copy or write it again."
            ) from None

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        stored = list(dict.fromkeys(self._keys[name][0] for name in names if name in self._keys))
        done = 0
        with self._opened() as file:
            for batch in file.iter_batches(chunk_rows(len(names)), columns=stored):
                yield pa.record_batch([self._column(batch, name, done) for name in names], names=names)
                done += len(batch)

    def _column(self, batch: pa.RecordBatch, name: str, first_row: int) -> pa.Array:
        if name in self._ranges:
            numbers = self._ranges[name][first_row : first_row + len(batch)]
            return pa.array(np.arange(numbers.start, numbers.stop, numbers.step))
        keys = self._keys[name]
        column = structs.member(batch[keys[0]], keys[1:])
        return column.cast(pa.timestamp("us", "UTC")) if name in self._instants else column


def _named_index(schema: pa.Schema, rows: int) -> tuple[list[str], dict[str, range]]:
    """The named levels of a saved index, and those evenly spaced integers that pandas only describes."""
    with suppress(
        ValueError, KeyError, TypeError
    ):  # Other programs write this metadata too, in their own ways.
        levels = schema.pandas_metadata["index_columns"]
        ranges = {
            str(level["name"]): numbers
            for level in levels
            if isinstance(level, dict)
            and level["name"] not in (None, *schema.names)
            and len(numbers := range(level["start"], level["stop"], level["step"])) == rows
        }
        stored = [
            level for level in levels if level in schema.names and not level.startswith("__index_level_")
        ]
        return [*ranges, *stored], ranges
    return [], {}


def _register_pandas_types() -> None:
    """Arrow knows pandas' periods and intervals only after pandas has first handed it one."""
    with suppress(ImportError):
        import pandas

        pa.array(pandas.array([], "period[D]"))
