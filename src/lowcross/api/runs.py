"""The functions that read a labelled log. Their `options` are the settings of docs/options.md."""

import inspect
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar, Unpack

from lowcross.analysis.compare import check_models
from lowcross.analysis.compare import compare as compare_models
from lowcross.analysis.explain import explain, sample_store
from lowcross.api.model import Model, check_output, load
from lowcross.api.results import Result
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.fit import fit_encoder
from lowcross.dataset.item_columns import with_item_columns
from lowcross.dataset.prepare import Dataset
from lowcross.errors import InputError, needs_extra
from lowcross.files import AnyPath, as_path, drafts, located, write_text, writing
from lowcross.model import folder
from lowcross.model.provenance import Request
from lowcross.model.scorer import Scorer
from lowcross.network.cpu import CpuBackend
from lowcross.network.spec import CrossSpec
from lowcross.progress import current_progress, logger, showing_progress
from lowcross.schema import parsers
from lowcross.schema.config import chosen_options, inherit, parse_value, with_preset
from lowcross.schema.findings import announce
from lowcross.schema.keywords import Keywords
from lowcross.schema.settings import AUTO, ResolvedSettings, Settings
from lowcross.threads import limited
from lowcross.training import outlook, workspace
from lowcross.training.fused import suits_kernel
from lowcross.training.hardware import choose_device, joined_group
from lowcross.training.job import Job, Run
from lowcross.training.plan import make_plan
from lowcross.training.precompile import compiling_ahead

_REPORT_BUDGET = 50_000  # rows through the network for the crosses in training's report


Function = TypeVar("Function", bound=Callable[..., Any])


def _public(function: Function) -> Function:
    """Show a function's progress in a notebook, and spell its keywords out for completion there."""
    shown: Any = showing_progress()(function)
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    keywords = (
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in Keywords.__annotations__.items()
    )
    shown.__signature__ = signature.replace(parameters=[*own, *keywords, rest])
    return shown


def _log(
    data: Any, valid: Any, test: Any, settings: Settings, join: Any, earlier: Scorer | None = None
) -> ClickLog:
    settings = replace(settings, device=choose_device(settings.device))
    if earlier and join is not None and not earlier.tables:
        raise InputError("the --init model has no place for a side table. To use one, train afresh.")
    return ClickLog(
        data,
        valid,
        test,
        settings,
        current_progress(),
        join,
        *((earlier.tables, earlier.labels.items) if earlier else ()),
    )


@contextmanager
def _temporary_job(log: ClickLog, **arguments: Any) -> Iterator[Job]:
    """A job that keeps its files in a private, temporary folder."""
    with (
        writing(gettempdir()),
        drafts(Path(gettempdir()), 0o700) as scratch,
        closing(Job(log, scratch, **arguments)) as job,
    ):
        yield job


def _explanation(scorer: Scorer, dataset: Dataset) -> dict[str, Any]:
    return explain(scorer, sample_store(scorer, dataset.valid), current_progress(), _REPORT_BUDGET)


def _model(scorer: Scorer, explanation: dict[str, Any] | None, job: Job) -> Model:
    """The trained model as it is kept: for any CPU, with only the side tables' columns that it reads."""
    settings = scorer.settings
    encoder = scorer.encoder.for_scoring(settings.max_length)
    measuring = filter(None, [settings.group, settings.weight, settings.position, settings.time])
    used = scorer.with_keys([*scorer.needs, *scorer.labels.columns, *measuring])
    tables = [table.with_columns(used) for table in with_item_columns(job.log, encoder, bool(job.init))]
    scorer = replace(
        scorer,
        encoder=encoder,
        background=scorer.background and scorer.background.widened(scorer.encoder, encoder),
        backend=CpuBackend(),
        tables=[table for table in tables if table.columns],
    )
    return Model(scorer, explanation, scorer.settings.threads)


