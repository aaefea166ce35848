"""Turns a log of positives alone into a labelled one: the candidates that each request would have met.

The log is walked in time order. A sample of its requests retrieves from the events at least --delay older,
as a server would, and each candidate's label is whether the user then took it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.clock import Clock, choose_clock
from lowcross.dataset.facts import Facts, RowFacts
from lowcross.dataset.live_keys import history_length, timed_spec
from lowcross.dataset.live_walk import Walk
from lowcross.dataset.log_files import LogFiles
from lowcross.dataset.split import TEST, TRAIN, VALID, choose_cuts, split_rows
from lowcross.errors import InputError, listing
from lowcross.features.entities import LABEL_LIKE
from lowcross.features.label import TAKEN, USUAL_PAIRS, Label, Labels, spellings
from lowcross.jit.retrieval import SIGNALS
from lowcross.live.catalogue import Positives, Retrieved
from lowcross.live.coverage import usual_period
from lowcross.live.memory import LiveMemory
from lowcross.live.spec import EVENT_ID, LiveSpec, Readings, mixed, uniform
from lowcross.live.state import LiveState
from lowcross.live.timeline import Walked
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.in_order import SECONDS, InOrder, Replayer, Window
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.retrieval import Retrieval, Retriever
from lowcross.pipeline.tally import Tally
from lowcross.pipeline.wishes import Wishes
from lowcross.progress import Progress, logger
from lowcross.schema.settings import Settings, flag
from lowcross.tables.chunk import Chunk
from lowcross.tables.derived import with_constant
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource

LABELS = Labels((Label(TAKEN, "1", "0"),), None, None)
_REQUESTS = {TRAIN: 40_000, VALID: 3_000}  # about the most that retrieve
_ROWS, _NEGATIVES = 600_000, (24, 64)  # about the training rows in all, and a request's fewest and most
_POSITIVES = 10  # A request keeps this share of a large basket, since every list counts alike.
_SOURCE, _REPEATS_SAMPLE, _CHUNK_ROWS = "live(source)", 1_000_000, 1 << 15
_NEED_LABELS = ("positive", "given", "position", "weight", "group", "request", "blend", "focus")


class Candidates(Walked):
    """What the candidates of one part after another saw. Their signals lie in a temporary file."""

    def __init__(self, spec: LiveSpec, scratch: Path | None) -> None:
        self.spec, self._file = spec, TemporaryFile(dir=scratch)  # noqa: SIM115
        self._requests: list[tuple[int, int, float, np.ndarray]] = []

    def add(self, part: int, request: Retrieved) -> None:
        """Take the rows of one more request."""
        self._file.write(request.signals.data)
        self._requests.append((part, len(request.items), request.overdue, request.history))

    def finish(self) -> None:
        """Number the rows, those that train first."""
        parts, sizes, self._overdue, self._histories = map(np.array, zip(*self._requests, strict=True))
        with self._file:
            self._file.flush()
            self._signals = np.memmap(self._file, np.float32, "r").reshape(-1, 1, SIGNALS)
        self._places = np.argsort(parts.repeat(sizes), kind="stable")
        self._owners = np.arange(len(sizes)).repeat(sizes)

    def readings(self, rows: np.ndarray) -> Readings:
        places, showings = self._places[rows], np.empty((len(rows), 0, 0), np.float32)
        owners = self._owners[places]
        overdue = self._overdue[owners, None].astype(np.float32)
        return Readings(np.asarray(self._signals[places]), overdue, self._histories[owners], showings)


@dataclass(frozen=True)
class PositiveRows:
    """The user's own rows, with what it takes to replay them."""

    log: InOrder
    cuts: np.ndarray
    start: LiveMemory  # what was known before them
    requests: Counter[int]  # in each part
    rows: Counter[int]

    def parts(self, chunk: Chunk) -> np.ndarray:
        """The part of each row of the log."""
        sources = chunk[_SOURCE].to_numpy()
        return np.where(sources == TRAIN, np.searchsorted(self.cuts, chunk[SECONDS], "right"), sources)

    def sample(self, window: Window, part: int, most: int | np.ndarray, seed: int) -> np.ndarray:
        """Which of a window's requests are among about so many of a part's."""
        firsts = window.events.select(window.firsts)
        is_drawn = uniform(firsts.times, firsts.keys[:, 0] + seed) * self.requests[part] < most
        return np.asarray(is_drawn & (self.parts(window.chunk)[window.firsts] == part))


@dataclass(frozen=True, kw_only=True)
class CandidateLog(ClickLog):
    """A log whose live features were read as its rows were made."""

    walk: Walk
    positives: PositiveRows


