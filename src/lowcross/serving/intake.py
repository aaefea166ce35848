"""Turns what a server is told into entries of its log, and those into events."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowcross.errors import InputError, listing
from lowcross.eventlog.entries import EVENTS, SHOWN, TABLE, Damaged, Entry, Record, spelled
from lowcross.eventlog.store import KEPT_SECONDS, EventLog
from lowcross.eventlog.upserts import upserted
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.label import Label, Labels, is_labelled
from lowcross.live.coverage import Extent
from lowcross.live.identities import FROM_SERVER, server_deliveries
from lowcross.live.memory import LiveMemory
from lowcross.live.records import OUTCOME, SHOWING, Records
from lowcross.live.spec import EVENT_ID, SPARE_EVENT_ID, hashes
from lowcross.model.trained import TrainedModel
from lowcross.serving import records
from lowcross.serving.answers import Served, Shown
from lowcross.tables import times
from lowcross.tables.chunk import Chunk, folded

REQUEST = "request"
_NOTED = (REQUEST, "position", "model", "chance")  # the columns that the server adds to a recorded row
_REQUEST_ID = re.compile("r-[0-9a-f]{24}")  # It is also the request's key in the log.


class Events(NamedTuple):
    """The events of some entries."""

    records: Records
    recorded: (
        np.ndarray
    )  # whether each belongs to a recorded request, so that its outcome waits for the delay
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
    return Events.of(live.events(records.read_events(rows, model), model.labels), entries)


def take_events(sent: list[Any], served: Served, log: EventLog, received: float) -> Intake:
    """The rows of `/events`. The outcome of a recorded request becomes its whole row."""
    model, labels = served.model, served.model.labels
    rows, outcomes, requests = records.named_rows(sent, model), [], dict[str, Entry]()
    for index, row in enumerate(rows):
        if REQUEST in row and _is_outcome(row, model):
            rows[index] = _shown_row(row, index, model, log, requests) | {
                name: row.get(name) for name in labels.columns
            }
            outcomes.append(index)
        elif not served.live:
            raise InputError(
                "this model has no live features, so it takes only the outcomes of recorded requests."
                " Train it with --user or --item."
            )
    _spell_labels(rows, outcomes, labels)
    entry = Entry(
        EVENTS, received, _timed(rows, model, received), negatives=_negatives(labels), outcomes=outcomes
    )
    return _with_events(entry, entry.rows, served)


def take_request(shown: Shown) -> tuple[str, Intake]:
    """A recorded request's id, and its rows with their positions, their model and their chances."""
    served, model, request = shown.served, shown.served.model, f"r-{secrets.token_hex(12)}"
    settings, pipeline, positions = model.settings, model.pipeline, model.labels.positions
    first = positions.values[0] if positions and not isinstance(positions.values[0], str) else None
    # The model's own columns of these meanings are filled too, so that it can train on from the log.
    marks = filter(None, [*pipeline.request, settings.group])
    shared: Record = {name: request for name in marks if name not in pipeline.needs}
    shared |= {str(settings.weight): 1} if settings.weight else {}
    names = {name: f"lowcross_{name}" if name in map(folded, pipeline.needs) else name for name in _NOTED}
    rows = []
    for index, (row, chance) in enumerate(zip(shown.rows, shown.chances, strict=True)):
        noted = dict(zip(names.values(), (request, index + 1, served.id, chance), strict=True))
        if positions and first is not None:
            noted[positions.column] = int(first) + index
        defaults = {_id_column(model): f"{request}:{index}"} | shared
        rows.append(defaults | {name: row[name] for name in row if name not in model.labels.columns} | noted)
    negatives = _negatives(model.labels)
    entry = Entry(SHOWN, shown.time, rows, negatives=negatives, added=[*names.values()])
    entry, events = _with_events(entry, [row | negatives for row in rows], served)
    is_counter = pipeline.live and pipeline.live.time_form == "number"
    shown_at = shown.time if is_counter else np.fmin.reduce(entry.events()[1], initial=shown.time)
    return request, Intake(replace(entry, due=float(shown_at) + settings.delay), events)


