"""Reads files, folders, globs and frames in one way: as chunks of Arrow columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing, suggestion
from lowcross.files import digest
from lowcross.progress import logger
from lowcross.tables.chunk import Chunk, chunk_rows, positional_names
from lowcross.tables.delimited import DelimitedFile
from lowcross.tables.frames import FRAME_NAME, Frame
from lowcross.tables.parquet import ParquetFile
from lowcross.tables.paths import expand_paths

MAX_COLUMNS = 20_000


def _whole(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_string_view(column.type) or pa.types.is_large_string(column.type):
        column = column.cast(pa.string())
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def find_column(name: str, columns: Collection[str], where: str, purpose: str = "") -> str:
    """The column with this name, in any letter case."""
    if name in columns:
        return name
    matches = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    if len(matches) != 1:
        raise InputError(f"{where} has no column {name!r}{purpose}. {suggestion(name, columns)}")
    return matches[0]


def _open(
    path: Path, encoding: str, expected: Collection[str], skip_bad: bool
) -> DelimitedFile | ParquetFile:
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    return ParquetFile(path) if start == b"PAR1" else DelimitedFile(path, encoding, expected, skip_bad)


class Source:
    """A table that can be read many times. `expected` names help to find a text file's header."""

    def __init__(
        self,
        data: Any,
        encoding: str = "utf-8",
        expected: Collection[str] = (),
        name: str = FRAME_NAME,
        skip_bad: bool = False,
    ) -> None:
        paths = expand_paths(data)
        self.parts: list[Any] = (
            [_open(path, encoding, expected, skip_bad) for path in paths] if paths else [Frame(data, name)]
        )
        self.name: str = self.parts[0].name
        for part in self.parts:
            if len(part.columns) > MAX_COLUMNS:
                raise InputError(
                    f"{part.name} has {len(part.columns):,} columns; the limit is {MAX_COLUMNS:,}."
                )
            if repeated := [name for name, count in Counter(part.columns).items() if count > 1]:
                raise InputError(f"{part.name} has several columns named {listing(repeated)}. Rename them.")

    @property
    def columns(self) -> list[str]:
        """The columns of the first part. Other parts may hold them in any order."""
        return list(self.parts[0].columns)

    def digests(self) -> list[str]:
        """A checksum of each file's bytes, or of a frame's cells."""
        return [part.digest() if isinstance(part, Frame) else digest(part.path) for part in self.parts]

    def without_label(self, label: str, count: int) -> "Source":
        """Name a headerless file's columns as training's `count` were named, if it only lacks the label."""
        names = positional_names(count)
        for part in self.parts:
            if not part.has_header and len(part.columns) == count - 1 and label in names:
                part.rename([name for name in names if name != label])
        return self

    def protect(self, out: Any) -> None:
        """Refuse an output that would replace one of these files."""
        if (
            out
            and out.exists()
            and any(hasattr(part, "path") and out.samefile(part.path) for part in self.parts)
        ):
            raise InputError(f"{out} is one of the inputs, and would be lost. Write to another file.")

    def report_omissions(self, blank_labels: int) -> None:
        """After a full reading, warn of the rows that were left out."""
        if blank_labels:
            logger.warning(f"{self.name}: {blank_labels:,} rows have a blank label and are left out.")
        for part in self.parts:
            if isinstance(part, DelimitedFile) and part.bad_rows:
                end = ", and whatever followed the damage to its gzip data" * part.cut_off
                logger.warning(f"{part.name}: {part.bad_rows:,} bad rows were skipped{end}.")

    def has(self, name: str) -> bool:
        """Whether there is such a column, in any letter case."""
        return name.strip().casefold() in {column.strip().casefold() for column in self.columns}

    def find(self, name: str, purpose: str = "") -> str:
        """The column that the user means."""
        headerless = "" if self.parts[0].has_header else " (it seems to have no header)"
        return find_column(name, self.columns, self.name + headerless, purpose)

    def matching(self, pattern: str, purpose: str = "") -> list[str]:
        """The column with this name, or else those that it matches as a glob."""
        names = self.columns
        matches = [] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        return matches or [self.find(pattern, purpose)]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The named columns of every row, in order."""
        names = list(dict.fromkeys(names))
        # Every part is checked before any is read.
        found = []
        for part in self.parts:
            known = dict.fromkeys(part.columns)
            found.append([find_column(name, known, part.name) for name in names])
        for part, own in zip(self.parts, found, strict=True):
            done = 0
            for table in _regroup(part.batches(list(dict.fromkeys(own))), chunk_rows(len(names))):
                columns = {name: _whole(table[column]) for name, column in zip(names, own, strict=True)}
                yield Chunk(columns, part.name, np.arange(done, done + len(table)) + 1, part.decimal_comma)
                done += len(table)


def _regroup(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Join small batches until they have enough rows, or take 32 MB."""
    waiting, count, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        count, size = count + len(batch), size + batch.get_total_buffer_size()
        if count >= rows or (count and size > 32 << 20):
            yield pa.Table.from_batches(waiting)
            waiting, count, size = [], 0, 0
    if count:
        yield pa.Table.from_batches(waiting)
