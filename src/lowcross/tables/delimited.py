"""Reads delimited text strictly: a row is read whole, or it is reported with its line."""

import codecs
import csv
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lowcross.errors import InputError
from lowcross.tables import quotes, summary_words
from lowcross.tables.dialect import first_lines, sniff
from lowcross.tables.part import Part
from lowcross.tables.text import BLOCK_BYTES, MAX_LINE, SKIP_REMEDY, TextFile
from lowcross.threads import streamed

_ESCAPED = 1 << 20  # how many characters are examined, of blocks with a backslash before a quote
_FOOTER = 1000  # the most bytes in a footer
_PROSE = r"^[^\t,;|]*[^\W\d]{2}(:| [^\W\d]{2})"
_QUOTE_REMEDY = 'Put that cell in quotes and double its own quotes, as in """Big"" 5"" screen".'


class DelimitedFile(Part):
    """Every cell is read as text, so that 007 stays 007. `expected` names help to find the header."""

    def __init__(self, text: TextFile, expected: Collection[str]) -> None:
        self.text, self.path, self.name = text, text.path, str(text.path)
        self.bad_rows, self._expected = 0, expected
        self._passed_over: list[str] = []
        self._is_surveyed = False
        self.dialect = sniff(text, expected)
        self.check_width(len(self.dialect.columns))
        if any('\\"' in line for line in first_lines(text)):  # Those may have misled `sniff`.
            self._prepare()
        self.columns, self.decimal_comma = self.dialect.columns, self.dialect.decimal_comma
        self.has_header = self.dialect.skipped_lines > 0

    def _prepare(self) -> None:
        """Go through the whole file before its first row is read. A rank that reads none is spared that."""
        if not self._is_surveyed:
            if quotes.escapes_quotes(self._survey(), self.dialect.delimiter, len(self.dialect.columns)):
                self.text.rewrite(map(quotes.unescaped, self.text.lines()))
                self.dialect = sniff(self.text, self._expected)
                self._survey()
            self._is_surveyed, self._must_scan = True, self._spans_lines
        if self._must_scan:
            self._scan(errors="replace")
            self._must_scan = False

    def _head(self) -> list[bytes]:
        """The header and any titles above it."""
        return [line.encode() for line in islice(self.text.lines(), self.dialect.skipped_lines)]

    def _blocks(self) -> Iterator[bytes]:
        """The lines below the header."""
        start = sum(map(len, self._head()))
        for block in self.text.blocks(max(BLOCK_BYTES, 1024 * len(self.dialect.columns))):
            if start < len(block):
                yield block[start:]
            start = max(start - len(block), 0)

    def _survey(self) -> list[str]:
        """The first blocks that have a backslash before a quote.

        It also notes whether a cell may span lines, any hint of a total, and the sentences that a blank
        line sets apart at the end.
        """
        head, delimiter = self._head(), self.dialect.delimiter
        header, end, escaped = b"".join(head[-1:]).strip(), b"".join(head), list[str]()
        self._hints_at_summaries = self._spans_lines = False

        def surveyed(block: bytes) -> bytes:
            if not self._hints_at_summaries and (summary_words.hinted(block) or (header and header in block)):
                self._hints_at_summaries = True
            if not self._spans_lines and quotes.may_span_lines(block, delimiter):
                self._spans_lines = True
            return block

        for block in streamed(surveyed, self._blocks()):
            end = end[-_FOOTER:] + block[-_FOOTER:]
            # One character is found many times sooner than two.
            if sum(map(len, escaped)) < _ESCAPED and b"\\" in block and b'\\"' in block:
                escaped.append(block.decode(errors="replace"))
        *body, last = re.split(rf"\n[\s{re.escape(delimiter)}]*\n", end.decode(errors="replace").rstrip())
        self._footer = {line.strip() for line in last.splitlines() if body and re.search(_PROSE, line)}
        return escaped

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        self._prepare()
        self.bad_rows, self._passed_over = 0, []
        blocks = self._blocks()
        if self._spans_lines:
            blocks = quotes.whole_rows(blocks, self.dialect.delimiter)
        try:
            for table, ragged in streamed(partial(self._parse, names), blocks):
                for row in ragged:
                    self._judge(row)
                yield from table.to_batches()
        except (pa.ArrowException, UnicodeError, csv.Error) as error:
            self._scan(errors="strict")
            raise InputError(f"cannot read {self.path}: {error}.") from None

    def may_hold_summaries(self) -> bool:
        self._prepare()
        return self._hints_at_summaries or bool(self._footer)

    def summary_lines(self) -> list[str]:
        return self._passed_over

    def omissions(self) -> str:
        return self.text.omissions(self.bad_rows)

    def _parse(self, names: list[str], block: bytes) -> tuple[pa.Table, list[str]]:
        """The named columns of some whole rows, and the rows that have the wrong number of cells."""
        ragged: list[str] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            ragged.append(row.text)
            return "skip"

        if block.startswith(codecs.BOM_UTF8):  # Arrow drops one, as if the block began a file.
            block = codecs.BOM_UTF8 + block
        read = arrow_csv.ReadOptions(column_names=self.columns, block_size=len(block), use_threads=False)
        parse = arrow_csv.ParseOptions(
            delimiter=self.dialect.delimiter,
            newlines_in_values=self._spans_lines,
            ignore_empty_lines=len(self.columns) > 1,  # with one column, an empty line is a blank cell
            invalid_row_handler=set_aside,
        )
        convert = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=not block.isascii(),
        )
        table = arrow_csv.read_csv(pa.BufferReader(block), read, parse, convert)
        if self.dialect.spaced_quotes:  # To Arrow, a quote after a space is part of the value.
            table = pa.table([pc.utf8_trim(cells, ' "') for cells in table.columns], names=names)
        return table, ragged

    def _has_text(self, row: str) -> bool:
        return bool(row.strip(" \t\r\n\x1a" + self.dialect.delimiter))

    def _is_summary(self, row: str) -> bool:
        """Whether a row with the wrong number of cells is a total, a footer or a rule."""
        texts = [cell for part in row.split(self.dialect.delimiter) if (cell := part.strip(' "\r\n'))]
        return row.strip() in self._footer or summary_words.matches(
            "".join(texts[:1]), summary_words.TOTAL, summary_words.NOTE
        )

    def _judge(self, row: str) -> None:
        """Take note of a row with the wrong number of cells. One without any text is no row."""
        if self._is_summary(row):
            self._passed_over.append(row.strip())
        elif self._has_text(row):
            self.bad_rows += 1
            if not self.text.skip_bad:
                raise csv.Error("a row has the wrong number of cells")

    def _scan(self, errors: str) -> None:
        """Read the file slowly, to raise an error with the line of its first fault."""
        lines: list[str] = []  # those of the record that is being read
        line = self.dialect.skipped_lines + 1

        def noted() -> Iterator[str]:
            size = 0
            for number, text in enumerate(self.text.lines(errors), 1):
                if number > self.dialect.skipped_lines:
                    size = len(text) + (size if lines else 0)
                    if lines and size > MAX_LINE:
                        raise csv.Error
                    lines.append(text)
                    yield text
            if lines:
                raise csv.Error

        try:
            with quotes.csv_reader(noted(), self.dialect.delimiter) as reader:
                for record in reader:
                    self._check(record, lines, line)
                    line += len(lines)
                    lines.clear()
        except csv.Error:
            raise InputError(
                f"{self.path}, line {line}: a quote is never closed, or not within the limit of"
                f" {MAX_LINE:,} characters. {_QUOTE_REMEDY}"
            ) from None

    def _check(self, record: list[str], lines: list[str], line: int) -> None:
        width = len(self.dialect.columns)
        if len(lines) > 1 and quotes.swallows_rows(record, lines, self.dialect.delimiter, width):
            raise InputError(
                f"{self.path}, line {line}: a quote is never closed in this row, so the lines up to"
                f" {line + len(lines) - 1}, which has the next quote, would be lost. {_QUOTE_REMEDY}"
            )
        is_ragged = len(record) != width and any(map(self._has_text, lines))
        if is_ragged and not self.text.skip_bad and not self._is_summary("".join(lines)):
            found = "one cell" if len(record) == 1 else f"{len(record)} cells"
            joined = f", and a quote joins it to the next {len(lines) - 1:,} lines" if len(lines) > 1 else ""
            raise InputError(
                f"{self.path}, line {line}: {found} where {width} were expected{joined}."
                f" Mend the line, and put quotes round cells that hold the separator. {SKIP_REMEDY}"
            )