def take_table_rows(sent: list[Any], model: TrainedModel, role: str, received: float) -> Intake:
    """The rows of `/items` or `/users`. The `role` is "item" or "user"."""
    given, key = (
        {folded(name) for row in sent if isinstance(row, dict) for name in row},
        getattr(model.settings, role),
    )
    tables = [table for table in model.pipeline.tables if key in table.keys or not key]
    if not tables:
        raise InputError(f"this model has no side table of {role}s. Train it with --join.")
    table = max(
        tables,
        key=lambda table: (
            given >= set(map(folded, table.keys)),
            len(given.intersection(map(folded, table.columns))),
        ),
    )
    rows, chunk = records.read_table_rows(sent, model, table)
    upserted(model.pipeline, table, chunk, received)
    return Intake(Entry(TABLE, received, rows, key=list(table.keys)))


def _id_column(model: TrainedModel) -> str:
    if spec := model.pipeline.live:
        return spec.event
    return SPARE_EVENT_ID if EVENT_ID in model.pipeline.encoder.columns else EVENT_ID


def _timed(rows: list[Record], model: TrainedModel, received: float) -> list[Record]:
    """A row without a time happened when it came, and is an event of its own."""
    for name, now in records.now_cell(model, received).items():
        column = _id_column(model)
        rows = [
            {column: f"{received!r}:{index}"} | row | {name: now} if row.get(name) is None else row
            for index, row in enumerate(rows)
        ]
    return rows


def _with_events(entry: Entry, rows: list[Record], served: Served) -> Intake:
    """Check an entry whose labelled rows are these, and give it the names and the times of its events."""
    model, live = served.model, served.live
    if live is None:
        feature = model.pipeline.encoder.features.get(model.settings.time or "")
        chunk = records.chunk_of(rows, [_id_column(model), *([feature.name] if feature else [])])
        ids = hashes(chunk, _id_column(model))
        seconds = (
            times.seconds(chunk[feature.name], feature.form, feature.zone)[0]
            if isinstance(feature, TimeFeature)
            else None
        )
        return Intake(replace(entry, names=np.stack([np.zeros_like(ids), ids], axis=1), times=seconds))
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


def _is_outcome(row: Record, model: TrainedModel) -> bool:
    """A whole row may have a column of that name too."""
    spec = model.pipeline.live
    is_whole = spec and all(name in row for name in (spec.time, spec.user, spec.item) if name)
    is_column = is_whole or REQUEST in model.pipeline.encoder.columns
    return bool(_REQUEST_ID.fullmatch(str(row[REQUEST]))) or not is_column


def _shown_row(
    outcome: Record, index: int, model: TrainedModel, log: EventLog, requests: dict[str, Entry]
) -> Record:
    """The row of a recorded request that an outcome belongs to. `requests` keeps those that were read."""
    request, item = str(outcome[REQUEST]), model.settings.item
    if request not in requests:
        stored = log.find(request) if _REQUEST_ID.fullmatch(request) else None
        try:
            requests[request] = Entry.decode(stored or b"")
        except Damaged:
            raise InputError(
                f"rows[{index}]: the log has no request {listing([request])}. Send the id that /rank gave"
                f' for "record": true, within {KEPT_SECONDS // times.DAY} days.'
            ) from None
    shown = requests[request].rows
    ignored = {REQUEST, model.settings.time, *model.labels.columns}
    shared = [name for name in outcome if name not in ignored and any(name in row for row in shown)]
    names = [str(item)] if item in outcome else shared
    if not names:
        raise InputError(
            f"rows[{index}]: send the item that this happened to{f', as {item!r}' if item else ''}."
        )
    for row in shown:
        if all(spelled(row.get(name)) == spelled(outcome[name]) for name in names):
            return row
    cells = listing(outcome[name] for name in names)
    raise InputError(f"rows[{index}]: request {request} did not show {cells}. Send only what it returned.")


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
