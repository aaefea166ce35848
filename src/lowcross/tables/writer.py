"""Writes a table as Parquet or as delimited text, as the file's suffix says."""

import gzip
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.tables import cells

_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"^[+-]?[\d.,]*([eE][+-]?\d+)?$"


class TableWriter:
    """Writes columns that are copied from the input, and then columns of scores.

    The first rows decide the types of the copied columns.
    """

    def __init__(self, path: Path, copied: list[str], scores: list[str]) -> None:
        self.path, self.names, self.defused = path, [*copied, *scores], 0
        self.as_text = path.suffix.lower() not in (".parquet", ".parq", ".pq")
        self.empty = [pa.array([], pa.string())] * len(copied), [np.empty(0)] * len(scores)
        self.opened = ExitStack()
        self.writer: Any = None

    def write(self, copied: list[pa.Array], scores: list[np.ndarray]) -> None:
        """Append some rows."""
        columns = [*(map(self._text, copied) if self.as_text else copied), *map(pa.array, scores)]
        if self.writer is None:
            self._open([column.type for column in columns])
        try:
            self.writer.write_table(pa.table(columns, names=self.schema.names).cast(self.schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"the files give a kept column different types ({error}). Write CSV.") from None

    def _open(self, types: list[pa.DataType]) -> None:
        names = self._text(pa.array(self.names)).to_pylist() if self.as_text else self.names
        self.schema = pa.schema(zip(names, types, strict=True))
        if not self.as_text:
            from pyarrow import parquet  # slow to import, and text files do not need it

            self.writer = self.opened.enter_context(parquet.ParquetWriter(self.path, self.schema))
            return
        suffixes = [suffix.lower() for suffix in self.path.suffixes[-2:]]
        file = self.opened.enter_context((gzip.open if ".gz" in suffixes else open)(self.path, "wb"))
        delimiter = "\t" if ".tsv" in suffixes else ","
        quoted = (name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in names)
        file.write(f"{delimiter.join(quoted)}\n".encode())
        options = csv.WriteOptions(include_header=False, delimiter=delimiter)
        self.writer = self.opened.enter_context(csv.CSVWriter(file, self.schema, write_options=options))

    def _text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type):
            column = pa.array(
                [None if cell is None else str(cell) for cell in column.to_pylist()], pa.string()
            )
        written = cells.text(column)
        risky = pc.match_substring_regex(written, _FORMULA)
        if not pc.any(risky).as_py():
            return written
        risky = pc.and_not(risky, pc.match_substring_regex(written, _HARMLESS))
        self.defused += pc.sum(risky).as_py()
        return pc.if_else(risky, pc.binary_join_element_wise("'", written, ""), written)

    def close(self) -> None:
        """Finish the file. Without any rows, it holds the header alone."""
        if self.writer is None:
            self.write(*self.empty)
        self.opened.close()
        if self.defused:
            logger.warning(
                f"{self.defused:,} kept cells would run as formulas in a spreadsheet,"
                " so each now starts with an apostrophe. A .parquet file keeps them as they are."
            )
