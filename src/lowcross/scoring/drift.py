"""Notices that the rows being scored differ from those of training."""

from collections.abc import Iterator

import numpy as np

from lowcross.features.encoder import Encoded, Encoder
from lowcross.schema.findings import Finding, finding
from lowcross.schema.layout import QUANTILE_SHARES, UNKNOWN
from lowcross.tables.chunk import Chunk

LEAST_RISE, LEAST_ROWS = 0.2, 30
_MOST_FINDINGS = 5
_SAMPLE_ROWS = 2000  # at most, by which numbers are judged
_SHARES = np.array(QUANTILE_SHARES)
_GO_ON = "Check how the column is produced or, if the change is meant, train on newer rows with --init."
_AFRESH = "Check the column's unit or, if the change is meant, train a new model without --init."


def _beyond_chance(rise: np.ndarray, usual: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """Whether a share has risen by enough to matter, and by more than so few rows could by chance."""
    return np.asarray(rise > np.maximum(LEAST_RISE, 4 * np.sqrt(usual * (1 - usual) / rows)))


class Drift:
    """Watches the rows that are scored."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.rows = encoder, 0
        features = encoder.features.values()
        id_fields = [item for f in features if not (f.NUMERIC or f.COMPUTED) for item in f.fields]
        self.fields = encoder.numeric_fields + id_fields
        self._id_slots = np.array([encoder.layout.slots(item)[0] for item in id_fields], int)
        self._absent = np.zeros(len(self.fields))
        self._summarised = [index for index, item in enumerate(encoder.numeric_fields) if item.quantiles]
        self._sample = np.empty((len(self._summarised), 0), np.float32)
        self._draws = np.empty(0)  # The sample holds the rows with the lowest random draws.
        self._random = np.random.default_rng(0)
        self._evidence: dict[str, str] = {}  # what the features themselves noticed

    def add(self, rows: Encoded, *chunks: Chunk) -> None:
        """Take more rows, and the chunks that they were encoded from."""
        codes = rows.codes.take(self._id_slots, axis=1)
        lacking = (codes == UNKNOWN) | (codes == self.encoder.blank_codes[self._id_slots])
        self._absent += np.concatenate([np.isnan(rows.numbers).sum(axis=1), lacking.sum(axis=0)])
        self.rows += len(codes)
        draws = np.concatenate([self._draws, self._random.random(len(codes))])
        self._draws, self._sample = draws, np.hstack([self._sample, rows.numbers[self._summarised]])
        if len(draws) > _SAMPLE_ROWS:
            kept = np.argpartition(draws, _SAMPLE_ROWS)[:_SAMPLE_ROWS]
            self._draws, self._sample = draws[kept], self._sample[:, kept]
        for chunk in chunks:
            self._evidence = notice(self.encoder, chunk, self._evidence)

    def columns(self) -> dict[str, tuple[str, str]]:
        """The evidence and the advice for each column that drifted."""
        found = {name: (evidence, _GO_ON) for name, evidence in self._evidence.items()}
        if self.rows >= LEAST_ROWS:
            found |= {name: (evidence, _GO_ON) for name, evidence in self._absences()}
            found |= {name: (evidence, _AFRESH) for name, evidence in self._shifts()}
        return found

    def findings(self) -> list[Finding]:
        """The first few columns that drifted."""
        return describe(self.columns())

    def _absences(self) -> Iterator[tuple[str, str]]:
        shares = self._absent / self.rows
        usual = np.array([item.blank_share + item.unknown_share for item in self.fields]).clip(0, 1)
        usual[[item.new_share > LEAST_RISE for item in self.fields]] = 1  # Such ids all turn over in time.
        drifted = _beyond_chance(shares - usual, usual, self.rows)
        for place in np.argsort(usual - shares, kind="stable") if drifted.any() else ():
            if drifted[place]:
                expected = f"where training led to expect {usual[place]:.0%}"
                yield (
                    self.fields[place].column,
                    f"is blank or unknown in {shares[place]:.0%} of rows, {expected}",
                )

    def _shifts(self) -> Iterator[tuple[str, str]]:
        """Numbers with another distribution. Zeros are counted apart, since no unit changes them."""
        fields, ordered = [self.fields[index] for index in self._summarised], np.sort(self._sample)
        quantiles = np.array([item.quantiles for item in fields], np.float32).reshape(-1, len(_SHARES), 1)
        zeros, filled = (ordered == 0).sum(axis=1), (~np.isnan(ordered)).sum(axis=1)
        others = np.where(ordered == 0, np.nan, ordered)[:, None]
        count = np.maximum(filled - zeros, 1)[:, None]
        below, above = (others < quantiles).sum(axis=2) / count, (others > quantiles).sum(axis=2) / count
        # The rows of a request repeat its user's values, so a repeat counts for little.
        distinct = 1 + (np.diff(ordered) > 0).sum(axis=1)
        independent = np.minimum(distinct**2 + self.rows / 1000, np.maximum(filled, 1))
        rises = np.maximum(below - _SHARES, above - (1 - _SHARES))
        shifted = _beyond_chance(rises, _SHARES, np.minimum(independent[:, None], count)).any(axis=1)
        least, most = np.array([(item.knots[0], item.knots[-1]) for item in fields]).reshape(-1, 2).T
        one_usual_value = (independent < 3) & (least <= ordered[:, 0]) & (ordered[:, 0] <= most)
        shifted &= (filled - zeros >= LEAST_ROWS / 2) & ~one_usual_value
        usual, shares = np.array([item.zero_share for item in fields]), zeros / np.maximum(filled, 1)
        zeroed = _beyond_chance(np.abs(shares - usual), usual.clip(0.05, 0.95), independent) & (
            filled >= LEAST_ROWS
        )
        for index in np.flatnonzero(shifted | zeroed & ~one_usual_value):
            item, name = fields[index], self.encoder.features[fields[index].column].value_name
            if not shifted[index]:
                yield (
                    item.column,
                    f"is 0 in {shares[index]:.0%} of rows, where training had {usual[index]:.0%}",
                )
                continue
            low, high = np.nanquantile(others[index], [0.1, 0.9], method="nearest")
            first, last = (name(item, item.quantiles[QUANTILE_SHARES.index(share)]) for share in (0.1, 0.9))
            given = f"{name(item, low)} and {name(item, high)}"
            yield item.column, f"lies mostly between {given}, where training had {first} to {last}"


def notice(encoder: Encoder, chunk: Chunk, known: dict[str, str]) -> dict[str, str]:
    """Add what the features themselves notice in a chunk. Some of that shows even in one row."""
    found = {name: known.get(name) or feature.drift(chunk) for name, feature in encoder.features.items()}
    return {name: evidence for name, evidence in found.items() if evidence}


def describe(columns: dict[str, tuple[str, str]]) -> list[Finding]:
    """Findings for the first few of the columns that drifted."""
    more = f" ({len(columns):,} columns drifted in all)" if len(columns) > _MOST_FINDINGS else ""
    return [
        finding("drift", f"column {name!r} {evidence}{more}.", advice, name)
        for name, (evidence, advice) in list(columns.items())[:_MOST_FINDINGS]
    ]


def drift_of(encoder: Encoder, chunk: Chunk, rows: Encoded) -> list[Finding]:
    """The findings for one chunk. With too few rows to count anything, only the features are asked."""
    if len(chunk) < LEAST_ROWS:
        return describe({name: (text, _GO_ON) for name, text in notice(encoder, chunk, {}).items()})
    drift = Drift(encoder)
    drift.add(rows, chunk)
    return drift.findings()
