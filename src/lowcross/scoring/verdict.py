"""Compares a model with a baseline on the same rows, and says which is better."""

from typing import Any

from lowcross.scoring.metrics import Scored, summary

BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"
_SIGNS = {"auc": 1, "logloss": -1, "group_auc": 1, "mse": -1}  # of an improvement
_LEAST_UNITS = 20  # rows or groups, below which an interval cannot be trusted
_NEGLIGIBLE = 1e-4  # a difference, as a share of the metric


def against(rows: Scored, baseline: Scored) -> dict[str, Any]:
    """The `baseline` with its paired differences, and the `verdict`.

    A model is worse if any metric is clearly worse, and better if none is and one is clearly better.
    """
    if rows.expected is not None:
        names = ["mse"]
    else:
        names = ["auc", "logloss"] if rows.groups is None else ["auc", "logloss", "group_auc"]
    found, verdicts = summary(baseline), {}
    for name in names:
        (ours, our_influence), (theirs, their_influence) = getattr(rows, name)(), getattr(baseline, name)()
        found[f"{name}_difference"] = found[f"{name}_difference_interval"] = None
        if ours is not None and theirs is not None:
            low, high = bounds = rows.interval(ours - theirs, our_influence - their_influence)
            found[f"{name}_difference"], found[f"{name}_difference_interval"] = ours - theirs, bounds
            clear = (
                low * high > 0 and abs(ours - theirs) > _NEGLIGIBLE * theirs and rows.units() >= _LEAST_UNITS
            )
            verdicts[name] = UNCLEAR if not clear else BETTER if _SIGNS[name] * low > 0 else WORSE
    verdict = next((word for word in (WORSE, BETTER) if word in verdicts.values()), UNCLEAR)
    return {"baseline": found | {"verdicts": verdicts}, "verdict": verdict}
