"""The HTML report: one file, with no script and nothing fetched."""

from typing import Any

from jinja2 import Environment, PackageLoader

from lowcross import __version__
from lowcross.analysis import wording
from lowcross.analysis.charts import heat_map, line_chart


def page(
    title: str,
    training: dict[str, Any] | None = None,
    metrics: dict[str, Any] | None = None,
    explanation: dict[str, Any] | None = None,
    comparison: dict[str, Any] | None = None,
) -> str:
    """The report of whichever parts there are. Without `metrics`, it shows those measured in training."""
    training, rows_name = training or {}, "rows"
    findings = [*training.get("findings", []), *(metrics or {}).get("findings", [])]
    measured_in = training if metrics is None else None
    if metrics is None and training:
        metrics, rows_name = (
            training["test"] or training["valid"],
            "test rows" if training["test"] else "validation rows",
        )
    history, deciles = (
        training.get("history", []),
        (metrics or {}).get("with_position", metrics or {}).get("deciles", []),
    )
    reach = max([0, *(max(row["mean_score"], row["click_rate"]) for row in deciles)])

    several = any("balanced_loss" in record for record in history)

    def curve(key: str) -> list[tuple[Any, Any]]:
        return [(record["epoch"], record[key]) for record in history]

    position = training.get("position", {}).get("curve", [])
    odds = [
        (point["position"], point["odds"]) for point in position if not isinstance(point["position"], str)
    ]
    calibration = [(row["mean_score"], row["click_rate"]) for row in deciles]
    layers = explanation["layers"] if explanation else []
    spectra = {
        f"layer {number}": list(enumerate(layer["singular_values"], 1))
        for number, layer in enumerate(layers[:6], 1)
    }
    environment = Environment(
        loader=PackageLoader("lowcross.analysis", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        title=title,
        version=__version__,
        wording=wording,
        training=training,
        metrics=metrics,
        rows_name=rows_name,
        headline=wording.headline(metrics, rows_name, measured_in) if metrics else [],
        findings=findings,
        explanation=explanation,
        comparison=comparison,
        heat=explanation and heat_map(explanation),
        loss_chart=line_chart(
            "epoch",
            "balanced loss of all labels" if several else "log loss",
            {
                "validation": curve("balanced_loss" if several else "logloss"),
                "training": curve("train_logloss"),
            },
        ),
        auc_chart=line_chart("epoch", "AUC", {"validation": curve("auc")}),
        calibration_chart=deciles
        and line_chart(
            "mean score",
            "mean label" if "mse" in (metrics or {}) else "click rate",
            {"deciles": calibration, "ideal": [(0, 0), (reach, reach)]},
        ),
        position_chart=line_chart("position", "odds, against the first position", {"learned": odds}),
        spectra_chart=line_chart("direction", "singular value", spectra),  # type: ignore[arg-type]
    )
