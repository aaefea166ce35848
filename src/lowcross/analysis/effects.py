"""The effect view: what columns, and pairs of them, do to the model's logit on the user's rows.

Each row is paired with a donor row. Writing f for a row's logit and f[a] for its logit with the donor's
value of column a, a column's score is the root mean square of (f - f[a]) / √2, and a pair's is that of
(f - f[a] - f[b] + f[a, b]) / 2. The second is zero when the two columns only add, and for independent
columns it is the standard deviation of everything that they do together.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, islice

import numpy as np

from lowcross.features.outputs import overall_logits
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress

MOST_COLUMNS = 48  # whose pairs are measured. A pair can score no more than its weaker column
FINALISTS = 24  # pairs that are measured again, on more rows
_PASS_ROWS = 4096


class Swaps:
    """Scores rows in which some columns are the donor's. Counters are looked up anew."""

    def __init__(
        self, scorer: Scorer, codes: np.ndarray, values: np.ndarray, label: int, progress: Progress
    ) -> None:
        self.label = label
        self.scorer, self.codes, self.values, self.progress = scorer, codes, values, progress
        self.places = scorer.encoder.places
        self.order = np.random.default_rng(0).permutation(len(codes))

    def logits(self, swaps: Iterable[Sequence[str]], rows: int) -> np.ndarray:
        """(swaps, rows)"""
        encoder, waiting, found = self.scorer.encoder, iter(swaps), []
        ours, donors = self.order[:rows], np.roll(self.order, -1)[:rows]
        own, given = ((self.codes[chosen], self.values[chosen]) for chosen in (ours, donors))
        while group := list(islice(waiting, max(_PASS_ROWS // len(ours), 1))):
            codes, values = (np.tile(array, (len(group), 1, 1)) for array in own)
            for index, names in enumerate(group):
                for name in names:
                    slots, columns, _ = self.places[name]
                    codes[index][:, slots] = given[0][:, slots]
                    values[index][:, columns] = given[1][:, columns]
            codes, values = (array.reshape(len(group) * len(ours), -1) for array in (codes, values))
            encoder.look_up_counters(codes, values)
            logits = overall_logits(self.scorer.labels, self.scorer.logits(codes, values), self.label)
            found.append(logits.reshape(len(group), -1))
            self.progress.advance(len(codes))
        return np.concatenate(found)

    def column_scores(self, names: Sequence[str], rows: int) -> dict[str, float]:
        """How much each column matters, alone and in crosses; the strongest first."""
        logits = self.logits([(), *((name,) for name in names)], rows)
        return _ranked(names, np.sqrt(np.square(logits[1:] - logits[0]).mean(axis=1) / 2))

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


def effects(swaps: Swaps, budget: int) -> tuple[dict[str, float], dict[tuple[str, str], float]]:
    """The scores of all columns and of the shortlisted pairs, from about `budget` scored rows."""

    def rows(share: float, passes: int) -> int:
        return int(np.clip(share * budget / max(passes, 1), 16, 4096))

    names = sorted(swaps.places)
    columns = swaps.column_scores(names, rows(0.25, len(names)))
    shortlist = sorted(list(columns)[:MOST_COLUMNS])
    if len(shortlist) < len(names):
        columns |= swaps.column_scores(shortlist, rows(0.1, len(shortlist)))
    every = list(combinations(shortlist, 2))
    pairs = swaps.pair_scores(every, rows(0.4, len(every)))
    if len(every) > FINALISTS:
        pairs |= swaps.pair_scores(list(pairs)[:FINALISTS], rows(0.35, 2 * FINALISTS))
    return _ranked(list(columns), columns.values()), _ranked(list(pairs), pairs.values())
