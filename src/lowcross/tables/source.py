"""Reads files, folders, globs and frames in one way: as chunks of Arrow columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import reuse_freed_memory
from lowcross.errors import InputError, listing
from lowcross.files import DataPath
from lowcross.progress import logger
from lowcross.tables import formats
from lowcross.tables.chunk import Chunk, chunk_rows, folded
from lowcross.tables.delimited import DelimitedFile
from lowcross.tables.frames import FRAME_NAME, Frame
from lowcross.tables.header import Header, find_column
from lowcross.tables.json_lines import JsonLinesFile, is_json
from lowcross.tables.layouts import plain
from lowcross.tables.parquet import ParquetFile
from lowcross.tables.part import Part
from lowcross.tables.paths import expand_paths, partition_values
from lowcross.tables.text import TextFile
from lowcross.threads import meanwhile, parallel_map


def _open(path: DataPath, encoding: str, expected: Collection[str], skip_bad: bool) -> Part | None:
    """The reader that a file's content calls for, or None if the file is empty."""
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    try:
        with Path(path).open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"PAR1"):
        return ParquetFile(path)
    text = TextFile(path, formats.packing(start), encoding, skip_bad)
    first_line = next((line for line in text.lines() if not line.isspace()), None)
    if first_line is None:
        if text.damage:
            logger.warning(f"{path}: {text.omissions(0)}.")
        return None
    return JsonLinesFile(text) if is_json(text, first_line) else DelimitedFile(text, expected)


