"""Delimited text: finding a file's separator and header, then reading it strictly."""

import codecs
import csv
import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lowcross.errors import InputError
from lowcross.tables.chunk import positional_names

MAX_LINE = 1 << 20  # characters; also the least that Arrow's blocks must hold
_DELIMITERS = "\t;,|"  # in the order that settles a tie: a comma is the likelier to be part of a value
_HEAD_LINES = 200
_READ_ERRORS = (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error, csv.Error)

Records = list[tuple[int, list[str]]]  # the line that a record ends on, and its cells


class DelimitedFile:
    """One text file, perhaps gzipped. Every cell is read as text, so that 007 stays 007.

    The header is the first full row that holds one of the `expected` names; rows above it are titles.
    """

    def __init__(self, path: Path, encoding: str, expected: Collection[str], skip_bad: bool = False) -> None:
        self.skip_bad, self.bad_rows, self.cut_off = skip_bad, 0, False
        self.path, self.name, self.encoding = path, str(path), _codec(encoding)
        with path.open("rb") as file:
            self.gzipped = file.read(2) == b"\x1f\x8b"
        self.readable = path
        if skip_bad and self.gzipped:
            self._salvage()
        try:
            head = self._head()
        except _READ_ERRORS as error:
            raise self._explain(error, check_width=False) from None
        wanted = {name.strip().casefold() for name in expected}
        readings = {delimiter: _records(head, delimiter) for delimiter in _DELIMITERS}
        headers = {delimiter: _find_header(records, wanted) for delimiter, records in readings.items()}
        self.delimiter = max(
            readings,
            key=lambda mark: (headers[mark] is not None, _regularity(readings[mark][headers[mark] :])),
        )
        records, header = readings[self.delimiter], headers[self.delimiter]
        if not records:
            raise InputError(f"{path} is empty.")
        positional = any(re.fullmatch(r"column\d+", name) for name in wanted)
        if header is None and not positional and not any(map(_is_number, records[0][1])):
            header = 0  # a header without the expected name: the caller will list what it does hold
        self.has_header = header is not None
        self.skipped_lines = 0 if header is None else records[header][0]
        body = [row for _, row in (records if header is None else records[header + 1 :])]
        self.columns = positional_names(_width(body)) if header is None else _names(records[header][1], body)
        self.decimal_comma = _has_decimal_commas(body, self.delimiter)
        self.spaced_quotes = any(f'{self.delimiter} "' in line for line in head)
        self.has_rows = bool(body) or (len(self.columns) == 1 and len(head) > self.skipped_lines)

    def rename(self, names: list[str]) -> None:
        """Give the columns other names."""
        self.columns = names

    def _salvage(self) -> None:
        """If the gzip data is damaged, read its whole lines before the damage from a scratch copy."""
        try:
            with gzip.open(self.path) as file:
                file.seek(0, os.SEEK_END)
        except _READ_ERRORS:
            self._copy = NamedTemporaryFile(prefix="lowcross-")  # noqa: SIM115
            with gzip.open(self.path) as file, suppress(*_READ_ERRORS):
                self._copy.writelines(file)
            self._copy.flush()
            self.readable, self.gzipped, self.cut_off = Path(self._copy.name), False, True

    def _open(self) -> IO[str]:
        opener = gzip.open if self.gzipped else open
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return opener(self.readable, "rt", encoding=encoding, newline="")

    def _head(self) -> list[str]:
        lines: list[str] = []
        with self._open() as file:
            for line in islice(iter(lambda: file.readline(MAX_LINE), ""), _HEAD_LINES):
                if len(line) == MAX_LINE:
                    raise csv.Error(
                        f"line {len(lines) + 1} is longer than the limit, {MAX_LINE:,} characters"
                    )
                if "\0" in line:
                    raise UnicodeError
                lines.append(line)
                if len(lines) > 5 and sum(map(len, lines)) > MAX_LINE:
                    break
        return lines

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """The named columns, in the file's order of rows."""
        if not self.has_rows:
            return
        try:
            last, self.bad_rows = None, int(self.cut_off)
            with pa.input_stream(self.readable, compression="gzip" if self.gzipped else None) as stream:
                for batch in arrow_csv.open_csv(stream, *self._options(names)):
                    last = batch if len(batch) else last
                    if self.spaced_quotes:  # to Arrow, a quote that follows a space is part of the value
                        batch = pa.record_batch([pc.utf8_trim(cells, ' "') for cells in batch], names=names)
                    yield batch
            if last and self.columns[-1] in names and "\n" in str(last[self.columns[-1]][-1]):
                self._scan(check_width=True)  # a quote left open in the last column swallows the rest
        except _READ_ERRORS as error:
            raise self._explain(error, check_width=True) from None

    def _options(self, names: list[str]) -> tuple[object, ...]:
        read = arrow_csv.ReadOptions(
            column_names=self.columns,
            skip_rows=self.skipped_lines,
            encoding=self.encoding,
            block_size=max(MAX_LINE, 1024 * len(self.columns)),
            use_threads=False,
        )
        parse = arrow_csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(self.columns) > 1,  # with one column, an empty line is a blank cell
            invalid_row_handler=self._judge,
        )
        convert = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            null_values=[""],
            strings_can_be_null=True,
        )
        return read, parse, convert

    def _judge(self, row: arrow_csv.InvalidRow) -> str:
        """What becomes of a row with the wrong number of cells. One without any text is no row."""
        bad = bool(row.text.strip(" \t\x1a" + self.delimiter))
        self.bad_rows += bad
        return "error" if bad and not self.skip_bad else "skip"

    def _scan(self, check_width: bool) -> None:
        """Read the file slowly, to raise an error with the line of its first fault."""
        with self._open() as file:
            rows, line = csv.reader(file, delimiter=self.delimiter if check_width else ",", strict=True), 1
            try:
                for row in rows:
                    in_body = check_width and not self.skip_bad and line > self.skipped_lines
                    if in_body and len(row) != len(self.columns) and "".join(row).strip():
                        raise InputError(
                            f"{self.path}, line {line}: {len(row)} cells where {len(self.columns)} were"
                            " expected. Mend the line, and put quotes round cells that hold the separator."
                            " To train or evaluate without such rows, pass --skip-bad-rows."
                        )
                    line = rows.line_num + 1
            except (EOFError, zlib.error, gzip.BadGzipFile):
                raise InputError(
                    f"{self.path}, line {line}: the gzip data is cut off or damaged."
                    " Copy the file again or, to train or evaluate on what is there, pass --skip-bad-rows."
                ) from None
            except csv.Error as error:
                if check_width:
                    raise InputError(
                        f"{self.path}, line {line}: a quote is never closed, or a cell is too long ({error})."
                        " Mend the line."
                    ) from None

    def _explain(self, error: Exception, check_width: bool) -> InputError:
        try:
            if not isinstance(error, UnicodeError | csv.Error):
                self._scan(check_width)
        except (InputError, UnicodeError) as found:
            error = found
        if isinstance(error, UnicodeError):
            return InputError(
                f"{self.path} is not {self.encoding} text, gzip or Parquet. If it is text, name its encoding,"
                " as in --encoding gbk, --encoding cp1252 or --encoding utf-16."
            )
        return error if isinstance(error, InputError) else InputError(f"cannot read {self.path}: {error}.")


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown. Try utf-8, gbk, cp1252 or utf-16.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _records(lines: list[str], delimiter: str) -> Records:
    reader, records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
    try:
        for row in reader:
            if len(row) > 1 or "".join(row).strip():
                records.append((reader.line_num, [cell.strip() for cell in row]))
    except csv.Error:  # a cell too long for Python's reader: the records before it will do
        pass
    return records


