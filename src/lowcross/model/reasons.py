"""Says why a row got its score: each column's Shapley value, and the row's strongest crosses.

A column is left out of a row by giving it the value of a background row, after which the counters are looked
up anew. Columns join a background row in a random order, and each is credited with the change that it makes
in the logit. Every order is also taken backwards, which shares the effect of a pair exactly in halves.
"""

from functools import cached_property
from itertools import combinations

import numpy as np

from lowcross.arrays import Arrays
from lowcross.features.background import Background
from lowcross.model.swaps import Swaps

BASE, CROSS = "base", " × "
MOST_REASONS = 100
_PASSES, _MOST_ORDERS = 1024, 128  # about so many rows go through the network to explain one
_CENTRING_PASSES = 150_000
_CROSSED = 5  # A cross adds to both its columns, so it is sought among a row's strongest few.


class Reasons:
    """Explains one output. The players of the Shapley values are the groups of `swaps`."""

    def __init__(self, swaps: Swaps, background: Background) -> None:
        self._swaps, self._background = swaps, background
        self._players, self.columns = swaps.groups, swaps.columns
        self._shares = np.array(
            [[(name in group) / len(group) for name in self.columns] for group in self._players]
        )
        self._live_pairs = sum(len(group) == 2 for group in self._players)
        count, random = len(self._players), np.random.default_rng(0)
        orders = int(np.clip(_PASSES // (2 * count), 1, _MOST_ORDERS))
        turns = random.permuted(np.tile(np.arange(count), (orders, 1)), axis=1)
        self._turns = np.concatenate([turns, count - 1 - turns])  # when each player joins, in each order
        self._donors = np.tile(np.arange(orders) % len(background.codes), 2)

    def contributions(self, codes: np.ndarray, values: np.ndarray) -> Arrays:
        """For each column its contribution to each row's logit, and the `base` that they are added to."""
        base, effects = self._shapley(codes, values)
        names = [f"{name}_" if name == BASE else name for name in self.columns]
        return dict(zip(names, (effects @ self._shares).T, strict=True)) | {BASE: base}

    def strongest(self, codes: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The names and the effects of the columns and crosses that move each row most, up to `count`."""
        by_player = self._shapley(codes, values)[1]
        members, cross_effects = self._crosses(codes, values, by_player)
        for player, group in enumerate(self._players):
            if len(group) == 2:  # The live features of a pair, such as a user and an item, are a cross too.
                pair = sorted(map(self.columns.index, group))
                same = (members == pair).all(axis=2)
                effect = by_player[:, player] + np.where(same, cross_effects, 0).sum(axis=1)
                members = np.hstack([members, np.tile(pair, (len(codes), 1, 1))])
                cross_effects = np.column_stack([np.where(same, np.nan, cross_effects), effect])
        columns = np.array(self.columns, object)
        cross_names = columns[members[:, :, 0]] + CROSS + columns[members[:, :, 1]]
        names = np.hstack([np.tile(columns, (len(codes), 1)), cross_names])
        effects = np.hstack([by_player @ self._shares, cross_effects])
        # A cross that was merged into a live pair is NaN, which sorts last. Every row gets as many reasons.
        count = min(count, len(self.columns) + max(members.shape[1] - self._live_pairs, self._live_pairs))
        best = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count]
        return np.take_along_axis(names, best, axis=1), np.take_along_axis(effects, best, axis=1)

    def _shapley(self, codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base, effects = self._estimate(codes, values)
        return base + self._offsets.sum(), effects - self._offsets

    @cached_property
    def _offsets(self) -> np.ndarray:
        """The error of drawing only a few background rows. Over all of those, true values cancel."""
        rows = max(_CENTRING_PASSES // self._turns.size, 16)
        return np.asarray(self._estimate(*(array[:rows] for array in self._background))[1].mean(axis=0))

    def _estimate(self, codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's base, and each player's mean effect on it over the orders."""
        (orders, count), steps = self._turns.shape, np.arange(len(self._players) + 1)

        def joined(rows: np.ndarray, mixes: np.ndarray) -> np.ndarray:
            order, step = np.divmod(mixes, len(steps))
            return np.where(self._turns[order] < step[:, None], -1, self._donors[order, None])

        logits = self._swaps.outputs((codes, values), self._background, orders * len(steps), joined).reshape(
            -1, orders, count + 1
        )
        gains = np.take_along_axis(np.diff(logits, axis=2), self._turns[None], axis=2)
        return logits[:, :, 0].mean(axis=1), gains.mean(axis=1)

    def _crosses(
        self, codes: np.ndarray, values: np.ndarray, effects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What pairs of a row's strongest columns do beyond the two alone: f - f[a] - f[b] + f[a, b].

        Returns the pairs' places among the columns, (rows, pairs, 2), and their effects, (rows, pairs).
        """
        single = np.array([len(group) == 1 for group in self._players])
        top = np.sort(np.argsort(-(np.abs(effects) + 1) * single, axis=1)[:, : min(_CROSSED, single.sum())])
        pairs = list(combinations(range(top.shape[1]), 2))
        left_out = [(), *((place,) for place in range(top.shape[1])), *pairs]
        marks = np.array([[place in places for place in range(top.shape[1])] for places in left_out])
        draws = max(_PASSES // 2 // len(left_out), 1)

        def without(rows: np.ndarray, mixes: np.ndarray) -> np.ndarray:
            (choice, draw), donors = np.divmod(mixes, draws), np.full((len(rows), len(single)), -1)
            # Each column has donors of its own, or a pair's donor would bring a cross along.
            drawn = (draw[:, None] + draws * np.arange(top.shape[1])) % len(self._background.codes)
            np.put_along_axis(donors, top[rows], np.where(marks[choice], drawn, -1), axis=1)
            return donors

        mixed = self._swaps.outputs((codes, values), self._background, len(left_out) * draws, without)
        logits = dict(
            zip(left_out, mixed.reshape(len(codes), len(left_out), draws).mean(axis=2).T, strict=True)
        )
        contrasts = [logits[()] - logits[a,] - logits[b,] + logits[a, b] for a, b in pairs]
        places = np.array([self.columns.index(group[0]) for group in self._players])
        members = np.sort(places[top[:, np.array(pairs, int).reshape(-1, 2)]])
        return members, np.array(contrasts).T.reshape(len(codes), len(pairs))
