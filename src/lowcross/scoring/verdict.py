"""Compares a model with a baseline on the same rows, and says which is better."""

from typing import Any

from lowcross.scoring.metrics import LEAST_UNITS, Scored, summary

BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"
_SIGNS = {"auc": 1, "logloss": -1, "group_auc": 1, "mse": -1, "ndcg": 1}  # of an improvement
NEGLIGIBLE = 1e-4  # a difference, as a share of the metric


def verdict_on(metric: str, interval: list[float], theirs: float, units: int) -> str:
    """What the interval of a difference from `theirs` says, if so many independent units stand behind it."""
    low, high = interval
    if low * high > 0 and abs(low + high) / 2 > NEGLIGIBLE * theirs and units >= LEAST_UNITS:
        return BETTER if _SIGNS[metric] * low > 0 else WORSE
    return UNCLEAR


def against(rows: Scored, baseline: Scored, whole: bool = True) -> dict[str, Any]:
    """The `baseline` with its paired differences, and the `verdict`.

    A model is worse if any metric is clearly worse, and better if none is and one is clearly better.
    """
    if rows.expected is not None:
        names = ["mse"]
    else:
        names = ["auc", "logloss"] if rows.groups is None else ["auc", "logloss", "group_auc"]
    compared = differences(rows, baseline, names)
    verdict = next((word for word in (WORSE, BETTER) if word in compared["verdicts"].values()), UNCLEAR)
    return {"baseline": summary(baseline, whole) | compared, "verdict": verdict}


def differences(rows: Scored, baseline: Scored, names: list[str]) -> dict[str, Any]:
    """For each named metric, the model's less the baseline's, its interval, and a word among `verdicts`."""
    compared: dict[str, Any] = {"verdicts": {}}
    for name in names:
        (ours, our_influence), (theirs, their_influence) = getattr(rows, name)(), getattr(baseline, name)()
        difference = bounds = None
        if ours is not None and theirs is not None:
            difference = ours - theirs
            bounds = rows.interval(difference, our_influence - their_influence)
            compared["verdicts"][name] = verdict_on(name, bounds, theirs, rows.units())
        compared |= {f"{name}_difference": difference, f"{name}_difference_interval": bounds}
    return compared
