"""Guesses a delimited file's separator, header and decimal mark from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

from lowcross.errors import InputError
from lowcross.tables.chunk import folded, positional_names
from lowcross.tables.quotes import csv_reader, is_number
from lowcross.tables.text import MAX_LINE, TextFile

# In the order that settles a tie: a comma is the likelier to be part of a value. The last is Hive's.
_DELIMITERS = "\t;,|\x01"
_OTHER_SEPARATORS = {"::": "'::'", None: "spaces", ":": "':'", "^": "'^'", "~": "'~'"}
_SPARSE_ROW = r"[+-]?[\d.]++(\s++(qid:\d++|\d++:[\d.:eE+-]++))++\s*+(#.*)?\s*"
_HEAD_LINES = 200

Records = list[tuple[int, list[str]]]  # the line that a record ends on, and its cells


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written."""

    delimiter: str
    columns: list[str]
    skipped_lines: int  # the header and any titles above it
    decimal_comma: bool
    spaced_quotes: bool  # whether a space comes between a separator and a quote


def sniff(text: TextFile, expected: Collection[str]) -> Dialect:
    """The header is the first full row that holds one of the `expected` names; rows above it are titles."""
    head = first_lines(text)
    wanted = set(map(folded, expected))
    readings = {delimiter: _records(head, delimiter) for delimiter in _DELIMITERS}
    headers = {delimiter: _find_header(records, wanted) for delimiter, records in readings.items()}
    delimiter = max(
        readings, key=lambda mark: (headers[mark] is not None, _regularity(readings[mark][headers[mark] :]))
    )
    records, header = readings[delimiter], headers[delimiter]
    if not records:
        raise InputError(
            f"{text.path} has no row in its first {len(head)} lines. Mend or delete those lines."
        )
    if header is None:
        _refuse_other_text(text, head, wanted, regular=_regularity(records) == (True, 1))
    positional = any(re.fullmatch(r"column\d+", name) for name in wanted)
    if header is None and not positional and not any(map(is_number, records[0][1])):
        header = 0  # a header without the expected name: the caller will list what it does hold
    skipped = 0 if header is None else records[header][0]
    body = [row for _, row in (records if header is None else records[header + 1 :])]
    columns = positional_names(_width(body)) if header is None else _names(records[header][1], body)
    decimal_comma = _has_decimal_commas(body, delimiter)
    spaced = _has_spaced_quotes(head, delimiter)
    return Dialect(delimiter, columns, skipped, decimal_comma, spaced)


def first_lines(text: TextFile) -> list[str]:
    """Those by which the dialect is guessed."""
    lines: list[str] = []
    size = 0
    for line in islice(text.lines(), _HEAD_LINES):
        if "\0" in line:
            raise text.wrong_encoding(f"line {len(lines) + 1} has a NUL character")
        lines.append(line)
        if (size := size + len(line)) > MAX_LINE and len(lines) > 5:
            break
    return lines


def _refuse_other_text(text: TextFile, head: list[str], wanted: set[str], regular: bool) -> None:
    """Say what a file without the expected header is, if it is a table in some other form."""
    lines = [line.strip() for line in head if line.strip()]
    if not lines:
        return
    if 2 * sum(bool(re.fullmatch(_SPARSE_ROW, line)) for line in lines) > len(lines):
        raise InputError(
            f"{text.path} is in the libsvm or libffm format, which lowcross does not read."
            " Give the raw table, with a column for each field."
        )
    for separator, shown in _OTHER_SEPARATORS.items():
        widths = {len(line.split(separator)) for line in lines}
        named = wanted.intersection(cell.strip('" ') for cell in lines[0].casefold().split(separator))
        if min(widths) > 1 and (named or (len(widths) == 1 and not regular)):
            raise InputError(
                f"{text.path} seems to be separated by {shown}, which lowcross does not read."
                " Save it with commas, tabs, semicolons or bars."
            )


def _records(lines: list[str], delimiter: str) -> Records:
    records = []
    # A quote that is never closed makes a cell too long. Reading the rows will report it.
    with csv_reader(lines, delimiter, skipinitialspace=True) as reader, suppress(csv.Error):
        for row in reader:
            if len(row) > 1 or "".join(row).strip():
                records.append((reader.line_num, [cell.strip() for cell in row]))
    return records


def _has_spaced_quotes(lines: list[str], delimiter: str) -> bool:
    with csv_reader(lines, delimiter) as reader, suppress(csv.Error):
        return any(cell.startswith(' "') for row in reader for cell in row[1:])
    return False


def _width(rows: list[list[str]]) -> int:
    """The commonest number of cells in a row. In a tie, the number that comes first wins."""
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


def _has_decimal_commas(rows: list[list[str]], delimiter: str) -> bool:
    """Whether 1,5 is one and a half here. Outside a semicolon file, 1,234 alone does not settle it."""
    columns = ["\n".join(cells) for cells in zip_longest(*(row[:200] for row in rows), fillvalue="")]
    if any(re.search(r"(?m)^-?\d+\.\d+$", column) for column in columns):
        return False
    unlike_lists = (column for column in columns if not re.search(r",[^,\n]*+,", column))
    return delimiter == ";" or any(re.search(r"(?m)^-?(0,\d+|\d+,(\d\d?|\d{4,}))$", c) for c in unlike_lists)
