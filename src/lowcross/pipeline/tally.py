"""Counts the rows that lacked something on their way through the pipeline: a key, or fresh events."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from lowcross.errors import InputError, listing
from lowcross.live.memory import LiveMemory
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.pipeline import Events, Pipeline
from lowcross.pipeline.side_tables import BLANK_KEY, NO_VERSION, UNKNOWN_KEY
from lowcross.schema.findings import Finding, finding
from lowcross.tables import times

_FEW_KEYS = 10  # Rows with fewer are a few users' candidates, and one new user says nothing of a table.


class Tally:
    """Takes the batches that a pipeline has completed."""

    def __init__(self, pipeline: Pipeline, events: Events = None) -> None:
        self._tables, self._events = pipeline.tables, events
        # For each side table, by its number: the rows that had a key, and those whose key it lacks.
        self._keyed, self.unknown = Counter[int](), Counter[int]()
        self._unversioned = Counter[int]()  # the rows whose key had no version at their time
        self._examples: dict[int, Any] = {}
        self._keys = defaultdict[int, set[int | str]](set)  # the first few distinct ones, known or not
        self.rows = self.stale = self._early = 0
        self._longest_wait = 0.0

    def add(self, batch: Batch) -> None:
        """Take more rows."""
        self.rows += len(batch)
        for number, matches in batch.matches.items():
            unknown = np.flatnonzero(matches == UNKNOWN_KEY)
            self._keyed[number] += int((matches != BLANK_KEY).sum())
            self.unknown[number] += len(unknown)
            self._unversioned[number] += int((matches == NO_VERSION).sum())
            if len(keys := self._keys[number]) < _FEW_KEYS:
                keys.update(np.unique(matches[matches >= 0])[:_FEW_KEYS].tolist())
            if len(unknown) and (len(keys) < _FEW_KEYS or number not in self._examples):
                ids = self._tables[number].ids_of(batch.chunk).take(unknown).unique()[:_FEW_KEYS].to_pylist()
                keys.update(ids)
                self._examples.setdefault(number, ids[0])
        if self._events is not None:
            spec = self._events.spec
            overdue = spec.overdue(batch.chunk)
            self.stale += int((overdue > spec.usual_wait).sum())
            self._longest_wait = float(overdue.max(initial=self._longest_wait))
            if isinstance(self._events, LiveMemory) and batch.times is not None:
                self._early += int((batch.times < self._events.state.newest - spec.delay).sum())

    def _unknown_keys(self, number: int) -> str:
        table = self._tables[number]
        return (
            f"{self.unknown[number]:,} of {self._keyed[number]:,} rows have a {table.key!r} that {table.name}"
            f" lacks, such as {listing([self._examples[number]])}, where it has"
            f" {listing(table.ids[:2].to_pylist())}."
        )

    def require_matches(self) -> None:
        """Refuse a side table whose keys hardly ever match."""
        for number, rows in self._keyed.items():
            if self.unknown[number] > 0.95 * rows:
                raise InputError(
                    f"{self._unknown_keys(number)} Write the keys alike in both, or name the key as in"
                    " --join FILE:KEY."
                )

    def findings(self) -> list[Finding]:
        """What was wrong with many of the rows' keys and times."""
        advice = (
            "Their columns are blank."
            " Check that the keys are written alike, or give a newer table with --join."
        )
        findings = [
            finding("unknown-keys", self._unknown_keys(number), advice, *self._tables[number].keys)
            for number, rows in self._keyed.items()
            if rows >= 30
            and self.unknown[number] >= 0.2 * rows
            and len(self._keys[number]) >= min(_FEW_KEYS, len(self._tables[number].ids) / 2)
        ]
        for number, rows in self._unversioned.items():
            if rows >= max(0.2 * self._keyed[number], 30):
                table = self._tables[number]
                evidence = (
                    f"{rows:,} rows are from a time for which {table.name} has no version of their key."
                )
                advice = "Their columns are blank. Add the versions of that time, if they were kept."
                findings.append(finding("unknown-keys", evidence, advice, *table.keys))
        if self._events is not None and self.stale > 0.2 * self.rows:
            wait = times.span_name(self._longest_wait + self._events.spec.usual_wait)
            evidence = (
                f"{self.stale:,} of {self.rows:,} rows come long after the newest event that they see,"
                f" by up to {wait}, so their live features are out of date."
            )
            advice = (
                "Give the model the events since then with `observe` or, for a labelled log, pass --replay."
            )
            findings.append(finding("stale", evidence, advice))
        if self._early > 0.01 * self.rows:
            evidence = (
                f"{self._early:,} of {self.rows:,} rows are older than the model's newest event, so their"
                " live features see their future, and perhaps their own labels."
            )
            findings.append(
                finding("future", evidence, "To score a past log as it would have gone, pass --replay.")
            )
        return findings

    def summary(self) -> dict[str, Any]:
        """How many keys each side table lacked, for a command's JSON."""
        joins = [
            {
                "table": table.name,
                "key": table.key,
                "rows": self._keyed[number],
                "unknown": self.unknown[number],
            }
            for number, table in enumerate(self._tables)
        ]
        return {"joins": joins} if joins else {}
