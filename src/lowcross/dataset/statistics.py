"""Goes through the training rows once, to count each field's values and blanks and to find its range."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.value_counts import ValueCounts
from lowcross.errors import InputError, megabytes
from lowcross.features.kinds.base import Feature
from lowcross.schema.layout import Field
from lowcross.tables.chunk import Chunk, Coded, Taken, chunk_rows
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
        self._settings, features = settings, [feature for feature in features if not feature.COMPUTED]
        names = [feature.name for feature in features]
        # A side table's rows are read once, at the end. Until then, this counts how often each is met and
        # how often it trains. The last place is for the rows of the log that have none.
        uses: dict[tuple[str, ...], tuple[Chunk, np.ndarray]] = {}
        for batch in log.batches(log.pipeline, names, "Counting values"):
            chunk, trains = log.pipeline.complete(batch, names).chunk, batch.trains.astype(np.int64)
            joined, own = defaultdict[Taken, list[str]](list), []
            for feature in features:
                # Times adapt to the hours of the log's rows.
                if type(taken := chunk.taken(feature.name)) is Taken and feature.role != "time":
                    joined[taken].append(feature.name)
                else:
                    own.append(feature)
            for taken, columns in joined.items():
                if (key := tuple(columns)) not in uses:
                    uses[key] = taken.source, np.zeros((2, len(taken.source) + 1), np.int64)
                uses[key][1][0, taken.places] = 1
                np.add.at(uses[key][1][1], taken.places, trains)
            self._add(own, chunk, trains)
        for key, (table, (met, repeats)) in uses.items():
            used, size = np.flatnonzero(met), chunk_rows(len(key))
            for rows in np.split(used, range(size, len(used), size)):
                chunk = Taken(table, np.where(rows < len(table), rows, -1)).chunk(key)
                self._add([feature for feature in features if feature.name in key], chunk, repeats[rows])
        self._results = dict(
            zip(self.counts, parallel_map(ValueCounts.result, list(self.counts.values())), strict=True)
        )

    def _add(self, features: list[Feature], chunk: Chunk, repeats: np.ndarray) -> None:
        """Count each row so many times. Held-out rows, which count 0 times, must be readable too."""
        parallel_map(chunk.parsed, [feature.name for feature in features if feature.role == "numeric"])
        # Features that share counts take turns on one thread.
        families = defaultdict[str, list[Feature]](list)
        for feature in features:
            feature.adapt(chunk, self._settings)
            if feature.fields:
                families[self.owners.get(feature.fields[0], feature.name)].append(feature)

        def count(family: list[Feature]) -> None:
            for feature in family:
                self._count(feature, chunk, repeats)

        parallel_map(count, list(families.values()))
        if self._settings.memory and self._settings.device == "cpu":  # A GPU's budget is for its own memory.
            self._check_memory(self._settings.memory)

    def _count(self, feature: Feature, chunk: Chunk, repeats: np.ndarray) -> None:
        counted = None
        if isinstance(column := chunk.taken(feature.name), Coded):
            with suppress(InputError):  # Only the rows themselves tell where a bad cell is.
                totals = np.bincount(column.places, repeats, len(column.source)).astype(np.int64)
                counted = feature.counted(column.source, totals)
        for item, (values, times) in zip(
            feature.fields, counted or feature.counted(chunk, repeats), strict=True
        ):
            if isinstance(values, np.ndarray):
                finite, (low, high) = values[np.isfinite(values) & (times > 0)], self.ranges[item]
                self.ranges[item] = float(finite.min(initial=low)), float(finite.max(initial=high))
            if item in self.owners:
                self.blanks[item] += self.counts[self.owners[item]].add(values, times)
            else:
                self.blanks[item] += int(times[np.isnan(values)].sum())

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
