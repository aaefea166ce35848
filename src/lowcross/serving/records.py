"""Reads the JSON objects in a body as a batch of raw rows."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np

from lowcross.errors import InputError, Refusal, listing, suggestion
from lowcross.eventlog.entries import Record
from lowcross.features.kinds.time import TimeFeature
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.joins import check_cells
from lowcross.pipeline.side_tables import SideTable
from lowcross.scoring.recommend import context_columns
from lowcross.tables.chunk import Chunk, Taken, folded, join_arrays
from lowcross.tables.records import RecordChunk

CONTEXT = "context"
MAX_SHARED_CHARACTERS = 64 << 20  # of a context, times the number of candidates
_ONE_REQUEST = 1  # the key that the candidates of a /rank share
_SCALARS = frozenset((str, int, float, bool, type(None)))

Columns = Mapping[str, bool]  # the columns that a request may have, and whether each may hold lists


@dataclass(frozen=True)
class BodyChunk(RecordChunk):
    """An error names its place as a path in the JSON, so it counts from 0 as the ranking's `index` does."""

    context: Chunk | None = None
    inherited: Mapping[str, np.ndarray] = field(default_factory=dict)  # the rows that have the context's cell

    def place(self, index: int) -> str:
        return CONTEXT if self.origin == CONTEXT else f"{self.origin}[{self.rows[index] - 1}]"

    def error(self, name: str, index: int, problem: str) -> InputError:
        if self.context is not None and name in self.inherited and self.inherited[name][self.rows[index] - 1]:
            return self.context.error(name, 0, problem)
        return super().error(name, index, problem)


def _columns(model: TrainedModel, names: Iterable[str]) -> Columns:
    lists = {name for name, feature in model.pipeline.encoder.features.items() if feature.HOLDS_LISTS}
    return {name: name in lists for name in names}


def stamp(seconds: float) -> str:
    """A time of day as a cell."""
    return f"{np.datetime64(int(1000 * seconds), 'ms')}Z"


def now_cell(model: TrainedModel, now: float) -> Record:
    """The cell that stands in for a row's missing time. A time that is a plain number has none."""
    if spec := model.pipeline.live:
        return {spec.time: None if spec.time_form == "number" else stamp(now)}
    feature = model.pipeline.encoder.features.get(model.settings.time or "")
    if isinstance(feature, TimeFeature):
        return {feature.name: stamp(now)}
    # A table of versions takes a blank for the present.
    return {table.versions.clock.column: None for table in model.pipeline.tables if table.versions}


def _timed(records: list[Record], now: Record, blanks_too: bool) -> list[Record]:
    """The records, with `now` in those that lack the time column or, with `blanks_too`, leave it blank."""
    for name in now:
        records = [
            row | now if name not in row or (blanks_too and row[name] is None) else row for row in records
        ]
    return records


def read_rows(records: list[Any], model: TrainedModel) -> Batch:
    """Rows that each hold every column, or the key by which a side table gives it."""
    pipeline = model.pipeline
    columns = _columns(model, [*pipeline.needs, *pipeline.grouping])
    named = _timed(
        _with_model_names(records, columns, "rows"),
        now_cell(model, time.time()),
        blanks_too=bool(pipeline.live),
    )
    _require(named, set(pipeline.columns), columns, "rows")
    return next(pipeline.batches([_chunk(named, _sent(columns, named, pipeline.columns), "rows")]))