class Source:
    """A table that can be read many times. `expected` names help to find a text file's header."""

    carried: Sequence[str] = ()  # what its chunks hold unasked, besides the table's columns

    def __init__(
        self,
        data: Any,
        encoding: str = "utf-8",
        expected: Collection[str] = (),
        name: str = FRAME_NAME,
        skip_bad: bool = False,
    ) -> None:
        paths = expand_paths(data)
        reuse_freed_memory()
        opened = (
            [_open(path, encoding, expected, skip_bad) for path in paths] if paths else [Frame(data, name)]
        )
        self.parts: list[Part] = [part for part in opened if part]
        if paths and not self.parts:
            raise InputError(f"{paths[0]} is empty.")
        self.name: str = self.parts[0].name
        self._partitions = [_partition(part) for part in self.parts]
        for part in self.parts:
            part.check_width(len(part.columns))
            if repeated := [name for name, count in Counter(part.columns).items() if count > 1]:
                raise InputError(f"{part.name} has several columns named {listing(repeated)}. Rename them.")

    @property
    def columns(self) -> list[str]:
        """The columns of the first part, the keys of later JSON Lines files, and those in folders' names.

        Other parts may hold the columns in any order.
        """
        first, *later = self.parts
        keys = [name for part in later if first.omits_blanks and part.omits_blanks for name in part.columns]
        added = dict.fromkeys([*keys, *(name for values in self._partitions for name in values)])
        known = set(map(folded, first.columns)) if added else set()
        return [*first.columns, *(name for name in added if folded(name) not in known)]

    def digests(self) -> list[str]:
        """A checksum of each file's bytes, or of a frame's cells, followed by the values in its path."""
        with meanwhile(lambda: self.parts[0].summary_rows):  # The first rows wait for that, and come next.
            pairs = zip(parallel_map(lambda part: part.digest(), self.parts), self._partitions, strict=True)
        return [digest + (f" {values}" if values else "") for digest, values in pairs]

    def without_labels(self, labels: Collection[str], trained: Iterable[str]) -> "Source":
        """Name a headerless file's columns as they were named in training, if it only lacks the labels."""
        names = [name for name in trained if re.fullmatch(r"column\d+", name)]
        if set(labels) <= set(names):
            for part in self.parts:
                if not part.has_header and len(part.columns) == len(names) - len(labels):
                    part.columns = [name for name in names if name not in labels]
        return self

    def keep_frame_rows(self) -> None:
        """Read even the totals of a frame as rows, so that its scores can become one of its columns."""
        for part in self.parts:
            part.keeps_summaries |= part.path is None

    def protect(self, out: Any) -> None:
        """Refuse an output that would replace one of these files."""
        if out and out.exists() and any(part.path and out.samefile(part.path) for part in self.parts):
            raise InputError(f"{out} is one of the inputs, and would be lost. Write to another file.")

    def report_omissions(self, blank_labels: int) -> None:
        """After a full reading, warn of the rows that were left out."""
        if blank_labels:
            logger.warning(f"{self.name}: {blank_labels:,} rows have a blank label and are left out.")
        for part in self.parts:
            if skipped := part.omissions():
                logger.warning(f"{part.name}: {skipped}.")

    @cached_property
    def header(self) -> Header:
        """The names of the columns."""
        headerless = "" if self.parts[0].has_header else " (it seems to have no header)"
        return Header(
            self.name + headerless, self.columns, {name for part in self.parts for name in part.structs}
        )

    def has(self, name: str) -> bool:
        """Whether there is such a column, in any letter case."""
        return self.header.has(name)

    def find(self, name: str, purpose: str = "") -> str:
        """The column that the user means."""
        return self.header.find(name, purpose)

    def readable(self, names: Iterable[str]) -> list[str]:
        """Those of the named columns that every part can give."""
        usable = list(names)
        for part, partition in zip(self.parts, self._partitions, strict=True):
            known = [*part.columns, *partition]
            spellings = set(map(folded, known))
            usable = [
                name for name in usable if folded(name) in spellings or self._is_blank_in(part, name, known)
            ]
        return usable

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The named columns of every row, in order."""
        names = list(dict.fromkeys(names))
        # Every part is checked before any is read.
        for part, partition in zip(self.parts, self._partitions, strict=True):
            self._locate(part, partition, names)
        for number in range(len(self.parts)):
            yield from self.part_chunks(number, names)

    def part_chunks(self, number: int, names: Sequence[str]) -> Iterator[Chunk]:
        """The same for one part, and for names that all differ."""
        part = self.parts[number]
        stored, fixed = self._locate(part, self._partitions[number], names)
        done, summaries = 0, part.summary_rows
        read = list(dict.fromkeys(stored.values())) or part.columns[:1]
        for table in _regroup(part.batches(read), chunk_rows(len(names))):
            columns = {
                name: _whole(table[stored[name]]) if name in stored else pa.repeat(fixed[name], len(table))
                for name in names
            }
            chunk = Chunk(columns, part.name, np.arange(done, done + len(table)) + 1, part.decimal_comma)
            done += len(table)
            if len(chunk := chunk.select(~np.isin(chunk.rows, summaries)) if summaries else chunk):
                yield chunk

    def _locate(
        self, part: Part, partition: Mapping[str, str | None], names: Sequence[str]
    ) -> tuple[dict[str, str], dict[str, pa.Scalar]]:
        """The part's own name for each column that it holds, and the one value that each other has in it."""
        known = dict.fromkeys([*part.columns, *partition])
        stored, fixed = {}, {}
        for name in names:
            if name not in known and self._is_blank_in(part, name, known):
                fixed[name] = pa.scalar(None, pa.string())
            elif (column := find_column(name, known, part.name)) in partition:
                fixed[name] = pa.scalar(partition[column], pa.string())
            else:
                stored[name] = column
        return stored, fixed

    def _is_blank_in(self, part: Part, name: str, known: Collection[str]) -> bool:
        """Whether the part lacks a column only because it has no value for it."""
        if folded(name) in map(folded, known):
            return False
        in_struct = any(name.startswith(f"{struct}.") for struct in part.open_structs)
        in_paths = any(name in values for values in self._partitions)
        return in_struct or in_paths or (part.omits_blanks and any(name in p.columns for p in self.parts))


def _partition(part: Part) -> dict[str, str | None]:
    """The columns in a part's path. A column of the file itself wins over one of the same name."""
    values = partition_values(part.path) if part.path else {}
    return {key: value for key, value in values.items() if folded(key) not in map(folded, part.columns)}


def _whole(column: pa.ChunkedArray) -> pa.Array:
    pieces = [plain(piece) for piece in column.chunks]
    return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)


def _regroup(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Join small batches of the same types until they have enough rows, or take 32 MB."""
    for _, alike in groupby(filter(len, batches), lambda batch: batch.schema):
        waiting, count, size = [], 0, 0
        for batch in alike:
            waiting.append(batch)
            count += len(batch)
            size += batch.get_total_buffer_size()
            if count >= rows or size > 32 << 20:
                yield pa.Table.from_batches(waiting)
                waiting, count, size = [], 0, 0
        if waiting:
            yield pa.Table.from_batches(waiting)
