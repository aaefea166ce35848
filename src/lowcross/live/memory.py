"""What a model remembers of past events. It is the part of a model in use that changes."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from pathlib import Path

import numpy as np

from lowcross.arrays import Arrays, save_arrays
from lowcross.features.label import Labels
from lowcross.live.coverage import MOST_LATE, Periods, with_period
from lowcross.live.spec import LiveSpec
from lowcross.live.state import LiveState, Records
from lowcross.stored import METADATA, Files
from lowcross.tables.chunk import Chunk

FILE = "live.safetensors"
_KEPT_DIGESTS = 1000


class LiveMemory:
    """The `state` holds every event that the model was given.

    The state after the training rows alone is kept too, so that the validation rows can be replayed.
    Once rows are observed, the state at the end of training takes its place.
    """

    def __init__(
        self, state: LiveState, trained: Arrays | None, periods: Periods, observed: Sequence[int] = ()
    ) -> None:
        self.spec, self.state, self.trained = state.spec, state, trained
        self.periods = [[float(start), float(end)] for start, end in periods]  # of the logs that it holds
        self.observed = list(observed)  # a digest of each log that `observe` has taken since

    def save(self, folder: Path) -> None:
        """Write the one file."""
        trained = {f"trained.{name}": array for name, array in (self.trained or {}).items()}
        description = json.dumps({"periods": self.periods, "observed": self.observed})
        save_arrays(self.state.arrays() | trained, folder / FILE, {"live": description})

    @classmethod
    def load(cls, files: Files, spec: LiveSpec) -> "LiveMemory":
        """Read what `save` wrote."""
        arrays = files[FILE]
        trained = {
            name.removeprefix("trained."): array
            for name, array in arrays.items()
            if name.startswith("trained.")
        }
        return cls(LiveState(spec, arrays), trained or None, **json.loads(arrays[METADATA]["live"]))

    def state_before(self, seconds: np.ndarray) -> LiveState | None:
        """A copy of the fullest state that is older than the rows of these times, if there is one."""
        if self.precedes(seconds):
            return copy(self.state)
        if self.trained and (seconds <= self.trained["newest"]).sum() <= MOST_LATE * len(seconds):
            return LiveState(self.spec, self.trained)
        return None

    def precedes(self, seconds: np.ndarray) -> bool:
        """Whether rows of these times come after all of the model's events, but for a few late ones."""
        return bool((seconds <= self.state.newest).sum() <= MOST_LATE * len(seconds))

    def events(self, chunk: Chunk, labels: Labels, now: float | None, negative_rate: float = 1.0) -> Records:
        """The events among some rows. With `now`, the time of day, one that lies in the future is refused."""
        values = self.spec.event_values(chunk)
        clicks = labels.clicks(labels.read(chunk))
        if now:
            future = np.flatnonzero(values[self.spec.time] > _horizon(self.spec, self.state.newest, now))
            if len(future):
                problem = "lies in the future. Check the sender's clock and zone."
                raise chunk.error(self.spec.time, future[0], problem)
        return Records.of(self.spec, values, clicks).select(self.spec.counted(values, clicks, negative_rate))

    def observe(self, log: Iterable[Records], digest: int, period: list[float]) -> None:
        """Take in the events of a log, which has this digest and covers this period."""
        if not self.observed:
            self.trained = self.state.arrays()
        for events in log:
            self.state.observe(events)
        self.observed = [*self.observed, digest][-_KEPT_DIGESTS:]
        self.periods = with_period(self.periods, period)


def _horizon(spec: LiveSpec, newest: float, now: float) -> float:
    """The latest time that an event can have."""
    latest = now + (15 if spec.naive else 1) * 3600  # Local clocks are up to 14 hours ahead of UTC.
    if spec.time_form == "number" or newest > latest:  # This log does not keep to the real clock.
        return newest + 2 * spec.span
    return latest
