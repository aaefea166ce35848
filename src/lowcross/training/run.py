"""A training run, from a log to a finished model."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from lowcross.analysis.explain import explain, sample_store
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.item_columns import with_item_columns
from lowcross.dataset.live_flags import live_flags
from lowcross.dataset.positives import CandidateLog
from lowcross.dataset.prepare import Dataset
from lowcross.dataset.shown import listed_item
from lowcross.dataset.split import TRAIN
from lowcross.errors import InputError
from lowcross.features.position import REFERENCE
from lowcross.live.memory import LiveMemory
from lowcross.model.provenance import Provenance, identity
from lowcross.model.report import Metrics, Plan, Report
from lowcross.model.scorer import Scorer
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.retrieval import Retrieval
from lowcross.schema.findings import Finding, announce, finding
from lowcross.schema.settings import Settings
from lowcross.scoring.evaluate import evaluate
from lowcross.training import checkpoint, health
from lowcross.training.defaults import SHARP, worth_sharpening
from lowcross.training.history import selection_score
from lowcross.training.job import MEASURED, REFIT, Job
from lowcross.training.lists import with_measured_lists
from lowcross.training.loop import Trainer
from lowcross.training.plan import make_plan
from lowcross.training.too_good import check_too_good
from lowcross.training.validation import evaluate_store

SHARP_RUN = "sharp"  # its folder
# At most so many rows, with so many inputs in all, go through the network for the HTML report's crosses.
_REPORT_ROWS, _REPORT_INPUTS = 50_000, 30_000_000


class Measured(NamedTuple):
    """The best network of a run that validated, and what is known of it."""

    scorer: Scorer
    report: Report
    explanation: dict[str, Any]
    retrieval: Retrieval


def train_model(job: Job) -> tuple[TrainedModel, LiveMemory | None] | None:
    """Every process of the job's group calls this. The leader gets the model and its live state."""
    dataset = job.prepare()
    settings, plan = make_plan(
        job.settings, dataset.encoder, dataset.labels, len(dataset.train), job.earlier_rows(dataset.labels)
    )
    job.memory |= plan.memory
    job.progress.planned(asdict(plan))
    job.group.lead(lambda: announce(dataset.findings))

    if not checkpoint.saved_settings(job.folder / MEASURED):
        settings = replace(settings, **job.probe(dataset, settings))
    trainer = job.trainer(dataset, settings, MEASURED)
    job.train(trainer)
    trainer = sharpened(job, trainer, job.settings)
    measured = job.group.lead(lambda: measure(job, trainer, plan))
    if measured:
        announce(measured.report.findings[len(dataset.findings) :])

    if settings.refit:
        dataset, measured = _refit(job, trainer, measured)
    return (finished_model(job, dataset, measured), dataset.live) if measured else None


def sharpened(job: Job, first: Trainer, given: Settings) -> Trainer:
    """On a small table with almost no noise, train again with little regularisation and keep the better."""
    best = first.history.best
    if job.init or not best or not worth_sharpening(given, len(first.dataset.train), best["auc"]):
        return first
    with job.progress.within("second try"):
        second = job.trainer(first.dataset, replace(first.settings, **SHARP), SHARP_RUN)
        job.train(second)
    rival = second.history.best
    better = rival and selection_score(rival, first.settings) > selection_score(best, first.settings)
    return second if better else first


