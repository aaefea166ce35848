"""Reads a job's labelled rows once, into a spool that also holds each row's request, time, part and fold."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.dataset.clock import Clock, choose_clock, date_columns
from lowcross.dataset.facts import Facts, RowFacts
from lowcross.dataset.label_survey import LabelSurvey
from lowcross.dataset.log_files import LogFiles
from lowcross.dataset.request_sizes import judge_sizes
from lowcross.dataset.split import TEST, TRAIN, VALID, Split, split_rows
from lowcross.errors import InputError, listing
from lowcross.features.comparison import ALONE
from lowcross.features.index import coded, id_keys
from lowcross.features.label import Labels
from lowcross.features.outputs import blend_weights
from lowcross.features.position import Positions
from lowcross.features.roles import chosen_roles
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.identity import NO_IDENTITY, event_keys, find_event
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.requests import at_one_moment, find_request
from lowcross.pipeline.resends import Timing, without_resends
from lowcross.pipeline.tally import Tally
from lowcross.progress import Progress, logger
from lowcross.schema.findings import Finding, finding
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource
from lowcross.threads import prefetched, streamed

_POSITION_SAMPLE = 2000  # rows of each chunk


@dataclass(frozen=True, kw_only=True)
class LabelledBatch(Batch):
    """Rows of a `ClickLog`."""

    labels: np.ndarray  # (rows, labels)
    parts: np.ndarray  # TRAIN, VALID or TEST
    folds: np.ndarray  # of the counters: a period of time, or else a random one

    @property
    def trains(self) -> np.ndarray:
        """Which rows train."""
        return np.asarray(self.parts == TRAIN)


@dataclass(frozen=True)
class ClickLog:
    """The labelled rows of a job."""

    files: LogFiles
    settings: Settings  # in which `time` names the column that the log goes by, if it has one
    labels: Labels
    pipeline: Pipeline  # with the stages that need no fitting: the request and the side tables
    clock: Clock | None  # by which the log is split
    row_clock: Clock | None  # of the rows' own times, also if the log is not split by them
    split: Split
    sources: dict[int, Source]
    facts: dict[int, Facts]  # of each source's rows
    keys: Tally  # how many rows of the data had a key that a side table lacks
    rows: int  # of the data, without those given as --valid or --test
    progress: Progress
    scratch: Path | None  # for temporary files
    everything_trains: bool = False  # as in the second run of --refit
    request_leak: str = ""  # how the sizes of the requests tell the labels, if they do
    hides_requests: bool = False  # so that every row stands alone

    @property
    def name(self) -> str:
        """What a message calls the data."""
        return self.sources[TRAIN].name

    @property
    def training_rows(self) -> int:
        """How many rows train."""
        return int(self.split.sizes.sum() if self.everything_trains else self.split.sizes[TRAIN])

    def description(self) -> dict[str, Any]:
        """The data's files, its rows and, if it has dates, the first and the last."""
        files = [Path(part.path).name for part in self.sources[TRAIN].parts if part.path]
        span = self.split.span if self.clock and self.clock.form != "number" else ()
        dates = [str(np.datetime64(int(seconds), "s"))[:16].replace("T", " ") for seconds in span]
        return {"files": files[:3], "file_count": len(files), "rows": self.rows, "dates": dates}

    def batches(
        self, pipeline: Pipeline, names: Collection[str], task: str, only_training: bool = False
    ) -> Iterator[LabelledBatch]:
        """Every row in order, with the raw columns that a pipeline needs for the named ones.

        With `only_training`, it leaves out the sources in which no row trains.
        """
        self.progress.start(task, int(self.split.sizes.sum()))
        start = 0
        for part, source in self.sources.items():
            if only_training and part != TRAIN and not self.everything_trains:
                break
            wanted = [name for name in names if name != self.labels.weight or self._has(part, name)]
            chunks = source.chunks(pipeline.raw_columns(wanted, source.has))
            for chunk, facts in zip(chunks, self.facts[part], strict=True):
                yield LabelledBatch(
                    chunk,
                    start + np.arange(len(chunk)),
                    self._requests(facts),
                    facts.times if self.clock else None,
                    labels=facts.labels,
                    parts=np.full(len(chunk), TRAIN) if self.everything_trains else facts.parts,
                    folds=facts.folds,
                )
                start += len(chunk)
                self.progress.advance(len(chunk))

    def _requests(self, facts: RowFacts) -> np.ndarray:
        if self.hides_requests:
            return np.full_like(facts.requests, ALONE)
        return at_one_moment(facts.requests, facts.times) if self.pipeline.moment else facts.requests

    def findings(self) -> list[Finding]:
        """What is wrong with the log's keys and its requests."""
        if not (self.request_leak and self.settings.request_features and self.settings.negative_rate == 1):
            return self.keys.findings()
        fault = f"{self.request_leak}. That tells the labels, so these rows are not compared."
        advice = "Log each row once, with the time when it was shown, or give the clicks with --outcomes."
        return [*self.keys.findings(), finding("outcome", fault, advice)]

    def only_measured(self, batch: LabelledBatch) -> np.ndarray:
        """The rows that were given as --test. The model keeps nothing of those."""
        return np.asarray((batch.parts == TEST) & (TEST in self.sources))

    def _has(self, part: int, name: str) -> bool:
        return name in self.pipeline.joined or self.sources[part].has(name)


