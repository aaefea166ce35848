"""Counts the distinct values of a field in bounded memory."""

import numpy as np
import pyarrow as pa

from lowcross.features.index import KeyCounts, canonical_ids, number_keys, text_keys
from lowcross.tables import cells

_MOST_SORTED = 20_000  # values


class ValueCounts:
    """Counts float32 numbers, or ids. Past twice `most` distinct ones it forgets the rarest.

    Cells are counted by their hashes, as they are written. Only each new spelling is tidied and kept.
    """

    def __init__(self, most: int) -> None:
        self.most, self.total, self.capped = most, 0, False
        self._counts, self._blank_keys = KeyCounts(), np.empty(0, np.int64)
        self._spellings: list[pa.RecordBatch] = []  # the key and the value of each

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return self._counts.nbytes + sum(batch.get_total_buffer_size() for batch in self._spellings)

    def add(self, values: pa.Array | np.ndarray, repeats: np.ndarray) -> int:
        """Count more cells, each so many times, and return how many are blank. The blank is a value too."""
        used = np.flatnonzero(repeats)
        keys = (number_keys(values) if isinstance(values, np.ndarray) else text_keys(values))[used]
        blanks_before = self._counts.of(self._blank_keys).sum()
        if len(new := self._counts.add(keys, repeats[used])) or not self._spellings:
            if isinstance(values, np.ndarray):
                # Adding 0 turns -0 into 0.
                distinct = pa.array(values[used[new]] + np.float32(0), from_pandas=True)
            else:
                distinct = canonical_ids(values.take(used[new]))
            self._spellings.append(pa.record_batch({"key": keys[new], "value": distinct}))
            if distinct.null_count:
                self._blank_keys = np.union1d(self._blank_keys, keys[new][cells.mask(distinct.is_null())])
        blanks = int(self._counts.of(self._blank_keys).sum() - blanks_before)
        self.total += int(repeats.sum())
        if len(self._counts) > 2 * self.most:
            kept, self.capped = _ranked(self._table())[: self.most], True
            self._counts = KeyCounts(kept["key"].to_numpy(), kept["count"].to_numpy())
            self._spellings = kept.select(["key", "value"]).to_batches()
        return blanks

    def _table(self) -> pa.Table:
        table = pa.Table.from_batches(self._spellings).combine_chunks()
        return table.append_column("count", pa.array(self._counts.of(np.array(table["key"]))))

    def result(self) -> tuple[pa.Array, np.ndarray]:
        """At most `most` values and their counts, most frequent first."""
        table = self._table()
        values = table["value"].combine_chunks()
        if values.type == pa.string() and (text_keys(values) != table["key"].to_numpy()).any():
            groups = table.group_by("value", use_threads=False)  # Some values had several spellings.
            table = groups.aggregate([("count", "sum"), ("key", "min")])
            table = table.rename_columns(["value", "count", "key"])
        self.capped |= len(table) > self.most
        table = _ranked(table)[: self.most]
        return table["value"].combine_chunks(), table["count"].to_numpy()


def _ranked(table: pa.Table) -> pa.Table:
    """Ties go by value or, where sorting so much text would be slow, by hash."""
    if len(table) > _MOST_SORTED and table["value"].type == pa.string():
        order = np.argsort(table["key"].to_numpy())
        return table.take(order[np.argsort(-table["count"].to_numpy()[order], kind="stable")])
    return table.sort_by([("count", "descending"), ("value", "ascending")])