@_public
def train(
    data: Any,
    *,
    valid: Any = None,
    test: Any = None,
    out: AnyPath | None = None,
    config: AnyPath | None = None,
    init: Model | AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cache: AnyPath | None = None,
    **options: Unpack[Keywords],
) -> Model:
    """Train a model, as in `train("clicks.csv", label="click", rank=32)`.

    Args:
        data: Paths, globs, folders or a table. Without `valid` it is split 8:1:1.
        valid: The rows that decide when to stop.
        test: Rows that are only measured.
        out: Save the model in this folder, keep checkpoints beside it, and under `torchrun` train as a group.
        config: A TOML file of settings. `options` beat it, and it beats the preset.
        init: Go on from this model, or model folder, with its settings.
        resume: Go on from the last checkpoint of this same call, if there is one.
        overwrite: Replace a model that is in `out`.
        cache: Keep the encoded rows in this folder, and use them again while data and encoding are unchanged.
        options: The settings of docs/options.md, and `join`: side tables as paths, PATH:KEY, frames or
            (frame, key).
    """
    earlier = None if init is None else (init if isinstance(init, Model) else load(init))._scorer
    chosen = chosen_options(options, config)
    join = chosen.pop("join", None)
    settings = (
        inherit(_with_rank(earlier), earlier.provenance.given, chosen) if earlier else with_preset(chosen)
    )
    store = None if cache is None else as_path(cache)
    if out is None:
        if resume:
            raise InputError("resume needs `out`, beside which the checkpoints are kept.")
        with limited(settings.threads):
            log = _log(data, valid, test, settings, join, earlier)
            asked = workspace.request(log, earlier) if store else None
            with _temporary_job(log, request=asked, init=earlier, cache=store) as job:
                model = _finished(job)
        assert model is not None
        return model
    place = as_path(out)
    with limited(settings.threads), joined_group() as group, ExitStack() as held:
        group.lead(lambda: folder.check_destination(place, overwrite or resume))
        if earlier and folder.holds_model(place):
            group.lead(lambda: folder.check_destination(folder.previous_of(place), overwrite=True))
        group.lead(lambda: held.enter_context(workspace.claimed(place)))
        log, scratch = _log(data, valid, test, settings, join, earlier), workspace.scratch_folder(place)
        job = Job(log, scratch, group, workspace.request(log, earlier), earlier, store, resumable=True)
        done = group.lead(lambda: _begin(job, place, resume, overwrite))
        if group.any(bool(done))[0]:
            logger.info(f"The run in {place} is already finished.")
            return load(place, threads=settings.threads)
        with closing(job):
            model = _finished(job)
        group.lead(lambda: model.save(place, overwrite=overwrite) if model else None)
        return model or load(place, threads=settings.threads)


def _with_rank(model: Scorer) -> ResolvedSettings:
    """The model's settings, with the rank that `auto` gave it. Format 1 had another rule."""
    stack = model.spec.cross_stack()[1]
    known = model.settings.rank == AUTO and isinstance(stack, CrossSpec) and stack.rank
    return replace(model.settings, rank=known) if known else model.settings


def _begin(job: Job, place: Path, resume: bool, overwrite: bool) -> bool:
    """Make the scratch folder ready. True if there is nothing to do."""
    assert job.request is not None
    if resume and folder.holds_model(place):
        origin = load(place)._scorer.provenance
        # A run that replaced its own --init model finds itself in that place.
        former, asked = origin.request, job.request
        if former and former["init"] and job.init and job.init.provenance == origin:
            asked = asked | {"init": former["init"]}
        found = workspace.differences(former, asked) if former else ["it was saved from Python"]
        if not found:
            return True
        if not overwrite:
            workspace.refuse_other_run(place, found)
    workspace.begin(job.folder, job.request, resume, overwrite)
    return False


def _complete_report(job: Job, run: Run) -> dict[str, Any]:
    """Add what takes further passes over the log, and return the explanation."""
    assert run.scorer
    if job.init:
        outlook.add_previous(job, run.scorer.report)
    if job.log.clock:
        outlook.add_newest(job, run.scorer.report)
    return _explanation(run.scorer, run.dataset)


def _finished(job: Job) -> Model | None:
    """The leader's model."""
    with compiling_ahead(suits_kernel(job.log.settings), job.log.progress):
        run = job.run()
    explanation = job.group.lead(lambda: _complete_report(job, run))
    scorer = job.refit(run) if job.log.settings.refit else run.scorer
    return _model(scorer, explanation, job) if scorer else None


