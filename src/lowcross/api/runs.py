"""The functions that read a labelled log. Their `options` are the settings of docs/options.md."""

import inspect
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar, Unpack

from lowcross import migrations
from lowcross.api.logs import as_table
from lowcross.api.model import Model, check_output, load
from lowcross.api.results import Result
from lowcross.dataset.click_log import read_log
from lowcross.dataset.fit import fit_pipeline
from lowcross.dataset.live_flags import live_flags
from lowcross.dataset.log_files import LogFiles, open_log
from lowcross.dataset.positives import read_positives
from lowcross.errors import InputError, needs_extra
from lowcross.eventlog.upserts import applied
from lowcross.experiments.compare import check_models
from lowcross.experiments.compare import compare as compare_models
from lowcross.files import AnyPath, as_path, drafts, located, write_text, writing
from lowcross.live.memory import LiveMemory
from lowcross.model import folder
from lowcross.model.provenance import Invocation
from lowcross.model.trained import TrainedModel
from lowcross.model.zones import in_zone
from lowcross.network.cpu import CpuBackend
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import Progress, logger, showing
from lowcross.schema import parsers
from lowcross.schema.config import chosen_options, inherit, parse_value, take_tables, with_preset
from lowcross.schema.findings import announce
from lowcross.schema.keywords import Keywords
from lowcross.schema.settings import Settings
from lowcross.threads import limited
from lowcross.training import workspace
from lowcross.training.fused import suits_kernel
from lowcross.training.group import ProcessGroup
from lowcross.training.hardware import choose_device, joined_group
from lowcross.training.job import Job
from lowcross.training.loop import check_engine
from lowcross.training.plan import make_plan
from lowcross.training.precompile import compiling_ahead
from lowcross.training.run import train_model

Function = TypeVar("Function", bound=Callable[..., Any])