def _width(rows: list[list[str]]) -> int:
    """The commonest number of cells in a row; of two as common, the first."""
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _regularity(records: Records) -> tuple[bool, float]:
    rows = [row for _, row in records]
    width = _width(rows)
    return width > 1, round(sum(len(row) == width for row in rows) / max(len(rows), 1), 1)


def _find_header(records: Records, wanted: set[str]) -> int | None:
    width = _width([row for _, row in records[len(records) // 2 :]])
    for index, (_, row) in enumerate(records[:30]):
        if 2 * sum(map(bool, row)) > width and wanted & {cell.casefold() for cell in row}:
            return index
    return None


def _names(header: list[str], body: list[list[str]]) -> list[str]:
    if body and all(len(row) == len(header) + 1 for row in body):
        # A separator ends every row, or else the rows begin with an index that the header leaves out.
        header = ["", *header] if any(row[-1] for row in body) else [*header, ""]
    while body and not header[-1] and len(header) > _width(body):
        header = header[:-1]
    return [name or f"Unnamed: {index}" for index, name in enumerate(header)]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+[.,]?\d*(e[+-]?\d+)?", cell))


def _has_decimal_commas(rows: list[list[str]], delimiter: str) -> bool:
    """Whether 1,5 is one and a half here. Outside a semicolon file, 1,234 alone does not settle it."""
    columns = ["\n".join(cells) for cells in zip_longest(*(row[:200] for row in rows), fillvalue="")]
    if any(re.search(r"(?m)^-?\d+\.\d+$", column) for column in columns):
        return False
    unlike_lists = (column for column in columns if not re.search(r",.*,", column))
    return delimiter == ";" or any(re.search(r"(?m)^-?(0,\d+|\d+,(\d\d?|\d{4,}))$", c) for c in unlike_lists)
