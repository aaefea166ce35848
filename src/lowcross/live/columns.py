"""Adds the live features to rows, as columns."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lowcross.live.spec import LiveSpec
from lowcross.live.state import Readings, State
from lowcross.live.timeline import Timeline
from lowcross.schema.findings import Finding, finding
from lowcross.tables import times
from lowcross.tables.chunk import Chunk


def as_columns(spec: LiveSpec, seen: Readings) -> dict[str, pa.Array]:
    """One column for each key, for the clock and for the history. Each cell is a list of fixed length."""
    arrays = [*seen.statistics.transpose(1, 0, 2), seen.overdue]
    if spec.history:
        arrays.append(seen.histories)
    return {
        name: pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array.shape[1])
        for name, array in zip(spec.columns, arrays, strict=True)
    }


class LiveColumns:
    """An `Extension` that reads a state as it stands, or else what each row saw in a walk."""

    def __init__(self, origin: State | Timeline, first_row: int = 0) -> None:
        self.first_row = first_row  # of the source, among the rows of the walk
        self.origin, self.spec, self.columns = origin, origin.spec, origin.spec.columns
        self.needs = self.spec.needs if isinstance(origin, State) else []
        self.rows = self.stale = self.early = 0
        self.longest_wait = 0.0

    def cells(self, chunk: Chunk, names: Sequence[str], offset: int) -> dict[str, pa.Array]:
        if isinstance(self.origin, Timeline):
            seen = self.origin.readings(self.first_row + offset, self.first_row + offset + len(chunk))
        else:
            values = self.spec.values(chunk)
            seen = self.origin.read(values)
            self.early += int((values[self.spec.time] < self.origin.newest - self.spec.delay).sum())
        self.rows += len(chunk)
        self.stale += int(is_stale(self.spec, seen).sum())
        self.longest_wait = float(seen.overdue.max(initial=self.longest_wait))
        return as_columns(self.spec, seen)

    def findings(self) -> list[Finding]:
        found = []
        if self.stale > 0.2 * self.rows:
            wait = times.span_name(self.longest_wait + self.spec.patience)
            evidence = (
                f"{self.stale:,} of {self.rows:,} rows come long after the newest event that they see,"
                f" by up to {wait}, so their live features are out of date."
            )
            advice = (
                "Give the model the events since then with `observe` or, for a labelled log, pass --replay."
            )
            found.append(finding("stale", evidence, advice))
        if self.early > 0.01 * self.rows:
            evidence = (
                f"{self.early:,} of {self.rows:,} rows are older than the model's newest event, so their live"
                " features see their future, and perhaps their own labels."
            )
            advice = "To score a past log as it would have gone, pass --replay."
            found.append(finding("future", evidence, advice))
        return found


def is_stale(spec: LiveSpec, seen: Readings) -> np.ndarray:
    """The rows for which events had stopped coming."""
    return np.asarray(seen.overdue[:, 0] > spec.patience)
