"""Reads the table that was given as `--outcomes`: which label each row is, and when it happened."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.dataset.clock import Clock, date_columns, has_hours, may_date_an_event
from lowcross.errors import InputError, listing
from lowcross.features.label import USUAL_PAIRS, spellings
from lowcross.features.sample import ColumnSample, name_words
from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk, concatenate, folded
from lowcross.tables.source import Source

MOST_OUTCOMES = 50_000_000  # rows, all of which are held in memory


def open_outcomes(data: Any, log: Source, settings: Settings) -> Source:
    """The table, whose header is known by the columns that it shares with the log."""
    return Source(data, settings.encoding, log.columns[:200], "the outcomes", settings.skip_bad_rows)


def read_whole(source: Source) -> Chunk:
    """Every column but those in folders' names, which tell of the export."""
    names = [name for name in source.readable(source.columns) if any(name in p.columns for p in source.parts)]
    chunks, rows = [], 0
    for chunk in source.chunks(names):
        chunks.append(chunk)
        if (rows := rows + len(chunk)) > MOST_OUTCOMES:
            raise InputError(
                f"{source.name} has over {MOST_OUTCOMES:,} rows, and outcomes are held in memory."
                " Give a shorter period, and go on with --init."
            )
    source.report_omissions(0)
    if not chunks:
        raise InputError(f"{source.name} has no rows, so nothing happened to any row that was shown.")
    return concatenate(chunks, names, source.name)


class OutcomeTable:
    """The outcomes of a log, which goes by this `clock` if it has one.

    In a log that `has_hours`, an outcome with only a date is taken to happen as that day ends.
    """

    def __init__(self, rows: Chunk, settings: Settings, clock: Clock | None, has_hours: bool) -> None:
        self.rows, self._settings, self._clock, self._has_hours = rows, settings, clock, has_hours
        self._names = {folded(name): name for name in rows.columns}
        self.dates = date_columns(rows, settings)  # each column of times, with its form
        if clock and clock.form == "number":
            named = [name for name in rows.columns if ColumnSample(name, rows, settings).named_like_time]
            self.dates = dict.fromkeys([*named, *filter(None, [self.column(clock.column)])], "number")
        elif clock and (name := self.column(clock.column)):
            self.dates.setdefault(name, clock.form)

    def column(self, name: str) -> str | None:
        """Its column of this name, in any letter case."""
        return self._names.get(folded(name))

    def values(self, labels: list[str]) -> np.ndarray:
        """(rows, labels). A label is a column, a kind of event in one, or else the name of every row."""
        others = [name for name in labels if not self.column(name)]
        kinds = self._kinds(others)
        if kinds is None and len(others) > 1:
            raise InputError(
                f"{self.rows.origin} does not tell {listing(others)} apart. Give it a column for each,"
                " or one column that holds each row's label by its name."
            )

        def read(label: str) -> np.ndarray:
            if name := self.column(label):
                return self._numbers(name)
            is_label = True if kinds is None else cells.mask(pc.equal(kinds, folded(label)))
            return np.where(is_label, np.ones(len(self.rows)), np.nan)

        return np.stack([read(label) for label in labels], axis=1)

    def _kinds(self, labels: list[str]) -> pa.Array | None:
        """The column that holds the labels' names, such as click and purchase."""
        names = pa.array(map(folded, labels), pa.string())
        for column in self.rows.columns.values() if labels else ():
            if column.type == pa.string() or pa.types.is_dictionary(column.type):
                is_few = len(distinct := column.unique()) <= 100
                if is_few and pc.any(pc.is_in(spellings(distinct), names)).as_py():
                    return spellings(column)
        return None

    def _numbers(self, name: str) -> np.ndarray:
        """A label's column as numbers. In a column of times, such as `bought_at`, each time is a 1."""
        if name in self.dates and name not in self._settings.value_label:
            return np.where(np.isnan(self._seconds(name)), np.nan, 1)
        written = spellings(self.rows.single(name))
        distinct = set(written.unique().drop_null().to_pylist())
        if self._settings.positive and (positive := folded(self._settings.positive)) in distinct:
            return cells.mask(pc.equal(written, positive)).astype(float)
        for pair in USUAL_PAIRS:
            if distinct <= set(pair) and name not in self._settings.value_label:
                return cells.mask(pc.equal(written, pair[0])).astype(float)
        return self.rows.numbers(name, "Say which value counts with --positive.")

    def seconds(self, label: str) -> np.ndarray | None:
        """When each row's outcome happened: by a column named after the label, or else by the finest."""
        shared = self._clock and self.column(self._clock.column)
        root = name_words(label)[-1].removesuffix("e")
        named = [name for name in self.dates if any(word.startswith(root) for word in name_words(name))]
        names = named or [name for name in self.dates if may_date_an_event(name)]
        if not (names and self._clock):
            return None
        read = {name: self._seconds(name) for name in names}
        # Beside another column of times, the one that the log has too tells when the row was shown.
        return read[
            max(
                names, key=lambda name: (has_hours(read[name]), name != shared, np.isfinite(read[name]).sum())
            )
        ]

    def shown_seconds(self) -> np.ndarray | None:
        """The times in the column that the log goes by, if this table has it too."""
        name = self._clock and self.column(self._clock.column)
        return self._seconds(name) if name else None

    def _seconds(self, name: str) -> np.ndarray:
        seconds, bad = times.seconds(self.rows.single(name), self.dates[name], self._settings.timezone)
        if len(bad):
            raise self.rows.error(name, bad[0], "is not a time. Write it as 2024-03-01 14:30:00.")
        as_written = np.nan_to_num(times.seconds(self.rows[name][:1000], self.dates[name])[0])
        are_dates = self.dates[name] != "number" and as_written.any() and not (as_written % times.DAY).any()
        return np.asarray(seconds + (times.DAY - 0.001) * (are_dates and self._has_hours))
