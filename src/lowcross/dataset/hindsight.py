"""Recognises a user's or an item's totals and rates that were computed from the log's own rows.

However well an honest column knows an item's click rate, the item's clicks still scatter around it as coin
flips do. A column that counted those very clicks leaves less scatter than chance allows.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lowcross.dataset.evidence import Evidence, Owner
from lowcross.dataset.outcome_names import Suspicion, suspicion
from lowcross.dataset.signals import Signal
from lowcross.pipeline.requests import request_keys
from lowcross.threads import parallel_map

_MOST_COLUMNS = 100
_LEAST_IDS = 20
_SURE = 4.5  # standard errors
_MOST_LEVELS = 20  # of a column of text, such as tiers


class Totals(NamedTuple):
    """What the whole log holds for each id that is in the sample."""

    places: np.ndarray  # of one of its rows in the sample
    rows: np.ndarray
    sums: np.ndarray  # (3, labels, ids): of 1, y and y squared, over the rows that have that label


def computed_afterwards(evidence: Evidence) -> dict[str, str]:
    """Such columns, of a side table or of the log itself, each with the reason."""
    joined = evidence.log.pipeline.joined
    names = [name for name in evidence.suspects if name in joined or evidence.values(name).numeric]
    names.sort(key=lambda name: (suspicion(name) == Suspicion.NONE, name not in joined))
    parallel_map(lambda name: evidence.values(name).codes, names := names[:_MOST_COLUMNS])
    owners = {name: owner for name in names if (owner := evidence.owner(name))}
    totals = _count_totals(evidence, set(owners.values()))

    def reason(name: str) -> str:
        signal, owner = evidence.values(name), owners[name]
        if _knows_the_labels(signal, totals[owner]):
            return f"was computed from this log's labels for each {' and '.join(owner)}"
        counts_rows = name in joined and _knows_the_rows(signal, totals[owner])
        return f"counts this log's rows for each {' and '.join(owner)}" * counts_rows

    reasons = {name: why for name, why in zip(owners, parallel_map(reason, list(owners)), strict=True) if why}
    # What was exported beside such a column is as late as it is, even if it is too rare to prove that.
    late = {owners[name]: name for name in reasons}
    for name, owner in owners.items():
        if owner in late and suspicion(name) in (Suspicion.WEAK, Suspicion.SURE):
            reasons.setdefault(name, f"sums up outcomes, as {late[owner]!r} does")
    return reasons


def _count_totals(evidence: Evidence, owners: Collection[Owner]) -> dict[Owner, Totals]:
    """The totals for each kind of id, in one pass over the log."""
    log, ids, totals = evidence.log, {}, {}
    for owner in owners:
        distinct, places = np.unique(request_keys(evidence.chunk, owner), return_index=True)
        ids[owner], size = distinct[distinct != 0], np.count_nonzero(distinct)
        totals[owner] = Totals(places[distinct != 0], np.zeros(size), np.zeros((3, len(log.labels), size)))
    names = {name for owner in owners for name in owner}
    for batch in log.batches(log.pipeline, names, "Checking totals") if names else ():
        chunk, clicks = log.pipeline.complete(batch, names).chunk, log.labels.clicks(batch.labels).T
        amounts = np.nan_to_num([np.isfinite(clicks), clicks, clicks**2])
        for owner, (_, rows, sums) in totals.items():
            keys = request_keys(chunk, owner)
            places = np.searchsorted(ids[owner], keys).clip(max=len(rows) - 1)
            sampled = ids[owner][places] == keys
            rows += np.bincount(places, sampled, len(rows))
            for index in np.ndindex(sums.shape[:2]):
                sums[index] += np.bincount(places, amounts[index] * sampled, len(rows))
    return totals


def _knows_the_labels(signal: Signal, totals: Totals) -> bool:
    """Whether the column knows each id's clicks better than any forecast could."""
    for rows, clicks, squares in totals.sums.swapaxes(0, 1):
        several = rows > 1
        if several.sum() < _LEAST_IDS:
            continue
        sums = rows[several], clicks[several], squares[several]
        scatter, error = _scatter(_basis(signal.take(totals.places[several])), *sums)
        if scatter >= 0.9:
            continue
        # A log with one click in each request scatters little whatever the column, so that is the yardstick.
        usual = min(_scatter(_basis(Signal(sums[0])), *sums)[0], 1.0)
        if scatter < 0.9 * usual and np.log(scatter / usual) < -_SURE * error:
            return True
    return False


def _knows_the_rows(signal: Signal, totals: Totals) -> bool:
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
    weighted = basis.T * weights  # The normal equations are many times quicker than the tall system.
    coefficients, _, rank, _ = np.linalg.lstsq(weighted @ basis, weighted @ target, 1e-13)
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
