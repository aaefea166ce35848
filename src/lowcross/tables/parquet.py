"""Reads a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from lowcross.errors import InputError
from lowcross.tables.chunk import chunk_rows


class ParquetFile:
    """One part of a `Source`."""

    has_header, decimal_comma = True, False

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with self._opened() as file:
            self.columns: list[str] = file.schema_arrow.names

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
        """The named columns, in the file's order of rows."""
        with self._opened() as file:
            yield from file.iter_batches(chunk_rows(len(names)), columns=names)
