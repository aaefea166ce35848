"""The rows of a request: from JSON objects to chunks, and from chunks to outputs."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lowcross.errors import InputError, listing, suggestion
from lowcross.features.encoder import Encoded
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.label import is_labelled
from lowcross.live.columns import as_columns, is_stale
from lowcross.model.scorer import Scorer
from lowcross.pipeline.side_tables import Join
from lowcross.serving.monitor import Monitor
from lowcross.tables import times
from lowcross.tables.chunk import Chunk, folded
from lowcross.tables.records import RecordChunk

CONTEXT = "context"
BATCH_BYTES = 4 << 20  # of encoded rows that are scored at a time
_SCALARS = frozenset((str, int, float, bool, type(None)))

Record = dict[str, Any]
Columns = Mapping[str, bool]  # the columns that a request may have, and whether each may hold lists


class RequestChunk(RecordChunk):
    """An error names its place as a path in the JSON, so it counts from 0 as the ranking's `index` does."""

    def place(self, index: int) -> str:
        return CONTEXT if self.origin == CONTEXT else f"{self.origin}[{self.rows[index] - 1}]"


@dataclass(frozen=True)
class Rows:
    """Rows to score. With a `context`, `given` marks the rows that have their own cell in each column.

    Every other cell is the context's. Both chunks have all columns, with a blank where nothing was sent.
    """

    own: Chunk
    unknown_keys: Counter[str]  # how many rows had a key that its side table lacks, by the key's column
    context: Chunk | None = None  # one row
    given: Mapping[str, np.ndarray] = field(default_factory=dict)


def _columns(scorer: Scorer, names: Iterable[str]) -> Columns:
    lists = {name for name, feature in scorer.encoder.features.items() if feature.POOLED}
    return {name: name in lists for name in names}


def _now(scorer: Scorer, now: float) -> Record:
    """The cell that stands in for a row's missing time."""
    feature = scorer.encoder.features.get(scorer.settings.time or "")
    if scorer.live:
        spec = scorer.live.spec
        name, naive = spec.time, spec.naive
        seconds = spec.clock(now)
    elif isinstance(feature, TimeFeature):
        name, naive = feature.name, feature.zoning == "naive"
        seconds = times.clock(now, naive)
    else:
        return {}
    zone = "" if naive else "Z"
    return {name: None if seconds is None else f"{np.datetime64(int(1000 * seconds), 'ms')}{zone}"}


def _timed(records: list[Record], now: Record, blanks_too: bool) -> list[Record]:
    """The records, with `now` in those that lack the time column or, with `blanks_too`, leave it blank."""
    for name in now:
        records = [
            row | now if name not in row or (blanks_too and row[name] is None) else row for row in records
        ]
    return records


def read_rows(records: list[Any], scorer: Scorer) -> Rows:
    """Rows that each hold every column, or the key by which a side table gives it."""
    features = _columns(scorer, scorer.needs)
    named = _with_model_names(records, features, "rows")
    named = _timed(named, _now(scorer, time.time()), blanks_too=bool(scorer.live))
    _require(named, set(scorer.columns), features, "rows")
    chunk, _, unknown = _joined(named, features, "rows", scorer)
    return Rows(chunk, unknown)


def read_outcomes(records: list[Any], scorer: Scorer, received: float) -> Chunk:
    """Labelled rows. Of the columns that live features read, each must have the user and the item."""
    assert scorer.live
    spec, labels = scorer.live.spec, scorer.labels
    features = _columns(scorer, [*scorer.with_keys(spec.needs), *labels.columns])
    named = _timed(_with_model_names(records, features, "rows"), _now(scorer, received), blanks_too=True)
    _require(named, set(filter(None, [spec.user, spec.item])) - set(scorer.joined), features, "rows")
    chunk, _, _ = _joined(named, features, "rows", scorer)
    if len(blank := np.flatnonzero(~is_labelled(labels.read(chunk)))):
        raise InputError(
            f"{chunk.place(blank[0])} has no label. Send an event once its outcome is known,"
            f" with a value for {' or '.join(map(repr, labels.columns))}."
        )
    return chunk


def missing_columns(records: list[Record], scorer: Scorer) -> list[str]:
    """The labels and the keys' columns that no event has. The counts that need them do not move."""
    assert scorer.live
    sent = set(map(folded, set[str]().union(*records)))
    needed = [name for name in scorer.with_keys(scorer.live.spec.needs[1:]) if name not in scorer.joined]
    needed += scorer.labels.columns
    return [name for name in needed if records and folded(name) not in sent]


def read_candidates(context: Any, records: list[Any], scorer: Scorer) -> Rows:
    """Rows that take the columns they lack from the context."""
    features = _columns(scorer, scorer.needs)
    if not isinstance(context, dict):
        raise InputError('"context" must be an object of the columns that all candidates share.')
    shared = _renamed(context, _model_names(context, features, CONTEXT))
    (shared,) = _timed([shared], _now(scorer, time.time()), blanks_too=bool(scorer.live))
    named = _with_model_names(records, features, "candidates")
    for index, (record, row) in enumerate(zip(records, named, strict=True)):
        if record and not row:
            hint = suggestion(next(iter(record))[:100], features)
            raise InputError(f"candidates[{index}]: none of its columns is the model's. {hint}")
    _require(named, set(scorer.columns) - shared.keys(), features, "candidates")
    own, given, unknown = _joined(named, features, "candidates", scorer)
    common, _, unknown_shared = _joined([shared], features, CONTEXT, scorer)
    return Rows(own, unknown + unknown_shared, common, given)


