"""The rows that `/items` and `/users` have sent. Each is kept until it is replaced."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lowcross.errors import InputError
from lowcross.eventlog import snapshots
from lowcross.eventlog.entries import Entry, Record, spelled
from lowcross.eventlog.store import EventLog
from lowcross.pipeline.joins import check_cells
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.side_tables import SideTable
from lowcross.progress import logger
from lowcross.tables.chunk import Chunk
from lowcross.tables.records import RecordChunk

SNAPSHOT = "tables"


class Upsert(NamedTuple):
    """One row of a side table."""

    key: list[str]  # the columns by which the table is joined
    received: float
    row: Record
    is_version: bool


class Upserts:
    """In the order in which they came."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, ...], Upsert] = {}

    def all(self) -> list[Upsert]:
        return list(self._latest.values())

    def add(self, upserts: Sequence[Upsert]) -> None:
        """Take later rows."""
        for upsert in upserts:
            # Rows of one key with other columns may be for another table, so both are kept.
            name = (*upsert.key, *(spelled(upsert.row[column]) for column in upsert.key), *sorted(upsert.row))
            name += (json.dumps(upsert),) * upsert.is_version
            self._latest.pop(name, None)
            self._latest[name] = upsert


def of_entry(entry: Entry) -> list[Upsert]:
    """The rows of an entry of the kind TABLE."""
    return [Upsert(entry.key, entry.received, row, entry.versions) for row in entry.rows]


def packed(upserts: Sequence[Upsert]) -> Iterator[bytes]:
    """The content of a snapshot."""
    return (json.dumps(upsert).encode() + b"\n" for upsert in upserts)


def restored(log: EventLog) -> tuple[int, list[Upsert]]:
    """The position and the rows of a log's snapshot."""
    position, content = snapshots.load(log, SNAPSHOT) or (0, bytearray())
    return position, [Upsert(*json.loads(line)) for line in content.splitlines()]


def upserted(pipeline: Pipeline, table: SideTable, rows: Chunk, now: float) -> Pipeline:
    """The pipeline with rows put into one of its tables, unless it cannot read them."""
    check_cells(
        pipeline, replace(rows, columns={n: c for n, c in rows.columns.items() if n in table.columns})
    )
    tables = (other.upserted(rows, now) if other is table else other for other in pipeline.tables)
    return replace(pipeline, tables=tuple(tables))


def applied(pipeline: Pipeline, upserts: Sequence[Upsert]) -> Pipeline:
    """The pipeline with the rows in each table that has their key and any of their columns."""
    for number, table in enumerate(pipeline.tables):
        fitting = [
            upsert
            for upsert in upserts
            if tuple(upsert.key) == table.keys and not table.columns.keys().isdisjoint(upsert.row)
        ]
        # Only a table of versions cares when each row came.
        for now, group in groupby(
            fitting, (lambda upsert: upsert.received) if table.versions else lambda _: 0.0
        ):
            pipeline = _with_readable(pipeline, number, [upsert.row for upsert in group], now)
    return pipeline


def _with_readable(pipeline: Pipeline, number: int, rows: list[Record], now: float) -> Pipeline:
    """The pipeline with those rows that one of its tables can read. Others were for another model."""
    table = pipeline.tables[number]
    cells = {name: [row.get(name) for row in rows] for name in set[str]().union(*rows)}
    try:
        chunk = RecordChunk(cells, f"the rows sent for {table.name}", np.arange(1, len(rows) + 1))
        return upserted(pipeline, table, chunk, now)
    except InputError as error:
        if len(rows) == 1:
            logger.warning(f"a row is left out of a side table: {error.message}")
            return pipeline
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        pipeline = _with_readable(pipeline, number, half, now)
    return pipeline
