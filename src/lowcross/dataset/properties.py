"""Tells a property, which is fixed for each user or item, from what belongs to the single row."""

import numpy as np


class Groups:
    """The rows that share an id. A key of 0 is a blank, and belongs to no group."""

    def __init__(self, keys: np.ndarray) -> None:
        shuffled = np.random.default_rng(0).permutation(len(keys))  # Neighbours in a sorted log agree anyway.
        order = shuffled[np.argsort(keys[shuffled], kind="stable")]
        same = (np.diff(keys[order]) == 0) & (keys[order][1:] != 0)
        self._first, self._second = order[:-1][same], order[1:][same]
        self.count = len(keys) - len(self._first)

    def fix(self, values: np.ndarray) -> bool:
        """Whether the rows of one id nearly always agree in these keys or codes, where others would not."""
        if (differing := (values[self._first] != values[self._second]).sum()) >= 0.05 * len(self._first):
            return False
        shares = np.unique(values, return_counts=True)[1] / len(values)
        by_chance = len(self._first) * (1 - shares @ shares)
        return bool(by_chance > 10 and differing < 0.05 * by_chance)
