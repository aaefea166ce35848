"""Lets an event log stand wherever a table does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lowcross.errors import InputError
from lowcross.eventlog.places import names_log, open_log
from lowcross.eventlog.store import KEPT_SECONDS, Unavailable
from lowcross.eventlog.table import EventTable
from lowcross.eventlog.upserts import Upsert, applied
from lowcross.files import AnyPath, as_path, new_file
from lowcross.live.memory import LiveMemory
from lowcross.model.folder import check_output
from lowcross.model.trained import TrainedModel
from lowcross.progress import logger
from lowcross.tables.source import Source
from lowcross.tables.times import DAY
from lowcross.tables.writer import TableWriter


class Table(NamedTuple):
    """Some data, and what an event log tells besides."""

    data: Any
    upserts: Sequence[Upsert] = ()
    positions: Mapping[str, int] = {}  # the log's identity, and the last position that the data holds

    def updated(self, model: TrainedModel) -> TrainedModel:
        """A model with the rows that were sent for its side tables."""
        return replace(model, pipeline=applied(model.pipeline, self.upserts)) if self.upserts else model


@contextmanager
def _reading() -> Iterator[Path]:
    """A folder for a log's table."""
    try:
        with TemporaryDirectory(prefix="lowcross-") as folder:
            yield Path(folder)
    except Unavailable as error:
        raise InputError(f"the event log cannot be read ({error}).") from None


@contextmanager
def as_table(
    data: Any,
    model: TrainedModel | None = None,
    live: LiveMemory | None = None,
    named: Sequence[str] | None = None,
) -> Iterator[Table]:
    """The data as it is or, for an event log, a file of the rows that the model has not learned.

    Args:
        named: For training, the columns that options name. What the server noted about a request, such as the
            model that ranked it, is unknown to the next request. So it is left out, unless it is named.
    """
    if not any(map(names_log, places := data if isinstance(data, list | tuple) else [data])):
        yield Table(data)
        return
    if len(places) > 1:
        raise InputError(
            "an event log is read alone. To add other files, write it out with `lowcross events`."
        )
    with _reading() as folder:
        log = open_log(places[0])
        identity = log.identity()
        after = model.provenance.logs.get(identity, 0) if model else 0
        if model and log.trimmed() > after:
            logger.warning(
                f"{log.place} keeps {KEPT_SECONDS // DAY} days at the most. It has trimmed events that came"
                " after the last one that the model learned from it, and those are lost."
            )
        table = EventTable(log, after, live.learned() if live else None, only_settled=True)
        if not table.rows:
            new = " that the model has not learned, and" if model else ""
            raise InputError(f"{log.place} has no rows{new} whose --delay has passed. Wait for more events.")
        known = (
            [*named, *(model.pipeline.encoder.columns if model else ())] if named is not None else table.added
        )
        path = folder / (re.sub(r"[^\w.]+", "-", Path(log.place).name) + ".jsonl")
        table.write(path, [name for name in table.columns if name not in table.added or name in known])
        yield Table(path, table.upserts, {identity: table.through})


def write_events(place: AnyPath, out: AnyPath) -> dict[str, Any]:
    """Write an event log as a table, with one row for each item that was shown and its outcomes."""
    if not names_log(place):
        raise InputError(f"{place} is no event log. Give a server's DIR.events.sqlite, or its Redis URL.")
    check_output(path := as_path(out))
    if path.exists() and names_log(path):
        raise InputError(f"{out} is an event log, and would be lost. Write to another file.")
    with _reading() as folder, new_file(path) as draft:
        table = EventTable(open_log(place))
        if not table.rows:
            raise InputError(f"{table.log.place} has no events yet.")
        table.write(lines := folder / "events.jsonl", list(table.columns))
        source = Source(lines)
        writer = TableWriter(draft, source.columns, {})
        for chunk in source.chunks(source.columns):
            writer.write([chunk[name] for name in source.columns], [])
        writer.close()
        return {
            "rows": table.rows,
            "out": str(out),
            "columns": source.columns,
            "trimmed": bool(table.log.trimmed()),
        }
