"""Keeps one model up with the event log: its live state, and its side tables."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lowcross import migrations
from lowcross.errors import InputError
from lowcross.eventlog import snapshots, upserts
from lowcross.eventlog.entries import TABLE, Damaged, Entry
from lowcross.eventlog.store import EventLog
from lowcross.eventlog.upserts import Upsert, Upserts
from lowcross.live.memory import LiveMemory
from lowcross.live.spec import LiveSpec
from lowcross.live.state import LiveState
from lowcross.progress import logger
from lowcross.serving.answers import Served
from lowcross.serving.intake import Events, Intake, events_of
from lowcross.serving.monitor import Monitor

SNAPSHOT_ROWS = 100_000  # A snapshot is due after this many rows.
ENTRY_ROWS = 10  # Replaying an entry takes as long as this many more rows do.


class Snapshot(NamedTuple):
    """A copy of what a follower holds, which can be stored while the follower goes on."""

    position: int
    contents: dict[str, Iterator[snapshots.Part]]  # by the name that each is stored under


class Follower:
    """`served` is the model with everything up to `position` applied. It is used by one thread at a time.

    Args:
        stored_specs: For this model's id and its predecessor's, their live features as they were stored.
    """

    def __init__(self, served: Served, stored_specs: Mapping[str, LiveSpec]) -> None:
        self.served, self._stored_specs = served, stored_specs
        self.definition = _definition(served)
        self.position = 0
        self.unsaved_rows = 0
        self.damaged = 0  # entries that had to be skipped
        self._identity: str | None = None  # of the log, once the snapshots have been read
        self._last_read = 0  # the position of an entry that the log was seen to hold
        self._went_back = False
        self._upserts = Upserts()
        self._former_start = np.inf  # An earlier release counted every event that it stored after this.

    def take_over(self, other: "Follower") -> None:
        """Go on from a follower of the same definition, so that nothing has to be replayed."""
        self.position, self.unsaved_rows, self.damaged = other.position, other.unsaved_rows, other.damaged
        self._identity, self._last_read = other._identity, other._last_read
        self._former_start, self._went_back = other._former_start, other._went_back
        self._upsert(other._upserts.all())
        if other.served.live:
            self._join(other.served.live.state)

    def copy(self) -> "Follower":
        """One that only scores, from a live state of its own."""
        other, (model, live, name, _) = copy(self), self.served
        live, monitor = live and LiveMemory(copy(live.state), None), Monitor(model.pipeline, None, False)
        other.served, other._upserts = Served(model, live, name, monitor), Upserts()
        return other

    def _join(self, state: LiveState) -> None:
        """Go on with the events of this state and the model's."""
        assert self.served.live
        events = state.events
        self.served.live.state = state.merged(self.served.live.state)
        if self.served.live.state is not state or state.events > events:
            self.unsaved_rows = SNAPSHOT_ROWS  # The log alone could not rebuild this.

    def _restore(self, log: EventLog) -> None:
        identity, (position, rows) = log.identity(), upserts.restored(log)
        if (live := self.served.live) and (snapshot := snapshots.load(log, self.definition)):
            position = snapshot[0]
            self._join(LiveState(live.spec, snapshots.unpacked(snapshot[1])))
        elif live:
            position = self._restore_former(log)
        self._upsert(rows)
        self.position, self._identity = position, identity

    def _restore_former(self, log: EventLog) -> int:
        for model, spec in self._stored_specs.items():
            if bookmark := log.former_bookmark(model):
                self._former_start, position, content = bookmark
                if content and (live := self.served.live):
                    state = LiveState(spec, migrations.upgrade_snapshot(content))
                    self._join(state.in_zone(live.spec.zone) if live.spec.zone else state)
                self.unsaved_rows = SNAPSHOT_ROWS
                return position
        return 0

    def loss(self, log: EventLog) -> str:
        """What has happened to the log, if it no longer is what this follower has read."""
        if self._identity is None:
            return ""
        if log.identity() != self._identity:
            return "was emptied or replaced"
        self._check_last_read(log)
        return "went back to an earlier state" if self._went_back else ""

    def _check_last_read(self, log: EventLog) -> None:
        if (position := self._last_read) and not log.holds(position) and position > log.trimmed():
            self._went_back = True

    def is_behind(self, log: EventLog) -> bool:
        """Whether another server has trimmed entries that this one has not read, and left a snapshot."""
        is_restored = self._identity is not None
        return is_restored and self.position < log.trimmed() <= snapshots.saved_position(log, self.definition)

    def catch_up(self, log: EventLog, ready: Mapping[int | None, Intake] = {}) -> None:
        """Apply every entry that is new to this model. `ready` holds any that have been read already."""
        if self._identity is None:
            if not (self.served.live or log.exists()):
                return
            self._restore(log)
        while stored := log.read(self.position):
            self._check_last_read(log)
            intakes = [(at, ready.get(at) or self._decoded(content, log)) for at, content in stored]
            for (kind, always_counts), group in groupby(intakes, self._treatment):
                self._apply(kind, [intake for _, intake in group], always_counts)
            self.unsaved_rows += sum(len(intake.entry.rows) + ENTRY_ROWS for _, intake in intakes)
            self.position = self._last_read = stored[-1][0]

    def _decoded(self, content: bytes, log: EventLog) -> Intake:
        try:
            return Intake(Entry.decode(content))
        except Damaged:
            logger.warning(f"a batch in {log.place} is damaged, and is left out.")
            self.damaged += 1
            return Intake(Entry(TABLE, 0, []))

    def _treatment(self, placed: tuple[int, Intake]) -> tuple[str, bool]:
        """Successive entries with the same treatment are read together, which spares each the fixed cost."""
        position, (entry, events) = placed
        kind = TABLE if entry.kind == TABLE else "read" if events else "unread"
        return kind, entry.names is None and position > self._former_start

    def _apply(self, kind: str, intakes: Sequence[Intake], always_counts: bool) -> None:
        entries = [intake.entry for intake in intakes]
        if kind == TABLE:
            self._upsert([upsert for entry in entries for upsert in upserts.of_entry(entry)])
        elif live := self.served.live:
            for events in [intake.events for intake in intakes if intake.events] or self._read(entries):
                events.apply(live, always_counts)

    def _read(self, entries: Sequence[Entry]) -> list[Events]:
        assert self.served.live
        try:
            return [events_of(entries, self.served.model, self.served.live)]
        except InputError as error:  # One was sent for a model with other columns.
            if half := len(entries) // 2:
                return self._read(entries[:half]) + self._read(entries[half:])
            logger.warning(f"model {self.served.id} skips a batch of events: {error.message}")
            return []

    def _upsert(self, rows: Sequence[Upsert]) -> None:
        if rows:
            self._upserts.add(rows)
            model = self.served.model
            self.served = self.served._replace(
                model=replace(model, pipeline=upserts.applied(model.pipeline, rows))
            )

    def snapshot(self) -> Snapshot | None:
        """From this, a restart or a new replica goes on."""
        if self._identity is None:
            return None
        contents: dict[str, Iterator[snapshots.Part]] = {
            upserts.SNAPSHOT: upserts.packed(self._upserts.all())
        }
        if self.served.live:
            contents[self.definition] = snapshots.packed(self.served.live.state.arrays())
        return Snapshot(self.position, contents)


def _definition(served: Served) -> str:
    """The name of a model's snapshot. Models of one name can share their live state."""
    if not served.live:
        return upserts.SNAPSHOT
    labels = [
        [label.column, label.positive, label.given, label.low, label.scale]
        for label in served.model.labels.items
    ]
    return hashlib.sha256(json.dumps([asdict(served.live.spec), labels]).encode()).hexdigest()[:16]
