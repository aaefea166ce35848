"""Computes the metrics of any number of rows, in bounded memory."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.scoring import metrics
from lowcross.scoring.metrics import Scored
from lowcross.scoring.verdict import against

MOST_ROWS = 1_500_000  # that are kept whole
_BINS_A_UNIT, _REACH = 2048, 40  # the histogram's logits run from -_REACH to _REACH
_MOST_SLICES = 50


class MetricAccumulator:
    """Gathers scored rows. Past `MOST_ROWS` it keeps a fine histogram of all, and a sample of whole groups.

    The headline metrics then come from the histogram. Intervals, groups, slices and the comparison
    with a baseline come from the sample.
    """

    def __init__(self) -> None:
        self.rows, self.stride = 0, 1  # one row or group in `stride` is kept
        self.histogram = np.zeros(2 * (2 * _REACH * _BINS_A_UNIT + 1))
        self.pieces: list[dict[str, np.ndarray]] = []

    def add(self, rows: Scored, **extras: np.ndarray) -> None:
        """Take more rows.

        The extras are `baseline`, its logits or expected values, and `slices`, a key for each row.
        """
        bins = np.rint((rows.logits.clip(-_REACH, _REACH) + _REACH) * _BINS_A_UNIT).astype(np.int64)
        np.add.at(self.histogram, 2 * bins + (rows.labels > 0), rows.weights.astype(np.float64))
        count = len(rows.labels)
        sample_keys = (
            np.random.default_rng(self.rows).integers(2**62, size=count)
            if rows.groups is None
            else rows.groups
        )
        piece = {name: array for name, array in vars(rows).items() if array is not None}
        self.rows += count
        self.pieces.append(self._thinned(piece | extras | {"sample_keys": sample_keys}))
        while sum(len(piece["sample_keys"]) for piece in self.pieces) > MOST_ROWS:
            self.stride *= 2
            self.pieces = [self._thinned(piece) for piece in self.pieces]

    def _thinned(self, piece: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        keep = (
            piece["sample_keys"] + 1
        ) % self.stride == 0  # the blank group, whose key is 0, is the first to go
        return {name: array[keep] for name, array in piece.items()}

    def measure(self, slice_names: dict[int, str] | None = None) -> dict[str, Any] | None:
        """Every metric, or None if no row had any weight."""
        if not self.histogram.any():
            return None
        kept = {name: np.concatenate([piece[name] for piece in self.pieces]) for name in self.pieces[0]}
        sample = Scored(
            kept["logits"], kept["labels"], kept["weights"], kept.get("groups"), kept.get("expected")
        )
        usable = sample.weights.any()  # a few huge groups leave no sample
        found = metrics.measure(sample) if usable else {}
        if self.stride > 1:
            found = found | {"rows": self.rows} if "expected" in kept else self._from_histogram(found)
            found["sampled_rows"] = len(sample.labels)

        def compared(rows: Any) -> dict[str, Any]:
            if "baseline" not in kept:
                return {}
            ours, theirs = sample.select(rows), kept["baseline"][rows]
            return against(
                ours, replace(ours, logits=theirs, expected=theirs if "expected" in kept else None)
            )

        found |= compared(slice(None)) if usable else {}
        if slice_names is not None:
            keys, counts = np.unique(kept["slices"], return_counts=True)
            largest = keys[np.argsort(-counts, kind="stable")[:_MOST_SLICES]]
            found["slices"] = [
                {"value": slice_names.get(key, "?")} | metrics.summary(sample.select(rows)) | compared(rows)
                for key, rows in ((int(key), kept["slices"] == key) for key in largest)
                if sample.weights[rows].any()
            ]
            found["slices_left_out"] = len(keys) - len(found["slices"])
        return found

    def _from_histogram(self, sampled: dict[str, Any]) -> dict[str, Any]:
        cells = np.flatnonzero(self.histogram)
        found = metrics.measure(Scored(cells // 2 / _BINS_A_UNIT - _REACH, cells % 2, self.histogram[cells]))
        found["rows"], found["auc_interval"] = self.rows, None
        if sampled.get("auc_interval"):
            reach = float(np.ptp(sampled["auc_interval"]) / 2 / np.sqrt(self.stride))
            found["auc_interval"] = [max(found["auc"] - reach, 0.0), min(found["auc"] + reach, 1.0)]
        return sampled | found
