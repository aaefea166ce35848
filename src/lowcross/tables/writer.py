"""Writes a table as Parquet, JSON Lines or delimited text, as the file's suffix says."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.tables import cells, formats
from lowcross.tables.layouts import lists_like

_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"^[+-]?[\d.,]*([eE][+-]?\d+)?$"


class TableWriter:
    """Writes columns that are copied from the input, and then columns of scores, which have given types.

    The first rows decide the types of the copied columns.
    """

    def __init__(self, path: Path, copied: list[str], scores: dict[str, pa.DataType]) -> None:
        self.path = path
        self.names = [*copied, *scores]
        self.defused = 0  # how many cells would have run as formulas
        self._score_types = list(scores.values())
        self.suffix, self.packing = formats.suffixes(path)
        if self.suffix in formats.UNSUPPORTED or (self.suffix in formats.PARQUET and self.packing):
            kind = f"packed {self.suffix}" if self.packing else self.suffix
            raise InputError(
                f"lowcross does not write {kind} files. End the name"
                " in .parquet, or in .csv, .tsv or .jsonl, to which you may add .gz, .bz2 or .zst."
            )
        self.as_text = self.suffix not in (*formats.PARQUET, *formats.JSON_LINES)
        self.empty = [pa.array([], pa.string())] * len(copied), [np.empty(0)] * len(scores)
        self.opened = ExitStack()
        self.writer: Any = None

    def write(self, copied: list[pa.Array], scores: list[np.ndarray]) -> None:
        """Append some rows."""
        if self.suffix in formats.JSON_LINES:
            self._write_json([*map(_json_cells, copied), *(column.tolist() for column in scores)])
            return
        typed = [
            pa.array(column if len(column) else [], kind)
            for column, kind in zip(scores, self._score_types, strict=True)
        ]
        if self.as_text:
            copied = list(map(self._text, copied))
            typed = [self._text(column) if column.type == pa.string() else column for column in typed]
        columns = [*copied, *typed]
        if self.writer is None:
            self._open([column.type for column in columns])
        try:
            self.writer.write_table(pa.table(columns, names=self.schema.names).cast(self.schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"the files give a kept column different types ({error}). Write CSV.") from None

    def _stream(self) -> Any:
        return self.opened.enter_context(pa.output_stream(self.path, compression=self.packing))

    def _write_json(self, columns: list[list[Any]]) -> None:
        if self.writer is None:
            self.writer = self._stream()
        rows = (dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True))
        self.writer.write(
            "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows).encode()
        )

    def _open(self, types: list[pa.DataType]) -> None:
        names = self._text(pa.array(self.names)).to_pylist() if self.as_text else self.names
        self.schema = pa.schema(zip(names, types, strict=True))
        if not self.as_text:
            from pyarrow import parquet  # slow to import, and text files do not need it

            self.writer = self.opened.enter_context(parquet.ParquetWriter(self.path, self.schema))
            return
        file = self._stream()
        delimiter = formats.DELIMITERS.get(self.suffix, ",")
        quoted = (name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in names)
        file.write(f"{delimiter.join(quoted)}\n".encode())
        options = csv.WriteOptions(include_header=False, delimiter=delimiter)
        self.writer = self.opened.enter_context(csv.CSVWriter(file, self.schema, write_options=options))

    def _text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type):
            column = pa.array(
                [None if cell is None else str(cell) for cell in _json_cells(column)], pa.string()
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


def _json_cells(column: pa.Array) -> list[Any]:
    """The cells as Python objects, with text for those of a type that JSON lacks."""
    return list(_json_typed(column).to_pylist())


def _json_typed(column: pa.Array) -> pa.Array:
    kind = column.type
    if cells.is_list(column):
        return lists_like(column, _json_typed(column.flatten()))
    if pa.types.is_dictionary(kind):
        return _json_typed(column.dictionary_decode())
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_finite(column), column, None)
    as_it_is = pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_nested(kind)
    return column if as_it_is else cells.text(column)
