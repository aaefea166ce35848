"""A trained model, as users hold it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowcross.analysis.explain import explain, sample_source
from lowcross.api.logs import as_table
from lowcross.api.results import Result
from lowcross.dataset.outcome_table import open_outcomes
from lowcross.dataset.shown import holds_lists, shown_rows
from lowcross.errors import InputError, needs_extra
from lowcross.features.label import TAKEN
from lowcross.files import AnyPath, as_path
from lowcross.live.memory import LiveMemory
from lowcross.model import folder
from lowcross.model.reasons import MOST_REASONS
from lowcross.model.scorer import Backend
from lowcross.model.trained import TrainedModel
from lowcross.model.zones import in_zone
from lowcross.network.cpu import CpuBackend
from lowcross.pipeline import events
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.wishes import Wishes
from lowcross.progress import Progress, showing
from lowcross.schema.config import parse_options, parse_value
from lowcross.schema.findings import announce
from lowcross.schema.parsers import count, items, text
from lowcross.schema.settings import TOP_K, Settings
from lowcross.scoring import predict
from lowcross.scoring.evaluate import evaluate
from lowcross.scoring.list_outputs import ListTable, evaluate_lists
from lowcross.scoring.passes import ScoringPass, prepare_source
from lowcross.scoring.recommend import require_catalogue
from lowcross.tables.chunk import Chunk
from lowcross.tables.derived import with_constant
from lowcross.tables.records import small_chunk
from lowcross.tables.source import Source
from lowcross.threads import limited


def check_output(out: AnyPath | None, *sources: Source) -> None:
    """Refuse an output that would replace an input, or a file of a model."""
    if out:
        folder.check_output(as_path(out))
        for source in sources:
            source.protect(as_path(out))


def _few_rows(data: Any, pipeline: Pipeline) -> Chunk | None:
    """A small table as one chunk, which is quicker to make than a source."""
    request = [
        name for name in pipeline.grouping if pipeline.encoder.comparison and name not in pipeline.columns
    ]
    alone = small_chunk(data, pipeline.columns, [*pipeline.joined, *request])
    return alone or small_chunk(data, [*pipeline.columns, *request], pipeline.joined)


class Model:
    """A network with its encoder. Get one from `lowcross.train` or `lowcross.load`.

    `data` is everywhere a path, a glob, a folder, a URL or a list of those; a pandas, Polars or Arrow table;
    a dict of columns; or a list of dicts, one for each row.
    """

    def __init__(
        self,
        trained: TrainedModel,
        live: LiveMemory | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
        saved_as: str | None = None,
    ) -> None:
        self._trained, self._live = trained, live
        self._threads, self._progress = threads, progress
        self._id = saved_as  # the id of its folder, if it has one

    @contextmanager
    def _working(self, small: bool = False) -> Iterator[Progress]:
        """Keep a block to the model's number of threads, and show its progress."""
        with limited(self._threads, small), showing(self._progress) as progress:
            yield progress

    def __repr__(self) -> str:
        settings, columns = self._trained.settings, len(self.columns)
        task = f"recommends {settings.item!r}" if settings.positives else f"predicts {settings.label!r}"
        return f"<lowcross.Model: {settings.model}, {task} from {columns} columns>"

    def _repr_html_(self) -> str | None:
        return self._report()._repr_html_()

    @property
    def columns(self) -> list[str]:
        """The raw columns that scoring needs. Those of the side tables are not among them."""
        return list(self._trained.pipeline.columns)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, with the choices that training made."""
        return asdict(self._trained.settings)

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
        records = self._trained.report.history
        curves = {
            name: [math.nan if record[key] is None else record[key] for record in records]
            for name, key in keys.items()
        }
        return Result(curves, title="Training", history=records)

    def _source(self, data: Any, encoding: str, skip_bad: bool = False, outcomes: Any = None) -> Source:
        """The data with a row for each item shown, and with the labels that any outcomes give."""
        model, labels = self._trained, self._trained.labels.columns
        source = Source(data, encoding, [*self.columns[:50], *labels], skip_bad=skip_bad)
        if model.settings.positives:
            if outcomes is not None:
                raise InputError("this model takes every row for a positive. Leave out --outcomes.")
            return with_constant(source, TAKEN, "1")
        source = source.without_labels(labels, model.pipeline.encoder.columns)
        settings = replace(
            Settings(**vars(model.settings)), item=model.item, encoding=encoding, skip_bad_rows=skip_bad
        )
        happened = None if outcomes is None else open_outcomes(outcomes, source, settings)
        return shown_rows([source], happened, settings, model.pipeline)[0]

    def predict(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False, outcomes: Any = None
    ) -> np.ndarray:
        """The probability of a click for each row, in order. If every label is a number, the first's value.

        Args:
            replay: Score a labelled log as it would have gone, with live features that learn from its
                earlier rows.
            outcomes: For a replay, the table of what happened, if the log has no labels.
        """
        return next(iter(self.outputs(data, encoding=encoding, replay=replay, outcomes=outcomes).values()))

    def outputs(
        self,
        data: Any,
        *,
        encoding: str = "utf-8",
        replay: bool = False,
        blend: Any = None,
        outcomes: Any = None,
    ) -> dict[str, np.ndarray]:
        """Every output: `probability`, with several labels `probability_LABEL` or `value_LABEL`, and `score`.

        Args:
            blend: The labels' weights in `score`, such as {"click": 1, "buy": 5}, in place of training's.
        """
        model = self._trained.blending(blend)
        chunk = None if replay else _few_rows(data, model.pipeline)
        if chunk and not holds_lists(chunk, model.item):
            with self._working(small=True) as progress:
                return predict.outputs(ScoringPass(model, [chunk], self._live), progress)
        with self._working() as progress:
            rows = prepare_source(
                model, self._live, self._source(data, encoding, outcomes=outcomes), replay, progress
            )
            return predict.outputs(ScoringPass(model, *rows), progress)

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
        outcomes: Any = None,
    ) -> dict[str, Any]:
        """Write the `keep` columns and the outputs to a text or Parquet file, in bounded memory.

        Args:
            reasons: Also write the columns or crosses that moved each row most, with their effects.
            label: Of several labels, the one that the reasons are for, or "score" for the blend.
        """
        reasons = parse_value("reasons", reasons, count(0, MOST_REASONS))
        with self._working() as progress:
            source = self._source(data, encoding, outcomes=outcomes)
            check_output(out, source)
            header = source.header.extended(self._trained.pipeline.joined)
            matches = (header.matching(pattern, " for --keep") for pattern in items(text)(keep))
            kept = list(dict.fromkeys(name for names in matches for name in names))
            rows = prepare_source(self._trained, self._live, source, replay, progress, kept)
            scoring = ScoringPass(self._trained, *rows, kept)
            return predict.write_outputs(scoring, as_path(out), kept, reasons, label, progress)

    def recommend(
        self,
        data: Any = None,
        *,
        top_k: int = TOP_K,
        where: Mapping[str, Any] | None = None,
        exclude: Any = None,
        at_most: Mapping[str, int] | None = None,
        repeats: bool | None = None,
        replay: bool = False,
        reasons: int = 0,
        out: AnyPath | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Any]:
        """The best items of the catalogue for each row, or for every known user.

        It returns columns: the user, `rank` from 1, the item and `score`.

        Args:
            where: Only the items that have one of these values in each column, as {"genre": ["drama"]}.
            exclude: Never these items.
            at_most: At most so many items with one value in a column, as {"genre": 3}.
            repeats: Whether items that the user took may return. By default, what the log shows people do.
            replay: Give each request of a log the list that it would have got, with the column of times.
            reasons: Also give the columns or crosses that moved each item most, with their effects.
            out: Write the columns to this file, in bounded memory, and return only their counts.
        """
        live, wishes = require_catalogue(self._live), Wishes.of(top_k, where, exclude, at_most, repeats)
        reasons = parse_value("reasons", reasons, count(0, MOST_REASONS))
        with self._working() as progress:
            sources = [] if data is None else [self._source(data, encoding)]
            check_output(out, *sources)
            table = ListTable(self._trained, live, sources[0] if sources else None, replay, reasons)
            return table.write(as_path(out), wishes, progress) if out else table.columns(wishes, progress)

    def contributions(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False, label: str | None = None
    ) -> dict[str, np.ndarray]:
        """How far each column moves each row's logit. With `base`, they add up to that logit.

        They are Shapley values, estimated against some validation rows that the model keeps.

        Args:
            label: Of several labels, the one to explain. By default it is the one that `predict` gives.
                With a blend, "score" explains that output itself, and not a logit.
        """
        with self._working() as progress:
            rows = prepare_source(self._trained, self._live, self._source(data, encoding), replay, progress)
            effects = predict.contributions(ScoringPass(self._trained, *rows), label, progress)
        return Result(effects, title="Why these rows got their scores", contributions=effects)

    def observe(
        self, data: Any, *, outcomes: Any = None, encoding: str = "utf-8", negative_rate: float | None = None
    ) -> dict[str, Any]:
        """Take in labelled rows without training. The live features move, and `save` keeps that.

        Args:
            negative_rate: The share of non-clicks that this data kept. By default its click rate tells.
        """
        if not self._live:
            raise InputError("this model has no live features. Train it with --user or --item.")
        rate = parse_options({"negative_rate": negative_rate}).get("negative_rate")
        with self._working() as progress:
            model, source = self._trained, self._source(data, encoding, outcomes=outcomes)
            return events.observe(model.pipeline, model.labels, self._live, source, progress, rate)

    def onnx_inputs(
        self, data: Any, *, encoding: str = "utf-8", replay: bool = False
    ) -> dict[str, np.ndarray]:
        """Raw rows as the inputs of the exported file, with side tables joined and live features computed."""
        with needs_extra("onnx"):
            from lowcross.export import file_inputs
        with self._working() as progress:
            rows = prepare_source(self._trained, self._live, self._source(data, encoding), replay, progress)
            scored = ScoringPass(self._trained, *rows).run(progress)
            return file_inputs(
                self._trained.pipeline.encoder, ((x.batch.chunk, x.encoded.values) for x in scored)
            )

    def evaluate(
        self,
        data: Any,
        *,
        outcomes: Any = None,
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
            outcomes: The table of what happened, if the rows have no labels.
            group: Also give the AUC within this column's groups, and resample by them for intervals.
            by: Also give the metrics and the labels' rates for each of this column's values.
            baseline: Another model, its folder, or a column of probabilities, to compare with row by row.
            weight: The column of row weights. By default, training's, if the data has it.
            negative_rate: The share of non-clicks that this data kept. By default its click rate tells
                whether that is all of them, or training's share.
            report: Write an HTML report to this file.
            label: Of several labels, the one that gets the headline, the slices and the baseline.
        """
        with self._working() as progress, as_table(data, self._trained, self._live) as table:
            source = self._source(table.data, encoding, skip_bad_rows, outcomes)
            check_output(report, source)
            if (
                isinstance(baseline, str | Path)
                and not source.has(str(baseline))
                and as_path(baseline).is_dir()
            ):
                baseline = load(baseline)
            if self._trained.settings.positives:
                if any([group, by, weight, label, negative_rate]) or not isinstance(baseline, Model | None):
                    raise InputError("to measure lists, `evaluate` takes only a model folder as --baseline.")
                other = (
                    (table.updated(baseline._trained), require_catalogue(baseline._live))
                    if baseline
                    else None
                )
                metrics = evaluate_lists(
                    table.updated(self._trained), require_catalogue(self._live), source, progress, other
                )
                announce(metrics["findings"])
                return self._result(metrics, metrics=metrics, data=source.name).written_to(report)
            metrics = evaluate(
                table.updated(self._trained),
                self._live,
                source,
                progress,
                group=group,
                by=by,
                baseline=(table.updated(baseline._trained), baseline._live)
                if isinstance(baseline, Model)
                else str(baseline or ""),
                weight=weight,
                label=label,
                negative_rate=parse_options({"negative_rate": negative_rate}).get("negative_rate"),
            )
        announce(metrics["findings"])
        return self._result(metrics, metrics=metrics, data=source.name).written_to(report)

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
        model, sample = self._trained, None
        index = model.labels.index(label)
        with self._working() as progress:
            if data is not None:
                source = self._source(data, encoding)
                check_output(report, source)
                sample = sample_source(model, self._live, source, progress)
            explanation = explain(model.pipeline, model.scorer, sample, progress, label=index)
        return self._result(explanation, explanation=explanation).written_to(report)

    def export(self, out: AnyPath) -> dict[str, Any]:
        """Write one ONNX file that scores raw values, after checking it against this model."""
        check_output(out)
        with needs_extra("onnx"):
            from lowcross.export import export
        with self._working():
            return export(self._trained.scorer, as_path(out))

    def save(self, out: AnyPath, *, overwrite: bool = False) -> None:
        """Write the model folder, all at once or not at all."""
        report = self._report()
        self._id = folder.save_model(
            self._trained, self._live, as_path(out), lambda name: report.page(model_id=name), overwrite
        )

    def _report(self) -> Result:
        return self._result(self._trained.report.as_dict(), explanation=self._trained.explanation)

    def _result(self, content: dict[str, Any], **parts: Any) -> Result:
        settings = self._trained.settings
        title = (
            f"Recommending {settings.item}"
            if settings.positives
            else f"Predicting {', '.join(self._trained.labels.columns)}"
        )
        return Result(
            content, title=title, training=self._trained.report.as_dict(), model_id=self._id, **parts
        )