@_public
def plan(
    data: Any,
    *,
    valid: Any = None,
    test: Any = None,
    config: AnyPath | None = None,
    **options: Unpack[Keywords],
) -> dict[str, Any]:
    """What `train` would take each column for and why, and the width, rank, parameters and peak memory."""
    chosen = chosen_options(options, config)
    join, settings = chosen.pop("join", None), with_preset(chosen)
    with limited(settings.threads):
        log = _log(data, valid, test, settings, join)
        encoder, rows = fit_encoder(log)
        found = make_plan(log.settings, encoder, log.labels, rows)[1] | {"findings": announce(log.findings)}
    return Result(found, title=f"The plan for {log.settings.label}", plan=found)


@_public
def compare(
    data: Any,
    *,
    valid: Any = None,
    test: Any = None,
    models: str | Sequence[str] | None = None,
    seeds: int = 3,
    config: AnyPath | None = None,
    report: AnyPath | None = None,
    **options: Unpack[Keywords],
) -> dict[str, Any]:
    """Train several kinds of model on one split and tabulate them, best first.

    Args:
        models: By default every network, and LightGBM and CatBoost if they are installed.
        seeds: How often each is trained.
        report: Write an HTML report to this file.
    """
    names = check_models(models and parse_value("models", models, parsers.items(parsers.text)))
    seeds = parse_value("seeds", seeds, parsers.count(1, 100))
    if options.get("model"):
        raise InputError("`compare` takes --models, with a list such as lr,mlp,lowrank, and not --model.")
    chosen = chosen_options(options, config)
    join, settings = chosen.pop("join", None), _single_stage(chosen)
    with limited(settings.threads):
        log = _log(data, valid, test, settings, join)
        check_output(report, *log.sources.values())
        with _temporary_job(log) as job:
            found = compare_models(job, names, seeds)
    return Result(
        found, title=f"Models for {found['label']}", comparison=found, data=log.source.name
    ).written_to(report)


def _single_stage(chosen: dict[str, Any]) -> Settings:
    if chosen.get("refit"):
        raise InputError(
            "--refit belongs to `train`. Leave it out here, then train the chosen settings with it."
        )
    return with_preset(chosen)


@_public
def tune(
    data: Any,
    *,
    out: AnyPath,
    minutes: float,
    valid: Any = None,
    test: Any = None,
    config: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Unpack[Keywords],
) -> Model:
    """Search the settings that are not given, and keep the best model so far in `out`, with its config file.

    With `resume`, the search in `out` goes on for `minutes` more. The trials are in the model's `report`.
    """
    deadline = time.monotonic() + 60 * parse_value("minutes", minutes, parsers.number(0, strict="low"))
    with needs_extra("tune"):
        from lowcross.analysis.tune import tune as search
    place, chosen = as_path(out), chosen_options(options, config)
    join = chosen.pop("join", None)
    resuming = resume and (located(place) / folder.TRIALS).exists()
    folder.check_destination(place, overwrite or resuming)
    with limited(chosen.get("threads")), workspace.claimed(place) as scratch:
        log = _log(data, valid, test, _single_stage(chosen), join)
        asked, trials = workspace.request(log, None), []
        if resuming:
            trials = _earlier_trials(place, asked)
        workspace.begin(scratch, asked, resume, overwrite)

        def record(best: Scorer | None, dataset: Dataset) -> None:
            if best:
                _model(best, _explanation(best, dataset), job).save(place, overwrite=True)
            write_text(place / folder.TRIALS, json.dumps({"request": asked, "trials": trials}, indent=1))

        with closing(Job(log, scratch)) as job:
            search(job, chosen, deadline, trials, record)
    model = load(place, threads=chosen.get("threads"))
    model._scorer.report["trials"] = trials
    announce(model.report["findings"])
    return model


def _earlier_trials(place: Path, asked: Request) -> list[dict[str, Any]]:
    try:
        saved = json.loads((place / folder.TRIALS).read_bytes())
        found, trials = workspace.differences(saved["request"], asked), list(saved["trials"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{place / folder.TRIALS} is damaged. To start afresh, pass --overwrite without --resume."
        ) from None
    workspace.refuse_other_run(place, found)
    return trials