def _public(function: Function) -> Function:
    """Spell a function's keywords out, so that a notebook can complete them."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    keywords = (
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in Keywords.__annotations__.items()
    )
    function.__signature__ = signature.replace(parameters=[*named, *keywords, rest])  # type: ignore[attr-defined]
    return function


def _open(
    data: Any,
    valid: Any,
    test: Any,
    settings: Settings,
    tables: dict[str, Any],
    earlier: TrainedModel | None = None,
) -> LogFiles:
    if earlier and "join" in tables and not earlier.pipeline.tables:
        raise InputError("the --init model has no place for a side table. To use one, train afresh.")
    if earlier and earlier.settings.positives != settings.positives:
        raise InputError("the --init model learned from positives alone. Leave out --label, or train afresh.")
    settings = replace(settings, device=choose_device(settings.device))
    check_engine(settings)
    return open_log(data, valid, test, settings, stored=earlier.pipeline.tables if earlier else (), **tables)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """A private folder for the files of a job that has no `out`."""
    with writing(gettempdir()), drafts(Path(gettempdir()), 0o700) as scratch:
        yield scratch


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
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Model:
    """Train a model, as in `train("clicks.csv", label="click", rank=32)`.

    Args:
        data: Paths, globs, folders, a table or an event log. Without `valid` it is split 8:1:1.
        valid: The rows that decide when to stop.
        test: Rows that are only measured.
        out: Save the model in this folder, keep checkpoints beside it, and under `torchrun` train as a group.
        config: A TOML file of settings. `options` beat it, and it beats the preset.
        init: Go on from this model, or model folder, with its settings.
        resume: Go on from the last checkpoint of this same call, if there is one.
        overwrite: Replace a model that is in `out`.
        cache: Keep the encoded rows in this folder, and use them again while data and encoding are unchanged.
        progress: Is told how the run is getting on. By default, a notebook shows a bar.
        options: The settings of docs/options.md; `join`, the side tables as paths, PATH:KEY, frames or
            (frame, key); and `outcomes`, a table of what happened to the rows that were shown.
    """
    if init is not None and not isinstance(init, Model):
        init = load(init)
    earlier, live = (init._trained, init._live) if init else (None, None)
    chosen = chosen_options(options, config)
    tables = take_tables(chosen)
    if earlier:
        earlier, live = in_zone(earlier, live, chosen.get("timezone"))
    settings = inherit(earlier.settings, earlier.provenance.given, chosen) if earlier else with_preset(chosen)
    place = None if out is None else as_path(out)
    if resume and not place:
        raise InputError("resume needs `out`, beside which the checkpoints are kept.")
    with limited(settings.threads), showing(progress) as shown, ExitStack() as held:
        if place:
            group, scratch = held.enter_context(joined_group()), workspace.scratch_folder(place)
            group.lead(lambda: _check_destination(place, overwrite or resume, warm=bool(earlier)))
            group.lead(lambda: held.enter_context(workspace.claimed(place)))
        else:
            group, scratch = ProcessGroup(), held.enter_context(_temporary_folder())
        table = held.enter_context(as_table(data, earlier, live, _named_columns(settings)))
        if table.positions:  # A log's rows come only once, so all are learned.
            settings = replace(settings, refit=chosen.get("refit", True))
        files = _open(table.data, valid, test, settings, tables, earlier)
        files = replace(files, tables=applied(Pipeline(tables=files.tables), table.upserts).tables)
        asked = workspace.invocation_of(files, earlier, live) if (place and group.leader) or cache else None
        job = Job(
            files, scratch, shown, group, asked, earlier, live, as_path(cache) if cache else None, bool(place)
        )
        if place and group.any(bool(group.lead(lambda: _is_finished(job, place, resume, overwrite))))[0]:
            logger.info(f"The run in {place} is already finished.")
            return load(place, threads=settings.threads, progress=progress)
        with compiling_ahead(suits_kernel(files.settings), shown) as job.compiler, closing(job):
            trained = train_model(job)
        logs = {**(earlier.provenance.logs if earlier else {}), **table.positions}
        model = trained and Model(
            trained[0].with_logs(logs), trained[1], trained[0].settings.threads, progress
        )
        if place:
            group.lead(lambda: model.save(place, overwrite=overwrite) if model else None)
        return model or load(as_path(out or ""), threads=settings.threads)


def _named_columns(settings: Settings) -> list[str]:
    """Those that a job needs of the columns which a server notes."""
    return [
        *filter(None, [settings.position, settings.request, settings.group, settings.time or None]),
        *settings.features,
    ]


def _check_destination(place: Path, overwrite: bool, warm: bool) -> None:
    folder.check_destination(place, overwrite)
    if warm and folder.holds_model(place):
        folder.check_destination(folder.previous_of(place), overwrite=True)


def _is_finished(job: Job, place: Path, resume: bool, overwrite: bool) -> bool:
    """Whether the run to be resumed has nothing left to do. If it has, its scratch folder is made ready."""
    assert job.invocation is not None
    if resume and folder.holds_model(place):
        origin = load(place)._trained.provenance
        # A run that replaced its own --init model finds itself in that place.
        former, asked = origin.invocation, job.invocation
        if former and former["init"] and job.init and job.init.provenance == origin:
            asked = asked | {"init": former["init"]}
        changes = workspace.differences(former, asked) if former else ["it was saved from Python"]
        if not changes:
            return True
        if not overwrite:
            workspace.refuse_other_run(place, changes)
    workspace.begin(job.folder, job.invocation, resume, overwrite)
    return False


@_public
def plan(
    data: Any,
    *,
    valid: Any = None,
    test: Any = None,
    config: AnyPath | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> dict[str, Any]:
    """What `train` would take each column for and why, and the width, rank, parameters and peak memory."""
    chosen = chosen_options(options, config)
    tables, settings = take_tables(chosen), with_preset(chosen)
    with (
        limited(settings.threads),
        showing(progress) as shown,
        as_table(data, named=_named_columns(settings)) as table,
    ):
        log = (read_positives if settings.positives else read_log)(
            _open(table.data, valid, test, settings, tables), shown
        )
        fitted = fit_pipeline(log)
        resolved, planned = make_plan(log.settings, fitted.pipeline.encoder, fitted.labels, log.training_rows)
    result = asdict(planned) | {"settings": asdict(resolved), "findings": announce(fitted.findings)}
    if flags := live_flags(log):
        result["live_flags"] = flags
    return Result(result, title=f"The plan for {log.settings.label or log.settings.item}", plan=result)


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
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> dict[str, Any]:
    """Train several kinds of model on one split and tabulate them, best first.

    Args:
        models: By default every network, LightGBM and CatBoost, as far as their libraries are installed.
        seeds: How often each is trained.
        report: Write an HTML report to this file.
    """
    named = models and parse_value("models", models, parsers.items(parsers.text))
    seeds = parse_value("seeds", seeds, parsers.count(1, 100))
    if options.get("model"):
        raise InputError("`compare` takes --models, with a list such as lr,mlp,lowrank, and not --model.")
    chosen = chosen_options(options, config)
    tables, settings = take_tables(chosen), _single_stage(chosen)
    with limited(settings.threads), showing(progress) as shown, _temporary_folder() as scratch:
        files = _open(data, valid, test, settings, tables)
        names = check_models(named, files.settings)
        check_output(report, *files.sources.values())
        with closing(Job(files, scratch, shown)) as job:
            result = compare_models(job, names, seeds)
    return Result(
        result, title=f"Models for {result['label']}", comparison=result, data=job.log.name
    ).written_to(report)


def _single_stage(chosen: dict[str, Any]) -> Settings:
    if chosen.get("refit"):
        raise InputError(
            "--refit belongs to `train`. Leave it out here, then train the chosen settings with it."
        )
    if (settings := with_preset(chosen)).positives:
        raise InputError("`compare` and `tune` need a --label. For a log of positives alone, use `train`.")
    return settings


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
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Model:
    """Search the settings that are not given, and keep the best model so far in `out`, with its config file.

    With `resume`, the search in `out` goes on for `minutes` more. The trials are in the model's `report`.
    """
    deadline = time.monotonic() + 60 * parse_value("minutes", minutes, parsers.number(0, strict="low"))
    with needs_extra("tune"):
        from lowcross.experiments.tune import tune as search
    place, chosen = as_path(out), chosen_options(options, config)
    tables = take_tables(chosen)
    resuming = resume and (located(place) / folder.TRIALS).exists()
    folder.check_destination(place, overwrite or resuming)
    with limited(chosen.get("threads")), showing(progress) as shown, workspace.claimed(place) as scratch:
        files = _open(data, valid, test, _single_stage(chosen), tables)
        asked = workspace.invocation_of(files)
        trials = _earlier_trials(place, asked) if resuming else []
        workspace.begin(scratch, asked, resume, overwrite)

        def record(best: TrainedModel | None, live: LiveMemory | None) -> None:
            if best:
                Model(best, live).save(place, overwrite=True)
            write_text(place / folder.TRIALS, json.dumps({"request": asked, "trials": trials}, indent=1))

        with closing(Job(files, scratch, shown)) as job:
            search(job, chosen, deadline, trials, record)
    trained, live = folder.load_model(place, CpuBackend())
    announce(trained.report.findings)
    trained = replace(trained, report=replace(trained.report, trials=trials))
    return Model(trained, live, chosen.get("threads"), progress, folder.model_id(place))


def _earlier_trials(place: Path, asked: Invocation) -> list[dict[str, Any]]:
    try:
        saved = json.loads((place / folder.TRIALS).read_bytes())
        migrations.upgrade_invocation(saved["request"])
        changes, trials = workspace.differences(saved["request"], asked), list(saved["trials"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{place / folder.TRIALS} is damaged. To start afresh, pass --overwrite without --resume."
        ) from None
    workspace.refuse_other_run(place, changes)
    return trials
