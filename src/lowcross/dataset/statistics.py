"""Goes through the training rows once, to count each field's values and blanks and to find its range."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.value_counts import ValueCounts
from lowcross.errors import InputError, megabytes
from lowcross.features.kinds.base import Feature
from lowcross.schema.layout import Field
from lowcross.tables.chunk import Chunk
from lowcross.threads import parallel_map


class Statistics:
    """What the training rows hold. The features that are not computed adapt to the rows as they are read.

    Args:
        owners: The fields whose distinct values are counted. Fields with one owner share their counts.
    """

    def __init__(self, features: Sequence[Feature], owners: Mapping[Field, str], log: ClickLog) -> None:
        self.owners, self.rows, settings = owners, log.training_rows, log.settings
        self.counts = {owner: ValueCounts(settings.max_values) for owner in owners.values()}
        self.blanks: dict[Field, int] = defaultdict(int)
        self.ranges: dict[Field, tuple[float, float]] = defaultdict(lambda: (np.inf, -np.inf))
        features = [feature for feature in features if not feature.COMPUTED]
        families: dict[str, list[Feature]] = {}  # Features that share counts take turns on one thread.
        for feature in features:
            families.setdefault(
                owners.get(feature.fields[0], feature.name) if feature.fields else "", []
            ).append(feature)
        numeric = [feature.name for feature in features if feature.role == "numeric"]
        names = [feature.name for feature in features]
        for batch in log.batches(log.pipeline, names, "Counting values"):
            batch = log.pipeline.complete(batch, names)
            for chunk, trains in (
                (batch.chunk.select(batch.trains), True),
                (batch.chunk.select(~batch.trains), False),
            ):
                if len(chunk):
                    parallel_map(chunk.parsed, numeric)
                    for feature in features:  # Held-out rows must be readable too, but they are not counted.
                        feature.adapt(chunk, settings)
                    parallel_map(partial(self._add, chunk), list(families.values()) if trains else [])
            if settings.memory and settings.device == "cpu":  # On a GPU, the budget is for its own memory.
                self._check_memory(settings.memory)
        self._results = dict(
            zip(self.counts, parallel_map(ValueCounts.result, list(self.counts.values())), strict=True)
        )

    def _add(self, chunk: Chunk, features: list[Feature]) -> None:
        for feature in features:
            for item, values in zip(feature.fields, feature.training_values(chunk), strict=True):
                if isinstance(values, np.ndarray):
                    finite, (low, high) = values[np.isfinite(values)], self.ranges[item]
                    self.ranges[item] = float(finite.min(initial=low)), float(finite.max(initial=high))
                if item in self.owners:
                    self.blanks[item] += self.counts[self.owners[item]].add(values)
                else:
                    self.blanks[item] += int(np.isnan(values).sum())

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
