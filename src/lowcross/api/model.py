"""A trained model, as users hold it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from lowcross.analysis.explain import explain, sample_source
from lowcross.api.results import Result
from lowcross.errors import InputError, listing, needs_extra
from lowcross.files import AnyPath, as_path, locked
from lowcross.model import folder
from lowcross.model.reasons import MOST_REASONS
from lowcross.model.scorer import Backend, Scorer
from lowcross.network.cpu import CpuBackend
from lowcross.pipeline.joins import replace_tables
from lowcross.progress import current_progress, logger, showing_progress
from lowcross.schema.config import parse_options, parse_value
from lowcross.schema.findings import announce
from lowcross.schema.parsers import count, items, text
from lowcross.scoring.evaluate import evaluate
from lowcross.scoring.inputs import Inputs
from lowcross.scoring.predict import (
    chunk_outputs,
    completed,
    source_contributions,
    source_outputs,
    write_outputs,
)
from lowcross.tables.records import small_chunk
from lowcross.tables.source import Source
from lowcross.threads import limited

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def _computing(
    method: Callable[Concatenate["Model", Arguments], Returned],
) -> Callable[Concatenate["Model", Arguments], Returned]:
    """Keep a method to the model's number of threads."""

    @wraps(method)
    def within_limit(self: "Model", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        with limited(self._threads), showing_progress():
            return method(self, *arguments, **keywords)

    return within_limit


def check_output(out: AnyPath | None, *sources: Source) -> None:
    """Refuse an output that would replace an input, or a file of a model."""
    if out:
        folder.check_output(as_path(out))
        for source in sources:
            source.protect(as_path(out))


class Model:
    """A network with its encoder. Get one from `lowcross.train` or `lowcross.load`.

    `data` is everywhere a path, a glob, a folder or a list of those; a pandas, Polars or Arrow table;
    a dict of columns; or a list of dicts, one for each row.
    """

    def __init__(
        self,
        scorer: Scorer,
        explanation: dict[str, Any] | None = None,
        threads: int | None = None,
        saved_as: str | None = None,
    ) -> None:
        self._scorer, self._explanation, self._threads = scorer, explanation, threads
        self._id = saved_as  # the id of its folder, if it has one

    def __repr__(self) -> str:
        settings, columns = self._scorer.settings, len(self.columns)
        return f"<lowcross.Model: {settings.model}, predicts {settings.label!r} from {columns} columns>"

    def _repr_html_(self) -> str | None:
        return self._report()._repr_html_()

    @property
    def columns(self) -> list[str]:
        """The raw columns that scoring needs. Those of the side tables are not among them."""
        return list(self._scorer.columns)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, with the choices that training made."""
        return asdict(self._scorer.settings)

    @property
    def report(self) -> dict[str, Any]:
        """What `lowcross train --json` prints: metrics, history, columns, findings and speed."""
        return self._report()

    @property
    def history(self) -> dict[str, list[float]]:
        """The curves of training, with an item for each validation. A figure that it lacks is NaN."""
        keys = {
            "epoch": "epoch",
            "train_loss": "train_logloss",
            "valid_logloss": "logloss",
            "valid_auc": "auc",
        }
        records = self._scorer.report["history"]
        curves = {
            name: [math.nan if own[key] is None else own[key] for own in records]
            for name, key in keys.items()
        }
        return Result(curves, title="Training", history=records)

    def _source(self, data: Any, encoding: str, skip_bad: bool = False) -> Source:
        labels = self._scorer.labels.columns
        source = Source(data, encoding, [*self.columns[:50], *labels], skip_bad=skip_bad)
        return source.without_labels(labels, self._scorer.encoder.columns)

    def predict(self, data: Any, *, encoding: str = "utf-8", replay: bool = False) -> np.ndarray:
        """The probability of a click for each row, in order. If every label is a number, the first's value.

        Args:
            replay: Score a labelled log as it would have gone, with live features that learn from its
                earlier rows.
        """
        return next(iter(self.outputs(data, encoding=encoding, replay=replay).values()))

    @_computing
    def outputs(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False, blend: Any = None
    ) -> dict[str, np.ndarray]:
        """Every output: `probability`, with several labels `probability_LABEL` or `value_LABEL`, and `score`.

        Args:
            blend: The labels' weights in `score`, such as {"click": 1, "buy": 5}, in place of training's.
        """
        scorer = self._scorer.blending(blend)
        if not replay and (chunk := small_chunk(data, scorer.columns, scorer.joined)):
            return chunk_outputs(scorer, chunk)
        return source_outputs(scorer, self._source(data, encoding), replay, current_progress())

    @_computing
    def predict_to(
        self,
        data: Any,
        out: AnyPath,
        *,
        keep: str | Sequence[str] = (),
        encoding: str = "utf-8",
        replay: bool = False,
        reasons: int = 0,
        label: str | None = None,
    ) -> dict[str, Any]:
        """Write the `keep` columns and the outputs to a text or Parquet file, in bounded memory.

        Args:
            reasons: Also write the columns or crosses that moved each row most, with their effects.
            label: Of several labels, the one that the reasons are for, or "score" for the blend.
        """
        reasons = parse_value("reasons", reasons, count(0, MOST_REASONS))
        source, kept = self._source(data, encoding), items(text)(keep)
        check_output(out, source)
        return write_outputs(
            self._scorer, source, as_path(out), kept, replay, current_progress(), reasons, label
        )

    @_computing
    def contributions(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False, label: str | None = None
    ) -> dict[str, np.ndarray]:
        """How far each column moves each row's logit. With `base`, they add up to that logit.

        They are Shapley values, estimated against some validation rows that the model keeps.

        Args:
            label: Of several labels, the one to explain. By default it is the one that `predict` gives.
                With a blend, "score" explains that output itself, and not a logit.
        """
        found = source_contributions(
            self._scorer, self._source(data, encoding), label, replay, current_progress()
        )
        return Result(found, title="Why these rows got their scores", contributions=found)

    @_computing
    def observe(self, data: Any, *, encoding: str = "utf-8", negative_rate: float = 1.0) -> dict[str, Any]:
        """Take in labelled rows without training. The live features move, and `save` keeps that.

        Args:
            negative_rate: The share of non-clicks that this data kept.
        """
        scorer, inputs = self._scorer, Inputs(self._scorer)
        if not scorer.live:
            raise InputError(
                "this model has no live features. Train it with --time, and with --user or --item."
            )
        rows = scorer.live.observe(
            inputs.joined(self._source(data, encoding)),
            scorer.labels,
            parse_options({"negative_rate": negative_rate})["negative_rate"],
            current_progress(),
        )
        state = {"rows": rows, "keys": len(scorer.live.state), "state_bytes": scorer.live.state.nbytes}
        return state | {"findings": announce(inputs.findings())} | inputs.summary()

    @_computing
    def onnx_inputs(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False
    ) -> dict[str, np.ndarray]:
        """Raw rows as the inputs of the exported file, with side tables joined and live features computed."""
        with needs_extra("onnx"):
            from lowcross.export import file_inputs
        source = completed(Inputs(self._scorer), self._source(data, encoding), replay, current_progress())
        return file_inputs(self._scorer.encoder, source.chunks(self._scorer.encoder.inputs))

    @_computing
    def evaluate(
        self,
        data: Any,
        *,
        group: str | None = None,
        by: str | None = None,
        baseline: "Model | AnyPath | None" = None,
        weight: str | None = None,
        negative_rate: float | None = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        report: AnyPath | None = None,
        label: str | None = None,
    ) -> dict[str, Any]:
        """Measure the model on labelled rows.

        Args:
            group: Also give the AUC within this column's groups, and resample by them for intervals.
            by: Also give the metrics of each of this column's values.
            baseline: Another model, its folder, or a column of probabilities, to compare with row by row.
            weight: The column of row weights. By default, training's, if the data has it.
            negative_rate: The share of non-clicks that this data kept. By default, training's.
            report: Write an HTML report to this file.
            label: Of several labels, the one that gets the headline, the slices and the baseline.
        """
        source = self._source(data, encoding, skip_bad_rows)
        check_output(report, source)
        if isinstance(baseline, str | Path) and not source.has(str(baseline)) and as_path(baseline).is_dir():
            baseline = load(baseline)
        found = evaluate(
            self._scorer,
            source,
            current_progress(),
            group=group,
            by=by,
            baseline=baseline._scorer if isinstance(baseline, Model) else baseline and str(baseline),  # type: ignore[arg-type]
            weight=weight,
            label=label,
            negative_rate=parse_options({"negative_rate": negative_rate}).get("negative_rate"),
        )
        announce(found["findings"])
        return self._result(found, metrics=found, data=source.name).written_to(report)

    @_computing
    def explain(
        self,
        data: Any = None,
        *,
        encoding: str = "utf-8",
        report: AnyPath | None = None,
        label: str | None = None,
    ) -> dict[str, Any]:
        """Rank the columns and their crosses by their effect on these rows or, without data, by weight."""
        check_output(report)
        sample, progress, index = None, current_progress(), self._scorer.labels.index(label)
        if data is not None:
            source = self._source(data, encoding)
            check_output(report, source)
            sample = sample_source(self._scorer, source, progress)
        found = explain(self._scorer, sample, progress, label=index)
        return self._result(found, explanation=found).written_to(report)

    @_computing
    def export(self, out: AnyPath) -> dict[str, Any]:
        """Write one ONNX file that scores raw values, after checking it against this model."""
        check_output(out)
        with needs_extra("onnx"):
            from lowcross.export import export
        return export(self._scorer, as_path(out))

    def save(self, out: AnyPath, *, overwrite: bool = False) -> None:
        """Write the model folder, all at once or not at all."""
        report = self._report()
        self._id = folder.save_model(
            self._scorer, as_path(out), lambda name: report.page(model_id=name), overwrite
        )

    def _report(self) -> Result:
        return self._result(self._scorer.report, explanation=self._explanation)

    def _result(self, content: dict[str, Any], **parts: Any) -> Result:
        title = f"Predicting {', '.join(self._scorer.labels.columns)}"
        return Result(content, title=title, training=self._scorer.report, model_id=self._id, **parts)


def load(
    path: AnyPath,
    *,
    device: str = "cpu",
    threads: int | None = None,
    join: Any = None,
    encoding: str = "utf-8",
    blend: Any = None,
) -> Model:
    """Open a model folder. Every file is checked first, and nothing in it can run code.

    Args:
        device: Where to score: cpu, cuda or cuda:1. Only a GPU needs PyTorch.
        threads: The CPU threads that the model uses. By default, what the container and the affinity allow.
        join: Side tables that replace the stored ones with the same keys. The folder does not change.
        encoding: The encoding of those tables, if they are text files.
        blend: The labels' weights in the output `score`, in place of training's.
    """
    if not isinstance(path, str | Path) and not hasattr(path, "__fspath__"):
        raise InputError(f"expected the path of a model folder, not a {type(path).__name__}.")
    threads = parse_options({"threads": threads}).get("threads")
    with limited(threads):
        scorer = folder.load_model(as_path(path), backend_on(device)).blending(blend)
        scorer = replace(scorer, tables=replace_tables(scorer.tables, join, encoding))
        return Model(scorer, threads=threads, saved_as=folder.model_id(as_path(path)))


def observe_in_place(
    path: AnyPath, data: Any, *, join: Any = None, encoding: str = "utf-8", **options: Any
) -> dict[str, Any]:
    """Let the model in a folder observe some rows, and replace the folder in one move."""
    place = as_path(path).resolve()
    identity, lock = folder.model_id(place), place.with_name(f".{place.name}.observing")
    lock.mkdir(exist_ok=True)
    try:
        with locked(lock):
            model = load(place, join=join, encoding=encoding)
            result, report = model.observe(data, encoding=encoding, **options), place / folder.REPORT
            if join and any(own["unknown"] > 0.95 * own["rows"] for own in result["joins"]):
                raise InputError(
                    f"a side table has hardly any of these rows' keys, so {path} is left as it is."
                )
            if folder.model_id(place) != identity:
                raise InputError(
                    f"{path} was replaced meanwhile, and is left as it is. Run the command again."
                )
            page = report.read_text(encoding="utf-8") if report.exists() else model._report().page()
            folder.save_model(model._scorer, place, lambda name: page.replace(identity, name), overwrite=True)
    except TimeoutError:
        raise InputError(f"another command is adding rows to {path}. Wait for it.") from None
    return result


def swap(new: AnyPath, path: AnyPath) -> dict[str, Any]:
    """Put a copy of one model folder in the place of another, which is kept beside it."""
    place = as_path(path)
    after, before = load(new)._scorer, None
    with suppress(InputError):  # A damaged model is a good reason to go back.
        before = load(place)._scorer
    if before and (lacking := [name for name in after.columns if name not in before.columns]):
        logger.warning(f"the new model needs {listing(lacking)}, which requests for the old one may lack.")
    if before and before.live and not after.live:
        logger.warning("the new model has no live features, so its server will refuse events.")
    folder.swap_in(as_path(new), place)
    return {"model": folder.model_id(place), "previous": str(folder.previous_of(place))}


def backend_on(device: str) -> Backend:
    """What scores on the named device."""
    if device == "cpu":
        return CpuBackend()
    from lowcross.training.hardware import scoring_backend

    return scoring_backend(str(device))
