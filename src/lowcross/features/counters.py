"""The counters: how often each value of a field, or of a pair of fields, was and was not clicked."""

from dataclasses import dataclass

import numpy as np

from lowcross.features.graph import Value, join
from lowcross.features.index import KeyIndex

SMOOTHING = 2.0  # rows at the base rate that every count starts with


@dataclass
class Counters:
    """The counts are one table. Entry 0 stands for anything unseen, and stays at zero."""

    slots: np.ndarray  # the slots that have counters
    sizes: np.ndarray  # the size of each one's vocabulary
    pairs: np.ndarray  # (pairs, 2), as places in `slots`
    pair_keys: np.ndarray  # the pairs of values that are counted, each as first entry * 2^32 + second entry
    counts: np.ndarray  # (entries, 2 * labels): for each label, the weights of clicks and of non-clicks
    base_rates: list[float]

    def __post_init__(self) -> None:
        self._starts = (np.cumsum(self.sizes) - self.sizes).astype(np.int32)
        self._index = KeyIndex(self.pair_keys, 1 + self.sizes.sum() + np.arange(len(self.pair_keys)))
        self.inputs = len(self.base_rates) + 2  # that each counter gives
        self.width = self.inputs * (len(self.slots) + len(self.pairs))
        self._described: np.ndarray | None = None

    def emptied(self) -> "Counters":
        """Counters of the same fields and pairs that have counted nothing."""
        return empty_counters(self.slots, self.sizes, self.pairs, self.base_rates)

    def single_entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for each counted slot."""
        chosen = codes[:, self.slots]
        return np.asarray((chosen + self._starts) * (chosen > 0))

    def pair_entries(self, keys: np.ndarray) -> np.ndarray:
        """The entries of pairs of values."""
        return self._index.find(keys)

    def entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for every counter: single slots, then pairs."""
        singles = self.single_entries(codes)
        return np.hstack([singles, self.pair_entries(pair_keys(singles, self.pairs))])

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
        if len(self.pairs):
            keys = entries.columns(self.pairs[:, 0]) * 2**32 + entries.columns(self.pairs[:, 1])
            entries = join([entries, keys.look_up(self.pair_keys, self.pair_entries(self.pair_keys))])
        return entries.pick(self.describe(self.counts)).op("Flatten", axis=1)


def pair_keys(singles: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Each row's key for each pair, from its entries for the single slots."""
    return np.asarray(singles[:, pairs[:, 0]].astype(np.int64) << 32 | singles[:, pairs[:, 1]])


def empty_counters(
    slots: np.ndarray, sizes: np.ndarray, pairs: np.ndarray, base_rates: list[float]
) -> Counters:
    """Counters of the right width that have counted nothing."""
    counts = np.zeros((1 + sizes.sum(), 2 * len(base_rates)))
    return Counters(slots, sizes, pairs, np.empty(0, np.int64), counts, base_rates)
