"""Finds columns of a log that give a label away only together."""

from collections.abc import Collection, Iterator
from itertools import permutations

import numpy as np

from lowcross.dataset.evidence import Evidence, Outcome
from lowcross.dataset.live_flags import user_and_item
from lowcross.dataset.outcome_names import Suspicion, is_named_as_known, suspicion
from lowcross.dataset.signals import STRONG_AUC, TELLING_AUC, Signal, additive_auc, tell_together
from lowcross.features.index import id_keys, text_keys
from lowcross.features.kinds.lists import ListFeature
from lowcross.tables import cells

_MOST_COLUMNS = 20  # that are tried with each other
_PAIRED_ROWS = 2500  # of each class
_LISTED = 1000  # values of a list


def joint_leaks(evidence: Evidence, gone: Collection[str]) -> dict[str, str]:
    """The outcomes among the columns that are not `gone`, each with the reason."""
    reasons: dict[str, str] = {}
    for outcome in evidence.outcomes:
        # Together with a column that decides the label, any other would seem to give it away.
        kept = [
            name for name in evidence.features if not (name in gone or evidence.sets_amount(name, outcome))
        ]
        for rule in (_in_pairs, _in_lists, _in_a_sum):
            names = [name for name in kept if name not in reasons]
            reasons |= rule(evidence, names, outcome)
    return reasons


def _may_be_outcome(evidence: Evidence, name: str) -> bool:
    known = name in user_and_item(evidence.features) or is_named_as_known(name)
    return name in evidence.suspects and not known and not evidence.owner(name)


def _balanced(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The places of a few rows of each class, and whether the label happened there."""
    random, happened = np.random.default_rng(0), outcome.happened
    sides = [random.permutation(np.flatnonzero(side))[:_PAIRED_ROWS] for side in (happened, ~happened)]
    drawn = np.sort(np.concatenate(sides))
    return np.flatnonzero(outcome.known)[drawn], happened[drawn]


def _in_pairs(evidence: Evidence, names: list[str], outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Such as the seconds watched and the video's length, of which only the first is an outcome."""
    rows, happened = _balanced(outcome)
    names = sorted(names, key=lambda name: suspicion(name) == Suspicion.NONE)[:_MOST_COLUMNS]
    signals = {name: evidence.signal(name).take(rows) for name in names}
    aucs = {name: signals[name].auc(happened) for name in names if _may_be_outcome(evidence, name)}
    for name, other in permutations(names, 2):
        if name not in aucs or not tell_together(signals[name], signals[other], happened):
            continue
        # If neither is clearly the likelier outcome, both must go.
        if other not in aucs or (suspicion(name), aucs[name]) >= (suspicion(other), aucs[other] - 0.1):
            yield name, f"gives {outcome.label!r} away together with {other!r}"


def _in_lists(evidence: Evidence, names: list[str], outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Such as the items that were clicked in a request, or a history that was exported after the log."""
    rows, happened = _balanced(outcome)
    for name in names:
        if isinstance(feature := evidence.features[name], ListFeature) and name in evidence.suspects:
            values, places, _ = cells.tokens(evidence.chunk[name].take(rows), feature.separator, _LISTED)
            for column, *_ in evidence.owners:
                matches = text_keys(values) == id_keys(evidence.chunk[column].take(rows))[places]
                if Signal(np.bincount(places, matches, len(rows)) > 0).implies(happened):
                    yield name, f"lists the row's {column} only where {outcome.label!r} happened"


def _in_a_sum(evidence: Evidence, names: list[str], outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Strong columns, of which each is a noisy copy of the label, and which together leave no doubt."""
    rows, happened = _balanced(outcome)
    signals = {name: evidence.signal(name).take(rows) for name in names if name in evidence.suspects}
    strong = {
        name: signal
        for name, signal in signals.items()
        if signal.auc(happened) > STRONG_AUC and _may_be_outcome(evidence, name)
    }
    if len(strong) > 1 and (auc := additive_auc(list(strong.values()), happened)) > TELLING_AUC:
        for name in strong:
            yield name, f"is one of {len(strong)} that give an AUC of {auc:.3f} for {outcome.label!r}"
