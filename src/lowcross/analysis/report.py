"""The HTML report: one file, with no script and nothing fetched."""

from typing import Any

from jinja2 import Environment, PackageLoader

from lowcross import __version__
from lowcross.analysis import comparisons, lists, summary, wording
from lowcross.analysis.charts import heat_map, line_chart
from lowcross.analysis.wording import Result


def page(
    title: str,
    training: Result | None = None,
    metrics: Result | None = None,
    explanation: Result | None = None,
    history: list[Result] | None = None,
    data: str | None = None,
    model_id: str | None = None,
    **others: Any,
) -> str:
    """The report of whichever parts there are. Without `metrics`, it shows those measured in training.

    Args:
        data: The name of the rows that were measured, if they are not training's.
        others: A `comparison`, a `plan` or `contributions`; and `embedded` for a part of another page.
    """
    training, rows_name, measured_in = training or {}, "rows", None
    findings = [
        item for part in (training, metrics, others.get("plan")) for item in (part or {}).get("findings", [])
    ]
    if metrics is None and training:
        metrics, measured_in = training["test"] or training["valid"], training
        rows_name = "test rows" if training["test"] else "validation rows"
    listed = metrics if metrics and "coverage" in metrics else None
    metrics = None if listed else metrics
    environment = Environment(
        loader=PackageLoader("lowcross.analysis", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        title=title,
        version=__version__,
        wording=wording,
        comparisons=comparisons,
        about=summary.about(training, data, model_id),
        verdict=metrics
        and summary.plain_verdict(metrics, findings, "the earlier model" if measured_in else "the baseline"),
        headline=comparisons.headline(metrics, rows_name, measured_in) if metrics else [],
        training=training,
        lists=lists,
        listed=listed,
        metrics=metrics,
        rows_name=rows_name,
        findings=findings,
        explanation=explanation,
        heat=explanation and heat_map(explanation),
        charts=_curves(history or training.get("history", []))
        | _other_charts(training, metrics or {}, explanation or {}),
        **others,
    )


def _curves(history: list[Result]) -> Result:
    def curve(key: str) -> list[tuple[Any, Any]]:
        return [(record["epoch"], record[key]) for record in history]

    several = any("balanced_loss" in record for record in history)
    losses = {
        "validation rows": curve("balanced_loss" if several else "logloss"),
        "training rows": curve("train_logloss"),
    }
    return {
        "loss": line_chart("epoch", "balanced loss of all labels" if several else "log loss", losses),
        "auc": line_chart("epoch", "AUC", {"validation rows": curve("auc")}),
    }


def _other_charts(training: Result, metrics: Result, explanation: Result) -> Result:
    deciles = [
        (row["mean_score"], row["click_rate"])
        for row in metrics.get("with_position", metrics).get("deciles", [])
    ]
    reach = max([0, *map(max, deciles)])
    calibration = {"each tenth of the rows": deciles, "a perfect match": [(0, 0), (reach, reach)]}
    curve = training.get("position", {}).get("curve", [])
    odds = [(point["position"], point["odds"]) for point in curve if not isinstance(point["position"], str)]
    layers = enumerate(explanation.get("layers", [])[:6], 1)
    spectra = {f"layer {number}": list(enumerate(layer["singular_values"], 1)) for number, layer in layers}
    return {
        "calibration": deciles and line_chart("what the model expected", "what happened", calibration),
        "position": line_chart(
            "position", "odds, against the first position", {"as the model learned them": odds}
        ),
        "spectra": line_chart("direction", "singular value", spectra),
    }