def measure(job: Job, trainer: Trainer, plan: Plan) -> Measured:
    """Take the trainer's best network, measure it and check its health."""
    dataset, history, log = trainer.dataset, trainer.history, job.log
    with job.phase("measuring"):
        findings = [*dataset.findings, *health.check_steps(trainer)]
        scorer, previous = trainer.finish(), None
        valid: Metrics | None = {}
        test: Metrics | None = None
        if not log.settings.positives:  # Figures over sampled candidates would say nothing.
            valid, test = (
                evaluate_store(dataset.pipeline, scorer, store, job.progress)
                for store in (dataset.valid, dataset.test)
            )
        if valid is None or history.best is None:
            raise InputError(
                f"no validation row has a {dataset.labels.columns[0]!r}. Check --split and --valid."
            )
        if valid:
            previous = _measure_earlier_model(job, dataset)
            findings += health.check_learning(scorer, dataset, history, valid, previous)
            findings += check_too_good(dataset, valid["auc"])
    report = Report(
        plan,
        valid,
        test,
        findings + _surprises(previous, dataset.labels.columns[0]),
        history.rows_per_second,
        dict(job.seconds),
        job.group.size,
        job.group.bytes_sent // max(job.group.exchanges, 1),
        history.best,
        history.records,
        data=log.description(),
        split={"time": scorer.settings.time or None, "request": ",".join(log.pipeline.request) or None},
        position=_position_curve(scorer),
        live_flags=None if job.init else live_flags(log),
        previous=previous,
    )
    sample, budget = sample_store(scorer, dataset.valid), min(_REPORT_ROWS, _REPORT_INPUTS // plan.width)
    explanation = explain(dataset.pipeline, scorer, sample, job.progress, budget)
    if not isinstance(log, CandidateLog):
        return Measured(scorer, report, explanation, _retrieval(log, dataset.live))
    measured = Measured(scorer, report, explanation, log.pipeline.retrieval)
    with job.phase("measuring"):
        model = with_measured_lists(finished_model(job, dataset, measured), log, job.init)
    report = replace(model.report, seconds=dict(job.seconds))
    return Measured(scorer, report, explanation, model.pipeline.retrieval)


def _retrieval(log: ClickLog, live: LiveMemory | None) -> Retrieval:
    """How a model that learned from a labelled log recommends."""
    if not (live and live.spec.recommends):
        return Retrieval()
    names = [str(live.spec.user), str(live.spec.item)]
    return Retrieval.of(
        live.state.catalogue.events(), next(log.pipeline.read(log.sources[TRAIN], names)).chunk, names
    )


def _refit(job: Job, first: Trainer, measured: Measured | None) -> tuple[Dataset, Measured | None]:
    """Train again on every row, for as many epochs as were best. The metrics stay those measured."""
    best, dataset = first.history.best, job.prepare(REFIT)
    assert best is not None
    # No rows are held out now, so what they told is taken from the first run.
    new_shares = {item.name: item.new_share for item in first.dataset.encoder.fields}
    for item in dataset.encoder.fields:
        item.new_share = new_shares.get(item.name, 0.0)
    dataset = replace(dataset, seen=replace(dataset.seen, chance=first.dataset.seen.chance))
    settings, plan = make_plan(
        Settings(**asdict(first.settings)), dataset.encoder, dataset.labels, len(dataset.train)
    )
    trainer = job.trainer(dataset, settings, REFIT, best["epoch"])
    job.train(trainer)
    if measured is None:
        return dataset, None
    scorer = trainer.finish(best)
    report = replace(
        measured.report, plan=plan, refitted=True, seconds=dict(job.seconds), position=_position_curve(scorer)
    )
    return dataset, measured._replace(scorer=scorer, report=report)


def finished_model(
    job: Job, dataset: Dataset, measured: Measured, tuned: dict[str, Any] | None = None
) -> TrainedModel:
    """The model as it is kept: for any CPU, and with only the side tables' columns that it reads.

    `tuned` holds settings that count as given, although the user did not give them.
    """
    scorer, init = measured.scorer, job.init
    settings, encoder = scorer.settings, scorer.encoder.for_scoring(scorer.settings.max_length)
    pipeline = replace(
        dataset.pipeline, tables=with_item_columns(job.log, encoder, bool(init)), encoder=encoder
    )
    measuring = filter(None, [settings.group, settings.weight, settings.position, settings.time or None])
    used = pipeline.sources_of([*encoder.inputs, *scorer.labels.columns, *measuring])
    if pipeline.live and pipeline.live.recommends:  # A list may be filtered by any of the items' columns.
        used += [name for table in pipeline.tables if table.key == settings.item for name in table.columns]
    tables = (table.with_columns(used) for table in pipeline.tables)
    provenance = Provenance(
        job.invocation,
        job.files.settings.as_json() | (tuned or {}),
        parent=identity(init.report.history) if init else None,
        outcomes=job.files.outcome_paths,
        listed_item=listed_item(job.files.sources[TRAIN]) or (init.provenance.listed_item if init else None),
        joins=job.files.join_paths or (init.provenance.joins if init else []),
        rows=len(dataset.train) + job.earlier_rows(dataset.labels),
    )
    return TrainedModel(
        replace(
            pipeline, tables=tuple(table for table in tables if table.columns), retrieval=measured.retrieval
        ),
        Scorer(settings, scorer.labels, encoder, scorer.weights),
        dataset.background().widened(scorer.encoder, encoder),
        dataset.seen,
        measured.report,
        provenance,
        measured.explanation,
    )


def _measure_earlier_model(job: Job, dataset: Dataset) -> Metrics | None:
    """The metrics of the --init model on the new rows, if it can be measured on them."""
    if job.init and job.earlier_rows(dataset.labels):
        with suppress(InputError):  # The rows may be as old as its own.
            model = replace(job.init, pipeline=replace(job.init.pipeline, tables=job.files.tables))
            # The log's spool holds only a sample of the non-clicks, if the model's own log did.
            source = (job.files if model.settings.negative_rate < 1 else job.log).sources[TRAIN]
            return evaluate(model, job.init_live, source, job.progress, group=job.settings.group)
    return None


def _surprises(previous: Metrics | None, first_label: str) -> list[Finding]:
    """Labels that are far more or less frequent in the new rows than the --init model expected."""
    findings = []
    for name, metrics in previous.get("labels", {first_label: previous}).items() if previous else ():
        ratio = metrics.get("with_position", metrics).get("calibration")
        if ratio and not 1 / 3 < ratio < 3 and metrics["rows"] * metrics.get("click_rate", 0.1) >= 30:
            evidence = (
                f"{name!r} is {1 / ratio:.3g} times as high in these rows as the --init model expected."
            )
            findings.append(finding("drift", evidence, "Check its unit and how it is logged.", name))
    return findings


def _position_curve(scorer: Scorer) -> dict[str, Any] | None:
    """Each position's factor on the first label's odds. Scores are for the first position."""
    if not (positions := scorer.labels.positions):
        return None
    factors = np.exp(scorer.position_terms(np.arange(REFERENCE, len(positions)))[:, 0]).tolist()
    curve = [{"position": value, "odds": odds} for value, odds in zip(positions.values, factors, strict=True)]
    return {"column": positions.column, "reference": positions.values[0], "curve": curve}
