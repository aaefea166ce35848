"""Reads a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from lowcross.errors import InputError
from lowcross.tables import structs
from lowcross.tables.chunk import chunk_rows
from lowcross.tables.part import Part


class ParquetFile(Part):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with self._opened() as file:
            schema = file.schema_arrow
        if any((f.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.") for f in schema):
            _register_pandas_types()
            with self._opened() as file:
                schema = file.schema_arrow
        members = [keys for field in schema for keys, _ in structs.typed_members((field.name,), field.type)]
        self.columns, self.structs = list(map(structs.dotted, members)), structs.parents(members)
        self._keys = dict(zip(self.columns, members, strict=True))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow import parquet  # slow to import, and text files do not need it

        try:
            with parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path} is cut off or damaged ({error}). Copy or write it again."
            ) from None

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        members = [self._keys[name] for name in names]
        stored = list(dict.fromkeys(keys[0] for keys in members))
        with self._opened() as file:
            for batch in file.iter_batches(chunk_rows(len(names)), columns=stored):
                columns = [structs.member(batch[keys[0]], keys[1:]) for keys in members]
                yield pa.record_batch(columns, names=names)


def _register_pandas_types() -> None:
    """Arrow knows pandas' periods and intervals only after pandas has first handed it one."""
    with suppress(ImportError):
        import pandas

        pa.array(pandas.array([], "period[D]"))