def load(
    path: AnyPath,
    *,
    device: str = "cpu",
    threads: int | None = None,
    join: Any = None,
    encoding: str = "utf-8",
    blend: Any = None,
    timezone: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Open a model folder. Every file is checked first, and nothing in it can run code.

    Args:
        device: Where to score: cpu, cuda or cuda:1. Only a GPU needs PyTorch.
        threads: The CPU threads that the model uses. By default, what the container and the affinity allow.
        join: Side tables that replace the stored ones with the same keys. The folder does not change.
        encoding: The encoding of those tables, if they are text files.
        blend: The labels' weights in the output `score`, in place of training's.
        timezone: For a model that stored none, the zone of times that have none.
        progress: Is told how the model's calls are getting on. By default, a notebook shows a bar.
    """
    if not isinstance(path, str | Path) and not hasattr(path, "__fspath__"):
        raise InputError(f"expected the path of a model folder, not a {type(path).__name__}.")
    threads = parse_options({"threads": threads}).get("threads")
    with limited(threads):
        trained, live = in_zone(*folder.load_model(as_path(path), backend_on(device)), timezone)
        trained = trained.blending(blend).joining(join, encoding)
        return Model(trained, live, threads, progress, saved_as=folder.model_id(as_path(path)))


def backend_on(device: str) -> Backend:
    """What scores on the named device."""
    if device == "cpu":
        return CpuBackend()
    from lowcross.training.hardware import scoring_backend

    return scoring_backend(str(device))
