"""Results as sentences and tables of plain text. The terminal and the HTML report both show these."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowcross.errors import listing, megabytes

Result = dict[str, Any]


class Table(NamedTuple):
    """A heading that starts with a space stands over numbers, which align to the right."""

    headings: Sequence[str]
    rows: list[Sequence[str]]


def number(value: float | None, form: str = ".4f") -> str:
    """A number, or a dash for none."""
    return "-" if value is None else format(value, form)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def interval(bounds: Sequence[float] | None, form: str = ".4f") -> str:
    """An interval, or a dash for none."""
    return "-" if bounds is None else f"{bounds[0]:{form}} to {bounds[1]:{form}}"


def verdict(metrics: Result, rows_name: str) -> str:
    """How good the model is, against always predicting the click rate."""
    rows = f"On {metrics['rows']:,} {rows_name}" + (f", for {metrics['label']}" if "label" in metrics else "")
    if "with_position" in metrics:
        rows, metrics = f"{rows}, at the positions where they were shown", metrics["with_position"]
    if "mse" in metrics:
        return (
            f"{rows}: a root mean squared error of {metrics['rmse']:.4g} and an R² of"
            f" {number(metrics['r2'], '.3f')}."
            f" The mean is {metrics['mean_label']:.4g}, and the model expects {metrics['mean_score']:.4g}."
        )
    loss = f"log loss {metrics['logloss']:.4f}"
    if metrics["auc"] is None:
        return f"{rows}: {loss}. They hold one class only, so there is no AUC."
    gain = 1 - metrics["normalised_entropy"]
    return (
        f"{rows}: AUC {metrics['auc']:.4f} and {loss}, which is {abs(gain):.1%}"
        f" {'better' if gain >= 0 else 'worse'} than the base rate's {metrics['base_logloss']:.4f}."
    )


def metrics_table(parts: dict[str, Result], first: str = "") -> Table:
    """One row for each named set of rows, with the columns that any of them has."""
    forms = {"rows": ("rows", ","), "auc": ("AUC", ".4f"), "auc_interval": ("95% interval", "")}
    forms |= {"logloss": ("log loss", ".4f"), "normalised_entropy": ("norm. entropy", ".4f")}
    forms |= {"rmse": ("RMSE", ".4g"), "r2": ("R²", ".3f"), "calibration": ("calibration", ".3f")}
    forms |= {"group_auc": ("group AUC", ".4f"), "ndcg": ("NDCG", ".4f"), "mrr": ("MRR", ".4f")}
    shown = {key: form for key, form in forms.items() if any(m.get(key) is not None for m in parts.values())}
    rows: list[Sequence[str]] = [
        [name, *(number(m.get(key), form) if form else interval(m[key]) for key, (_, form) in shown.items())]
        for name, m in parts.items()
    ]
    return Table([first, *(f" {heading}" for heading, _ in shown.values())], rows)


def labels_table(parts: dict[str, Result]) -> Table:
    """The same, with a row for each label if there are several, and one that allows for any positions."""
    rows = {}
    for part, metrics in parts.items():
        for label, figures in metrics.get("labels", {"": metrics}).items():
            rows[name := f"{part}: {label}" if label else part] = figures
            if "with_position" in figures:
                rows[f"{name}, with position"] = figures["with_position"]
    return metrics_table(rows)


def position_sentence(position: Result) -> str:
    """Which position the scores are for, and how much the others matter."""
    weakest = min(position["curve"], key=lambda point: point["odds"])
    first, last = (
        f"{name:g}" if isinstance(name, float) else name
        for name in (position["reference"], weakest["position"])
    )
    return (
        f"Scores are for {position['column']} {first}."
        f" At {last}, the odds are {weakest['odds']:.2f} times as high."
    )


def slices_table(metrics: Result) -> Table:
    """The metrics of each slice."""
    table = metrics_table({part["value"]: part for part in metrics["slices"]}, "slice")
    if "verdict" not in metrics:
        return table
    verdicts = {part["value"]: part["verdict"] for part in metrics["slices"]}
    return Table([*table.headings, "verdict"], [[*row, verdicts[row[0]]] for row in table.rows])


def deciles_table(metrics: Result) -> Table:
    """Calibration and lift, from the highest scores down."""
    rows: list[Sequence[str]] = [
        [str(row["decile"]), number(row["mean_score"]), number(row["click_rate"]), number(row["lift"], ".2f")]
        for row in metrics["deciles"]
    ]
    return Table(
        [" decile", " mean score", " mean label" if "mse" in metrics else " click rate", " lift"], rows
    )


def live_advice(result: Result) -> list[str]:
    """The flags that turn on live features, if a plan or a report has them."""
    flags = result.get("live_flags")
    return [f"To learn from each user's and item's latest events, add: {flags}"] if flags else []


def text_advice(plan: Result) -> list[str]:
    """The flag that reads text for its meaning, if a plan has text and reads only its words."""
    texts = [column["name"] for column in plan["columns"] if column["role"] == "text"]
    if not texts or any(column["name"].startswith("meaning(") for column in plan["columns"]):
        return []
    return [f"To read {listing(texts)} for its meaning too, add: --text-model Xenova/all-MiniLM-L6-v2"]


def columns_table(columns: list[Result], most: int) -> Table:
    """What each column is taken for. Past `most` columns, those with one role and reason share a row."""
    groups: dict[Any, list[Result]] = {}
    for column in columns:
        key = (column["role"], column["reason"].split(";")[0]) if len(columns) > most else column["name"]
        groups.setdefault(key, []).append(column)
    rows: list[Sequence[str]] = []
    for group in list(groups.values())[:most]:
        names = [column["name"] for column in group]
        name = ", ".join(names) if len(names) < 4 else f"{names[0]} … {names[-1]} ({len(names):,} columns)"
        values = sum(column.get("values", 0) for column in group)
        blank = sum(column.get("blank_share", 0) for column in group) / len(group)
        blanks = "" if not blank else "<1%" if blank < 0.005 else f"{blank:.0%}"
        rows.append([name, group[0]["role"], f"{values:,}" if values else "", blanks, group[0]["reason"]])
    return Table(["column", "role", " values", " blank", "why"], rows)


def network(plan: Result) -> str:
    """The sizes of a run."""
    counters = plan["counters"]
    counted = (
        f"counters on {plural(counters['fields'], 'field')} and {plural(counters['pairs'], 'pair')}"
        if counters
        else "no counters"
    )
    if larger := counters and len(counters.get("combinations", ())):
        counted = f"{counted.replace(' and ', ', ')} and {plural(larger, 'larger combination')}"
    rank = f", rank {plan['rank']}" if plan["rank"] else ""
    return (
        f"{plan['training_rows']:,} training rows; {counted}. Width {plan['width']:,}{rank},"
        f" {plan['parameters']:,} parameters ({plan['embedding_parameters']:,} in embeddings)."
    )


def memory(plan: Result) -> str:
    """The predicted peak, by part."""
    parts = ", ".join(f"{part} {megabytes(size)}" for part, size in plan["memory"].items())
    return f"Peak memory about {megabytes(plan['peak_bytes'])}: {parts}."


def crosses_verdict(explanation: Result) -> str:
    """The strong crosses, if there are any."""
    if explanation["view"] == "weights":
        return (
            "Pairs are ranked by their weights alone. Give data to rank them by their effect,"
            " which is more reliable."
        )
    strong = [" × ".join(cross["fields"]) for cross in explanation["crosses"] if cross["strong"]]
    if not strong:
        return "No pair of columns is strong: the model's scores are close to a sum of single effects."
    more = f" and {len(strong) - 5} more" if len(strong) > 5 else ""
    return f"Strong crosses: {', '.join(strong[:5])}{more}."


def crosses_table(explanation: Result, most: int) -> Table:
    """The top pairs in both views."""
    effects = explanation["view"] == "effects"
    rows: list[Sequence[str]] = [
        [" × ".join(cross["fields"]), f"{cross['score']:.3f}"]
        + ["strong" if cross.get("strong") else ""] * effects
        + [" ".join(f"{weight:.2f}" for weight in cross["weights"] or [])]
        for cross in explanation["crosses"][:most]
    ]
    return Table(["cross", *([" effect", ""] if effects else [" weight"]), " weights by layer"], rows)


def combinations_table(cross: Result, numeric: bool = False) -> Table:
    """The values of a pair that raise and lower the logit most."""
    rows: list[Sequence[str]] = [
        [*cell["values"], f"{cell['effect']:+.2f}", f"{cell['rows']:,}"]
        + [number(cell[key], ".3g" if numeric else ".1%") for key in ("mean_score", "click_rate")]
        for cell in cross["raise"] + cross["lower"][::-1]
    ]
    return Table(
        [
            *(name.strip() for name in cross["fields"]),
            " logit",
            " rows",
            " mean score",
            " mean label" if numeric else " click rate",
        ],
        rows,
    )


def contributions_table(contributions: Result, rows: int = 10, columns: int = 12) -> Table:
    """The first rows' contributions, for the columns that move them most."""
    sizes = {name: abs(effects[:rows]).sum() for name, effects in contributions.items() if name != "base"}
    names = [*sorted(sizes, key=lambda name: -sizes[name])[:columns], "base"]
    cells: list[Sequence[str]] = [
        [str(row), *(f"{contributions[name][row]:+.2f}" for name in names), f"{logit:+.2f}"]
        for row, logit in enumerate(
            map(sum, zip(*(effects[:rows] for effects in contributions.values()), strict=True))
        )
    ]
    return Table([" row", *(f" {name}" for name in names), " logit"], cells)


