"""Files, folders, globs and frames, all read the same way: as chunks of Arrow columns."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lowcross.data import cells
from lowcross.data.delimited import DelimitedFile, positional_names
from lowcross.errors import InputError, listing, suggestion
from lowcross.files import as_path, digest
from lowcross.progress import log

MAX_COLUMNS = 20_000
CHUNK_CELLS = 1 << 20
_SUFFIXES = ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".gz", ".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file or frame."""

    columns: dict[str, pa.Array]
    origin: str
    rows: np.ndarray  # each row's number in its origin, from 1, not counting a header
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> pa.Array:
        return self.columns[name]

    def select(self, keep: np.ndarray) -> "Chunk":
        """The rows where `keep` is true."""
        if keep.all():
            return self
        kept = pa.array(keep)
        columns = {name: values.filter(kept) for name, values in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[keep])

    def error(self, name: str, index: int, problem: str) -> InputError:
        """An error about one cell."""
        value = self[name][int(index)].as_py()
        shown = "a blank" if value is None else listing([value])
        return InputError(f"{self.origin}, row {self.rows[index]}, column {name!r}: {shown} {problem}")

    def single(self, name: str) -> pa.Array:
        """A column that must hold one value a cell."""
        values = self[name]
        if pa.types.is_nested(values.type) and len(values):
            raise self.error(name, 0, "is not a single value. Give one value a cell, or --drop the column.")
        return values

    def listed(self, name: str) -> pa.Array:
        """A column that must hold lists of single values, or text."""
        values = self[name]
        if cells.is_list(values) and not pa.types.is_nested(values.type.value_type):
            return values
        return self.single(name)

    def numbers(self, name: str, remedy: str = "Mend it, or leave the cell blank.") -> np.ndarray:
        """A column as float64, with NaN for blanks."""
        values, bad = cells.numbers(self.single(name), self.decimal_comma)
        if len(bad):
            raise self.error(name, bad[0], f"is not a number. {remedy}")
        return values


class _ParquetFile:
    has_header, decimal_comma = True, False

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        try:
            with pq.ParquetFile(path) as file:
                self.columns: list[str] = file.schema_arrow.names
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is cut off or damaged ({error}). Copy or write it again.")

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
                yield from file.iter_batches(chunk_rows(len(names)), columns=names)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None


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


class _Frame:
    decimal_comma = False

    def __init__(self, frame: Any, name: str) -> None:
        self.name, self.has_header, named = name, not isinstance(frame, np.ndarray), frame_columns(frame)
        self.columns = [str(name) for name, _ in named]
        self.values = {str(name): values for name, values in named}

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            table = pa.table([to_arrow(self.values[name]) for name in names], names=names)
        except (pa.ArrowException, TypeError, UnicodeError) as error:
            raise InputError(
                f"cannot read {self.name}: {error}. Give columns of equal length, with valid text."
            ) from None
        yield from table.to_batches(chunk_rows(len(names)))

    def rename(self, names: list[str]) -> None:
        self.columns, self.values = names, dict(zip(names, self.values.values(), strict=True))

    def digest(self) -> str:
        total = hashlib.sha256()
        for batch in self.batches(self.columns):
            for name, values in zip(self.columns, batch, strict=True):
                total.update(pa.record_batch([values], names=[name]).serialize())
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


def chunk_rows(columns: int) -> int:
    """How many rows of this many columns are read at a time."""
    return min(max(CHUNK_CELLS // max(columns, 1), 1024), 1 << 16)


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


def expand_paths(data: Any) -> list[Path] | None:
    """The files that paths, folders and globs stand for, in order; None if the data is a frame."""
    entries = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | os.PathLike) for e in entries):
        return None
    files: list[Path] = []
    for entry in entries:
        path = as_path(entry)
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = [file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])]
        if not found:
            problem = "holds no CSV, TSV or Parquet files" if matches else "does not exist"
            raise InputError(f"{entry} {problem}. Check the path.")
        files += dict.fromkeys(found)  # `**` matches a folder and its files too
    if not files:
        raise InputError("no data was given.")
    return files


def _folder_files(folder: Path) -> list[Path]:
    """Data files at any depth, without hidden ones and markers such as _SUCCESS."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and (path.suffix.lower() in _SUFFIXES or path.suffix[1:].isdigit())
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and path.stat().st_size
    )


def _open(
    path: Path, encoding: str, expected: Collection[str], skip_bad: bool
) -> DelimitedFile | _ParquetFile:
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    return _ParquetFile(path) if start == b"PAR1" else DelimitedFile(path, encoding, expected, skip_bad)


class Source:
    """A table that can be read many times. `expected` names help to find a text file's header."""

    def __init__(
        self,
        data: Any,
        encoding: str = "utf-8",
        expected: Collection[str] = (),
        name: str = "the frame",
        skip_bad: bool = False,
    ) -> None:
        paths = expand_paths(data)
        self.parts: list[Any] = (
            [_open(path, encoding, expected, skip_bad) for path in paths] if paths else [_Frame(data, name)]
        )
        self.name: str = self.parts[0].name
        self._digests: list[str] = []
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
        if not self._digests:
            self._digests = [
                part.digest() if isinstance(part, _Frame) else digest(part.path) for part in self.parts
            ]
        return self._digests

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
            log.warning(f"{self.name}: {blank_labels:,} rows have a blank label and are left out.")
        for part in self.parts:
            if isinstance(part, DelimitedFile) and part.bad_rows:
                end = ", and whatever followed the damage to its gzip data" * part.cut_off
                log.warning(f"{part.name}: {part.bad_rows:,} bad rows were skipped{end}.")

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
