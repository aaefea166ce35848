"""The counters: how often each value of a field, or of a combination of fields, was and was not clicked."""

from dataclasses import dataclass

import numpy as np

from lowcross.features.graph import Value, join
from lowcross.features.index import KeyIndex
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
    keys: (
        np.ndarray
    )  # of the counted values of combinations: the sum of their salts, below the combination's number
    counts: np.ndarray  # (entries, 2 * labels): for each label, the weights of clicks and of non-clicks
    base_rates: list[float]

    def __post_init__(self) -> None:
        self._starts = (np.cumsum(self.sizes) - self.sizes).astype(np.int32)
        self._index = KeyIndex(self.keys, len(self.salts) + np.arange(len(self.keys)))
        self.inputs = len(self.base_rates) + 2  # that each counter gives
        self.width = self.inputs * (len(self.slots) + len(self.combinations))
        self._described: np.ndarray | None = None

    def emptied(self) -> "Counters":
        """Counters of the same fields and combinations that have counted nothing."""
        return empty_counters(self.slots, self.sizes, self.combinations, self.base_rates)

    def single_entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for each counted slot."""
        chosen = codes[:, self.slots]
        return np.ascontiguousarray((chosen + self._starts) * (chosen > 0))

    def combination_keys(self, singles: np.ndarray) -> np.ndarray:
        """Each row's key for each combination, from its `single_entries`. It is -1 if a member is unknown."""
        return np.asarray(lookup.combination_keys(singles, self.salts, self.combinations, OWNER_BITS))

    def key_entries(self, keys: np.ndarray) -> np.ndarray:
        """The entries of combinations' keys."""
        return self._index.find(keys)

    def entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for every counter: single slots, then combinations."""
        singles = self.single_entries(codes)
        return np.hstack([singles, self.key_entries(self.combination_keys(singles))])

    def describe(self, counts: np.ndarray) -> np.ndarray:
        """Counts as inputs of about unit size: each label's log-odds, then the first one's counts."""
        clicks, others = counts[..., ::2].astype(np.float32), counts[..., 1::2].astype(np.float32)
        rates = np.array(self.base_rates)
        # The rarer class sets how many rows a count needs before it says much.
        prior = np.maximum(SMOOTHING, 1 / np.minimum(rates, 1 - rates))
        units = [(prior * share).astype(np.float32) for share in (rates, 1 - rates)]
        odds = np.log1p(clicks / units[0]) - np.log1p(others / units[1])
        # The second term sets "never" well apart from "once", which a logarithm alone does not.
        sizes = (
            np.log1p(count) / 8 - np.float32(0.7) / (1 + count)
            for count in (clicks[..., :1], others[..., :1])
        )
        return np.concatenate([odds, *sizes], axis=-1)

    def features(self, codes: np.ndarray) -> np.ndarray:
        """The inputs of rows that were not counted, (rows, width)."""
        if self._described is None:
            self._described = self.describe(self.counts)
        return self._described.take(self.entries(codes), axis=0).reshape(len(codes), self.width)

    def export(self, codes: Value) -> Value:
        """The twin of `features` in ONNX."""
        chosen = codes.columns(self.slots)
        entries = (chosen + self._starts).unless(chosen < 1, 0)
        if len(self.combinations):
            salts = entries.pick(self.salts, np.int64).columns(self.combinations) * (self.combinations >= 0)
            keys = salts.sum(2) + (np.arange(len(self.combinations)) << OWNER_BITS)
            entries = join([entries, keys.look_up(self.keys, self.key_entries(self.keys))])
        return entries.pick(self.describe(self.counts)).op("Flatten", axis=1)


def new_salts(sizes: np.ndarray) -> np.ndarray:
    """Salts for vocabularies of these sizes."""
    return np.random.default_rng(sizes.sum()).integers(2**SALT_BITS, size=1 + sizes.sum())


def empty_counters(
    slots: np.ndarray, sizes: np.ndarray, combinations: np.ndarray, base_rates: list[float]
) -> Counters:
    """Counters of the right width that have counted nothing."""
    counts = np.zeros((1 + sizes.sum(), 2 * len(base_rates)))
    return Counters(slots, sizes, combinations, new_salts(sizes), np.empty(0, np.int64), counts, base_rates)