def read_candidates(context: Any, records: list[Any], model: TrainedModel, now: float) -> Batch:
    """The rows of one request. Each takes the columns that it lacks from the context."""
    pipeline = model.pipeline
    columns = _columns(model, pipeline.needs)
    if not isinstance(context, dict):
        raise InputError('"context" must be an object of the columns that all candidates share.')
    shared = _renamed(context, _model_names(context, columns, CONTEXT))
    (shared,) = _timed([shared], now_cell(model, now), blanks_too=bool(pipeline.live))
    named = _with_model_names(records, columns, "candidates")
    for index, (record, row) in enumerate(() if all(named) else zip(records, named, strict=True)):
        if record and not row:
            hint = suggestion(next(iter(record))[:100], columns)
            raise InputError(f"candidates[{index}]: none of its columns is the model's. {hint}")
    _require(named, set(pipeline.columns) - shared.keys(), columns, "candidates")
    if len(named) * sum(len(str(cell)) for cell in shared.values()) > MAX_SHARED_CHARACTERS:
        raise Refusal(413, "the context is too long for so many candidates. Shorten it, or send fewer.")
    chunk = _chunk(named, _sent(columns, named, set(pipeline.columns) - shared.keys()), "candidates")
    common = _chunk([shared], _sent(columns, [shared], ()), CONTEXT)
    merged, inherited, repeated = dict(chunk.columns), {}, Taken(common, np.zeros(len(named), np.int64))
    for name in shared:
        if name in merged:
            inherited[name] = np.array([name not in row for row in named])
            cells = join_arrays(name, [common[name], chunk[name]])
            merged[name] = cells.take(np.where(inherited[name], 0, chunk.rows))
        else:
            inherited[name], merged[name] = np.ones(len(named), bool), repeated
    return Batch.of(replace(chunk, columns=merged, context=common, inherited=inherited), _ONE_REQUEST)


def read_context(context: Record, model: TrainedModel, now: float) -> Chunk:
    """The one row of a request for which the model finds the candidates."""
    item, needed = model.settings.item, context_columns(model)
    columns = _columns(model, [name for name in [*model.pipeline.needs, *needed] if name != item])
    named = _renamed(context, _model_names(context, columns, CONTEXT))
    if missing := [name for name in needed if name not in named]:
        message = f"{CONTEXT}: column {listing(missing)} is missing. Send its value, or null for a blank."
        if missing != [model.settings.user]:
            message += " The items' own columns must come from a table, by --join in training."
        raise InputError(message)
    rows = _timed([named], now_cell(model, now), blanks_too=True)
    return _chunk(rows, _columns(model, rows[0]), CONTEXT)


def shown_rows(context: Record, candidates: list[Record], model: TrainedModel, now: float) -> list[Record]:
    """Candidates that `read_candidates` has taken, each with the context and the time."""
    shared = _timed(named_rows([context], model), now_cell(model, now), blanks_too=True)[0]
    return [shared | row for row in named_rows(candidates, model)]


def named_rows(records: list[Any], model: TrainedModel) -> list[Record]:
    """Rows to store, under the model's column names. They keep their other columns, for later models."""
    pipeline = model.pipeline
    names = {*pipeline.needs, *model.labels.columns, *pipeline.request, *pipeline.event}
    names.update(pipeline.sources_of([*pipeline.live.needs, pipeline.live.event]) if pipeline.live else ())
    known = set(map(folded, names))
    are_objects = set(map(type, records)) <= {dict}
    if are_objects and known.isdisjoint(map(folded, set[str]().union(*records) - names)):
        return list(records)
    rows = _with_model_names(records, _columns(model, names), "rows")
    return [
        row if row is record else {key: record[key] for key in record if folded(key) not in known} | row
        for record, row in zip(records, rows, strict=True)
    ]


def chunk_of(records: list[Record], names: Iterable[str]) -> Chunk:
    """Some columns of single values."""
    return _chunk(records, dict.fromkeys(names, False), "rows")


def check_features(records: list[Record], model: TrainedModel) -> None:
    """Refuse `named_rows` unless the model can read those of its columns that they have."""
    spec = model.pipeline.live
    names = [
        name for name in model.pipeline.needs if not spec or name not in (spec.time, spec.user, spec.item)
    ]
    check_cells(model.pipeline, _chunk(records, _sent(_columns(model, names), records, ()), "rows"))


def read_events(records: list[Record], model: TrainedModel) -> Chunk:
    """`named_rows`, joined. Of the columns that live features read, each must have the user and the item."""
    pipeline, spec = model.pipeline, model.pipeline.live
    assert spec
    columns = _columns(model, [*pipeline.sources_of(spec.needs), *model.labels.columns, spec.event])
    _require(records, set(filter(None, [spec.user, spec.item])) - set(pipeline.joined), columns, "rows")
    raw = _chunk(records, _sent(columns, records, columns.keys() - {*pipeline.joined, spec.event}), "rows")
    return pipeline.complete(Batch.of(raw), columns).chunk


