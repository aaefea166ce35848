"""Notices that the rows being scored differ from those of training."""

from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from lowcross.features.encoder import Encoded, Encoder
from lowcross.pipeline.pipeline import Pipeline
from lowcross.schema.findings import Finding, finding
from lowcross.schema.layout import QUANTILE_SHARES, UNKNOWN
from lowcross.scoring.shared_columns import shared_columns
from lowcross.tables.chunk import Chunk

LEAST_RISE, LEAST_ROWS = 0.2, 30
_MOST_FINDINGS = 5
_MOST_CANDIDATES, _MOST_CELLS = 50_000, 5_000_000  # More than these are a log, and no user's candidates.
_SAMPLE_ROWS = 2000  # at most, by which numbers are judged
_SHARES = np.array(QUANTILE_SHARES)
_GO_ON = "Check how the column is produced or, if the change is meant, train on newer rows with --init."
_AFRESH = "Check the column's unit or, if the change is meant, train a new model without --init."


def _beyond_chance(rise: np.ndarray, usual: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """Whether a share has risen by enough to matter, and by more than so few rows could by chance."""
    return np.asarray(rise > np.maximum(LEAST_RISE, 4 * np.sqrt(usual * (1 - usual) / rows)))


class _Expected:
    """What training led to expect of each field. It is worked out once for an encoder."""

    def __init__(self, encoder: Encoder) -> None:
        id_fields = [
            item for f in encoder.features.values() if not (f.NUMERIC or f.COMPUTED) for item in f.fields
        ]
        self.fields = encoder.numeric_fields + id_fields
        self.id_slots = np.array([encoder.layout.slots(item)[0] for item in id_fields], int)
        self.blank_codes = encoder.blank_codes[self.id_slots]
        self.absent = np.array([item.blank_share + item.unknown_share for item in self.fields]).clip(0, 1)
        # Ids that were often new in validation all turn over in time.
        self.absent[[item.new_share > LEAST_RISE for item in self.fields]] = 1
        self.summarised = np.flatnonzero([bool(item.quantiles) for item in encoder.numeric_fields])
        self.numbers = [self.fields[index] for index in self.summarised]
        self.quantiles = np.array([item.quantiles for item in self.numbers], np.float32).reshape(
            -1, len(_SHARES)
        )
        self.zeros = np.array([item.zero_share for item in self.numbers])


_expectations = WeakKeyDictionary[Encoder, _Expected]()


class Drift:
    """Watches the rows that are scored. It does no work until they are enough to tell anything."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self.encoder, self.rows = pipeline, pipeline.encoder, 0
        self._waiting: list[Encoded] = []
        self._chunks: list[Chunk] = []  # all of them, while they could be the candidates of a few users
        self._absent: np.ndarray | int = 0
        self._draws = np.empty(0)  # The sample holds the rows with the lowest random draws.
        self._evidence: dict[str, str] = {}  # what the features themselves noticed

    @cached_property
    def _expected(self) -> _Expected:
        if self.encoder not in _expectations:
            _expectations[self.encoder] = _Expected(self.encoder)
        return _expectations[self.encoder]

    @cached_property
    def _sample(self) -> np.ndarray:
        return np.empty((len(self._expected.numbers), 0), np.float32)

    def add(self, rows: Encoded, *chunks: Chunk) -> None:
        """Take more rows, and the chunks that they were encoded from."""
        self.rows += len(rows.codes)
        self._waiting.append(rows)
        self._chunks += chunks
        if self.rows < LEAST_ROWS:
            return
        while self._waiting:
            self._count(self._waiting.pop())
        for name, feature in self.encoder.features.items():
            if name not in self._evidence and (evidence := feature.drift(chunks[-1])):
                self._evidence[name] = evidence
        if self.rows > _MOST_CANDIDATES or self.rows * len(self.encoder.fields) > _MOST_CELLS:
            self._chunks = []

    def _count(self, rows: Encoded) -> None:
        codes = rows.codes.take(self._expected.id_slots, axis=1)
        lacking = (codes == UNKNOWN) | (codes == self._expected.blank_codes)
        self._absent += np.concatenate([np.isnan(rows.numbers).sum(axis=1), lacking.sum(axis=0)])
        self._sample = np.hstack([self._sample, rows.numbers[self._expected.summarised]])
        if (held := self._sample.shape[1]) > _SAMPLE_ROWS:
            random = np.random.default_rng([self.rows, len(self._waiting)])
            draws = np.concatenate([self._draws, random.random(held - len(self._draws))])
            kept = np.argpartition(draws, _SAMPLE_ROWS)[:_SAMPLE_ROWS]
            self._draws, self._sample = draws[kept], self._sample.take(kept, axis=1)

    def columns(self) -> dict[str, tuple[str, str]]:
        """The evidence and the advice for each column that drifted."""
        if self.rows < LEAST_ROWS:
            return {}
        drifted = {
            name: (evidence, _GO_ON) for name, evidence in (*self._evidence.items(), *self._absences())
        }
        drifted |= {name: (evidence, _AFRESH) for name, evidence in self._shifts()}
        shared = shared_columns(self._pipeline, self._chunks, drifted) if drifted and self._chunks else ()
        return {name: words for name, words in drifted.items() if name not in shared}

    def findings(self) -> list[Finding]:
        """The first few columns that drifted."""
        columns = self.columns()
        more = f" ({len(columns):,} columns drifted in all)" if len(columns) > _MOST_FINDINGS else ""
        return [
            finding("drift", f"column {name!r} {evidence}{more}.", advice, name)
            for name, (evidence, advice) in list(columns.items())[:_MOST_FINDINGS]
        ]

    def _absences(self) -> Iterator[tuple[str, str]]:
        shares, usual = np.divide(self._absent, self.rows), self._expected.absent
        drifted = _beyond_chance(shares - usual, usual, self.rows)
        for place in np.argsort(usual - shares, kind="stable") if drifted.any() else ():
            if drifted[place]:
                column = self._expected.fields[place].column
                evidence = f"is blank or unknown in {shares[place]:.0%} of rows"
                yield column, f"{evidence}, where training led to expect {usual[place]:.0%}"

    def _shifts(self) -> Iterator[tuple[str, str]]:
        """Numbers with another distribution. Zeros are counted apart, since no unit changes them."""
        fields, quantiles, usual = self._expected.numbers, self._expected.quantiles, self._expected.zeros
        zeros, filled = (self._sample == 0).sum(axis=1), (~np.isnan(self._sample)).sum(axis=1)
        ordered = np.sort(np.where(self._sample == 0, np.nan, self._sample))  # NaN comes last.
        count, shares = np.maximum(filled - zeros, 1)[:, None], zeros / np.maximum(filled, 1)
        below, up_to = (
            np.reshape(
                [row.searchsorted(edges, side) for row, edges in zip(ordered, quantiles, strict=True)],
                quantiles.shape,
            )
            for side in ("left", "right")
        )
        above = (filled - zeros)[:, None] - up_to
        rises = np.maximum(below / count - _SHARES, above / count - (1 - _SHARES))
        if (rises <= LEAST_RISE).all() and (np.abs(shares - usual) <= LEAST_RISE).all():
            return
        # The rows of a request repeat its user's values, so a repeat counts for little.
        every = np.sort(self._sample)
        distinct = 1 + (np.diff(every) > 0).sum(axis=1)
        independent = np.minimum(distinct**2 + self.rows / 1000, np.maximum(filled, 1))
        shifted = _beyond_chance(rises, _SHARES, np.minimum(independent[:, None], count)).any(axis=1)
        least, most = np.array([(item.knots[0], item.knots[-1]) for item in fields]).T
        one_usual_value = (independent < 3) & (least <= every[:, 0]) & (every[:, 0] <= most)
        shifted &= filled - zeros >= LEAST_ROWS / 2
        zeroed = _beyond_chance(np.abs(shares - usual), usual.clip(0.05, 0.95), independent)
        zeroed &= filled >= LEAST_ROWS
        for index in np.flatnonzero((shifted | zeroed) & ~one_usual_value):
            item, name = fields[index], self.encoder.features[fields[index].column].value_name
            if shifted[index]:
                low, high = np.nanquantile(ordered[index], [0.1, 0.9], method="nearest")
                first, last = (
                    name(item, item.quantiles[QUANTILE_SHARES.index(share)]) for share in (0.1, 0.9)
                )
                evidence = f"lies mostly between {name(item, low)} and {name(item, high)}"
                yield item.column, f"{evidence}, where training had {first} to {last}"
            else:
                evidence = f"is 0 in {shares[index]:.0%} of rows"
                yield item.column, f"{evidence}, where training had {usual[index]:.0%}"
