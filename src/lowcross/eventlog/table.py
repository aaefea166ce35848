"""Reads an event log as a table, with one row for each event and all that happened to it."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lowcross.eventlog import upserts
from lowcross.eventlog.entries import SHOWN, TABLE, Damaged, Entry, Record, spelled
from lowcross.eventlog.store import EventLog
from lowcross.eventlog.upserts import Upsert, Upserts
from lowcross.live.identities import Identities, server_deliveries
from lowcross.live.ledger import Ledger
from lowcross.progress import logger


@dataclass
class EventTable:
    """The events of a log after some position. It holds about 50 bytes for each, and its later outcomes.

    Args:
        learned: Events to leave out.
        only_settled: End before the first request whose delay has not passed. Otherwise such a request's
            rows have blank labels, unless something happened to them.
    """

    log: EventLog
    after: int = 0
    learned: Ledger | None = None
    only_settled: bool = False
    rows: int = field(default=0, init=False)
    through: int = field(default=0, init=False)  # the position up to which no row is left for later
    columns: dict[str, set[type]] = field(default_factory=dict, init=False)  # with their cells' types
    added: set[str] = field(default_factory=set, init=False)  # the columns that no sender gave

    def __post_init__(self) -> None:
        self._now, self.through = time.time(), self.after
        self._kept: dict[int, np.ndarray] = {}  # for each position, its rows that are an event's first
        self._outcomes: dict[int, Record] = {}  # that came later, by the event's row
        self._upserts, identities, has_ended = Upserts(), Identities(), False
        sent_after, rows = upserts.restored(self.log)
        self._upserts.add(rows)
        for position, entry in self._entries(min(self.after, sent_after), warn=True):
            if entry.kind == TABLE:
                self._upserts.add(upserts.of_entry(entry))
            elif position > self.after:
                has_ended |= self.only_settled and entry.due > self._now
                # Whole events need not wait, since the next model will know that it has learned them.
                may_add = not has_ended or (entry.kind != SHOWN and self.learned is not None)
                self._survey(position, entry, identities, may_add)
            if not has_ended:
                self.through = max(self.through, position)
        self.rows = identities.used

    @property
    def upserts(self) -> list[Upsert]:
        """The rows that were sent for side tables."""
        return self._upserts.all()

    def _entries(self, after: int, warn: bool = False) -> Iterator[tuple[int, Entry]]:
        for position, stored in self.log.entries(after):
            try:
                yield position, Entry.decode(stored)
            except Damaged:
                if warn:
                    logger.warning(f"a batch in {self.log.place} is damaged, and is left out.")

    def _survey(self, position: int, entry: Entry, identities: Identities, may_add: bool) -> None:
        names, times = entry.events()
        addable = np.full(len(names), may_add)
        addable[entry.outcomes] = False  # Without the rest of their request, they would be clicks alone.
        if self.learned:
            addable &= ~(self.learned.holds(names) | (times <= self.learned.floor))
        first = identities.used
        rows = identities.place(names, addable, server_deliveries(names, entry.received))
        is_first = rows > np.maximum.accumulate(np.append(first - 1, rows))[:-1]
        for index in np.flatnonzero(~is_first & (rows >= 0)).tolist():
            _complete(self._outcomes.setdefault(int(rows[index]), {}), entry.rows[index], entry.negatives)
        if is_first.any():
            self._kept[position] = np.packbits(is_first)
            rows_and_labels = [*entry.rows, entry.negatives]
            for name, kind in dict.fromkeys(
                (n, type(cell)) for row in rows_and_labels for n, cell in row.items()
            ):
                self.columns.setdefault(name, set()).add(kind)
            self.added.update(entry.added)

    def write(self, path: Path, columns: list[str]) -> None:
        """Write these columns as JSON Lines. One that holds both text and numbers becomes text."""
        number, texts = 0, [name for name in columns if str in self.columns[name]]
        with path.open("w", encoding="utf-8", errors="replace") as file:
            for position, entry in self._entries(self.after):
                if number == self.rows:
                    break
                if position not in self._kept:
                    continue
                settled = entry.negatives if entry.kind == SHOWN and entry.due <= self._now else {}
                for index in np.flatnonzero(np.unpackbits(self._kept[position])).tolist():
                    row = entry.rows[index] | settled
                    if later := self._outcomes.get(number):
                        _complete(row, later, dict.fromkeys(later) | entry.negatives)
                    row |= {
                        name: spelled(row[name])
                        for name in texts
                        if type(row.get(name)) in (int, float, bool)
                    }
                    file.write(
                        json.dumps({name: row.get(name) for name in columns}, ensure_ascii=False) + "\n"
                    )
                    number += 1


def _complete(row: Record, later: Record, negatives: Record) -> None:
    """Give a row the labels of a later one, where they say that more happened."""
    for name, negative in negatives.items():
        if (cell := later.get(name)) is not None and _is_more(cell, row.get(name), negative):
            row[name] = cell


def _is_more(cell: Any, former: Any, negative: Any) -> bool:
    if former is None or former == negative:
        return True
    with suppress(TypeError):
        return cell != negative and bool(cell > former)
    return False
