"""One function for each command. It returns the object for --json, and the lines to show without it."""

import shlex
from pathlib import Path
from typing import Any

import lowcross
from lowcross.analysis import comparisons, lists, wording
from lowcross.api.folders import observe_in_place
from lowcross.api.folders import swap as swap_folders
from lowcross.api.logs import write_events
from lowcross.api.model import backend_on
from lowcross.cli.terminal import Lines, plan_lines
from lowcross.errors import InputError, listing, megabytes, needs_extra
from lowcross.files import as_path
from lowcross.progress import Progress
from lowcross.schema import parsers
from lowcross.schema.config import parse_options, parse_value
from lowcross.schema.settings import MOST_ITEMS, TOP_K, flag
from lowcross.threads import limited

Outcome = tuple[dict[str, Any], Lines]
_PASSING = {"better": ["better"], "not-worse": ["better", "unclear"]}  # the verdicts that meet each --require


def run(name: str, arguments: dict[str, Any], progress: Progress) -> Outcome:
    """Call a command's function, within its --threads."""
    threads = parse_options({"threads": arguments.get("threads")}).get("threads")
    if name not in ("train", "plan", "compare", "tune"):  # which take it as a setting
        arguments.pop("threads", None)
    if name not in ("events", "export", "serve", "swap"):
        arguments["progress"] = progress
    with limited(threads):
        outcome: Outcome = globals()[name](**arguments)
    return outcome


def _trained(model: lowcross.Model, out: str | Path) -> Lines:
    report = model.report
    parts = {name: report[name] for name in ("valid", "test") if report[name]}
    rows = "test rows" if report["test"] else "validation rows"
    speed = f"Trained at {report['rows_per_second']:,.0f} rows a second."
    if report["best"]["step"]:  # Otherwise the headline has said that the earlier weights were kept.
        speed += f" Epoch {report['best']['epoch']:.3g} was best."
        if report["refitted"]:
            speed += " The model was then trained again on all rows."
    metrics = report["test"] or report["valid"]
    return [
        "",
        lists.figures_table(metrics) if "ranker" in report else wording.labels_table(parts),
        "",
        *(
            lists.headline(metrics, rows, report["ranker"])
            if "ranker" in report
            else comparisons.headline(metrics, rows, report)
        ),
        *([wording.position_sentence(report["position"])] if "position" in report else []),
        *wording.live_advice(report),
        speed,
        f"The model is in {out}, and its report in {Path(out) / 'report.html'}",
    ]


def train(out: str, **arguments: Any) -> Outcome:
    model = lowcross.train(out=out, **arguments)
    return model.report | {"settings": model.settings}, _trained(model, out)


def tune(out: str, **arguments: Any) -> Outcome:
    model = lowcross.tune(out=out, **arguments)
    trials = model.report["trials"]
    best = max((trial for trial in trials if "merit" in trial), key=lambda trial: trial["merit"])
    chosen = ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in best["settings"].items()
    )
    summary = (
        f"Of {len(trials)} trials, number {best['number']} was best, with a validation log loss of"
        f" {best['logloss']:.4f} against the default's {trials[0]['logloss']:.4f}: {chosen}."
    )
    lines = [
        *_trained(model, out),
        summary,
        f"To train with these settings: --config {Path(out) / 'config.toml'}",
    ]
    return model.report | {"settings": model.settings}, lines


def _load(folder: str, arguments: dict[str, Any]) -> lowcross.Model:
    """Open a model, and take the arguments that belong to that out of a command's."""
    loading = {
        name: arguments.pop(name) for name in ("device", "join", "blend", "progress") if name in arguments
    }
    return lowcross.load(folder, encoding=arguments.get("encoding", "utf-8"), **loading)


def _unknown_keys(result: dict[str, Any]) -> Lines:
    lacking = [join for join in result.get("joins", []) if join["unknown"]]
    return [f"{join['table']} lacks the {join['key']} of {join['unknown']:,} rows." for join in lacking]


def predict(folder: str, **arguments: Any) -> Outcome:
    result = _load(folder, arguments).predict_to(**arguments)
    outputs = [name for name in result["outputs"] if not name.startswith("reason_")]
    written = "probabilities" if outputs == ["probability"] else f"rows of {', '.join(outputs)}"
    if outputs != result["outputs"]:
        written += " with their reasons"
    return result, [*_unknown_keys(result), f"Wrote {result['rows']:,} {written} to {result['out']}"]


def _assignments(name: str, written: list[str], example: str) -> dict[str, str]:
    if not all("=" in text for text in written):
        raise InputError(f"write {flag(name)} as in {example}.")
    pairs = [text.split("=", 1) for text in written]
    return {column: ",".join(value for other, value in pairs if other == column) for column, _ in pairs}


def recommend(folder: str, data: list[str] | None = None, **arguments: Any) -> Outcome:
    where = _assignments("where", arguments.pop("where", []), "genre=drama,comedy")
    at_most = _assignments("at_most", arguments.pop("at_most", []), "genre=3")
    result = _load(folder, arguments).recommend(
        data or None,
        top_k=parse_value("top_k", arguments.pop("top_k", TOP_K), parsers.count(1, MOST_ITEMS)),
        where={name: values.split(",") for name, values in where.items()},
        exclude=",".join(arguments.pop("exclude", [])).split(","),
        at_most={name: parse_value("at_most", most, parsers.count(1)) for name, most in at_most.items()},
        **arguments,
    )
    return result, [f"Wrote {wording.plural(result['lists'], 'list')} to {result['out']}"]