def read_table_rows(records: list[Any], model: TrainedModel, table: SideTable) -> tuple[list[Record], Chunk]:
    """Rows for a side table, under its column names and as a chunk."""
    starts = [table.versions.column] if table.versions else []
    columns = _columns(model, [*table.keys, *table.columns, *starts])
    named = _with_model_names(records, columns, "rows")
    _require(named, set(table.keys), columns, "rows")
    for index, row in enumerate(named):
        if table.columns.keys().isdisjoint(row):
            raise InputError(
                f"rows[{index}] has none of the columns that the model reads, {listing(table.columns)}."
            )
    return named, _chunk(named, _sent(columns, named, table.keys), "rows")


def missing_columns(records: list[Record], model: TrainedModel) -> list[str]:
    """The labels and the keys' columns that no event has. The counts that need them do not move."""
    pipeline = model.pipeline
    assert pipeline.live
    sent = set(map(folded, set[str]().union(*records)))
    needed = [name for name in pipeline.sources_of(pipeline.live.needs[1:]) if name not in pipeline.joined]
    labels = [] if model.settings.positives else model.labels.columns
    return [name for name in (*needed, *labels) if records and folded(name) not in sent]


def _sent(columns: Columns, records: list[Record], always: Iterable[str]) -> Columns:
    """Those of the columns that any record has, and those that are `always` needed."""
    names = set(always).union(*records)
    return {name: lists for name, lists in columns.items() if name in names}


def _model_names(keys: Iterable[str], columns: Columns, place: str) -> dict[str, str]:
    """The model's column for each key that has one. As in a file, an exact name wins over another case."""
    names = {key: key for key in keys if key in columns}
    free: dict[str, list[str]] = {}
    for name in columns.keys() - names.keys():
        free.setdefault(folded(name), []).append(name)
    matches = [(key, name) for key in keys if key not in columns for name in free.get(folded(key), ())]
    key_uses, name_uses = Counter(key for key, _ in matches), Counter(name for _, name in matches)
    if unclear := sorted({name for key, name in matches if key_uses[key] > 1 or name_uses[name] > 1}):
        raise InputError(
            f"{place}: letter case alone leaves it unclear which key is column {listing(unclear)}."
            " Spell the key exactly as the column."
        )
    return names | dict(matches)


def _renamed(record: Record, names: Mapping[str, str]) -> Record:
    return {name: record[key] for key, name in names.items()}


def _with_model_names(records: list[Any], columns: Columns, origin: str) -> list[Record]:
    """The records under the model's column names. One that has none of those columns becomes empty."""
    if set(map(type, records)) <= {dict} and columns.keys() >= set[str]().union(*records):
        return records
    named = []
    known: dict[tuple[str, ...], dict[str, str] | None] = {}  # None if these keys need no renaming
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{origin}[{index}]: a row must be an object of columns and values.")
        if (keys := tuple(record)) not in known:
            names = _model_names(keys, columns, f"{origin}[{index}]")
            known[keys] = None if names and list(names) == list(names.values()) else names
        renaming = known[keys]
        named.append(record if renaming is None else _renamed(record, renaming))
    return named


def _require(records: list[Record], needed: set[str], order: Iterable[str], origin: str) -> None:
    if all(all(map(contains, records, repeat(name))) for name in needed):
        return
    for index, record in enumerate(records):
        if not record.keys() >= needed:
            missing = listing(name for name in order if name in needed and name not in record)
            raise InputError(
                f"{origin}[{index}]: column {missing} is missing. Send its value, or null for a blank."
            )


def _chunk(records: list[Record], columns: Columns, origin: str) -> BodyChunk:
    cells_of = {name: [row.get(name) for row in records] for name in columns}
    chunk = BodyChunk(cells_of, origin, np.arange(1, len(records) + 1))
    for name, cells in cells_of.items():
        if _SCALARS.issuperset(map(type, cells)):
            continue
        lists = columns[name]
        for index, cell in enumerate(cells):
            if not _SCALARS.issuperset(map(type, cell if lists and isinstance(cell, list) else [cell])):
                or_list = ", or a list of them" if lists else ""
                raise InputError(
                    f"{chunk.place(index)}, column {name!r}: send a string, a number or null{or_list}."
                )
    return chunk
