"""Counts the distinct values of a field in bounded memory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class ValueCounts:
    """Counts values. Past twice `most` distinct ones it forgets the rarest, so counts can fall short."""

    def __init__(self, most: int) -> None:
        self.most, self.total, self.capped = most, 0, False
        self._tables: list[pa.Table] = []
        self._merge_at = 1 << 16

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return sum(table.get_total_buffer_size() for table in self._tables)

    def add(self, values: pa.Array) -> None:
        """Count more values. A null is a value too."""
        counted = pc.value_counts(values)
        self._tables.append(pa.table({"value": counted.field("values"), "count": counted.field("counts")}))
        self.total += len(values)
        if sum(map(len, self._tables)) > self._merge_at:
            self._merge(2 * self.most)
            self._merge_at = max(1 << 16, 2 * len(self._tables[0]))

    def _merge(self, most: int) -> None:
        groups = pa.concat_tables(self._tables).group_by("value", use_threads=False)
        table = groups.aggregate([("count", "sum")]).rename_columns(["value", "count"])
        if len(table) > most:
            table, self.capped = _ranked(table)[: self.most], True
        self._tables = [table]

    def result(self) -> tuple[pa.Array, np.ndarray]:
        """At most `most` values and their counts, most frequent first, and ties in the values' order."""
        self._merge(self.most)
        table = _ranked(self._tables[0])
        return table["value"].combine_chunks(), table["count"].to_numpy()


def _ranked(table: pa.Table) -> pa.Table:
    return table.sort_by([("count", "descending"), ("value", "ascending")])
