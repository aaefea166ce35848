"""The wording of the figures of lists from the whole catalogue."""

from lowcross.analysis.comparisons import RELATIONS, why_unclear
from lowcross.analysis.wording import Result, Table, interval, number, plural
from lowcross.scoring.verdict import UNCLEAR

_NAMES = {
    "popularity": "recent popularity",
    "history": "the user's own history",
    "baseline": "the other model",
}


def _others(metrics: Result) -> dict[str, Result]:
    others = metrics["baselines"] | ({"baseline": metrics["baseline"]} if "baseline" in metrics else {})
    return {_NAMES[name]: figures for name, figures in others.items()}


def figures_table(metrics: Result) -> Table:
    """The model beside the simple rules."""
    top_k = metrics["top_k"]
    headings = [f"NDCG@{top_k}", f"recall@{top_k}", "coverage", "NDCG, new users", "recall, new items"]
    rows = [
        [
            name,
            *map(
                number,
                [x["ndcg"], x["recall"], x["coverage"], x["new_users"]["ndcg"], x["new_items"]["recall"]],
            ),
        ]
        for name, x in ({"the model": metrics} | _others(metrics)).items()
    ]
    return Table(["ranked by", *(f" {heading}" for heading in headings)], [*rows])


def examples_table(metrics: Result) -> Table:
    """A few real lists."""
    rows = [
        [
            x["user"],
            ", ".join(map(str, x["items"])),
            ", ".join(map(str, x["taken"])) or "none",
            str(x["took"]),
        ]
        for x in metrics["examples"]
    ]
    return Table(["user", "their list", "of which they took", " items taken in all"], [*rows])


def headline(metrics: Result, rows_name: str, ranker: str) -> list[str]:
    """How good the lists are, and what ranks them."""
    lines = [
        f"For {plural(metrics['requests'], 'request')} of the {rows_name}, the best {metrics['top_k']} of the"
        f" whole catalogue have an NDCG of {metrics['ndcg']:.4f} ({interval(metrics['ndcg_interval'])})."
    ]
    if ranker in _NAMES:
        lines.append(f"The network did not beat {_NAMES[ranker]} in validation, so the model ranks by that.")
    return lines + [
        f"That is {RELATIONS[x['verdict']]} than {name}: {x['ndcg_difference']:+.4f}"
        f" ({interval(x['ndcg_difference_interval'], '+.4f')})"
        + (f", {why_unclear(x, 'ndcg')}." if x["verdict"] == UNCLEAR else ".")
        for name, x in _others(metrics).items()
        if name != _NAMES.get(ranker)
    ]