def read_log(
    files: LogFiles,
    progress: Progress,
    scratch: Path | None = None,
    earlier: Labels | None = None,
    known_request: tuple[str, ...] = (),
) -> ClickLog:
    """Parse the files, and split their rows. The labels of an `earlier` model keep their kinds.

    `known_request` holds the columns within which that model compares rows.
    """
    clock, pipeline, columns = _first_look(files, known_request)
    if lacking := [name for name in known_request if not files.sources[TRAIN].has(name)]:
        logger.warning(f"the log lacks {listing(lacking)}, by which the --init model knows a request.")
    request, clock_columns = pipeline.request, clock.columns if clock else []
    survey, tally = (
        LabelSurvey(files.header, files.settings, earlier.items if earlier else ()),
        Tally(pipeline),
    )
    sources, positions = dict[int, Source](), list[pa.Array]()

    def labelled_chunks(part: int, source: Source) -> Iterator[Chunk]:
        chunks = prefetched(source.chunks(columns[part]))
        surveyed, blank = [*files.labels, *filter(None, [files.settings.position])], 0
        for batch in pipeline.batches(progress.track("Reading", streamed(coded, chunks))):
            joined = pipeline.complete(batch, surveyed).chunk
            labelled = survey.add(joined) if part == TRAIN else survey.labelled(joined)
            if part == TRAIN and files.settings.position:
                every = len(joined) // _POSITION_SAMPLE + 1
                drawn = np.random.default_rng(batch.places[0]).random(len(joined)) * every < labelled
                positions.append(cells.text(joined.single(files.settings.position).filter(drawn)))
            blank += int((~labelled).sum())
            if labelled.any():
                yield batch.chunk.select(labelled)
        source.report_omissions(blank)

    for part, source in files.sources.items():
        sources[part] = SpooledSource(source, labelled_chunks(part, source), scratch)
        if (
            part != TRAIN
            and (weight := files.settings.weight)
            and weight not in pipeline.joined
            and not source.has(weight)
        ):
            logger.warning(f"{source.name} has no column {weight!r}, so its rows weigh 1 each.")
    labels = _labels(files, survey, positions)

    def timing(source: Source) -> Timing | None:
        present = [name for name in clock_columns if name in pipeline.joined or source.has(name)]
        return Timing(present, clock.read) if clock and clock.column in present else None

    sources = {part: without_resends(pipeline, labels, rows, timing(rows)) for part, rows in sources.items()}

    def facts_of(part: int) -> Iterator[RowFacts]:
        source = sources[part]
        timed = known.columns if (known := timing(source)) else []
        keyed = [next(iter(table.columns)) for table in files.tables if part == TRAIN and table.columns]
        for batch in pipeline.read(source, [*files.labels, *source.readable(request), *timed, *keyed]):
            if part == TRAIN:
                tally.add(batch)
            times = (
                clock.read(batch.chunk, strict=part == TRAIN)
                if clock and timed
                else np.full(len(batch), np.nan)
            )
            undecided = np.zeros(len(batch), np.int8)
            yield RowFacts(batch.requests, times, undecided, undecided, labels.read(batch.chunk))

    facts = {part: Facts(facts_of(part), scratch) for part in sources}
    row_clock, valid_times = clock, facts[VALID].sampled_times if VALID in facts else None
    if clock and (files.settings.time is False or not clock.suits(facts[TRAIN].sampled_times, valid_times)):
        clock = None
    settings = replace(files.settings, time=clock.column) if clock else files.settings
    if (settings.user or settings.item) and not clock:
        raise InputError(
            "--user and --item turn on live features, which need --time. Name the column of times."
        )
    split, dealt = split_rows(facts, settings, clock, scratch)
    log = ClickLog(
        files,
        settings,
        labels,
        pipeline,
        clock,
        row_clock,
        split,
        sources,
        dealt,
        tally,
        facts[TRAIN].rows,
        progress,
        scratch,
    )
    return _with_judged_requests(log, bool(known_request)) if request else log


