"""Finds and reads the column that tells when each row happened."""

from dataclasses import dataclass

import numpy as np

from lowcross.features.kinds.time import time_form
from lowcross.features.sample import ColumnSample
from lowcross.pipeline.requests import find_clock
from lowcross.schema.settings import Settings
from lowcross.tables import times
from lowcross.tables.chunk import Chunk


@dataclass(frozen=True)
class Clock:
    """A column of times."""

    column: str
    form: str  # how its cells are written, in the words of `tables.times`
    zone: str  # of the cells that have none
    guessed: bool  # whether lowcross found it, and the user did not name it

    def read(self, chunk: Chunk, strict: bool) -> np.ndarray:
        """The times in seconds, with NaN for a blank. If `strict`, a column that was named may have none."""
        seconds, _ = times.seconds(chunk.single(self.column), self.form, self.zone)
        if strict and not self.guessed and len(bad := np.flatnonzero(~np.isfinite(seconds))):
            raise chunk.error(
                self.column, bad[0], "is not a time. --time needs a date or a number in every row."
            )
        return seconds

    def suits(self, data: np.ndarray, valid: np.ndarray | None) -> bool:
        """Whether to go by this column, given samples of the times of the data and of any --valid.

        A guess is dropped if its times are too few to split by, or if the user's own split ignores them.
        """
        if not self.guessed:
            return True
        if not len(data) or np.unique(data, return_counts=True)[1].max() > 0.4 * len(data):
            return False
        return valid is None or bool(len(valid) and np.quantile(valid, 0.1) >= np.quantile(data, 0.9))


def choose_clock(first_rows: Chunk, settings: Settings) -> Clock | None:
    """The column that the user named, or else the likeliest one."""
    name = settings.time or find_clock(first_rows, settings)[0]
    if name is None:
        return None
    first_rows.single(name)  # This refuses lists.
    return Clock(
        name,
        time_form(ColumnSample(name, first_rows, settings)) or "number",
        settings.timezone,
        guessed=not settings.time,
    )
