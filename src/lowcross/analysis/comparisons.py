"""The wording of what a model is set beside: a baseline, simple rules, and one slice beside another."""

import math
from collections.abc import Sequence

from lowcross.analysis.wording import Result, Table, interval, number, plural, verdict
from lowcross.errors import listing
from lowcross.scoring.rules import WINDOWS
from lowcross.scoring.verdict import BETTER, NEGLIGIBLE, UNCLEAR, WORSE

RELATIONS = {BETTER: "better", WORSE: "worse", UNCLEAR: "not clearly better or worse"}
DOUBTS = {"leak", "shared-rows", "seen-rows"}  # the checks whose findings may flatter the figures
_MOST_SENTENCES = 6


def why_unclear(other: Result, key: str) -> str:
    """Why a difference from another's metric counts as neither better nor worse."""
    if math.prod(other[f"{key}_difference_interval"]) <= 0:
        return "within noise"
    negligible = abs(other[f"{key}_difference"]) <= NEGLIGIBLE * other[key]
    return "too small to matter" if negligible else "from too few rows or groups to tell"


def against_baseline(metrics: Result, baseline_name: str = "the baseline") -> str:
    """The verdict, with the paired differences that it rests on."""
    baseline, parts = metrics["baseline"], []
    names = {"auc": "AUC", "logloss": "log loss", "group_auc": "group AUC", "mse": "squared error"}
    for key, word in baseline["verdicts"].items():
        bounds = interval(baseline[f"{key}_difference_interval"], "+.4f")
        outcome = why_unclear(baseline, key) if word == UNCLEAR else word
        parts.append(f"{names[key]} {baseline[f'{key}_difference']:+.4f} ({bounds}), {outcome}")
    relation = RELATIONS[metrics["verdict"]]
    worse = [part["value"] for part in metrics.get("slices", []) if part["verdict"] == "worse"]
    slices = f" It is worse in the slices {listing(worse)}." if worse else ""
    labels = (
        f" Its loss is clearly higher on {listing(metrics['worse_labels'])}."
        if "worse_labels" in metrics
        else ""
    )
    unknown = (
        " The baseline's scores follow each group's earlier labels, so it has no group AUC."
        if metrics.get("group_auc") is not None and baseline.get("group_auc", 0) is None
        else ""
    )
    is_withheld = metrics["verdict"] == UNCLEAR and BETTER in baseline["verdicts"].values()
    withheld = " The gains do not count, because of the warnings." if is_withheld else ""
    opening = f". For {metrics['label']}" if "label" in metrics else ""
    return (
        f"The model is {relation} than {baseline_name}{opening}: {'; '.join(parts)}."
        f"{labels}{slices}{unknown}{withheld}"
    )


def headline(metrics: Result, rows_name: str, training: Result | None = None) -> list[str]:
    """The verdict against any baseline, the figures, and what could make those mislead.

    `training` is the report of the run that measured them, if one did.
    """
    report, lines = training or {}, [verdict(metrics, rows_name)]
    if "verdict" in metrics:
        lines.insert(0, against_baseline(metrics, "the earlier model" if report else "the baseline"))
    lines += _within(metrics) + against_rule(metrics)
    if report.get("previous"):
        lines.append(verdict(report["previous"], "new rows, before it learned them"))
    if report and report["best"]["step"] == 0:
        lines.append(
            "Training did not beat the earlier weights, so they were kept, with the new rows' counts."
        )
    if report.get("split", {}).get("time"):
        lines.append(
            f"The log was split by {report['split']['time']!r}, so the model learned from older rows."
        )
    for item in (report or metrics).get("findings", []):
        if item["check"] == "outcome" and "columns" in item:
            lines.append(f"Left out, as not known when a row is scored: {listing(item['columns'])}.")
        elif item["check"] == "leak" and "columns" in item:
            lines.append(f"These figures may be far too good: they rest on {listing(item['columns'])}.")
        elif item["check"] in DOUBTS:
            lines.append("These figures may be far too good. See the warning.")
    return list(dict.fromkeys(lines))


