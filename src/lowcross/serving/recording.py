"""Makes the rows of a recorded request, and finds the row that an outcome belongs to."""

import re
import secrets

import numpy as np

from lowcross.errors import InputError, listing
from lowcross.eventlog.entries import Damaged, Entry, Record, spelled
from lowcross.eventlog.store import KEPT_SECONDS, EventLog
from lowcross.model.trained import TrainedModel
from lowcross.serving.answers import Served, Shown
from lowcross.serving.records import stamp
from lowcross.tables.chunk import folded
from lowcross.tables.times import DAY

REQUEST = "request"
_NOTED = (REQUEST, "position", "model", "chance")  # the columns that the server adds to each row
_REQUEST_ID = re.compile("r-[0-9a-f]{24}")  # It is also the request's key in the log.


def new_request_id() -> str:
    """One that nobody can guess."""
    return f"r-{secrets.token_hex(12)}"


def _noted_columns(model: TrainedModel) -> list[str]:
    """The names under which the server notes a row's request, position, model and chance."""
    taken = set(map(folded, model.pipeline.needs))
    return [f"lowcross_{name}" if name in taken else name for name in _NOTED]


def recorded_rows(served: Served, shown: Shown, request: str) -> tuple[list[Record], list[str]]:
    """The rows, and the columns that the server noted.

    Each row also gets those that the model's own log had, so that it can train on from these.
    """
    model, rows = served.model, []
    settings, pipeline, positions = model.settings, model.pipeline, model.labels.positions
    marks = filter(None, [*pipeline.request, settings.group])
    defaults: Record = {name: request for name in marks if name not in (*pipeline.needs, settings.time)}
    defaults |= {settings.weight: 1} if settings.weight else {}
    columns, clock = _noted_columns(model), []
    if not settings.time and not any("time" in map(folded, row) for row in shown.rows):
        clock, defaults["time"] = ["time"], stamp(shown.time)
    for index, (row, chance) in enumerate(zip(shown.rows, shown.chances, strict=True)):
        row = defaults | {name: cell for name, cell in row.items() if name not in model.labels.columns}
        row |= zip(columns, (request, index + 1, served.id, chance), strict=True)
        if positions and not isinstance(positions.values[0], str):
            row[positions.column] = int(positions.values[0]) + index
        if (spec := pipeline.live) and (row.get(spec.event) is None or not spec.item):
            row[spec.event] = f"{request}:{index}"
        rows.append(row)
    return rows, [*columns, *clock]


def with_requests(rows: list[Record], model: TrainedModel) -> list[Record]:
    """An outcome, which has no time, may give a recorded request's id under the log's own name for it."""
    time = model.settings.time
    for name in model.pipeline.request[:1]:
        rows = [
            {REQUEST: row[name]} | row
            if time not in row and _REQUEST_ID.fullmatch(str(row.get(name)))
            else row
            for row in rows
        ]
    return rows


def outcomes_among(rows: list[Record], model: TrainedModel) -> list[int]:
    """The rows of `/events` that speak of a recorded request. A whole row may have such a column too."""

    def is_outcome(row: Record) -> bool:
        spec = model.pipeline.live
        is_whole = spec and all(name in row for name in (spec.time, spec.user, spec.item) if name)
        is_column = is_whole or REQUEST in model.pipeline.encoder.columns
        return bool(_REQUEST_ID.fullmatch(str(row[REQUEST]))) or not is_column

    return [index for index, row in enumerate(rows) if REQUEST in row and is_outcome(row)]


class RecordedRequests:
    """Reads from a log the requests that the outcomes of one batch speak of."""

    def __init__(self, log: EventLog, model: TrainedModel) -> None:
        self._log, self._model = log, model
        self._entries: dict[str, Entry] = {}

    def completed(self, outcome: Record, place: str) -> tuple[Record, np.ndarray]:
        """The shown row with an outcome's labels, and the names of its event. An error names the `place`."""
        request, model = str(outcome[REQUEST]), self._model
        entry, item = self._entry(request, place), model.settings.item
        ignored = {REQUEST, model.settings.time, *model.labels.columns}
        shared = [name for name in outcome if name not in ignored and any(name in row for row in entry.rows)]
        if not (columns := [str(item)] if item in outcome else shared):
            spelling = f", as {item!r}" if item else ""
            raise InputError(f"{place}: send the item that this happened to{spelling}.")
        for row, names in zip(entry.rows, entry.events()[0], strict=True):
            if all(spelled(row.get(name)) == spelled(outcome[name]) for name in columns):
                return row | {name: outcome.get(name) for name in model.labels.columns}, names
        cells = listing(outcome[name] for name in columns)
        raise InputError(f"{place}: request {request} did not show {cells}. Send only what it returned.")

    def _entry(self, request: str, place: str) -> Entry:
        if request not in self._entries:
            stored = self._log.find(request) if _REQUEST_ID.fullmatch(request) else None
            try:
                self._entries[request] = Entry.decode(stored or b"")
            except Damaged:
                raise InputError(
                    f"{place}: the log has no request {listing([request])}. Send the id that /rank gave"
                    f' for "record": true, within {KEPT_SECONDS // DAY} days.'
                ) from None
        return self._entries[request]
