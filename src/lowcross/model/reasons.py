"""Says why a row got its score: each column's Shapley value, and the row's strongest crosses.

A row is set against the background that the model keeps, and a candidate against the others of its request.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import combinations, takewhile

import numpy as np

from lowcross.arrays import Arrays
from lowcross.features.comparison import ALONE
from lowcross.model.game import Game, Groups
from lowcross.model.shapley import Walks, calibrated
from lowcross.model.swaps import NOBODY, EncodedRows, joined, take

BASE, CROSS = "base", " × "
MOST_REASONS = 100
PIECE_ROWS = 256  # that are explained at a time
MOST_RIVALS = 64  # the candidates of a request that its reasons are given against
_CROSSED = 5  # A cross adds to both its columns, so it is sought among a row's strongest few.
_CROSSED_CONTEXT = 2  # of those, in a request
_MOST_CROSS_GROUPS = 32

Strongest = list[tuple[str, float]]  # the names and the effects of one row's reasons


class Reasons:
    """Explains one output."""

    def __init__(self, game: Game, background: EncodedRows) -> None:
        self._game, self._background = game, background
        self._players, self._columns = game.swaps.players, game.swaps.columns
        self._singles = np.flatnonzero([len(player) == 1 for player in self._players])
        self._places = {name: place for place, name in enumerate(self._columns)}

    @cached_property
    def _walks(self) -> Walks:
        return calibrated(self._game, self._background)

    @cached_property
    def _cross_groups(self) -> Groups:
        return Groups(self._game, self._walks.groups.rows, min(self._walks.count, _MOST_CROSS_GROUPS))

    @cached_property
    def _ungrouped(self) -> Walks:
        return Walks(self._game, self._background, len(self._background[0]), np.arange(len(self._players)))

    def _values(self, rows: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
        """A request's size stays the row's own. So where it is an input, rows share no error to take off."""
        compares = self._game.swaps.scorer.encoder.comparison
        return self._ungrouped.uncentred(rows) if compares else self._walks.values(rows)

    def contributions(self, rows: EncodedRows) -> Arrays:
        """For each column its contribution to each row's logit, and the `base` that they are added to."""
        base, effects = self._values(rows)
        by_column = self._by_column(effects).items()
        return {f"{name}_" if name == BASE else name: effect for name, effect in by_column} | {BASE: base}

    def strongest(self, rows: EncodedRows, count: int) -> list[Strongest]:
        """The columns and crosses that move each row most, up to `count`."""
        effects = self._values(rows)[1]
        named: dict[tuple[str, ...], np.ndarray] = {
            (name,): effect for name, effect in self._by_column(effects).items()
        }
        named |= {player: x for player, x in zip(self._players, effects.T, strict=True) if len(player) > 1}
        crossed = _largest(effects, self._singles, _CROSSED)
        return self._listed(named, self._crosses(rows, self._cross_groups, crossed), count)

    def strongest_among(self, candidates: EncodedRows, places: np.ndarray, count: int) -> list[Strongest]:
        """What sets some of a request's candidates apart from the others. What all share is no reason."""
        game, rows = self._game, take(candidates, places)
        if not len(places):
            return []
        if not len(differing := game.swaps.differing(candidates)):
            return self.strongest(rows, count)
        ranked = np.argsort(game.swaps.output(candidates), kind="stable")
        rivals = take(candidates, _spread(ranked, min(len(ranked), MOST_RIVALS)))
        walks = Walks(
            game, rivals, max(self._walks.count * len(self._players) // len(differing), 4), differing
        )
        effects = (walks.values if walks.count < len(rivals[0]) else walks.uncentred)(rows)[1]
        named = {self._players[player]: effects[:, player] for player in differing}

        # To see what the context makes of a candidate's column, the rivals are given other contexts.
        shared = np.setdiff1d(np.arange(len(self._players)), differing)
        donors = np.full((MOST_RIVALS, len(self._players)), NOBODY)
        donors[:, shared] = np.arange(MOST_RIVALS)[:, None] % len(self._background[0])
        mixed = game.swaps.mixed(candidates, _spread(ranked, MOST_RIVALS), self._background, donors)
        groups = Groups(game, mixed, min(walks.count, _MOST_CROSS_GROUPS))
        context = self._deciding(
            take(candidates, _spread(ranked, 8)), mixed, np.intersect1d(shared, self._singles)
        )
        own = _largest(effects, np.intersect1d(differing, self._singles), _CROSSED - len(context))
        crossed = np.column_stack([own, np.tile(context, (len(own), 1))])
        crosses = self._crosses(rows, groups, crossed)
        return self._listed(named, [[x for x in row if x[0] in differing] for row in crosses], count)

    def in_turn(
        self, parts: Iterable[tuple[np.ndarray, EncodedRows]], sizes: Mapping[int, int], count: int
    ) -> Iterator[list[Strongest]]:
        """The strongest reasons of a log's rows in their order, a few at a time.

        Each part has its rows' requests. A request's rows wait until as many have come as `sizes` says.
        """
        waiting = defaultdict[int, list[tuple[np.ndarray, EncodedRows]]](list)
        ready: dict[int, Strongest] = {}
        first = given = 0
        for requests, rows in parts:
            for request, places in _groups(requests):
                waiting[request].append((first + places, take(rows, places)))
                if request != ALONE and sum(len(numbers) for numbers, _ in waiting[request]) < sizes[request]:
                    continue
                numbers, pieces = zip(*waiting.pop(request), strict=True)
                if request == ALONE:
                    reasons = self.strongest(pieces[0], count)
                else:
                    reasons = self.strongest_among(joined(pieces), np.arange(sizes[request]), count)
                ready.update(zip(np.concatenate(numbers).tolist(), reasons, strict=True))
                piece = [
                    ready.pop(number) for number in takewhile(ready.__contains__, itertools.count(given))
                ]
                given += len(piece)
                yield piece
            first += len(requests)

    def _by_column(self, effects: np.ndarray) -> Arrays:
        """The columns of a pair take half of its effect each."""
        columns = {name: np.zeros(len(effects)) for name in self._columns}
        for player, effect in zip(self._players, effects.T, strict=True):
            for name in player:
                columns[name] += effect / len(player)
        return columns

    def _deciding(self, rows: EncodedRows, donors: EncodedRows, shared: np.ndarray) -> np.ndarray:
        """The few of the players that some rows share which do most to set those rows apart."""
        present = np.arange(len(self._players)) != np.append(NOBODY, shared)[:, None]
        outputs = self._mean_outputs(
            rows, Groups(self._game, donors, 2), np.tile(present, (len(rows[0]), 1, 1))
        )
        spreads = (outputs[:, 1:] - outputs[:, :1]).std(axis=0)
        return np.asarray(shared[np.argsort(-spreads, kind="stable")[:_CROSSED_CONTEXT]])

    def _crosses(
        self, rows: EncodedRows, groups: Groups, crossed: np.ndarray
    ) -> list[list[tuple[int, int, float]]]:
        """What each pair of a row's `crossed` players does beyond the two: f - f[a] - f[b] + f[a, b]."""
        pairs = list(combinations(range(crossed.shape[1]), 2))
        absent = [(), *((place,) for place in range(crossed.shape[1])), *pairs]
        present = np.ones((len(crossed), len(absent), len(self._players)), bool)
        for step, places in enumerate(absent):
            np.put_along_axis(present[:, step], crossed[:, list(places)], False, axis=1)
        crosses = []
        for players, outputs in zip(
            crossed.tolist(), self._mean_outputs(rows, groups, present).tolist(), strict=True
        ):
            f = dict(zip(absent, outputs, strict=True))
            crosses.append([(players[a], players[b], f[()] - f[a,] - f[b,] + f[a, b]) for a, b in pairs])
        return crosses

    def _mean_outputs(self, rows: EncodedRows, groups: Groups, present: np.ndarray) -> np.ndarray:
        """For each row's coalitions, (rows, coalitions, players), their mean output over all donors."""
        runs = np.divmod(np.arange(len(present) * len(groups.sizes)), len(groups.sizes))
        outputs = self._game.outputs(
            rows, groups, runs, present.shape[1], lambda some, steps: present[runs[0][some, None], steps]
        )
        by_group = outputs.reshape(len(present), len(groups.sizes), present.shape[1])
        return np.asarray(np.einsum("rgc,g->rc", by_group, groups.sizes / groups.sizes.sum()))

    def _listed(
        self,
        named: dict[tuple[str, ...], np.ndarray],
        crosses: list[list[tuple[int, int, float]]],
        count: int,
    ) -> list[Strongest]:
        """Each row's strongest. The live features of a pair, such as a user and an item, are a cross."""
        keys, lists = list(map(self._in_order, named)), []
        for row, row_crosses in zip(np.column_stack(list(named.values())).tolist(), crosses, strict=True):
            effects = defaultdict[tuple[str, ...], float](float)
            for key, effect in zip(keys, row, strict=True):
                effects[key] += effect
            for a, b, effect in row_crosses:
                effects[self._in_order(self._players[a] + self._players[b])] += effect
            best = sorted(effects.items(), key=lambda item: -abs(item[1]))[:count]
            lists.append([(CROSS.join(key), effect) for key, effect in best])
        return lists

    def _in_order(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(columns, key=self._places.__getitem__))


def _largest(effects: np.ndarray, players: np.ndarray, count: int) -> np.ndarray:
    """For each row, so many of these players whose effects are largest."""
    return np.asarray(players[np.argsort(-np.abs(effects[:, players]), axis=1, kind="stable")[:, :count]])


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    """So many evenly spaced items."""
    return np.asarray(items[len(items) * np.arange(1, 2 * count, 2) // (2 * count)])


def _groups(requests: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each request with the places of its rows. Rows that stand alone come a few at a time."""
    places = defaultdict[int, list[int]](list)
    for place, request in enumerate(requests.tolist()):
        places[request].append(place)
    for request, members in places.items():
        size = PIECE_ROWS if request == ALONE else len(members)
        yield from (
            (request, np.array(members[start : start + size])) for start in range(0, len(members), size)
        )
