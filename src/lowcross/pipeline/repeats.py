"""Merges the rows of a side table that have the same key, unless they contradict each other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError, listing
from lowcross.features.index import id_keys
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk


def _cell_keys(column: pa.Array) -> np.ndarray:
    """A hash of each cell, and 0 for a blank or an empty list."""
    keys = np.zeros(len(column), np.int64)
    if cells.is_list(column) and cells.is_usable(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(column)), lengths)
        positions = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
        np.add.at(keys, rows, id_keys(column.flatten()) * (2 * positions + 1))
    return keys if pa.types.is_nested(column.type) else id_keys(column)


class Repeats:
    """The rows of a table that share their key, and in a table of versions their start too.

    A row that fills under half as many cells as its key's fullest only continues that one, as in a shop's
    export, where each further picture of a product has a row. It may fill blanks, and contradicts nothing.
    """

    def __init__(self, table: Chunk, *keys: np.ndarray) -> None:
        self._table = table
        order = np.lexsort(keys)
        begins = np.ones(len(table), bool)
        begins[1:] = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
        groups = np.cumsum(begins) - 1
        repeated = np.bincount(groups)[groups] > 1
        rows, groups = order[repeated], groups[repeated]
        hashes = {name: _cell_keys(table[name].take(rows)) for name in table.columns if len(rows)}
        filled = sum((column != 0 for column in hashes.values()), np.zeros(len(rows), int))
        fullest_first = np.lexsort((rows, -filled, groups))
        # These have an entry for each repeated row.
        self._rows, self._groups = rows[fullest_first], groups[fullest_first]
        self._hashes = {name: column[fullest_first] for name, column in hashes.items()}
        self._main = self._groups.searchsorted(self._groups)
        self._is_whole = 2 * filled[fullest_first] >= filled[fullest_first][self._main]

    def _donors(self, name: str) -> np.ndarray:
        """For each repeated row, the first of its group that fills this column, or else the group's first."""
        filled, donors = np.flatnonzero(self._hashes[name]), self._main.copy()
        groups, first = np.unique(self._main[filled], return_index=True)
        donors[groups] = filled[first]
        return np.asarray(donors[self._main])

    def _contradictions(self, name: str) -> np.ndarray:
        hashes = self._hashes[name]
        return np.flatnonzero(self._is_whole & (hashes != 0) & (hashes != hashes[self._donors(name)]))

    def differing(self, names: Sequence[str]) -> list[str]:
        """Those of the columns in which some key has two values."""
        return [name for name in names if len(self._rows) and len(self._contradictions(name))]

    def merged(self, names: Sequence[str], read: Sequence[str], ids: pa.Array) -> tuple[np.ndarray, Chunk]:
        """The rows that are kept, and their cells. They must agree in the columns that are `read`."""
        table = self._table
        if not len(self._rows):
            return np.arange(len(table)), table
        if differing := self.differing(read):
            raise self._error(differing[0], ids)
        is_main = self._main == np.arange(len(self._main))
        kept = np.delete(np.arange(len(table)), self._rows[~is_main])
        columns = {}
        for name in names:
            donors = np.arange(len(table))
            donors[self._rows] = self._rows[self._donors(name)]
            columns[name] = table[name].take(donors[kept])
        return kept, replace(replace(table, columns={}).take(kept), columns=columns)

    def _error(self, name: str, ids: pa.Array) -> InputError:
        contradictions = self._contradictions(name)
        place = contradictions[self._rows[contradictions].argmin()]
        row, other = int(self._rows[place]), int(self._rows[self._donors(name)[place]])
        return self._table.error(
            name,
            row,
            f"contradicts {listing([self._table[name][other].as_py()])} in row {self._table.rows[other]},"
            f" which has the same key, {listing([ids[row].as_py()])}. Correct one, name a key of two columns"
            " as in --join FILE:A,B, or tell versions apart by a column valid_from.",
        )