def rank_advice(layers: list[Result]) -> str:
    """Whether the rank suits the data."""
    used, rank = max(layer["used"] for layer in layers), layers[0]["rank"]
    verdicts = {layer["verdict"] for layer in layers}
    if verdicts == {"unclear"}:
        return "The cross layers are still close to their random start, so their rank cannot be judged."
    if not used:
        return "The cross layers' weights are small, so their rank is no limit."
    if "too small" in verdicts:
        advice = f"The rank may be too small: try --rank {2 * rank}."
    elif "fits" not in verdicts:
        enough = max(2 * used, min(rank, 4))
        advice = f"A smaller rank would do, such as --rank {enough}."
    else:
        advice = "The rank fits."
    return f"The cross layers use at most {used} of their rank of {rank}. {advice}"


def comparison_verdict(comparison: Result) -> str:
    """Which model is best, and what the comparison rests on."""
    best, *others = comparison["models"]
    key = "mse_difference_interval" if "mse" in best else "auc_difference_interval"
    level = [model["name"] for model in others if math.prod(model.get(key, [0])) <= 0]
    rows = "test" if comparison["measured_on"] == "test" else "validation"
    counters = (
        "on, so even lr knows some crosses. To compare the networks alone, pass --no-counters"
        if comparison["counters"]
        else "off"
    )
    tied = f"; within noise of it: {', '.join(level)}" if level else ""
    basis = f"{comparison['rows']:,} {rows} rows over {plural(comparison['seeds'], 'seed')}"
    sentences = [f"{best['name']} is best on {basis}{tied}.", f"Counters were {counters}."]
    if loose := [model["name"] for model in comparison["models"] if model["overrides"]]:
        sentences.append(f"Validation chose looser embeddings for {', '.join(loose)}.")
    if comparison["failed"]:
        sentences.append(f"These could not be trained: {', '.join(comparison['failed'])}.")
    return " ".join(sentences)


def comparison_table(comparison: Result) -> Table:
    """One row for each model."""
    main, name, form = (
        ("mse", "squared error", ".5g") if "mse" in comparison["models"][0] else ("auc", "AUC", ".4f")
    )
    forms = {"logloss": ("log loss", ".4f")} if main == "auc" else {}
    forms |= {"parameters": ("weights", ","), "embedding_parameters": ("embeddings", ",")}
    forms |= {"seconds_per_epoch": ("s/epoch", ".2f"), "seconds": ("s", ".1f")}
    rows: list[Sequence[str]] = [
        [
            m["name"],
            number(m[main], form),
            interval(m.get(f"{main}_difference_interval"), f"+{form}") if place else "best",
        ]
        + [number(m[key], shown) for key, (_, shown) in forms.items()]
        for place, m in enumerate(comparison["models"])
    ]
    return Table(
        ["model", f" {name}", " from best (95%)", *(f" {heading}" for heading, _ in forms.values())], rows
    )