def read_positives(
    files: LogFiles,
    progress: Progress,
    scratch: Path | None = None,
    earlier: Retrieval | None = None,
    earlier_live: LiveMemory | None = None,
) -> CandidateLog:
    """Walk on from what an earlier model remembers, if there is one."""
    settings, pipeline = files.settings, Pipeline(tables=files.tables)
    names, tally = _used_columns(files), Tally(pipeline)
    first = next(pipeline.read(files.sources[TRAIN], names), None)
    if first is None:
        raise InputError(f"{files.sources[TRAIN].name} has no rows.")
    clock = choose_clock(first.chunk, settings, {})
    assert clock
    log = _read(files, names, clock, tally, progress, scratch)
    sampled = log.sampled(SECONDS)[log.sampled(_SOURCE) == TRAIN]
    parts = 2 if TEST in files.sources else 3
    cuts = np.empty(0) if VALID in files.sources else choose_cuts(settings, parts, sampled, clock)
    if not len(moments := np.sort(sampled[np.searchsorted(cuts, sampled, "right") == TRAIN])):
        raise InputError(f"no rows are older than --split {settings.split}. Give a later time.")
    start = earlier_live or LiveMemory(LiveState(_spec(files, clock, moments)), None)
    positives, live = (
        PositiveRows(log, cuts, start, Counter(), Counter()),
        LiveMemory(copy(start.state), None),
    )
    some_events = _remember(positives, live, keeps_test=TEST not in files.sources, progress=progress)
    retrieval = earlier or Retrieval.of(some_events, first.chunk, names[1:3])

    seen = Candidates(start.spec, scratch)
    rows = _label_candidates(positives, files, retrieval, seen, names, progress)
    sources = {part: SpooledSource(files.sources[TRAIN], chunks, scratch) for part, chunks in rows.items()}
    facts = {part: Facts(map(_facts, chunks), scratch) for part, chunks in rows.items()}
    # The candidates already compare with their request's best, and carry fresher counts than counters do.
    settings = replace(settings, request_features=False, counters=False)
    split, facts = split_rows(facts, settings, clock, scratch)
    header = replace(files.header, columns=list(dict.fromkeys([*names, *pipeline.joined])))
    return CandidateLog(
        replace(files, header=header, labels=[TAKEN]),
        settings,
        LABELS,
        replace(pipeline, retrieval=retrieval),
        clock,
        clock,
        split,
        dict(sources),
        facts,
        tally,
        log.rows,
        progress,
        scratch,
        walk=Walk(seen, live),
        positives=positives,
    )


def _holds_misses(source: Source, name: str) -> bool:
    """Whether a column has a label's negative value, and only a label's values. Either may come late."""
    values = set[str]()
    for chunk in source.chunks([name]):
        values.update(spellings(chunk.single(name).unique()).drop_null().to_pylist())
        if len(values) > 1:
            break
    return any(miss in values and values <= {hit, miss} for hit, miss in USUAL_PAIRS)


def _used_columns(files: LogFiles) -> list[str]:
    """The time, the user, the item, and the context. Any other column may tell of the item that was taken."""
    settings, source = files.settings, files.sources[TRAIN]
    for name in ("negative_rate", *_NEED_LABELS):
        if getattr(settings, name) != getattr(Settings, name):
            raise InputError(f"{flag(name)} needs a --label. Leave it out for a log of positives alone.")
    named = [
        x for pattern in (*settings.trust, *settings.features) for x in files.header.matching(pattern, "")
    ]
    keys = [name for table in files.tables for name in table.needs]
    names = [str(settings.time), str(settings.user), str(settings.item), *filter(source.has, [*named, *keys])]
    if unused := [name for name in source.columns if name not in (*names, *settings.drop, TAKEN, EVENT_ID)]:
        for name in filter(LABEL_LIKE.search, unused):
            if _holds_misses(source, name):
                raise InputError(
                    f"{name!r} looks like a label, and without --label every row is a positive."
                    f" Pass --label {name} or, if every row is one, --drop {name}."
                )
        logger.warning(
            f"without --label every row is a positive, and the model does not read {listing(unused)}."
            " Name a request's context, such as its device, in --trust, and give items' columns by --join."
        )
    return list(dict.fromkeys(names))


def _read(
    files: LogFiles, names: list[str], clock: Clock, tally: Tally, progress: Progress, scratch: Path | None
) -> InOrder:
    """The positives of every source."""
    pipeline = Pipeline(tables=files.tables)
    keyed = [next(iter(table.columns)) for table in files.tables if table.columns]

    def timed_chunks() -> Iterator[tuple[Chunk, np.ndarray]]:
        for part, source in files.sources.items():
            batches = pipeline.read(with_constant(source, TAKEN, "1"), [*names, TAKEN, *keyed])
            for batch in progress.track("Reading", batches):
                chunk = batch.chunk.select(LABELS.read(batch.chunk)[:, 0] > 0)
                seconds = clock.read(chunk, strict=True)
                if part == TRAIN:
                    tally.add(batch)
                columns = {name: chunk[name] for name in [*names, TAKEN]}
                yield replace(chunk, columns=columns | {_SOURCE: pa.repeat(part, len(chunk))}), seconds
            source.report_omissions(0)

    return InOrder(timed_chunks(), scratch)


