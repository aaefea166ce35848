"""What the report opens with, in words for someone who does not know the model."""

from lowcross.analysis.comparisons import DOUBTS, RELATIONS, best_rule, rule_name
from lowcross.analysis.wording import Result


def about(training: Result, data: str | None, model_id: str | None) -> list[tuple[str, str]]:
    """The data, its dates and the model's id, as far as they are known."""
    facts, log = [("Measured on", data)] if data else [], training.get("data")
    if log:
        files = ", ".join(log["files"]) or "a table in memory"
        if more := log["file_count"] - len(log["files"]):
            files += f" and {more:,} more files"
        rows = f"{log['rows']:,} rows, of which {training['training_rows']:,} were for training"
        if "ranker" in training:
            rows = (
                f"{log['rows']:,} positives, which gave {training['training_rows']:,} candidates to train on"
            )
        facts.append(("Learned from", f"{files}: {rows}"))
        facts.append(("Its dates", " to ".join(log["dates"]) or "not known"))
    elif training:
        facts.append(("Learned from", f"{training['training_rows']:,} rows"))
    return [*facts, ("Model", model_id or "not saved yet")] if training else facts


def plain_verdict(metrics: Result, findings: list[Result], other: str) -> list[str]:
    """A verdict, and the sentences that it rests on. `other` names any model that it was compared with."""
    shown = metrics.get("with_position", metrics)
    verdict, evidence = _for_a_number(shown) if "mse" in shown else _for_clicks(shown)
    if "verdict" in metrics:
        verdict = f"The model is {RELATIONS[metrics['verdict']]} than {other}."
    if best := best_rule(metrics):
        rule, key = best
        verdict += f" It is {RELATIONS[rule['verdicts'][key]]} than ranking by {rule_name(rule)}."
        rows = "Of two rows" if key == "auc" else "Of two rows that were shown together"
        evidence.insert(
            1,
            f"{rows}, that rule picks the right one {100 * rule[key]:.0f} times in 100,"
            f" and the model {100 * metrics[key]:.0f} times.",
        )
    if DOUBTS & {item["check"] for item in findings}:
        verdict += " But these figures may be too good, so read the warnings first."
    return [verdict, *evidence]


def _for_a_number(metrics: Result) -> tuple[str, list[str]]:
    share = metrics["r2"] or 0
    verdict = (
        f"The model accounts for {share:.0%} of the differences between rows."
        if share >= 0.005
        else "The model does no better than always guessing the average."
    )
    return verdict, [
        f"It expects {metrics['mean_score']:.4g} on average,"
        f" and the true average was {metrics['mean_label']:.4g}."
    ]


def _for_clicks(metrics: Result) -> tuple[str, list[str]]:
    if metrics["auc"] is None:
        return "These rows all have the same outcome, so they cannot tell how well the model ranks.", []
    ranks = metrics["auc_interval"][0] > 0.5
    evidence = [
        "Of two rows with different outcomes, it gives the higher score to the right one"
        f" {100 * metrics['auc']:.0f} times in 100. A guess would be right 50 times.",
        f"The outcome happened in {metrics['click_rate']:.1%} of all rows, where the model expected"
        f" {metrics['click_rate'] * metrics['calibration']:.1%}."
        " In the tenth of rows with the highest scores,"
        f" it happened {metrics['lift']:.1f} times as often.",
    ]
    return (
        "The model ranks rows clearly better than chance."
        if ranks
        else "The model ranks rows no better than chance.",
        evidence,
    )
