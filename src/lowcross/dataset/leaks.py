"""Leaves out the columns that are not known when a row is scored."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.evidence import Evidence
from lowcross.dataset.hindsight import computed_afterwards
from lowcross.dataset.joint_leaks import joint_leaks
from lowcross.dataset.outcome_names import Suspicion, is_named_as_known, suspicion
from lowcross.dataset.signals import STRONG_AUC, TELLING_AUC
from lowcross.features.kinds.base import Column
from lowcross.features.label import Labels
from lowcross.schema.findings import Finding, finding


class _Verdict(NamedTuple):
    left_out: bool
    reason: str


def leave_out_outcomes(
    log: ClickLog, columns: Mapping[str, Column], rows: LabelledBatch
) -> tuple[dict[str, Column], Labels, list[Finding]]:
    """The columns with the outcomes dropped, the labels without positions that leak, and what to tell."""
    evidence, labels, findings = Evidence(log, columns, rows), log.labels, []
    reasons, doubts = computed_afterwards(evidence), dict[str, str]()
    for name in evidence.suspects:
        if name not in reasons and (verdict := _alone(evidence, name)):
            (reasons if verdict.left_out else doubts)[name] = verdict.reason
    if log.row_clock and evidence.suspects:
        reasons |= joint_leaks(evidence, reasons)
    reasons = {name: reasons[name] for name in columns if name in reasons}
    dropped = {name: Column(name, f"an outcome: it {reason}") for name, reason in reasons.items()}

    if reasons:
        trust = shlex.quote(",".join([*log.settings.trust, *reasons]))
        advice = f"To keep what is known when a row is scored, pass --trust {trust}."
        findings.append(finding("outcome", f"left out as outcomes: {_listed(reasons)}.", advice, *reasons))
    if doubts:
        drop = shlex.quote(",".join([*log.settings.drop, *doubts]))
        advice = f"What is not known when a row is scored makes the figures too good: pass --drop {drop}."
        findings.append(finding("leak", f"kept, as they may be honest: {_listed(doubts)}.", advice, *doubts))
    if labels.positions and _tells_clicks(evidence, name := labels.positions.column):
        fault = f"--position {name!r} tells which rows were clicked, so the model does not use it."
        findings.append(finding("outcome", fault, "Log the position of every row that is shown.", name))
        dropped[name] = Column(name, "--position, but it tells the clicks")
        labels = replace(labels, positions=None)
    return {**columns, **dropped}, labels, findings


def _listed(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name!r} {reason}" for name, reason in reasons.items())


def _alone(evidence: Evidence, name: str) -> _Verdict | None:
    """In a plain table a strong column may be honest, so there its name must speak against it too."""
    named, in_a_log = suspicion(name), bool(evidence.log.row_clock)

    def describes_the_row() -> bool:
        return name not in evidence.log.pipeline.joined and not evidence.owner(name)

    for label, known, happened in (x for x in evidence.outcomes if not evidence.sets_amount(name, x)):
        signal = evidence.signal(name) if known.all() else evidence.signal(name).take(known)
        auc = signal.auc(happened)
        strength = f"alone gives an AUC of {auc:.3f} for {label!r}"
        if auc > TELLING_AUC:
            return _Verdict(in_a_log or named >= Suspicion.WEAK, strength)
        if signal.implies(happened) and not evidence.owner(name):
            return _Verdict(in_a_log or named >= Suspicion.WEAK, f"has values that occur only with {label!r}")
        if signal.rules_out(happened) and not is_named_as_known(name) and not evidence.owner(name):
            return _Verdict(in_a_log or named >= Suspicion.POSSIBLE, f"has values that rule {label!r} out")
        if named == Suspicion.POSSIBLE and auc > STRONG_AUC and describes_the_row():
            return _Verdict(True, f"is named like an outcome, and {strength}")
    if named == Suspicion.SURE and describes_the_row():
        return _Verdict(True, "is named like an outcome")
    return None


def _tells_clicks(evidence: Evidence, position: str) -> bool:
    """Whether the position is logged only on clicks, or has a value of its own on them."""
    signal = evidence.values(position)
    return any(signal.take(known).implies(happened) for _, known, happened in evidence.outcomes[:1])
