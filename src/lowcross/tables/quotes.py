"""Finds the quotes that would lose or misread rows of delimited text: stray ones and Spark's escapes."""

import csv
import io
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables.cells import BLANKS
from lowcross.tables.text import MAX_LINE

_LIMIT_LOCK = threading.RLock()


@contextmanager
def csv_reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[Any]:
    """Python's reader, which knows line numbers. Its limit on a cell is global, so it is put back after."""
    with _LIMIT_LOCK:
        former = csv.field_size_limit(MAX_LINE)
        try:
            yield csv.reader(lines, delimiter=delimiter, **dialect)
        finally:
            csv.field_size_limit(former)


def is_number(cell: str) -> bool:
    """Whether a cell is written like a number."""
    return bool(re.fullmatch(r"[+-]?\d++[.,]?\d*+([eE][+-]?\d+)?", cell))


def _matches(block: bytes, pattern: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(block), pattern).as_py())


def may_span_lines(block: bytes, delimiter: str) -> bool:
    """Whether a quoted cell may go on past the end of a line. False is certain."""
    left_open = rf'(^|[\r\n\x{ord(delimiter):02x}])"([^"\r\n]|"")*([\r\n]|$)'
    return b'"' in block and _matches(block, left_open)


def whole_rows(blocks: Iterable[bytes], delimiter: str) -> Iterator[bytes]:
    """The same lines, in blocks of which none ends within a quoted cell."""
    ends, waiting = rf"\r\n\x{ord(delimiter):02x}", b""
    cell = rf'(?:"(?:[^"]|"")*")?(?:[^"{ends}][^{ends}]*)?'
    for block in blocks:
        if _matches(waiting := waiting + block, rf"^(?:{cell}[{ends}])*{cell}$"):
            yield waiting
            waiting = b""
    if waiting:
        yield waiting


def swallows_rows(record: list[str], lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the later lines of a record are rows of their own, which a stray quote has joined to it.

    They are if most have a row's number of cells, with numbers where the record's first line has them.
    """
    first, *later = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()] or [[]]
    if len(later) == 1 and len(first) < width:  # The end of a true cell is followed by the rest of its row.
        return False
    sample_row = first if len(first) == width else record
    numeric = [index for index, cell in enumerate(sample_row[:width]) if is_number(cell.strip())]
    if width == 1 or not (numeric or delimiter == "\t" or len(later) > 2):
        return width == 1 and len(later) > 20

    def is_row(cells: list[str]) -> bool:
        stripped = (cells[index].strip() for index in numeric)
        return len(cells) == width and all(is_number(cell) or cell.lower() in BLANKS for cell in stripped)

    return 2 * sum(map(is_row, later)) > len(later)


def escapes_quotes(blocks: list[str], delimiter: str, width: int) -> bool:
    r"""Whether \" stands for a quote in these blocks of lines, and not for a backslash that ends a cell."""
    plain, escaped = (
        sum(_faults(block, delimiter, width) for block in form) for form in (blocks, map(unescaped, blocks))
    )
    return escaped < plain


def unescaped(text: str) -> str:
    r"""Spark's \" and \\ as other programs write them. Any other backslash, as in \N, is itself."""
    return re.sub(r'\\(["\\])', lambda escape: '""' if escape[1] == '"' else "\\", text)


def _faults(block: str, delimiter: str, width: int) -> int:
    """How many records are badly quoted or have the wrong number of cells."""
    count = 0
    with csv_reader(io.StringIO(block, newline=""), delimiter, strict=True) as reader:
        while True:
            try:
                count += len(next(reader)) not in (0, width)
            except csv.Error:
                count += 1
            except StopIteration:
                return count
