"""Keeps the served model's live state up with the event log. An event is stored first, and then applied."""

import hashlib
import json
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from safetensors import numpy as safetensors

from lowcross.errors import InputError, Refusal
from lowcross.live.coverage import covered
from lowcross.live.state import LiveState, Records
from lowcross.progress import logger
from lowcross.serving.answers import Answer, Served, parse
from lowcross.serving.event_log import Bookmark, EventLog, Unavailable
from lowcross.serving.records import missing_columns, read_outcomes

SNAPSHOT_ROWS = 500_000  # A snapshot is due after this many rows,
SNAPSHOT_SECONDS = 3600  # or this long after the last one.
_RECEIVED = struct.Struct("<d")  # A batch is the time at which it came, and then the request's body.


class Follower:
    """One model's place in the log."""

    def __init__(self, served: Served) -> None:
        assert served.live
        self.model, self.live, self.id = served.model, served.live, served.id
        self.start: int | None = None  # the bookmark's start, once that has been read
        self.position = 0  # of the last batch that was applied
        self.unsaved_rows = 0
        self.saved_at = time.monotonic()

    def events(self, rows: list[Any], received: float, check_clock: bool) -> Records:
        """The events of a batch. A row without a time happened when the batch came."""
        chunk = read_outcomes(rows, self.model, received)
        return self.live.events(chunk, self.model.labels, received if check_clock else None)

    def catch_up(self, log: EventLog, ready: dict[int | None, Records] | None = None) -> None:
        """Apply every batch that is new to this model. `ready` holds any that have been read already."""
        if self.start is None:
            start, self.position, snapshot = log.bookmark(self.id)
            if snapshot:
                self.live.state = LiveState(self.live.spec, safetensors.load(snapshot))
            self.start = start
        while batches := log.read(self.position):
            for position, batch in batches:
                try:
                    events = (ready or {}).get(position) or self._read(batch)
                except InputError as error:  # It was sent for a model with other columns.
                    logger.warning(f"model {self.id} skips a batch of events: {error.message}")
                else:
                    if position <= self.start:  # The model may have been trained on these very rows.
                        events = events.select(~covered(self.live.periods, events.times))
                    self.live.state.observe(events)
                    self.unsaved_rows += len(events.times)
                self.position = position

    def _read(self, batch: bytes) -> Records:
        rows = json.loads(batch[_RECEIVED.size :])["rows"]
        return self.events(rows, _RECEIVED.unpack_from(batch)[0], check_clock=False)

    def succeed(self, other: "Follower", log: EventLog) -> None:
        """Catch up, and take over the other's state if that holds events which the log has dropped."""
        while True:
            other.catch_up(log)
            self.catch_up(log)
            # A replica may have appended between the two. If this model is ahead only by its snapshot,
            # the other has nothing left to read, and would never draw level.
            if self.position <= other.position or not log.read(other.position):
                break
        if self.model.shares_events_with(other.model) and other.live.state.events > self.live.state.events:
            self.live.state = copy(other.live.state)
            self.position = other.position
            self.unsaved_rows = SNAPSHOT_ROWS  # The log cannot rebuild this state, so a snapshot is due.

    def save_if_due(self, log: EventLog) -> None:
        """Store a snapshot, from which a restart or a new replica goes on."""
        late = self.unsaved_rows and time.monotonic() - self.saved_at > SNAPSHOT_SECONDS
        if self.start is not None and (late or self.unsaved_rows >= SNAPSHOT_ROWS):
            snapshot = safetensors.save(self.live.state.arrays())
            log.save(self.id, Bookmark(self.start, self.position, snapshot))
            self.unsaved_rows = 0
            self.saved_at = time.monotonic()


class Feed:
    """Takes events for the current model. `problem` says why the log cannot be reached, if it cannot."""

    def __init__(self, log: EventLog) -> None:
        self.log, self.problem = log, ""
        self._follower: Follower | None = None
        self._lock = threading.Lock()

    @contextmanager
    def _using_log(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if not self.problem:
                logger.warning(
                    f"the event log cannot be reached ({error}). Scoring goes on without new events."
                )
            self.problem = str(error)
            raise
        self.problem = ""

    @contextmanager
    def switching(self, served: Served) -> Iterator[None]:
        """Bring a new model up to date. New events wait only during the final catch-up and the block."""
        follower = Follower(served) if served.live else None
        if follower:
            with suppress(Unavailable), self._using_log():
                follower.catch_up(self.log)
        with self._lock:
            if follower and self._follower:
                with suppress(Unavailable), self._using_log():
                    follower.succeed(self._follower, self.log)
            self._follower = follower
            yield

    def poll(self) -> None:
        """Apply what other replicas have stored."""
        with self._lock, suppress(Unavailable), self._using_log():
            if self._follower:
                self._follower.catch_up(self.log)
                self._follower.save_if_due(self.log)

    def post(self, body: bytes) -> Answer:
        """Answer `/events` with how many `rows` were taken, and whether the id is a `duplicate`."""
        content = parse(body, "rows")
        received = time.time()
        key = _batch_key(content.get("id"))
        try:
            with self._lock, self._using_log():
                if self._follower is None:
                    raise InputError("this model has no live features. Train it with --user or --item.")
                events = self._follower.events(content["rows"], received, check_clock=True)
                missing = missing_columns(content["rows"], self._follower.model)
                self._follower.catch_up(self.log)  # The model's bookmark must come before the batch.
                position = self.log.append(key, _RECEIVED.pack(received) + body)
                self._follower.catch_up(self.log, {position: events})
        except Unavailable as error:
            raise Refusal(
                503, f"the event log cannot be reached ({error}). Send the batch again, with its id."
            ) from None
        rows = 0 if position is None else len(content["rows"])
        answer: dict[str, Any] = {"rows": rows, "duplicate": position is None}
        if missing:
            answer["missing"] = missing
        return Answer(answer, rows)


def _batch_key(name: Any) -> str | None:
    """The key of fixed length by which the log knows a batch's id, if the batch has one."""
    if name is None or name == "":
        return None
    if not isinstance(name, str | int):
        raise InputError('"id" must be text.')
    return hashlib.sha256(json.dumps(str(name)).encode()).hexdigest()[:32]
