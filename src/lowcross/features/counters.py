"""The counters: how often each value of a field, or of a combination of fields, was and was not clicked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowcross.features.index import KeyIndex
from lowcross.graph import Value, join
from lowcross.jit import lookup

SALT_BITS, OWNER_BITS = 47, 52  # of a salt, and of a key below its combination's number
SMOOTHING = 2.0  # rows at the base rate that every count starts with


@dataclass
class Counters:
    """The counts are one table. Entry 0 stands for anything unseen, and stays at zero."""

    slots: np.ndarray  # the slots that have counters
    sizes: np.ndarray  # the size of each one's vocabulary
    combinations: np.ndarray  # (combinations, members), as places in `slots`, padded with -1
    salts: np.ndarray  # a random number for each entry of a single field
    # For each counted value of a combination: the sum of its members' salts, below the combination's number.
    keys: np.ndarray
    counts: np.ndarray  # (entries, 2 * labels): for each label, the weights of clicks and of non-clicks
    base_rates: list[float]

    def __post_init__(self) -> None:
        self._starts = (np.cumsum(self.sizes) - self.sizes).astype(np.int32)
        self._index = KeyIndex(self.keys, len(self.salts) + np.arange(len(self.keys)))
        self._combined = np.isin(np.arange(len(self.slots)), self.combinations).astype(np.int64)
        self.inputs = len(self.base_rates) + 2  # that each counter gives
        self.width = self.inputs * (len(self.slots) + len(self.combinations))

    def emptied(self) -> "Counters":
        """Counters of the same fields and combinations that have counted nothing."""
        return empty_counters(self.slots, self.sizes, self.combinations, self.base_rates)

    def _single_entries(self, codes: np.ndarray) -> np.ndarray:
        """An array for `entries`, in which those of the single slots are filled in."""
        entries = np.empty((len(codes), len(self.slots) + len(self.combinations)), np.int32)
        lookup.single_entries(codes, self.slots, self._starts, entries)
        return entries

    def _keys(self, entries: np.ndarray) -> np.ndarray:
        keys = np.empty((len(self.combinations), len(entries)), np.int64)
        room = self._combined.copy()
        lookup.combination_keys(entries, self.salts, self.combinations, OWNER_BITS, room, keys)
        return keys

    def combination_keys(self, codes: np.ndarray) -> np.ndarray:
        """Each combination's key in each row, (combinations, rows). It is -1 if a member is unknown."""
        return self._keys(self._single_entries(codes))

    def key_entries(self, keys: np.ndarray) -> np.ndarray:
        """The entries of combinations' keys."""
        return self._index.find(keys)

    def entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for every counter: single slots, then combinations."""
        entries = self._single_entries(codes)
        if len(self.combinations):
            entries[:, len(self.slots) :] = self.key_entries(self._keys(entries)).T
        return entries

    def describe(self, entries: np.ndarray, first: int, values: np.ndarray) -> None:
        """Write the inputs that these entries give as the counts stand, from a column of `values` on."""
        rates = np.array(self.base_rates)
        # The rarer class sets how many rows a count needs before it says much.
        prior = np.maximum(SMOOTHING, 1 / np.minimum(rates, 1 - rates))
        units = np.stack([prior * rates, prior * (1 - rates)], axis=1).astype(np.float32)
        room = np.empty((2 * len(rates) + self.inputs, entries.shape[1]), np.float32)
        lookup.describe_counts(self.counts, entries, units, first, room, values)

    @cached_property
    def _described(self) -> np.ndarray:
        """The inputs of every entry, once counting is over."""
        entries = np.resize(np.arange(len(self.counts), dtype=np.int32), (-(-len(self.counts) // 256), 256))
        self.describe(entries, 0, inputs := np.empty((len(entries), 256 * self.inputs), np.float32))
        return inputs.reshape(-1, self.inputs)[: len(self.counts)]

    def fill(self, codes: np.ndarray, first: int, values: np.ndarray) -> None:
        """Write the inputs of rows that were not counted, from a column of `values` on."""
        lookup.copy_entries(self._described, self.entries(codes), first, values)

    @cached_property
    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        """The places in `slots` that some combination has, and the combinations as places among those."""
        members = np.unique(self.combinations[self.combinations >= 0])
        return members, np.where(self.combinations < 0, -1, members.searchsorted(self.combinations))

    @property
    def combined_slots(self) -> np.ndarray:
        """The slots that some combination has."""
        return np.asarray(self.slots[self._members[0]])

    def combined(self, codes: np.ndarray) -> np.ndarray:
        """The inputs of the combinations alone, from the codes of the `combined_slots`."""
        members, combinations = self._members
        entries = np.ascontiguousarray((self._starts[members] + codes) * (codes > 0))
        keys, room = np.empty((len(combinations), len(codes)), np.int64), np.ones(len(members), np.int64)
        lookup.combination_keys(entries, self.salts, combinations, OWNER_BITS, room, keys)
        return self._described.take(self.key_entries(keys).T, axis=0).reshape(len(codes), -1)

    def export(self, codes: Value) -> Value:
        """The twin of `fill` in ONNX."""
        chosen = codes.columns(self.slots)
        entries = (chosen + self._starts).unless(chosen < 1, 0)
        if len(self.combinations):
            salts = entries.pick(self.salts, np.int64).columns(self.combinations) * (self.combinations >= 0)
            keys = salts.sum(2) + (np.arange(len(self.combinations)) << OWNER_BITS)
            entries = join([entries, keys.look_up(self.keys, self.key_entries(self.keys))])
        return entries.pick(self._described).op("Flatten", axis=1)


def new_salts(sizes: np.ndarray) -> np.ndarray:
    """Salts for vocabularies of these sizes."""
    return np.random.default_rng(sizes.sum()).integers(2**SALT_BITS, size=1 + sizes.sum())


def empty_counters(
    slots: np.ndarray, sizes: np.ndarray, combinations: np.ndarray, base_rates: list[float]
) -> Counters:
    """Counters of the right width that have counted nothing."""
    counts = np.zeros((1 + sizes.sum(), 2 * len(base_rates)))
    return Counters(slots, sizes, combinations, new_salts(sizes), np.empty(0, np.int64), counts, base_rates)