def observe(folder: str, data: list[str] | None = None, **arguments: Any) -> Outcome:
    result = observe_in_place(folder, data or None, **arguments)
    if not data:
        tables = [f"{folder} now holds {listing(arguments['join'])}."] if "join" in arguments else []
        zone = [f"{folder} now has the time zone {arguments['timezone']}."] if "timezone" in arguments else []
        return result, tables + zone
    state = f"{result['keys']:,} keys in {megabytes(result['state_bytes'])}"
    return result, [
        *_unknown_keys(result),
        f"{folder} has observed {result['rows']:,} rows, and now holds {state}.",
    ]


def _report_line(arguments: dict[str, Any]) -> Lines:
    return [f"The report is in {arguments['report']}"] if "report" in arguments else []


def events(log: str, out: str) -> Outcome:
    result = write_events(log, out)
    trimmed = ["Older events have been trimmed from the log."] if result["trimmed"] else []
    return result, [f"Wrote {result['rows']:,} rows to {out}", *trimmed]


def swap(new: str, folder: str) -> Outcome:
    result = swap_folders(new, folder)
    back = f"lowcross swap {shlex.join([result['previous'], folder])}"
    return result, [f"{folder} now holds model {result['model']}. To go back: {back}"]


def evaluate(folder: str, require: str | None = None, **arguments: Any) -> Outcome:
    if require is not None:
        require = parse_value("require", require, parsers.Choice(*_PASSING))
        if "baseline" not in arguments:
            raise InputError("--require needs a --baseline to compare with.")
    result = _load(folder, arguments).evaluate(**arguments)
    if "coverage" in result:
        lines: Lines = [*lists.headline(result, "log", result["ranker"]), "", lists.figures_table(result), ""]
    else:
        lines = _evaluated(result, folder, arguments)
    if require:
        result["passed"] = result.get("verdict") in _PASSING[require]
        lines = [*lines, f"--require {require} is {'met' if result['passed'] else 'not met'}."]
    return result, [*lines, *_report_line(arguments)]


def _evaluated(result: dict[str, Any], folder: str, arguments: dict[str, Any]) -> Lines:
    parts = {"model": result}
    if "baseline" in result:
        parts = {folder: result, f"baseline {arguments['baseline']}": result["baseline"]}
    lines = [
        *comparisons.headline(result, "rows"),
        "",
        wording.labels_table(parts),
        "",
        *([comparisons.rules_table(result), ""] if result.get("rules") else []),
        wording.deciles_table(result),
        "",
    ]
    if "slices" in result:
        lines += [
            wording.slices_table(result),
            "",
            comparisons.rates_table(result),
            "",
            *comparisons.rates_verdict(result),
        ]
        if result["slices_left_out"]:
            lines.append(f"{result['slices_left_out']:,} smaller slices are not shown.")
        lines.append("")
    lines += _unknown_keys(result)
    if result["negative_rate"] != 1:
        lines.append(
            f"These rows keep {result['negative_rate']:g} of their non-clicks."
            " The figures are for the whole log."
        )
    return lines  # type: ignore[return-value]


def plan(**arguments: Any) -> Outcome:
    result = lowcross.plan(**arguments)
    cap = f"A vocabulary keeps at most {result['max_values']:,} values (--max-values)."
    advice = [*wording.live_advice(result), *wording.text_advice(result)]
    return result, [*plan_lines(result), cap, wording.memory(result), *advice]


def _explained(result: dict[str, Any]) -> Lines:
    lines: list[str | wording.Table] = []
    if fields := result["fields"][:12]:
        lines += [
            wording.Table(["column", " effect"], [[f["name"], f"{f['score']:.3f}"] for f in fields]),
            "",
        ]
    if result["crosses"]:
        lines += [wording.crosses_table(result, 8), ""]
    for cross in result["crosses"][:3]:
        if cross.get("raise"):
            lines += [wording.combinations_table(cross, result["numeric"]), ""]
    return [
        *lines,
        wording.crosses_verdict(result),
        *([wording.rank_advice(result["layers"])] if result["layers"] else []),
    ]


def explain(folder: str, data: list[str] | None = None, **arguments: Any) -> Outcome:
    result = _load(folder, arguments).explain(data or None, **arguments)
    return result, [*_explained(result), *_report_line(arguments)]


def compare(**arguments: Any) -> Outcome:
    result = lowcross.compare(**arguments)
    return result, [
        wording.comparison_table(result),
        "",
        wording.comparison_verdict(result),
        *_report_line(arguments),
    ]


def export(folder: str, out: str, blend: str | None = None) -> Outcome:
    result = lowcross.load(folder, blend=blend).export(out)
    inputs = wording.Table(
        ["input", "type"], [[name, kind] for name, kind in list(result["inputs"].items())[:60]]
    )
    checked = (
        f"On {result['checked_rows']} rows it differs from the library by"
        f" {result['largest_difference']:.0e} at most."
    )
    return result, [
        inputs,
        "",
        f"Wrote {' and '.join(result['files'])} ({megabytes(result['bytes'])}). {checked}",
    ]


def serve(
    folder: str, host: str = "127.0.0.1", port: str = "8000", device: str = "cpu", **arguments: Any
) -> Outcome:
    with needs_extra("serve"):
        from lowcross.serving.server import serve as run_server
    arguments["explore"] = parse_value("explore", arguments.get("explore", 0), parsers.number(0, 1))
    run_server(
        as_path(folder),
        host,
        parse_value("port", port, parsers.count(0, 65535)),
        backend_on(device),
        **arguments,
    )
    return {}, []


def demo(progress: Progress, out: str = "lowcross-demo") -> Outcome:
    from lowcross.cli.demo import run_demo

    result, lines = run_demo(as_path(out), progress)
    return result, ["", *_explained(result), "", *lines]
