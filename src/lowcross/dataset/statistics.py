"""Goes through the training rows once, to count each field's values and blanks and to find its range."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.split import TRAIN
from lowcross.dataset.value_counts import ValueCounts
from lowcross.errors import InputError, megabytes
from lowcross.features.kinds.base import Feature
from lowcross.schema.layout import Field


class Statistics:
    """What the training rows hold. The features adapt to the rows as they are read.

    Args:
        owners: The fields whose distinct values are counted. Fields with one owner share their counts.
    """

    def __init__(self, features: Sequence[Feature], owners: Mapping[Field, str], log: ClickLog) -> None:
        self.owners, self.rows, settings = owners, 0, log.settings
        self.counts = {owner: ValueCounts(settings.max_values) for owner in owners.values()}
        self.blanks: dict[Field, int] = defaultdict(int)
        self.ranges: dict[Field, tuple[float, float]] = defaultdict(lambda: (np.inf, -np.inf))
        for rows in log.read([feature.name for feature in features], "Counting values", warn=False):
            for (
                feature
            ) in features:  # Held-out rows must be readable too, and nothing else is taken from them.
                feature.adapt(rows.chunk, settings)
            if rows.part != TRAIN:
                continue
            self.rows += len(rows.chunk)
            for feature in features:
                for item, values in zip(feature.fields, feature.training_values(rows.chunk), strict=True):
                    self._add(item, values)
            if settings.memory and settings.device == "cpu":  # On a GPU, the budget is for its own memory.
                self._check_memory(settings.memory)
        self._results = {owner: counts.result() for owner, counts in self.counts.items()}

    def _add(self, item: Field, values: Any) -> None:
        if isinstance(values, np.ndarray):
            finite, (low, high) = np.isfinite(values), self.ranges[item]
            self.ranges[item] = (
                float(values.min(where=finite, initial=low)),
                float(values.max(where=finite, initial=high)),
            )
            values = pa.array(values + np.float32(0), from_pandas=True)  # Adding 0 turns -0 into 0.
        self.blanks[item] += values.null_count
        if item in self.owners:
            self.counts[self.owners[item]].add(values)

    def _check_memory(self, budget: float) -> None:
        held = sum(counts.nbytes for counts in self.counts.values())
        if 3 * held > budget:
            raise InputError(
                f"the columns' distinct values already take {megabytes(held)}, too much for a --memory of"
                f" {megabytes(budget)}. Raise it, lower --max-values, or --drop a column with many values."
            )

    def values(self, item: Field) -> tuple[pa.Array, np.ndarray]:
        """A counted field's distinct values, most frequent first, and their counts."""
        return self._results[self.owners[item]]

    def total(self, item: Field) -> int:
        """How many values were counted for a field and those that share its counts, blanks included."""
        return self.counts[self.owners[item]].total

    def capped(self, item: Field) -> bool:
        """Whether a counted field had more distinct values than are kept."""
        return self.counts[self.owners[item]].capped
