"""Cuts evaluated rows into slices by the values of one column, and gives each slice its labels' rates."""

import numpy as np

from lowcross.features.index import id_keys, text_keys
from lowcross.model.report import Metrics
from lowcross.pipeline.batch import ALONE, Batch
from lowcross.scoring.rates import SliceRates
from lowcross.tables import cells

_MOST_NAMES = 100_000
_CONTROLS = ("control", "ctrl", "baseline", "holdout")


class Slices:
    """The `unit` is the column whose values are independent. Without one, requests are, or else rows."""

    def __init__(self, column: str, unit: str | None) -> None:
        self._column, self._unit, self._has_requests = column, unit, False
        self._names, self._rates = dict[int, str](), SliceRates()

    def add(self, batch: Batch, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Take more rows, and give the key of each one's slice."""
        values = cells.canonical(batch.chunk.single(self._column))
        if len(self._names) < _MOST_NAMES:
            distinct = values.unique()
            names = distinct.fill_null("(blank)").to_pylist()
            self._names |= zip(text_keys(distinct).tolist(), names, strict=True)
        units = np.where(batch.requests == ALONE, batch.places, batch.requests)
        self._has_requests |= bool((batch.requests != ALONE).any())
        if self._unit:  # Anonymous visitors are not one user.
            users = id_keys(batch.chunk.single(self._unit))
            units = np.where(users == 0, units, users)
        self._rates.add(keys := text_keys(values), units, labels, weights)
        return keys

    def describe(self, metrics: Metrics, labels: list[str]) -> None:
        """Give the slices of a `Measurement` their names and rates.

        They are compared with the one that is named like a control, or else with the largest.
        """
        keys = [part["value"] for part in metrics["slices"]]
        names = {key: self._names.get(key, "?") for key in keys}
        reference = next((key for key in keys if names[key].lower() in _CONTROLS), keys[0] if keys else 0)
        for part, rates in zip(metrics["slices"], self._rates.result(keys, reference, labels), strict=True):
            part.update(value=names[part["value"]], rates=rates)
        unit = self._unit or ("request" if self._has_requests else "row")
        metrics.update(reference_slice=names.get(reference), rate_unit=unit)
