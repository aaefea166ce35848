"""Recognises a user's or an item's totals and rates that were computed from the log's own rows.

However well an honest column knows an item's click rate, the item's clicks still scatter around it as coin
flips do. A column that counted those very clicks leaves less scatter than chance allows.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.signals import Signal
from lowcross.features.index import id_keys

_LEAST_IDS = 20
_SURE = 4.5  # standard errors
_MOST_LEVELS = 20  # of a column of text, such as tiers


class Totals(NamedTuple):
    """What the whole log holds for each id that is in the sample."""

    places: np.ndarray  # of one of its rows in the sample
    rows: np.ndarray
    sums: np.ndarray  # (3, labels, ids): of 1, y and y squared, over the rows that have that label


def count_totals(log: ClickLog, sampled_keys: Mapping[str, np.ndarray]) -> dict[str, Totals]:
    """The totals for each of some columns of ids, in one pass."""
    ids, totals = {}, {}
    for name, keys in sampled_keys.items():
        distinct, places = np.unique(keys, return_index=True)
        ids[name], size = distinct[distinct != 0], np.count_nonzero(distinct)
        totals[name] = Totals(places[distinct != 0], np.zeros(size), np.zeros((3, len(log.labels), size)))
    names: Collection[str] = list(ids)
    for batch in log.batches(log.pipeline, names, "Checking totals") if names else ():
        chunk, clicks = log.pipeline.complete(batch, names).chunk, log.labels.clicks(batch.labels).T
        amounts = np.nan_to_num([np.isfinite(clicks), clicks, clicks**2])
        for name, (_, rows, sums) in totals.items():
            keys = id_keys(chunk.single(name))
            places = np.searchsorted(ids[name], keys).clip(max=len(rows) - 1)
            sampled = ids[name][places] == keys
            rows += np.bincount(places, sampled, len(rows))
            for index in np.ndindex(sums.shape[:2]):
                sums[index] += np.bincount(places, amounts[index] * sampled, len(rows))
    return totals


def knows_the_labels(signal: Signal, totals: Totals) -> bool:
    """Whether the column knows each id's clicks better than any forecast could."""
    for rows, clicks, squares in totals.sums.swapaxes(0, 1):
        several = rows > 1
        if several.sum() < _LEAST_IDS:
            continue
        sums = rows[several], clicks[several], squares[several]
        # A log with one click in each request scatters little whatever the column, so that is the yardstick.
        by_rows = _basis(Signal(sums[0]))
        usual = min(_scatter(by_rows, *sums)[0], 1.0)
        scatter, error = _scatter(_basis(signal.take(totals.places[several])), *sums)
        if scatter < 0.9 * usual and np.log(scatter / usual) < -_SURE * error:
            return True
    return False


def knows_the_rows(signal: Signal, totals: Totals) -> bool:
    """Whether it knows how often each id was shown, where a forecast would leave Poisson's scatter."""
    rows = totals.rows
    if not signal.numeric or len(rows) < _LEAST_IDS or rows.mean() < 4 or rows.var() < 0.7 * rows.mean():
        return False
    basis = _basis(signal.take(totals.places))
    expected, freedom = _fitted(basis, rows, 1 / rows)
    scatter = max(((rows - expected) ** 2 / expected.clip(min=1)).sum() / freedom, 0.01)
    return bool(scatter < 0.4 and np.log(scatter) < -_SURE * np.sqrt(2 / freedom))


def _basis(signal: Signal) -> np.ndarray:
    """(ids, functions): with them a regression can draw a broken line, or give each level its own value."""
    if not signal.numeric:
        return np.asarray(signal.codes.clip(max=_MOST_LEVELS)[:, None] == np.arange(_MOST_LEVELS + 1), float)
    finite = np.isfinite(signal.values)
    values = np.where(finite, signal.values, 0)
    knots = np.unique(np.quantile(values, np.linspace(0, 1, min(2 + len(values) // 40, 12))))
    hats = [np.interp(values, knots, peak) for peak in np.eye(len(knots))]
    return np.stack([*hats, ~finite, values == 0], axis=1)


def _fitted(basis: np.ndarray, target: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, int]:
    """A weighted least-squares fit, and its degrees of freedom."""
    roots = np.sqrt(weights)
    coefficients, _, rank, _ = np.linalg.lstsq(basis * roots[:, None], target * roots)
    return basis @ coefficients, max(len(target) - int(rank), 1)


def _scatter(
    basis: np.ndarray, rows: np.ndarray, clicks: np.ndarray, squares: np.ndarray
) -> tuple[float, float]:
    """The variance of the ids' clicks around a fit, over that of independent rows; and its standard error."""
    # A rate enters as it is, and a total when divided by the rows. A smoothed rate needs both.
    rates, freedom = _fitted(np.hstack([basis, basis / rows[:, None]]), clicks / rows, rows)
    together = ((clicks - rows * rates) ** 2 / rows).sum() * len(rows) / freedom
    apart = max((squares / rows - 2 * rates * clicks / rows + rates**2).sum(), 1e-9)
    variances = (rates * (1 - rates)).clip(min=0)
    error = np.sqrt(2 * (variances**2 * (1 - 1 / rows)).sum() * len(rows) / freedom) / apart
    return max(float(together / apart), 0.01), max(float(error), (1 / freedom) ** 0.5)