def _within(metrics: Result) -> list[str]:
    if metrics.get("group_auc") is None:
        return []
    lists = plural(metrics["groups"], metrics.get("within", "groups").removesuffix("s"))
    return [f"Within the {lists} that had both outcomes, its AUC is {metrics['group_auc']:.4f}."]


def rule_name(rule: Result) -> str:
    """What a rule ranks by."""
    what = "clicks" if rule["rule"] == "recent_clicks" else "click rate"
    when = f"in the last {WINDOWS[rule['window']]}" if "window" in rule else "in training"
    return f"each {rule['column']}'s {what} {when}"


def best_rule(metrics: Result) -> tuple[Result, str] | None:
    """The best simple rule, if there is any, and the metric by which the model was compared with it."""
    rules = metrics.get("rules")
    return (rules[0], *rules[0]["verdicts"]) if rules and rules[0]["verdicts"] else None


def against_rule(metrics: Result) -> list[str]:
    """How the model does beside the best simple rule."""
    if not (best := best_rule(metrics)):
        return []
    rule, key = best
    relation = RELATIONS[rule["verdicts"][key]]
    why = f", {why_unclear(rule, key)}" if rule["verdicts"][key] == UNCLEAR else ""
    bounds = interval(rule[f"{key}_difference_interval"], "+.4f")
    return [
        f"Ranking by {rule_name(rule)} gives an AUC of {rule[key]:.4f}{' within requests' * (key != 'auc')}."
        f" The model is {relation}: {rule[f'{key}_difference']:+.4f} ({bounds}){why}."
    ]


def rules_table(metrics: Result) -> Table:
    """The model, and each simple rule."""
    keys = {"auc": " AUC"}
    if metrics.get("group_auc") is not None:
        keys["group_auc"] = f" within {metrics['within']}"
    ranked = {"the model": metrics} | {rule_name(rule): rule for rule in metrics["rules"]}
    rows: list[Sequence[str]] = [
        [name, *(number(by.get(key)) for key in keys)] for name, by in ranked.items()
    ]
    return Table(["ranked by", *keys.values()], rows)


def _rates(metrics: Result) -> list[tuple[str, str, Result]]:
    """Each label with each slice's name and rate."""
    labels = dict.fromkeys(label for part in metrics["slices"] for label in part["rates"])
    return [
        (label, part["value"], part["rates"][label])
        for label in labels
        for part in metrics["slices"]
        if label in part["rates"]
    ]


def rates_table(metrics: Result) -> Table:
    """Each slice's rate of each label, and its difference from the reference slice's."""
    rows: list[Sequence[str]] = [
        [
            label,
            name,
            number(rate["rate"]),
            interval(rate["interval"]),
            number(rate.get("difference"), "+.4f"),
            interval(rate.get("difference_interval"), "+.4f"),
        ]
        for label, name, rate in _rates(metrics)
    ]
    difference = f" minus {metrics['reference_slice']}"
    return Table(["label", "slice", " rate", " 95% interval", difference, " 95% interval"], rows)


def rates_verdict(metrics: Result) -> list[str]:
    """The slices whose rates clearly differ from the reference slice's, and what the intervals rest on."""
    reference = metrics["reference_slice"]
    compared = [entry for entry in _rates(metrics) if entry[2].get("difference_interval")]
    if not compared:
        return []
    sentences = [
        f"{label} is {'higher' if rate['difference'] > 0 else 'lower'} in {name!r} than in {reference!r}:"
        f" {rate['difference']:+.4f} ({interval(rate['difference_interval'], '+.4f')})."
        for label, name, rate in compared
        if min(rate["difference_interval"]) > 0 or max(rate["difference_interval"]) < 0
    ]
    if len(sentences) > _MOST_SENTENCES:
        sentences = [f"{len(sentences)} of {len(compared)} rates clearly differ from those in {reference!r}."]
    basis = f"The intervals take each {metrics['rate_unit']} as independent of the others."
    return [*(sentences or [f"No slice's rate clearly differs from that in {reference!r}."]), basis]