def _with_judged_requests(log: ClickLog, is_compared: bool) -> ClickLog:
    """The log, with its requests parted by time where that is right, and safe from any leak in them.

    It `is_compared` if an earlier model compares rows, which then cannot be left out.
    """
    settings, pipeline, facts = log.settings, log.pipeline, log.facts[TRAIN]
    judge = partial(
        judge_sizes, rows=log.rows, labels=log.labels, timed=bool(log.clock), delay=settings.delay
    )
    parted, leak, lateness = judge(facts)
    if leak and settings.time in pipeline.request:  # Only the times mark the requests, and they mislead.
        if user := settings.user:
            users = (id_keys(batch.chunk[user]) for batch in pipeline.read(log.sources[TRAIN], [user]))
            lateness = judge(x._replace(requests=keys) for x, keys in zip(facts, users, strict=True)).lateness
        pipeline = replace(pipeline, request=())
    elif log.clock and (parted or is_compared):
        pipeline = replace(pipeline, moment=tuple(log.clock.columns))
    if lateness and (settings.user or settings.item) and settings.time not in settings.trust:
        raise InputError(
            f"positive rows come up to {lateness:,.0f} s after their request, so live features would show"
            " them its other labels. Give each row the time when it was shown, or pass"
            f" --delay {int(lateness) + 1}s. If the times are right, pass --trust {settings.time}."
        )
    hides = bool(leak) and (is_compared or not pipeline.request)
    return replace(log, pipeline=pipeline, request_leak=leak, hides_requests=hides)


def columns_to_read(files: LogFiles, known_request: tuple[str, ...]) -> dict[int, list[str]]:
    """What `read_log` reads of each source."""
    return _first_look(files, known_request)[2]


def _first_look(
    files: LogFiles, known_request: tuple[str, ...]
) -> tuple[Clock | None, Pipeline, dict[int, list[str]]]:
    """From the log's first rows: its clock, what marks a request and an event, and the columns to read."""
    source, settings, label = files.sources[TRAIN], files.settings, files.labels[0]
    pipeline = Pipeline(tables=files.tables)
    names = [name for name in source.columns if name not in files.special]
    names += filter(None, [settings.time or None])
    first = next(pipeline.read(source, [*names, label]), None)
    if first is None:
        raise InputError(f"{source.name} has no rows.")
    rows = replace(first.chunk, columns={name: first.chunk[name] for name in names})
    dates = date_columns(rows, settings)
    clock = choose_clock(rows, settings, dates)
    column, timed = (clock.column, clock.columns) if clock else (None, [])
    event = find_event(rows, settings, id_keys(first.chunk.single(label)), column, {*dates, *timed})
    # Copies would make an event's id look like a request's.
    keys = event_keys(rows, event)
    originals = keys == NO_IDENTITY
    originals[np.unique(keys, return_index=True)[1]] = True
    rows = rows.select(originals)
    seconds = replace(clock, hours=None).read(rows) if clock else np.empty(0)
    is_known = known_request and all(map(source.has, known_request))
    request = known_request if is_known else find_request(rows, settings, column, seconds)
    names, columns = _used_columns(files, [*request, *event, *timed]), {}
    for part, log in files.sources.items():
        columns[part] = pipeline.raw_columns(names, log.has)
        if part != TRAIN:  # Held-out rows may lack a column, if the model turns out not to read it.
            columns[part] = [*pipeline.raw_columns(files.labels, log.has), *log.readable(columns[part])]
    return clock, replace(pipeline, request=request, event=event), columns


def _used_columns(files: LogFiles, also: list[str]) -> list[str]:
    """The columns that may become features, and those that settings name."""
    settings, roles = files.settings, chosen_roles(files.header, files.settings, files.special)
    named = {*files.special, *also, settings.group, settings.user, settings.item}
    return [name for name in files.header.columns if name in named or roles.get(name) != "drop"]


def _labels(files: LogFiles, survey: LabelSurvey, sampled_positions: list[pa.Array]) -> Labels:
    settings, items = files.settings, survey.labels()
    positions = (
        Positions.fit(settings.position, pa.concat_arrays(sampled_positions)) if settings.position else None
    )
    labels = Labels(items, settings.weight, positions)
    labels.index(settings.focus, "--focus")
    blend_weights(labels, settings.blend)
    return labels