def _joined(
    records: list[Record], features: Columns, origin: str, scorer: Scorer
) -> tuple[Chunk, dict[str, np.ndarray], Counter[str]]:
    """The records as a chunk with the side tables' columns, the cells that they give, and unknown keys."""
    sent = set[str]().union(*records) & features.keys()
    everywhere = sent.intersection(*records) if scorer.tables or origin == "candidates" else sent
    given = dict.fromkeys(everywhere, np.ones(len(records), bool))
    given |= {name: np.array([name in row for row in records]) for name in sent - everywhere}
    chunk = _chunk(records, features, sent, origin)
    unknown = Counter[str]()
    for join in map(Join, scorer.tables):
        if join.table.key in given:
            filled = replace(chunk, columns={name: chunk.columns[name] for name in given})
            columns = join.cells(filled, [name for name in join.columns if name in features])
            given |= {name: given[join.table.key] | given.get(name, False) for name in columns}
            chunk = replace(chunk, columns={**chunk.columns, **columns})
            unknown[join.table.key] += join.unknown
    return chunk, given, unknown


def _with_live_features(scorer: Scorer, rows: Rows, monitor: Monitor) -> Rows:
    """Add the live features to each row, since they depend on the context and the candidate together."""
    assert scorer.live
    spec, state = scorer.live.spec, scorer.live.state
    values = spec.values(rows.own)
    if rows.context is not None:
        shared = spec.values(rows.context)
        values = {
            name: np.where(rows.given.get(name, False), own, shared[name]) for name, own in values.items()
        }
    seen = state.read(values)
    monitor.note_staleness(bool(is_stale(spec, seen).any()))
    added = as_columns(spec, seen)
    own = replace(rows.own, columns={**rows.own.columns, **added})
    if rows.context is None:
        return replace(rows, own=own)
    context = replace(rows.context, columns={**rows.context.columns, **{n: c[:1] for n, c in added.items()}})
    given = {**rows.given, **dict.fromkeys(added, np.ones(len(own), bool))}
    return replace(rows, own=own, context=context, given=given)


def scored(scorer: Scorer, rows: Rows, monitor: Monitor) -> Iterator[tuple[Encoded, np.ndarray]]:
    """Batches of the rows, encoded and as logits. The context is encoded once, however many rows share it."""
    if scorer.live and len(rows.own):
        rows = _with_live_features(scorer, rows, monitor)
    encoder, own = scorer.encoder, rows.own
    context = [] if rows.context is None else [rows.context]
    shared = encoder.encode(context[0], count=False) if context and len(own) else None
    size = max(BATCH_BYTES // encoder.layout.row_bytes, 1)
    for start in range(0, len(own), size):
        part = slice(start, start + size)
        columns = {name: cells[part] for name, cells in own.columns.items()}
        chunk = replace(own, columns=columns, rows=own.rows[part])
        given = {name: marks[part] for name, marks in rows.given.items()}
        encoded = encoder.encode(chunk) if shared is None else encoder.encode_over(shared, chunk, given)
        yield encoded, scorer.logits(encoded.codes, encoded.values)
        monitor.add(encoded, chunk, *context)
    monitor.unknown_keys += rows.unknown_keys


def _model_names(keys: Iterable[str], features: Columns, place: str) -> dict[str, str]:
    """The model's column for each key that has one. As in a file, an exact name wins over another case."""
    names = {key: key for key in keys if key in features}
    free: dict[str, list[str]] = {}
    for name in features.keys() - names.keys():
        free.setdefault(folded(name), []).append(name)
    found = [(key, name) for key in keys if key not in features for name in free.get(folded(key), ())]
    key_uses, name_uses = Counter(key for key, _ in found), Counter(name for _, name in found)
    if unclear := sorted({name for key, name in found if key_uses[key] > 1 or name_uses[name] > 1}):
        raise InputError(
            f"{place}: letter case alone leaves it unclear which key is column {listing(unclear)}."
            " Spell the key exactly as the column."
        )
    return names | dict(found)


def _renamed(record: Record, names: Mapping[str, str]) -> Record:
    return {name: record[key] for key, name in names.items()}


def _with_model_names(records: list[Any], features: Columns, origin: str) -> list[Record]:
    """The records under the model's column names. One that has none of those columns becomes empty."""
    named = []
    known: dict[tuple[str, ...], dict[str, str] | None] = {}  # None if these keys need no renaming
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{origin}[{index}]: a row must be an object of columns and values.")
        if (keys := tuple(record)) not in known:
            names = _model_names(keys, features, f"{origin}[{index}]")
            known[keys] = None if names and list(names) == list(names.values()) else names
        renaming = known[keys]
        named.append(record if renaming is None else _renamed(record, renaming))
    return named


def _require(records: list[Record], needed: set[str], order: Iterable[str], origin: str) -> None:
    for index, record in enumerate(records):
        if not record.keys() >= needed:
            missing = listing(name for name in order if name in needed and name not in record)
            raise InputError(
                f"{origin}[{index}]: column {missing} is missing. Send its value, or null for a blank."
            )


def _chunk(records: list[Record], features: Columns, sent: Collection[str], origin: str) -> RequestChunk:
    blanks = [None] * len(records)
    columns = {name: [row.get(name) for row in records] if name in sent else blanks for name in features}
    chunk = RequestChunk(columns, origin, np.arange(1, len(records) + 1))
    for name, cells in columns.items():
        if cells is blanks or _SCALARS.issuperset(map(type, cells)):
            continue
        lists = features[name]
        for index, cell in enumerate(cells):
            if not _SCALARS.issuperset(map(type, cell if lists and isinstance(cell, list) else [cell])):
                or_list = ", or a list of them" if lists else ""
                raise InputError(
                    f"{chunk.place(index)}, column {name!r}: send a string, a number or null{or_list}."
                )
    return chunk
