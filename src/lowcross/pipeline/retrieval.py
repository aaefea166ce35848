"""The stage that comes first when a model recommends: it gives a request its candidates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.arrays import unique
from lowcross.errors import InputError, listing, suggestion
from lowcross.features.index import KeyIndex, id_keys
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.jit.retrieval import TIMES
from lowcross.live.catalogue import Catalogue, Positives, Retrieved
from lowcross.live.names import NO_KEYS
from lowcross.live.spec import mixed
from lowcross.pipeline.side_tables import SideTable
from lowcross.pipeline.wishes import Wishes
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, Taken

QUOTA = 40  # candidates from each source
_LEAST_REPEATED = 0.05  # If this share of events are repeats, people return to items.
FEW_EVENTS = 5  # An item is new until it was taken this often.
_DRAWN, _UNTRIED = 64, 20  # listed items that a request looks at, and the most untried ones that it keeps
_SORTED = 20  # For each item that caps must let through, so many are looked at before all are.
_FEW_KEYS = 8  # `np.isin` compares with so many one by one, which is quicker than an index.
_WHOLE = 1000  # A model that saw what was shown scores so many listed items, and needs no choice among them.


@dataclass(frozen=True)
class Retrieval:
    """What training has settled about a model's lists."""

    repeats: bool = False  # whether people return to the items that they took
    integers: list[str] = field(default_factory=list)  # the columns of ids that the log stored as integers
    baselines: dict[str, int] = field(default_factory=dict)  # the signal by which each simple rule ranks
    rule: str | None = None  # the baseline that ranks in the network's place, since it did better

    @classmethod
    def of(cls, events: Positives, rows: Chunk, ids: Sequence[str]) -> "Retrieval":
        """From some events, and some rows with the columns of the user's and the item's `ids`."""
        integers = [name for name in ids if pa.types.is_integer(rows[name].type)]
        return cls(events.repeated_share() >= _LEAST_REPEATED, integers)

    def typed(self, name: str, ids: pa.Array) -> pa.Array:
        """Ids in the type that the log gave them."""
        with suppress(pa.ArrowInvalid):
            return ids.cast(pa.int64()) if name in self.integers else ids
        return ids


