"""Opens a job's data and side tables, and finds the columns that its settings name. It reads no whole log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lowcross.dataset.clock import choose_clock, date_columns
from lowcross.dataset.label_survey import label_columns
from lowcross.dataset.outcome_table import open_outcomes
from lowcross.dataset.shown import shown_rows
from lowcross.dataset.split import TEST, TRAIN, VALID
from lowcross.errors import InputError, listing
from lowcross.live.spec import HISTORY
from lowcross.pipeline.joins import read_tables, replace_tables, written_paths
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.side_tables import SideTable
from lowcross.pipeline.versions import RowTime
from lowcross.progress import logger
from lowcross.schema.settings import Settings
from lowcross.tables.header import Header
from lowcross.tables.remote import as_written
from lowcross.tables.source import Source

_NAMING_A_COLUMN = ("weight", "group", "time", "user", "item", "position", "request")


@dataclass(frozen=True)
class LogFiles:
    """The data of a job, ready to be read."""

    sources: dict[int, Source]  # the data under TRAIN, and any that was given as VALID or TEST
    tables: tuple[SideTable, ...]
    join_paths: list[str]  # the side tables that were given as files
    header: Header  # the data's columns, and those of the side tables
    labels: list[str]  # their columns
    settings: Settings  # as they were given, with the columns spelled as the log spells them
    outcomes: Source | None = None  # which the sources are joined to already

    @property
    def outcome_paths(self) -> list[str]:
        """The files of the outcomes."""
        return [as_written(part.path) for part in (self.outcomes.parts if self.outcomes else ()) if part.path]

    @property
    def special(self) -> dict[str, str]:
        """The columns that are never features, each with the option that named it."""
        named = {getattr(self.settings, option): option for option in ("weight", "position")}
        return {name: option for name, option in named.items() if name} | dict.fromkeys(self.labels, "label")


def open_log(
    data: Any,
    valid: Any,
    test: Any,
    settings: Settings,
    join: Any = None,
    stored: Sequence[SideTable] = (),
    outcomes: Any = None,
) -> LogFiles:
    """`join` holds side tables as the user gave them. They replace any that are `stored` in a model."""
    names = dict.fromkeys([settings.label, *settings.label.split(",")[:50], *settings.value_label])
    sources = {
        part: Source(rows, settings.encoding, list(filter(None, names)), skip_bad=settings.skip_bad_rows)
        for part, rows in {TRAIN: data, VALID: valid, TEST: test}.items()
        if rows is not None
    }
    happened = None if outcomes is None else open_outcomes(outcomes, sources[TRAIN], settings)
    sources = dict(zip(sources, shown_rows(list(sources.values()), happened, settings), strict=True))
    source = sources[TRAIN]
    row_time = partial(_row_time, source, settings)
    if stored:
        tables = replace_tables(stored, join, settings, row_time)
    else:
        tables = read_tables(join, source, settings, row_time)
    header = source.header.extended(name for table in tables for name in table.columns)
    for part in source.parts:
        if extra := [name for name in part.columns if not header.has(name)]:
            logger.warning(f"{part.name} has {listing(extra)}, which {source.name} lacks. They are not used.")
    if VALID in sources and settings.split:
        raise InputError("--valid already says which rows validate. Leave out --split.")
    labels = label_columns(header, settings)
    return LogFiles(
        sources, tables, written_paths(join), header, labels, _spelled(settings, header, labels), happened
    )


def _row_time(log: Source, settings: Settings, tables: Sequence[SideTable]) -> RowTime | None:
    """The log's column of times, as its first rows show it. It may come from one of the tables."""
    pipeline = Pipeline(tables=tuple(tables))
    if settings.time:
        settings = replace(
            settings, time=log.header.extended(pipeline.joined).find(settings.time, " for --time")
        )
    first = next(pipeline.read(log, [settings.time] if settings.time else log.columns), None)
    clock = choose_clock(first.chunk, settings, date_columns(first.chunk, settings)) if first else None
    return RowTime(clock.column, clock.form, clock.zone) if clock else None


def _spelled(settings: Settings, header: Header, labels: list[str]) -> Settings:
    """The settings, with every column that they name as the log spells it."""
    columns: dict[str, Any] = {
        option: header.find(name, f" for --{option}")
        for option in _NAMING_A_COLUMN
        if (name := getattr(settings, option))
    }
    for option, name in columns.items():
        if name in labels:
            raise InputError(f"the label {name!r} cannot also be --{option}.")
    keys = [columns[option] for option in ("user", "item", "time", "position") if option in columns]
    if len(set(keys)) < len(keys):
        raise InputError("--user, --item, --time and --position must name different columns.")
    if settings.history and not (settings.user and settings.item):
        raise InputError("--history needs --user and --item.")

    def attended(name: str) -> str:
        return name if settings.history and name == HISTORY else header.find(name, " for --attend")

    attend = tuple("=".join(map(attended, pair.split("="))) for pair in settings.attend)
    return replace(settings, label=",".join(labels), attend=attend, **columns)
