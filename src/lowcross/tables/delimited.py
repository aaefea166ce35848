"""Reads delimited text strictly: a row is read whole, or it is reported with its line."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lowcross.errors import InputError
from lowcross.tables import quotes, summary_words
from lowcross.tables.dialect import sniff
from lowcross.tables.part import Part
from lowcross.tables.text import MAX_LINE, SKIP_REMEDY, TextFile

_ESCAPED_BLOCKS = 8  # how many blocks with a backslash before a quote are examined
_FOOTER = 1000  # the most characters in a footer
_PROSE = r"^[^\t,;|]*[^\W\d]{2}(:| [^\W\d]{2})"
_QUOTE_REMEDY = 'Put that cell in quotes and double its own quotes, as in """Big"" 5"" screen".'


class DelimitedFile(Part):
    """Every cell is read as text, so that 007 stays 007. `expected` names help to find the header."""

    def __init__(self, text: TextFile, expected: Collection[str]) -> None:
        self.text, self.path, self.name = text, text.path, str(text.path)
        self.bad_rows = 0
        self._passed_over: list[str] = []
        self.dialect = sniff(text, expected)
        self.check_width(len(self.dialect.columns))
        self._block_bytes = max(MAX_LINE, 1024 * len(self.dialect.columns))
        spans_lines, escaped = self._survey()
        if quotes.escapes_quotes(escaped, self.dialect.delimiter, len(self.dialect.columns)):
            text.rewrite(map(quotes.unescaped, text.lines()))
            self.dialect = sniff(text, expected)
            spans_lines, _ = self._survey()
        self.columns, self.decimal_comma = self.dialect.columns, self.dialect.decimal_comma
        self.has_header = self.dialect.skipped_lines > 0
        if spans_lines:
            self._scan(errors="replace")

    def _survey(self) -> tuple[bool, list[str]]:
        """Whether a cell may span lines, and the first blocks that have a backslash before a quote.

        It also notes any hint of a total, and the sentences that a blank line sets apart at the end.
        """
        spans_lines = False
        escaped: list[str] = []
        head = list(islice(self.text.lines("replace"), self.dialect.skipped_lines))
        header, start, end = "".join(head[-1:]).strip(), sum(map(len, head)), ""
        self._hinted = False
        for block in self.text.blocks():
            rows, start, end = block[start:], max(start - len(block), 0), end[-_FOOTER:] + block[-_FOOTER:]
            self._hinted = (
                self._hinted
                or summary_words.matches(rows, summary_words.HINT)
                or (bool(header) and header in rows)
            )
            spans_lines = spans_lines or quotes.may_span_lines(block, self.dialect.delimiter)
            # One character is found many times sooner than two.
            if len(escaped) < _ESCAPED_BLOCKS and "\\" in block and '\\"' in block:
                escaped.append(block)
            self._make_room(block)
        *body, last = re.split(rf"\n[\s{re.escape(self.dialect.delimiter)}]*\n", end.rstrip())
        self._footer = {line.strip() for line in last.splitlines() if body and re.search(_PROSE, line)}
        return spans_lines, escaped

    def _make_room(self, rows: str) -> None:
        """Arrow cannot read a row that is longer than its blocks."""
        if 4 * len(rows) > self._block_bytes:
            self._block_bytes = max(self._block_bytes, len(rows.encode()))

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        if not self.dialect.has_rows:
            return
        self.bad_rows, self._passed_over = 0, []
        try:
            with self.text.stream() as stream:
                for batch in arrow_csv.open_csv(stream, *self._options(names)):
                    if self.dialect.spaced_quotes:  # To Arrow, a quote after a space is part of the value.
                        batch = pa.record_batch([pc.utf8_trim(cells, ' "') for cells in batch], names=names)
                    yield batch
        except (pa.ArrowException, OSError, UnicodeError) as error:
            self._scan(errors="strict")
            raise InputError(f"cannot read {self.path}: {error}.") from None

    def may_hold_summaries(self) -> bool:
        return self._hinted or bool(self._footer)

    def summary_lines(self) -> list[str]:
        return self._passed_over

    def omissions(self) -> str:
        return self.text.omissions(self.bad_rows)

    def _options(self, names: list[str]) -> tuple[object, ...]:
        read = arrow_csv.ReadOptions(
            column_names=self.columns,
            skip_rows=self.dialect.skipped_lines,
            encoding=self.text.encoding,
            block_size=self._block_bytes,
            use_threads=False,
        )
        parse = arrow_csv.ParseOptions(
            delimiter=self.dialect.delimiter,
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

    def _has_text(self, row: str) -> bool:
        return bool(row.strip(" \t\r\n\x1a" + self.dialect.delimiter))

    def _is_summary(self, row: str) -> bool:
        """Whether a row with the wrong number of cells is a total, a footer or a rule."""
        texts = [cell for part in row.split(self.dialect.delimiter) if (cell := part.strip(' "\r\n'))]
        return row.strip() in self._footer or summary_words.matches(
            "".join(texts[:1]), summary_words.TOTAL, summary_words.NOTE
        )

    def _judge(self, row: arrow_csv.InvalidRow) -> str:
        """What becomes of a row with the wrong number of cells. One without any text is no row."""
        if self._is_summary(row.text):
            self._passed_over.append(row.text.strip())
            return "skip"
        bad = self._has_text(row.text)
        self.bad_rows += bad
        return "error" if bad and not self.text.skip_bad else "skip"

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
        width = len(self.columns)
        if len(lines) > 1:
            self._make_room("".join(lines))
            if quotes.swallows_rows(record, lines, self.dialect.delimiter, width):
                raise InputError(
                    f"{self.path}, line {line}: a quote is never closed in this row, so the lines up to"
                    f" {line + len(lines) - 1}, which has the next quote, would be lost. {_QUOTE_REMEDY}"
                )
        is_ragged = len(record) != width and any(map(self._has_text, lines))
        if is_ragged and not self.text.skip_bad and not self._is_summary("".join(lines)):
            joined = f", and a quote joins it to the next {len(lines) - 1:,} lines" if len(lines) > 1 else ""
            raise InputError(
                f"{self.path}, line {line}: {len(record)} cells where {width} were expected{joined}."
                f" Mend the line, and put quotes round cells that hold the separator. {SKIP_REMEDY}"
            )
