"""The effect view: what columns, and pairs of them, do to the model's logit on the user's rows.

Each row is paired with a donor row. Writing f for a row's logit and f[a] for its logit with the donor's
value of column a, a column's score is the root mean square of (f - f[a]) / √2, and a pair's is that of
(f - f[a] - f[b] + f[a, b]) / 2. The second is zero when the two columns only add, and for independent
columns it is the standard deviation of everything that they do together.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from lowcross.model.swaps import Swaps
from lowcross.progress import Progress

MOST_COLUMNS = 48  # whose pairs are measured. A pair can score no more than its weaker column
FINALISTS = 24  # pairs that are measured again, on more rows
_LEAST_ROWS, _LEAST_BLOCKS, _LEAST_COLUMNS = 16, 32, 12  # however small the budget


class Effects:
    """Measures columns and pairs on some rows, of which each is the donor of the one before it."""

    def __init__(self, swaps: Swaps, codes: np.ndarray, values: np.ndarray, progress: Progress) -> None:
        order = np.random.default_rng(0).permutation(len(codes))
        self._swaps, self._rows, self._progress = swaps, (codes[order], values[order]), progress
        self._groups: dict[str, list[int]] = {name: [] for name in swaps.columns}
        for number, group in enumerate(swaps.players):
            for name in group:
                self._groups[name].append(number)

    def logits(self, swapped: Sequence[Sequence[str]], rows: int) -> np.ndarray:
        """The first rows' logits with each of these sets of columns swapped, (sets, rows)."""
        marks = np.zeros((len(swapped), len(self._swaps.players)), bool)
        for place, names in enumerate(swapped):
            marks[place, [number for name in names for number in self._groups[name]]] = True
        codes, values = self._rows

        def donors_of(numbers: np.ndarray, mixes: np.ndarray) -> np.ndarray:
            return np.where(marks[mixes], (numbers[:, None] + 1) % len(codes), -1)

        logits = self._swaps.outputs((codes[:rows], values[:rows]), self._rows, len(swapped), donors_of).T
        self._progress.advance(logits.size)
        return logits

    def column_scores(self, names: Sequence[str], rows: int) -> dict[str, float]:
        """How much each column matters, alone and in crosses; the strongest first."""
        logits = self.logits([(), *((name,) for name in names)], rows)
        return _ranked(names, np.sqrt(np.square(logits[1:] - logits[0]).mean(axis=1) / 2))

    def screened(self, names: list[str], most: int) -> list[str]:
        """At most so many columns. Blocks of them are swapped together, and the strongest split again."""
        while len(names) > most:
            blocks = [names[start::most] for start in range(most)]
            logits = self.logits([(), *blocks], _LEAST_ROWS)
            strongest = np.argsort(-np.square(logits[1:] - logits[0]).sum(axis=1), kind="stable")
            names = [name for place in strongest for name in blocks[place]][: max(len(names) // 4, most)]
        return sorted(names)

    def pair_scores(self, pairs: Sequence[tuple[str, str]], rows: int) -> dict[tuple[str, str], float]:
        """How much each pair does beyond its two columns alone; the strongest first."""
        names = sorted({name for pair in pairs for name in pair})
        logits = self.logits([(), *((name,) for name in names), *pairs], rows)
        alone = dict(zip(names, logits[1:], strict=False))
        contrasts = [
            logits[0] - alone[a] - alone[b] + both
            for (a, b), both in zip(pairs, logits[1 + len(names) :], strict=True)
        ]
        return _ranked(pairs, [np.sqrt(np.square(contrast).mean()) / 2 for contrast in contrasts])


def _ranked(keys: Sequence, scores: Iterable[float]) -> dict:
    return dict(sorted(zip(keys, map(float, scores), strict=True), key=lambda item: (-item[1], item[0])))


def rank_effects(
    swaps: Swaps, codes: np.ndarray, values: np.ndarray, budget: int, progress: Progress
) -> tuple[dict[str, float], dict[tuple[str, str], float]]:
    """The scores of the columns and of the shortlisted pairs, from about `budget` scored rows.

    Of more columns than the budget can measure one by one, only the strongest get a score.
    """

    def rows(share: float, passes: int) -> int:
        return int(np.clip(share * budget / max(passes, 1), _LEAST_ROWS, 4096))

    effects, passes = Effects(swaps, codes, values, progress), budget // _LEAST_ROWS
    names = effects.screened(sorted(swaps.columns), max(passes // 4, _LEAST_BLOCKS))
    columns = effects.column_scores(names, rows(0.25, len(names)))
    shortlist = sorted(list(columns)[: np.clip(math.isqrt(passes), _LEAST_COLUMNS, MOST_COLUMNS)])
    if len(shortlist) < len(names):
        columns |= effects.column_scores(shortlist, rows(0.1, len(shortlist)))
    every = list(combinations(shortlist, 2))
    pairs = effects.pair_scores(every, rows(0.4, len(every)))
    if len(every) > FINALISTS:
        pairs |= effects.pair_scores(list(pairs)[:FINALISTS], rows(0.35, 2 * FINALISTS))
    return _ranked(list(columns), columns.values()), _ranked(list(pairs), pairs.values())
