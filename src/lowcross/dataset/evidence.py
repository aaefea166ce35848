"""What a sample of the training rows shows of each column, for the rules that look for leaks."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.properties import Groups
from lowcross.dataset.signals import TELLING_AUC, Signal
from lowcross.features.index import id_keys, text_keys
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.label import Labels
from lowcross.features.sample import ColumnSample
from lowcross.pipeline.requests import request_keys
from lowcross.tables import cells, times

Owner = tuple[str, ...]  # the columns of a user's or an item's id, or of a side table's key

_NO = ["0", "false", "no", "n", "No", "N", "否"]
_MOST_OWNERS, _MOST_TRIED = 8, 40


class Outcome(NamedTuple):
    """One label in the sample. A number happens above its median."""

    label: str
    known: np.ndarray  # which rows have it
    happened: np.ndarray  # for each of those


class Evidence:
    """The features of a sample, of which the `suspects` are those that nobody has vouched for."""

    def __init__(self, log: ClickLog, columns: Mapping[str, Column], rows: LabelledBatch) -> None:
        self.log, self.chunk, self.outcomes = log, rows.chunk, list(_outcomes(log.labels, rows.labels))
        clocks = log.row_clock.columns if log.row_clock else ()
        self.features = {
            name: column
            for name, column in columns.items()
            if isinstance(column, Feature) and name not in clocks
        }
        self.keys: list[Owner] = [(name,) for name in (log.settings.user, log.settings.item) if name]
        self.keys += [table.keys for table in log.pipeline.tables]
        trusted = _trusted(log).union(*self.keys)
        self.suspects = [name for name in self.features if name not in trusted]
        self.values, self.signal, self.owner = cache(self._values), cache(self._signal), cache(self._owner)

    def _values(self, name: str) -> Signal:
        """A column as numbers or as ids. Of a list, it is the length."""
        feature, values = self.features.get(name), self.chunk[name]
        if isinstance(feature, TimeFeature):
            return Signal(times.seconds(values, feature.form, self.log.settings.timezone)[0])
        if cells.is_list(values):
            return Signal(cells.numbers(pc.list_value_length(values))[0])
        if feature and feature.role == "numeric":
            return Signal(self.chunk.parsed(name)[0])
        keys = id_keys(values)
        return Signal(np.where(np.isin(keys, text_keys(pa.array(_NO))), 0, keys))

    def _signal(self, name: str) -> Signal:
        """The same, but a time counts from the row's own."""
        clock = self.log.row_clock
        if self.features[name].role == "time" and clock and clock.column in self.chunk.columns:
            return Signal(self.values(name).values - clock.read(self.chunk))
        return self.values(name)

    @cached_property
    def owners(self) -> dict[Owner, Groups]:
        """The ids of users, items and the like."""
        ids = [name for name, feature in self.features.items() if feature.role == "categorical"]
        ids.sort(key=lambda name: not ColumnSample(name, self.chunk, self.log.settings).named_like_entity)
        owners: dict[Owner, Groups] = {}
        for owner in dict.fromkeys([*self.keys, *zip(ids[:_MOST_TRIED], strict=True)]):
            if len(owners) < _MOST_OWNERS and ((keys := request_keys(self.chunk, owner)) != 0).mean() > 0.5:
                groups = Groups(keys)
                if owner in self.keys or 20 <= groups.count < 0.99 * len(keys):
                    owners[owner] = groups
        return owners

    def _owner(self, name: str) -> Owner | None:
        """The coarsest id for which the column is fixed, as a property is and an outcome is not."""
        coarsest_first = sorted(self.owners, key=lambda owner: self.owners[owner].count)
        codes = self.values(name).codes
        return next(
            (owner for owner in coarsest_first if name not in owner and self.owners[owner].fix(codes)), None
        )

    def sets_amount(self, name: str, outcome: Outcome) -> bool:
        """Whether a column honestly decides a label that is a number, as a price decides the revenue.

        It must describe users or items that recur, or also vary where the label does not apply.
        """
        label, known = self.log.labels[self.log.labels.columns.index(outcome.label)], outcome.known
        if not label.numeric or self.signal(name).take(known).auc(outcome.happened) <= TELLING_AUC:
            return False
        owner, elsewhere = self.owner(name), self.values(name).codes[~known]
        recurs = owner and self.owners[owner].count < len(known) / 4
        return bool(recurs or (label.given and len(elsewhere) and np.ptp(elsewhere)))


def _trusted(log: ClickLog) -> set[str]:
    """The columns that the user vouched for, or named for a part in the network."""
    header, settings = log.files.header, log.settings
    paired = [name for pair in (*settings.share, *settings.attend) for name in pair.split("=")]
    named = {header.find(name) for name in (*settings.features, *paired) if header.has(name)}
    return named.union(*(header.matching(pattern, " for --trust") for pattern in settings.trust))


def _outcomes(labels: Labels, values: np.ndarray) -> Iterator[Outcome]:
    for label, column in zip(labels.items, labels.clicks(values).T, strict=True):
        known = ~np.isnan(column)
        happened = column[known] > (np.median(column[known]) if label.numeric and known.any() else 0)
        if min(happened.sum(), (~happened).sum()) >= 10:
            yield Outcome(label.column, known, happened)
