"""What a model remembers of past events. It is the part of a model in use that changes."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import numpy as np

from lowcross.arrays import Arrays, save_arrays
from lowcross.features.label import Labels
from lowcross.live.coverage import MOST_LATE
from lowcross.live.ledger import Ledger
from lowcross.live.records import OUTCOME, SHOWING, Records
from lowcross.live.spec import LiveSpec
from lowcross.live.state import LiveState
from lowcross.stored import METADATA, Files
from lowcross.tables.chunk import Chunk

FILE = "live.safetensors"
CLOCK_ERROR = 120  # the seconds by which a sender's clock may be ahead


class LiveMemory:
    """The `state` holds every event that the model was given.

    The state after the training rows alone is kept too, so that the validation rows can be replayed.
    Once rows are observed, the state at the end of training takes its place.
    """

    def __init__(self, state: LiveState, trained: Arrays | None, observed: Sequence[int] = ()) -> None:
        self.spec, self.state, self.trained = state.spec, state, trained
        self.observed = list(observed)  # names what `observe` has added since, for `--resume`
        self._saved: tuple[Path, tuple[int, int]] | None = None

    def _version(self, file: Path) -> tuple[int, int]:
        return file.stat().st_mtime_ns, self.state.events

    def note_saved(self, folder: Path) -> None:
        """This folder holds its file. While neither changes, `save` links to that, which takes no time."""
        self._saved = folder / FILE, self._version(folder / FILE)

    def save(self, folder: Path) -> None:
        """Write the one file."""
        with suppress(OSError):  # The file is gone, or lies on another disk.
            if self._saved and self._saved[1] == self._version(self._saved[0]):
                (folder / FILE).hardlink_to(self._saved[0])
                return
        trained = {f"trained.{name}": array for name, array in (self.trained or {}).items()}
        description = json.dumps({"observed": self.observed})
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

    def in_zone(self, zone: str) -> "LiveMemory":
        """A copy that takes times without a zone to be in this one."""
        trained = self.trained and LiveState(self.spec, self.trained).in_zone(zone).arrays()
        return LiveMemory(self.state.in_zone(zone), trained, self.observed)

    def learned(self) -> Ledger:
        """The events that the weights have learned from, or their ancestors' have met."""
        return Ledger(self.spec, 0, self.trained) if self.trained else self.state.ledger

    def events(self, chunk: Chunk, labels: Labels, negative_rate: float = 1.0) -> Records:
        """Some rows as events. One without any label is only a showing."""
        values, clicks = self.spec.event_values(chunk), labels.clicks(labels.read(chunk))
        is_outcome = self.spec.counted(values, clicks, negative_rate)
        events = Records.of(self.spec, values, clicks).as_kind(SHOWING | OUTCOME * is_outcome)
        # A positive enters its item's click rate only if it completes a showing, whose keys it then takes.
        if self.spec.positives:
            events.keys[clicks[:, 0] > 0, 1] = 0
        if self.spec.recommends:
            self.state.catalogue.name(chunk, events)
        return events

    def refuse_future(self, chunk: Chunk, seconds: np.ndarray, now: float) -> None:
        """Refuse rows of these times if one lies after `now`, the time of day."""
        spec, newest = self.spec, self.state.newest
        # An older model's times may be those of any zone, and so up to 14 hours ahead.
        keeps_to_the_clock = spec.time_form != "number" and newest <= now + 15 * 3600
        horizon = now + CLOCK_ERROR if keeps_to_the_clock else newest + 2 * spec.span
        if len(future := np.flatnonzero(seconds > horizon)):
            remedy = "Check the sender's clock and zone." if spec.zone else "Give its zone with --timezone."
            raise chunk.error(spec.time, future[0], f"lies in the future. {remedy}")

    def observe(self, log: Iterable[Records]) -> int:
        """Take in the events of one log. Returns how many of them brought anything new."""
        state, before = self.state, self.state.events
        trained, delivery = self.trained if self.observed else state.arrays(), state.new_delivery()
        checksum = sum(self.observed)
        for events in log:
            state.observe(events, delivery)
            checksum += int(events.names.sum())
        if state.events > before:
            self.trained, self.observed = trained, [checksum % 2**63]
        return state.events - before