def _spec(files: LogFiles, clock: Clock, moments: np.ndarray) -> LiveSpec:
    settings, (user, item) = files.settings, map(str, (files.settings.user, files.settings.item))
    history = history_length(settings, any(table.key == item for table in files.tables))
    spec = timed_spec(settings, clock, moments)
    return replace(spec, keys=[[user], [item]], history=history, positives=True)


def _remember(positives: PositiveRows, live: LiveMemory, keeps_test: bool, progress: Progress) -> Positives:
    """Count the parts, and move the model's state. Returns the training events of some users."""
    progress.start("Reading events", positives.log.rows)
    every, some_users = positives.log.rows // _REPEATS_SAMPLE + 1, []
    # One stray date far ahead would become the present, and every other event would fade.
    delivery, (first, last) = live.state.new_delivery(), usual_period(positives.log.sampled(SECONDS))
    for chunk in positives.log:
        window = Window.of(chunk, positives.start, LABELS)
        parts = positives.parts(window.chunk)
        positives.rows.update(dict(enumerate(np.bincount(parts).tolist())))
        positives.requests.update(dict(enumerate(np.bincount(parts[window.firsts]).tolist())))
        kept = ((parts != TEST) | keeps_test) & (window.events.times <= last + (last - first) / 2)
        live.state.catalogue.name(window.chunk.select(kept), window.events.select(kept))
        live.state.observe(window.events.select(kept), delivery)
        is_sampled = mixed(window.events.keys[:, 0]) % every == 0
        some_users.append(Positives.among(window.events.select((parts == TRAIN) & is_sampled)))
        progress.advance(len(chunk))
    return Positives.joined(some_users)


def _label_candidates(
    positives: PositiveRows,
    files: LogFiles,
    retrieval: Retrieval,
    seen: Candidates,
    names: list[str],
    progress: Progress,
) -> dict[int, list[Chunk]]:
    """The rows that train and validate: what was taken among a request's candidates, and some others."""
    settings, replayer = files.settings, Replayer(positives.start, positives.log, LABELS)
    retriever = Retriever(replayer.live.state.catalogue, files.tables, {}, Wishes(repeats=retrieval.repeats))
    negatives = np.clip(_ROWS // min(positives.requests[TRAIN], _REQUESTS[TRAIN]), *_NEGATIVES)
    random, passed = np.random.default_rng(settings.seed), 0
    rows: dict[int, list[Chunk]] = {TRAIN: [], VALID: []}
    progress.start("Retrieving candidates", positives.log.rows)
    for window in replayer:
        parts = positives.parts(window.chunk)[window.firsts]
        # Later requests are more like those to come, so they are drawn more often.
        lateness = (passed + np.cumsum(parts == TRAIN)) / positives.requests[TRAIN]
        drawn = positives.sample(window, TRAIN, 2 * _REQUESTS[TRAIN] * lateness, settings.seed)
        drawn |= positives.sample(window, VALID, _REQUESTS[VALID], settings.seed)
        passed += int(np.count_nonzero(parts == TRAIN))
        kept: dict[int, list[tuple[np.ndarray, ...]]] = defaultdict(list)
        for number in np.flatnonzero(drawn).tolist():
            (user, time), taken, part = window.request(number), window.taken(number), parts[number]
            replayer.advance(time)
            request = retriever.candidates(user, time)
            if len(request.items) and not (rows[part] or part in kept):  # No part may end without a positive.
                request = retriever.catalogue.retrieve(user, time, np.union1d(request.items, taken))
            labels = (request.items[:, None] == taken).any(axis=1)
            chances = np.where(labels, _POSITIVES / max(len(taken), 1), negatives / max(len(labels), 1))
            is_kept = random.random(len(labels)) < chances
            if (labels & is_kept).any():  # Otherwise it tells nothing of the order within a list.
                seen.add(part, request := request.select(is_kept))
                kept[part].append(
                    (window.firsts[number].repeat(is_kept.sum()), request.items, labels[is_kept])
                )
        for part, requests in kept.items():
            origins, items, labels = map(np.concatenate, zip(*requests, strict=True))
            contexts = replace(window.chunk, columns={name: window.chunk[name] for name in [*names, SECONDS]})
            candidates = Batch.of(replace(contexts.take(origins), origins=None))
            labelled = candidates.with_columns({names[2]: retriever.ids(items), TAKEN: pa.array(labels)})
            rows[part] += [piece.chunk for piece in labelled.pieces(_CHUNK_ROWS)]
        progress.advance(len(window.chunk))
    if not all(rows.values()):
        raise InputError(
            f"{files.sources[TRAIN].name} has too few rows with a user and an item to train and validate on."
            " Give more rows, or check --split."
        )
    seen.finish()
    return rows


def _facts(chunk: Chunk) -> RowFacts:
    labels, undecided = np.asarray(chunk[TAKEN], np.float32)[:, None], np.zeros(len(chunk), np.int8)
    return RowFacts(np.zeros(len(chunk), np.int64), chunk[SECONDS].to_numpy(), undecided, undecided, labels)
