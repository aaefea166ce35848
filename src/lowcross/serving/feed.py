"""A server's use of its event log. Whatever it is told is stored first, and then applied."""

import hashlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import numpy as np

from lowcross.errors import InputError, Refusal
from lowcross.eventlog import snapshots, store
from lowcross.eventlog.store import EventLog, Full, Unavailable
from lowcross.progress import logger
from lowcross.serving import follower as following
from lowcross.serving.answers import Answer, Served, Shown, parse
from lowcross.serving.follower import Follower
from lowcross.serving.intake import Intake, take_events, take_request, take_table_rows
from lowcross.serving.monitor import Monitor
from lowcross.serving.recording import new_request_id
from lowcross.serving.records import missing_columns

SNAPSHOT_SECONDS = 3600  # A snapshot is due this long after the last one, if anything has come.
_RESTS = 10  # After a snapshot, the next waits this many times as long as that one took.
_LONGEST_BACKOFF = 600  # seconds
_MOST_UNSURE = 10_000


class Feed:
    """Takes events for the `follower`'s model."""

    def __init__(self, log: EventLog, follower: Follower) -> None:
        self.log, self.follower = log, follower
        self._lock = threading.Lock()  # around every use of the follower that is more than a look at it
        self._problems: dict[str, str] = {}  # by what was being done
        self._unsure: dict[bytes, str] = {}  # the key of each body that got a 503, by its digest
        self._saved_at, self._rest_until, self._failures = monotonic(), 0.0, 0
        self._is_full = False

    @property
    def problem(self) -> str:
        """What is wrong with the log, if anything is."""
        damaged = [f"{count:,} damaged batches were left out"] if (count := self.follower.damaged) else []
        return "; ".join(dict.fromkeys([*self._problems.copy().values(), *damaged]))

    @property
    def can_read(self) -> bool:
        return "reading" not in self._problems

    def copy(self) -> tuple[Monitor, Follower]:
        """The present model's monitor, and a follower that can go on from here in another process."""
        with self._lock:
            return self.follower.served.monitor, self.follower.copy()

    @contextmanager
    def _using_log(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if not self._problems.keys() - {"loss"}:
                logger.warning(f"the event log cannot be used for {activity} ({error}). Scoring goes on.")
            self._problems[activity] = str(error)
            self._is_full |= isinstance(error, Full)
            raise
        if self._problems.pop(activity, None) and activity == "reading":  # The log is back.
            self._problems.pop("writing", None)
            self._problems.pop("snapshots", None)
            self._rest_until = 0.0

    def switch(self, follower: Follower, afresh: bool = False) -> None:
        """Go on with another model. New events wait only at the very end."""
        if afresh or follower.definition != self.follower.definition:
            with suppress(Unavailable), self._using_log("reading"):
                follower.catch_up(self.log)
        with self._lock:
            if not afresh and follower.definition == self.follower.definition:
                follower.take_over(self.follower)
            self._catch_up(follower)
            self.follower = follower

    def _catch_up(self, follower: Follower, ready: dict[int | None, Intake] | None = None) -> None:
        with suppress(Unavailable), self._using_log("reading"):
            follower.catch_up(self.log, ready or {})

    def poll(self) -> None:
        """Apply what other replicas have stored."""
        with self._lock:
            self._catch_up(self.follower)

    def must_rebuild(self) -> bool:
        """Check the log. If it has lost events, all replicas start again from what is left, and so agree."""
        with suppress(Unavailable), self._using_log("events"):
            if self.follower.served.live or self.log.exists():
                self.log.check_writable()
            if loss := self.follower.loss(self.log):
                when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
                self._problems["loss"] = f"{self.log.place} {loss} at about {when}, and has lost events"
                logger.warning(f"{self._problems['loss']}. Send them again.")
            return bool(loss) or self.follower.is_behind(self.log)
        return False

    def save_if_due(self, stopping: bool = False) -> None:
        """Store a snapshot, and trim the log. After a failure, each try waits twice as long as the last."""
        started, unsaved = monotonic(), self.follower.unsaved_rows
        is_late = unsaved and (stopping or started - self._saved_at > SNAPSHOT_SECONDS)
        is_due = is_late or unsaved >= following.SNAPSHOT_ROWS or self._is_full
        if not is_due or (started < self._rest_until and (self._failures or not (stopping or self._is_full))):
            return
        self._failures += 1
        try:
            with suppress(Unavailable), self._using_log("snapshots"):
                try:
                    self._save()
                finally:
                    self._trim()
                self._saved_at, self._failures = monotonic(), 0
        finally:
            backoff = min(5 * 2 ** min(self._failures, 10), _LONGEST_BACKOFF) if self._failures else 0
            self._rest_until = monotonic() + max(_RESTS * (monotonic() - started), backoff)

    def _save(self) -> None:
        with self._lock:
            follower = self.follower
            unsaved, snapshot = follower.unsaved_rows, follower.snapshot()
        if snapshot and not follower.loss(self.log):
            for name, content in snapshot.contents.items():
                snapshots.save(self.log, name, snapshot.position, content)
            with self._lock:
                follower.unsaved_rows -= unsaved

    def _trim(self) -> None:
        """Drop the old entries that a snapshot holds. A full log also gives up the older half of its time."""
        before = time.time() - store.KEPT_SECONDS
        if self._is_full and (oldest := self.log.read(0)):
            middle = (store.time_of(oldest[0][0]) + store.time_of(self.follower.position)) / 2
            before = max(before, middle + 1e-3)
            logger.warning(
                f"{self.log.place} is full, so its oldest events are trimmed. Give it more memory."
            )
            self._problems.pop("writing", None)
        self._is_full = False
        self.log.trim(snapshots.saved_position(self.log, self.follower.definition), before)

    def _store(self, key: str | None, intake: Intake, follower: Follower) -> bool:
        """Returns whether the key was new. `follower` is the one whose model has read the intake."""
        with self._using_log("writing"):
            position = self.log.append(key, intake.entry.encode())
        with self._lock:
            self._catch_up(self.follower, {position: intake} if follower is self.follower else {})
        return position is not None

    def post_events(self, body: bytes) -> Answer:
        """Answer `/events` with how many `rows` were taken, and whether the id is a `duplicate`."""
        content, follower, digest = parse(body, "rows"), self.follower, hashlib.sha256(body).digest()
        key = _batch_key(content.get("id")) or self._unsure.get(digest) or secrets.token_hex(12)
        model, live = follower.served.model, follower.served.live
        floor = live.state.ledger.floor if live else -np.inf
        with _refusing("Send the batch again."):
            intake = take_events(content["rows"], follower.served, self.log, time.time())
            self._unsure[digest] = key  # Without an answer, nobody knows whether it was stored.
            if len(self._unsure) > _MOST_UNSURE:
                del self._unsure[next(iter(self._unsure))]
            is_new = self._store(key, intake, follower)
            self._unsure.pop(digest, None)
        answer: dict[str, Any] = {"rows": len(content["rows"]) * is_new, "duplicate": not is_new}
        if live and (missing := missing_columns(intake.entry.rows, model)):
            answer["missing"] = missing
        if too_old := int((intake.entry.events()[1] <= floor).sum()):
            answer["too_old"] = too_old
        return Answer.of(answer, answer["rows"])

    def post_table_rows(self, role: str, body: bytes) -> Answer:
        """Answer `/items` or `/users`. The `role` is "item" or "user"."""
        rows, follower = parse(body, "rows")["rows"], self.follower
        with _refusing("Send the rows again."):
            self._store(None, take_table_rows(rows, follower.served.model, role, time.time()), follower)
        return Answer.of({"rows": len(rows)}, 0)

    def record(self, served: Served, shown: Shown) -> str:
        """Store what a request shows, and return its id."""
        request, follower = new_request_id(), self.follower
        intake = take_request(served, shown, request)
        if follower.served.id != served.id:  # The model was swapped since it ranked.
            intake = Intake(intake.entry)
        with _refusing('Send the request again, or without "record".'):
            self._store(request, intake, follower)
        return request


@contextmanager
def _refusing(remedy: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise Refusal(503, f"the event log cannot be used ({error}). {remedy}") from None


def _batch_key(name: Any) -> str | None:
    """The key of fixed length by which the log knows a batch's id, if the batch has one."""
    if name is None or name == "":
        return None
    if not isinstance(name, str | int):
        raise InputError('"id" must be text.')
    return hashlib.sha256(json.dumps(str(name)).encode()).hexdigest()[:32]