class Retriever:
    """Retrieves for one set of wishes. The catalogue is whatever was taken, or is listed in the `tables`."""

    def __init__(
        self,
        catalogue: Catalogue,
        tables: Sequence[SideTable],
        features: Mapping[str, Feature],
        wishes: Wishes,
    ) -> None:
        self.catalogue, self.wishes, self._item = catalogue, wishes, str(catalogue.spec.item)
        self._tables, self._features = [table for table in tables if table.key == self._item], features
        self.listed: pa.Array = self._tables[0].ids if self._tables else pa.array([], pa.string())
        known = [self._item, *(name for table in self._tables for name in table.columns)]
        for name in [*wishes.where, *wishes.at_most]:
            if name not in known:
                advice = suggestion(name, known) if known[1:] else "Train with a table of items, by --join."
                raise InputError(f"the items have no column {listing([name])} to filter or cap by. {advice}")

    def ids(self, items: np.ndarray) -> pa.Array:
        """The ids of some candidates."""
        ids = self.catalogue.item_ids(items)
        return (
            pc.coalesce(ids, self.listed.take(self._rows(self._tables[0], items))) if ids.null_count else ids
        )

    def candidates(self, user: int, time: float) -> Retrieved:
        """Enough permitted items for a full list, if the catalogue has so many."""
        wishes, repeats = self.wishes, bool(self.wishes.repeats)
        quota = QUOTA * (1 if self.catalogue.spec.positives and not wishes.where else 4)
        request = self.catalogue.retrieve(user, time, self._untried(user, time), quota, repeats)
        request = request.select(
            self._permits(request.items, time) & (repeats | (request.signals[:, TIMES] == 0))
        )
        is_thin = wishes.where and len(request.items) < quota
        if is_thin or len(self.within_caps(request.items, wishes.top_k, time)) < wishes.top_k:
            more = self._more(request.items, quota, user, time)
            request = self.catalogue.retrieve(user, time, np.append(request.items, more), 0, repeats)
        return request

    def _more(self, items: np.ndarray, quota: int, user: int, time: float) -> np.ndarray:
        """The most popular permitted items besides these."""
        # Which items a cap lets through depends on their scores, so there must be some to spare.
        needed = self.wishes.top_k * (3 if self.wishes.at_most else 1)
        permitted, levels = self.permitted(user, time)
        for count in (len(items) + max(_SORTED * needed, quota), len(permitted)):
            others = _most_popular(permitted, levels, count)
            others = others[~np.isin(others, items)]
            passed = self.within_caps(others, needed, time)
            if len(passed) >= self.wishes.top_k or count >= len(permitted):
                break
        return others[np.union1d(passed, np.arange(min(len(others), max(needed, quota))))]

    def permitted(self, user: int, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Every item that this user may be given, with its level of popularity."""
        wishes = self.wishes
        if name := next((name for name in wishes.where if name != self._item), None):
            table = self._table_of(name)
            values, rows = table.values(name, partial(self._split, name))
            rows = rows[_among(values, wishes.where[name])]
            items = _items_at(table, rows[np.diff(rows, prepend=-1) > 0][::-1], time)
        else:
            items = self.listed_items(np.arange(len(self.listed))[::-1], time)
            taken = self.catalogue.items()
            items = np.append(taken, items[self.catalogue.counts(items) == 0])
        levels = self.catalogue.levels(items)
        kept = self._permits(items, time, name) & self._are_untaken(items, user)
        if name and table is not self._tables[0]:  # Only the first table lists items that nobody has taken.
            kept &= (levels > -np.inf) | (self._tables[0].places_at(items, time) >= 0)
        return items[kept], levels[kept]

    def permitted_among(self, items: np.ndarray, user: int, time: float) -> np.ndarray:
        """Those of some items that this user may be given."""
        return np.asarray(items[self._permits(items, time) & self._are_untaken(items, user)])

    def _are_untaken(self, items: np.ndarray, user: int) -> np.ndarray:
        return ~_among(items, NO_KEYS if self.wishes.repeats else self.catalogue.taken_by(user))

    def why_empty(self) -> str:
        """What to tell a user whose list has no item."""
        for name in self.wishes.where.keys() - {self._item}:
            table = self._table_of(name)
            if not _among(table.values(name, partial(self._split, name))[0], self.wishes.where[name]).any():
                values = self._values_of(name, table.columns[name])[0]
                examples = listing(pc.unique(cells.text(values)).drop_null()[:3].to_pylist())
                return f"no item has a {name!r} that was asked for. The items have values such as {examples}."
        return "every item is filtered out, is excluded, or was taken by the user before."

    def within_caps(self, items: np.ndarray, count: int, time: float) -> np.ndarray:
        """The places of the first items that the caps let through, at most so many."""
        if not self.wishes.at_most:
            return np.arange(min(len(items), count))
        caps = [
            (*self._values(name, items, time), Counter[int](), most)
            for name, most in self.wishes.at_most.items()
        ]
        is_open, chosen = np.ones(len(items), bool), list[int]()
        while len(chosen) < count and is_open.any():
            chosen.append(place := int(is_open.argmax()))
            is_open[place] = False
            for values, owners, used, most in caps:
                for value in set(values[owners == place].tolist()):
                    used[value] += 1
                    if used[value] == most:
                        is_open[owners[values == value]] = False
        return np.array(chosen, int)

    def _untried(self, user: int, time: float) -> np.ndarray:
        """Some listed items that nobody has taken, for the network to judge by their content."""
        size = len(self.listed)
        if not size or (size <= _WHOLE and not self.catalogue.spec.positives):
            return self.listed_items(np.arange(size), time)
        # The table's last rows are its newest. The others are drawn by the user and the latest event.
        salt = np.array([self.catalogue.newest]).view(np.int64)
        draws = mixed(np.arange(_DRAWN), np.array([user]), salt) % size
        rows = np.stack([(size - 1 - np.arange(_DRAWN)) % size, draws], axis=1).ravel()
        items = self.listed_items(rows, time)
        untried = dict.fromkeys(items[self.catalogue.counts(items) == 0].tolist())
        return np.array(list(untried)[:_UNTRIED], np.int64)

    def listed_items(self, rows: np.ndarray, time: float) -> np.ndarray:
        """The items of some rows of the table. Of versions, only those count that hold at this time."""
        return _items_at(self._tables[0], rows, time) if self._tables else NO_KEYS

    def _permits(self, items: np.ndarray, time: float, checked: str | None = None) -> np.ndarray:
        """Whether the wishes let each through. They are known to pass the filter by the `checked` column."""
        permitted = ~_among(items, self.wishes.exclude)
        for name in self.wishes.where.keys() - {checked}:
            values, owners = self._values(name, items, time)
            is_wanted = _among(values, self.wishes.where[name])
            permitted &= np.bincount(owners[is_wanted], minlength=len(items)) > 0
        return permitted

    @staticmethod
    def _rows(table: SideTable, items: np.ndarray) -> pa.Array:
        return pa.array(rows := table.places(items), mask=rows < 0)

    def _values(self, name: str, items: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray]:
        """The hash of each value that these items have in a column, and the place of the item that has it."""
        if name == self._item:
            return items, np.arange(len(items))
        table = self._table_of(name)
        return self._split(name, Taken(table.cells, table.places_at(items, time)).cells(name))

    def _table_of(self, name: str) -> SideTable:
        return next(table for table in self._tables if name in table.columns)

    def _values_of(self, name: str, column: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """A column's values, with each list taken apart, and the row of each."""
        feature, owners = self._features.get(name), np.arange(len(column))
        if isinstance(feature, ListFeature) and feature.role == "multi":
            column, owners, _ = feature.tokens(column, 4096)
        elif cells.is_list(column):
            column, owners = column.flatten(), pc.list_parent_indices(column).to_numpy()
        return column, owners

    def _split(self, name: str, column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        column, owners = self._values_of(name, column)
        values = id_keys(column)
        return values[values != 0], owners[values != 0]


def _items_at(table: SideTable, rows: np.ndarray, time: float) -> np.ndarray:
    if table.versions:
        rows = rows[table.places_at(table.hashes[rows], time) == rows]
    return np.asarray(table.hashes[rows])


def _among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which would sort all the keys unless the others are few."""
    if len(others) <= _FEW_KEYS:
        return np.isin(keys, others)
    return KeyIndex(others := unique(others), np.ones(len(others)), 8 * len(others)).find(keys) > 0


def _most_popular(items: np.ndarray, levels: np.ndarray, count: int) -> np.ndarray:
    """So many items, the best first. Those that nobody has taken stay in their order."""
    taken, untaken = np.flatnonzero(levels > -np.inf), items[levels == -np.inf]
    if len(taken) > count:
        taken = taken[levels[taken] >= np.partition(levels[taken], -count)[-count]]
    return np.append(items[taken[np.lexsort((items[taken], -levels[taken]))]], untaken[:count])[:count]
