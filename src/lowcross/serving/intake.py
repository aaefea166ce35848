"""Turns what a server is told into entries of its log, and those into events."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowcross.errors import InputError
from lowcross.eventlog.entries import EVENTS, SHOWN, TABLE, Entry, Record
from lowcross.eventlog.store import EventLog
from lowcross.eventlog.upserts import upserted
from lowcross.features.entities import LABEL_LIKE
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.label import TAKEN, Label, Labels, is_labelled
from lowcross.live.coverage import Extent
from lowcross.live.identities import FROM_SERVER, server_deliveries
from lowcross.live.memory import LiveMemory
from lowcross.live.records import OUTCOME, SHOWING, Records
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.side_tables import SideTable
from lowcross.serving import recording, records
from lowcross.serving.answers import Served, Shown
from lowcross.tables import times
from lowcross.tables.chunk import Chunk, folded


class Events(NamedTuple):
    """The events of some entries."""

    records: Records
    recorded: np.ndarray  # whether each belongs to a recorded request, so that its outcome must wait
    deliveries: np.ndarray

    @classmethod
    def of(cls, records: Records, entries: Sequence[Entry]) -> "Events":
        """`records` has one for each row of the entries."""
        recorded, deliveries = np.zeros(len(records.times), bool), np.full(len(records.times), FROM_SERVER)
        start = 0
        for entry in entries:
            rows = slice(start, start := start + len(entry.rows))
            if entry.names is not None:
                recorded[rows][slice(None) if entry.kind == SHOWN else entry.outcomes] = True
                deliveries[rows] = server_deliveries(records.names[rows], entry.received)
        return cls(records, recorded, deliveries)

    def apply(self, live: LiveMemory, whatever_their_age: bool) -> None:
        """Move a live state."""
        kinds = self.records.kinds
        at_once = self.records.as_kind(np.where(self.recorded, SHOWING, kinds))
        delivery = live.state.ledger.delivery(self.deliveries)
        live.state.observe(at_once, delivery._replace(floor=-np.inf) if whatever_their_age else delivery)
        live.state.hold(self.records.as_kind(OUTCOME).select(self.recorded & (kinds & OUTCOME > 0)))


class Intake(NamedTuple):
    """An entry that the model can read, and its events if the model has live features."""

    entry: Entry
    events: Events | None = None


def events_of(entries: Sequence[Entry], model: TrainedModel, live: LiveMemory) -> Events:
    """Read stored entries, which may have been sent for another model."""
    rows: list[Record] = []
    for entry in entries:
        if entry.names is None:  # It holds its rows as they were sent.
            rows += _timed(records.named_rows(entry.rows, model), model, entry.received)
        else:
            rows += [row | entry.negatives for row in entry.rows] if entry.kind == SHOWN else entry.rows
    chunk = records.read_events(records.named_rows(rows, model), model)
    return Events.of(live.events(chunk, model.labels), entries)


def take_events(sent: list[Any], served: Served, log: EventLog, received: float) -> Intake:
    """The rows of `/events`. The outcome of a recorded request becomes its whole row."""
    model, labels = served.model, served.model.labels
    rows, requests = records.named_rows(sent, model), recording.RecordedRequests(log, model)
    if model.settings.positives:
        _refuse_non_clicks(rows, {TAKEN, *model.settings.drop, *model.settings.trust})
        rows = [{TAKEN: 1} | row for row in rows]
    rows = recording.with_requests(rows, model)
    outcomes = recording.outcomes_among(rows, model)
    if not served.live and len(outcomes) < len(rows):
        raise InputError(
            "this model has no live features, so it takes only the outcomes of recorded requests."
            " Train it with --user or --item."
        )
    shown_names = np.empty((len(outcomes), 2), np.int64)
    for number, index in enumerate(outcomes):
        rows[index], shown_names[number] = requests.completed(rows[index], f"rows[{index}]")
    _spell_labels(rows, outcomes, labels)
    records.check_features(rows, model)  # One bad cell would stop every later training.
    rows = _timed(rows, model, received)
    entry = Entry(EVENTS, received, rows, negatives=_negatives(labels), outcomes=outcomes)
    entry, events = _with_events(entry, rows, served) if served.live else (entry, None)
    names = entry.events()[0].copy()
    names[outcomes] = shown_names  # The request may have been recorded for another model.
    return Intake(replace(entry, names=names), events)


def _refuse_non_clicks(rows: list[Record], known: set[str]) -> None:
    for name in filter(LABEL_LIKE.search, set[str]().union(*rows) - known):
        for index, row in enumerate(rows):
            if row.get(name) == 0:
                raise InputError(
                    f"rows[{index}] has a {name!r} of 0, and this model takes every event for a positive."
                    " Send only what users took."
                )


def take_request(served: Served, shown: Shown, request: str) -> Intake:
    """The rows that a recorded request shows."""
    model = served.model
    (rows, noted), negatives = recording.recorded_rows(served, shown, request), _negatives(model.labels)
    entry = Entry(SHOWN, shown.time, rows, negatives=negatives, added=noted)
    if served.live:
        entry, events = _with_events(entry, [row | negatives for row in rows], served)
    else:
        names = np.zeros((len(rows), 2), np.int64)
        names[:, 1] = np.frombuffer(secrets.token_bytes(8 * len(rows)), np.int64)
        entry, events = replace(entry, names=names, times=_times(rows, model)), None
    is_counter = served.live and served.live.spec.time_form == "number"
    shown_at = shown.time if is_counter else np.fmin.reduce(entry.events()[1], initial=shown.time)
    return Intake(replace(entry, due=float(shown_at) + model.settings.delay), events)


def take_table_rows(sent: list[Any], model: TrainedModel, role: str, received: float) -> Intake:
    """The rows of `/items` or `/users`. The `role` is "item" or "user"."""
    given = {folded(name) for row in sent if isinstance(row, dict) for name in row}
    key = getattr(model.settings, role)

    def fit(table: SideTable) -> tuple[bool, int]:
        return given >= set(map(folded, table.keys)), len(given.intersection(map(folded, table.columns)))

    table = max(
        (table for table in model.pipeline.tables if key in table.keys or not key), key=fit, default=None
    )
    if table is None:
        raise InputError(f"this model has no side table of {role}s. Train it with --join.")
    rows, chunk = records.read_table_rows(sent, model, table)
    upserted(model.pipeline, table, chunk, received)
    # The rows also go into any other table that has their key and some of their columns.
    tables = [other for other in model.pipeline.tables if other.keys == table.keys and fit(other)[1]]
    for other in tables:
        if other is not table:
            theirs = [row for row in sent if set(map(folded, row)) & set(map(folded, other.columns))]
            upserted(model.pipeline, other, records.read_table_rows(theirs, model, other)[1], received)
    versions = any(other.versions for other in tables)
    return Intake(Entry(TABLE, received, rows, key=list(table.keys), versions=versions))


def _timed(rows: list[Record], model: TrainedModel, received: float) -> list[Record]:
    """An event without a time happened when it came, and is one of its own."""
    if not (spec := model.pipeline.live):
        return rows
    now = records.now_cell(model, received)
    return [
        {spec.event: f"{received!r}:{index}"} | row | now if row.get(spec.time) is None else row
        for index, row in enumerate(rows)
    ]


def _times(rows: list[Record], model: TrainedModel) -> np.ndarray | None:
    """When some rows were shown, if a model without live features reads that."""
    feature = model.pipeline.encoder.features.get(model.settings.time or "")
    if not isinstance(feature, TimeFeature):
        return None
    return times.seconds(records.chunk_of(rows, [feature.name])[feature.name], feature.form, feature.zone)[0]


def _with_events(entry: Entry, rows: list[Record], served: Served) -> Intake:
    """Check an entry whose labelled rows are these, and give it the names and the times of its events."""
    model, live = served.model, served.live
    assert live
    chunk = records.read_events(rows, model)
    events = live.events(chunk, model.labels)
    live.refuse_future(chunk, events.times, entry.received)
    _refuse_strays(chunk, events.times, live, entry.received)
    entry = replace(entry, names=events.names, times=events.times)
    return Intake(entry, Events.of(events, [entry]))


def _refuse_strays(chunk: Chunk, seconds: np.ndarray, live: LiveMemory, now: float) -> None:
    (extent := Extent()).add(seconds)
    first_stray = extent.first_stray(live.state.newest, live.spec.span)
    if len(strays := np.flatnonzero((seconds >= first_stray) & (np.abs(seconds - now) > times.DAY))):
        raise chunk.error(live.spec.time, strays[0], "lies far after all other events. Check its date.")


def _cell(label: Label, value: float) -> Any:
    """A label's value as training's log wrote it."""
    if label.numeric:
        return float(f"{value:.7g}")
    text = label.positive if value else label.negative
    return int(text) if text in ("1", "0", "-1") else text


def _negatives(labels: Labels) -> Record:
    return {label.column: _cell(label, 0) for label in labels.items}


def _spell_labels(rows: list[Record], outcomes: list[int], labels: Labels) -> None:
    """Write each label in one way. An outcome implies its conditions, and that nothing else happened yet."""
    chunk = records.chunk_of(rows, labels.columns)
    values = np.stack([label.read(chunk) for label in labels.items], axis=1)
    if len(blank := np.flatnonzero(~is_labelled(values[outcomes]))):
        wanted = " or ".join(map(repr, labels.columns))
        raise InputError(
            f"rows[{outcomes[blank[0]]}] has no label. Send what happened, as a value for {wanted}."
        )
    happened = np.nan_to_num(values[outcomes])
    for index, conditions in enumerate(labels.conditions):
        happened[np.ix_(happened[:, index] != 0, conditions)] = 1
    values[outcomes] = happened
    for label, column in zip(labels.items, values.T, strict=True):
        known = np.flatnonzero(~np.isnan(column))
        cells = {value: _cell(label, value) for value in set(column[known].tolist())}
        for index, value in zip(known.tolist(), column[known].tolist(), strict=True):
            rows[index][label.column] = cells[value]
