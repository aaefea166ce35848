"""Estimates Shapley values, by walks from a group of donors to the row and back.

The players join in a random order and then leave in the same order, and each is credited with the changes
that it makes. This is antithetic permutation sampling: one walk shares out the effect of every pair exactly.
The background is cut into groups of alike rows, one for each walk. So few walks already see all of it, and
many walks take its rows one by one, which converges on the exact values.
"""

from functools import cached_property

import numpy as np

from lowcross.model.game import Game, Groups
from lowcross.model.swaps import NOBODY, EncodedRows, take

# The error that is aimed at, as a share of the values' mean size. With many players, a walk takes long.
_TOLERANCE, _WIDE_TOLERANCE, _MANY_PLAYERS = 0.045, 0.06, 25
_PROBES = 32  # background rows on which the error is measured
# Work is counted in multiplications, of which a pass takes as long as so many besides the network's own.
_PASS_WORK = 20_000
_LEAST_WORK, _MOST_WORK, _REFERENCE_WORK = 2.5e7, 1e9, 8e8  # for a row, and for a probe's reference values
_MOST_WALKS, _MOST_REFERENCE_WALKS = 1024, 512
_CENTRING_ROWS = 32  # The error that all rows share is found with the work of so many.
_MOST_GAINS = 1 << 19  # that are held at a time: one for each row, walk and player
_UNMEASURED_PASSES = 4096  # for a row, if the background is too small to measure the error on


class Walks:
    """The same walks for every row, so that no row's values depend on its batch.

    Args:
        background: Rows in an order in which neighbours are alike.
        players: Those that walk. The others always keep the row's values, and get 0.
    """

    def __init__(self, game: Game, background: EncodedRows, count: int, players: np.ndarray) -> None:
        self._game, self._players, random = game, players, np.random.default_rng(count)
        self.groups = Groups(game, background, count)
        self.count = count - count % len(self.groups.sizes)
        self._group = np.arange(self.count) % len(self.groups.sizes)
        self._weights = self.groups.sizes[self._group] / self.groups.sizes[self._group].sum()
        self._turns = random.permuted(np.tile(np.arange(len(players)), (self.count, 1)), axis=1)

    def values(self, rows: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's base, and each player's effect on it."""
        base, effects = self.uncentred(rows)
        return base + self._offsets.sum(), effects - self._offsets

    def uncentred(self, rows: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
        """The same, with an error that all rows share."""
        everyone = len(self._game.swaps.players)
        base, effects = np.empty(len(rows[0])), np.empty((len(rows[0]), everyone))
        size = max(_MOST_GAINS // (self.count * everyone), 1)
        for some in (slice(start, start + size) for start in range(0, len(base), size)):
            walks = np.tile(np.arange(self.count), (len(base[some]), 1))
            starts, gains = self._walk(take(rows, some), walks)
            base[some] = np.einsum("rw,w->r", starts, self._weights)
            effects[some] = np.einsum("rwp,w->rp", gains, self._weights)
        return base, effects

    @cached_property
    def _offsets(self) -> np.ndarray:
        """That error. The background's true values cancel, so each of its rows takes a few of the walks."""
        size, sizes = len(self.groups.rows[0]), self.groups.sizes[self._group]
        each = min(max(_CENTRING_ROWS * self.count // size, 4), self.count)
        shares = np.arange(self.count).repeat(sizes)
        places = np.random.default_rng(0).permutation(size)[:, None] + np.arange(each) * len(shares) // each
        return np.asarray(self._walk(self.groups.rows, shares[places % len(shares)])[1].mean(axis=(0, 1)))

    def _walk(self, rows: EncodedRows, walks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these walks of each row, the output where it starts, and each player's gain on it."""
        count, everyone, turns = len(self._players), len(self._game.swaps.players), self._turns[walks.ravel()]
        joins, leaves = np.full((len(turns), 1, everyone), -1), np.full((len(turns), 1, everyone), 2 * count)
        joins[:, 0, self._players], leaves[:, 0, self._players] = turns, turns + count

        def present(runs: slice, steps: np.ndarray) -> np.ndarray:
            return np.asarray((joins[runs] < steps[:, None]) & (steps[:, None] <= leaves[runs]))

        runs = np.arange(len(walks)).repeat(walks.shape[1]), self._group[walks.ravel()]
        outputs = self._game.outputs(rows, self.groups, runs, 2 * count, present)
        changes, gains = np.diff(outputs, append=outputs[:, :1]), np.zeros((len(turns), everyone))
        gains[:, self._players] = np.take_along_axis(changes[:, :count] - changes[:, count:], turns, 1) / 2
        return outputs[:, 0].reshape(walks.shape), gains.reshape(*walks.shape, everyone)


def calibrated(game: Game, background: EncodedRows) -> Walks:
    """As few walks as bring the error within the tolerance, on some rows of the background itself."""
    players, spec = np.arange(len(game.swaps.players)), game.swaps.scorer.spec
    work = 2 * len(players) * (np.subtract(*spec.count_parameters()) + _PASS_WORK)  # of one walk
    count, most = (int(np.clip(budget // work, 1, _MOST_WALKS)) for budget in (_LEAST_WORK, _MOST_WORK))
    if len(background[0]) < _PROBES:
        count = int(np.clip(_UNMEASURED_PASSES // (2 * len(players)), 1, most))
        return Walks(game, background, count, players)
    probes, ordered = take(background, slice(_PROBES)), _alike_together(game, background)
    finest = int(min(_REFERENCE_WORK // work, _MOST_REFERENCE_WALKS))
    if finest >= 4 * count:
        reference = Walks(game, ordered, finest, players).uncentred(probes)[1]
        tolerance = _TOLERANCE if len(players) < _MANY_PLAYERS else _WIDE_TOLERANCE
        allowed = tolerance * np.abs(reference).sum() + 1e-9
        while True:
            errors = Walks(game, ordered, count, players).uncentred(probes)[1] - reference
            excess = np.abs(errors - errors.mean(axis=0)).sum() / allowed
            if excess <= 1 or 8 * count > finest:
                break
            count *= 2
        count = int(np.ceil(count * max(excess, 1) ** 2))  # The error falls as the root of the walks.
    return Walks(game, ordered, min(count, most), players)


def _alike_together(game: Game, background: EncodedRows) -> EncodedRows:
    """The rows in the order of a tree, whose branches hold donors that do much the same to other rows."""
    swaps, size = game.swaps, len(background[0])
    absent = np.random.default_rng(0).random((min(size, 32), len(swaps.players))) < 0.5
    probes = take(background, slice(len(absent)))
    responses = swaps.outputs(
        probes, background, size, lambda rows, donors: np.where(absent[rows], donors[:, None], NOBODY)
    ).T

    def halved(rows: np.ndarray) -> list[int]:
        if len(rows) <= 2:
            return list(rows)
        centred = responses[rows] - responses[rows].mean(axis=0)
        principal = np.linalg.svd(centred, full_matrices=False)[0][:, 0]
        rows = rows[np.argsort(principal * np.sign(principal[0]), kind="stable")]
        return halved(rows[: len(rows) // 2]) + halved(rows[len(rows) // 2 :])

    return take(background, np.array(halved(np.arange(size))))
