"""Turns logs as teams keep them, with lists of items and a table of outcomes, into labelled rows shown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.arrays import unique
from lowcross.dataset.clock import Clock, choose_clock, date_columns, has_hours
from lowcross.dataset.outcome_table import OutcomeTable, read_whole
from lowcross.dataset.request_lists import (
    ExpandedSource,
    RequestLists,
    list_separator,
    parallel_lists,
    split,
    stem,
)
from lowcross.errors import InputError, listing
from lowcross.features.roles import is_saved_index
from lowcross.pipeline.outcomes import OUTCOME_TIMES, Outcomes, latest_showings, match_keys, timed_keys
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.requests import REQUEST, find_request, is_request_id, is_session_id, request_keys
from lowcross.progress import logger
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, folded
from lowcross.tables.derived import DerivedSource
from lowcross.tables.source import Source

_ROW_ID = re.compile(r"(event|row|message)?[ _]?(id|uuid)")  # Each table may number its own rows.


def shown_rows(
    logs: Sequence[Source],
    outcomes: Source | None,
    settings: Settings,
    trained: Pipeline | None = None,
) -> list[Source]:
    """Each log with a row for every item shown, and with the labels that the outcomes give.

    A `trained` pipeline knows the items, by which lists are recognised in text, and which lists stay whole.
    """
    table = read_whole(outcomes) if outcomes else None
    logs = list(logs)
    for number, log in enumerate(logs):
        if lists := _find_lists(log, table, settings, trained or Pipeline()):
            logs[number] = ExpandedSource(log, lists, salt=number)
    if not (outcomes and table):
        return logs
    join = _join(logs, _one_item_each(table, logs[0], settings), settings)
    return [_LabelledSource(log, join, outcomes) for log in logs]


def listed_item(log: Source) -> str | None:
    """The column of items, if the log held them in lists."""
    if isinstance(log, ExpandedSource):
        return log.lists.item
    return listed_item(log.inner) if isinstance(log, DerivedSource) else None


def holds_lists(records: Chunk, item: str | None) -> bool:
    """Whether a few rows, as Python gave them, have lists of items."""
    column = records.columns.get(item or "")
    return type(column) is list and isinstance(column[0], list | tuple | np.ndarray)


def _first_rows(log: Source, names: Sequence[str]) -> Chunk:
    if (first := next(log.chunks(log.readable(names)), None)) is None:
        raise InputError(f"{log.name} has no rows.")
    return first


def _clock(first_rows: Chunk, settings: Settings) -> Clock | None:
    named = [name for name in first_rows.columns if folded(name) == folded(settings.time or "")]
    settings = replace(settings, time=next(iter(named), None))
    return choose_clock(first_rows, settings, date_columns(first_rows, settings))


def _find_lists(
    log: Source, table: Chunk | None, settings: Settings, trained: Pipeline
) -> RequestLists | None:
    """The log's column of items, if it holds lists. That is the --item, or one that the outcomes name."""
    items = [settings.item] if settings.item else list(table.columns) if table else []
    pairs = [(log.find(item), item) for item in items if log.has(item)]
    pairs += [
        (name, item)
        for item in items
        if not log.has(item)
        for name in log.columns
        if stem(name) == stem(item)
    ]
    pairs.sort(key=lambda pair: "click" in pair[0].lower())  # Such a list is rather the user's history.
    encoder, known = trained.encoder, pa.array([], pa.string())
    if (feature := encoder.features.get(settings.item or "")) and feature.role == "categorical":
        known = encoder.vocabulary(feature.fields[0]).values
    first = next(log.chunks([name for name, _ in pairs]), None) if pairs else None
    for column, item in pairs if first else ():
        assert first
        theirs = [table[name] for name in table.columns if stem(name) == stem(item)] if table else []
        ids = [
            cells.canonical(ids.flatten() if cells.is_list(ids) else ids)
            for ids in filter(cells.is_usable, theirs)
        ]
        if separator := list_separator(first[column], pa.concat_arrays([known, *ids])):
            break
    else:
        return None
    first = _first_rows(log, log.columns)
    kept = [name for name, feature in encoder.features.items() if feature.POOLED]
    parallel = parallel_lists(first, column, separator, [*settings.multi, *kept])
    lists = RequestLists(column, column if log.has(item) else item, separator, parallel, settings.position)
    if trained.request:
        return replace(lists, numbered=trained.request == (REQUEST,))
    return replace(lists, numbered=not _marks_requests(next(lists.expand(first), None), settings))


def _marks_requests(flat: Chunk | None, settings: Settings) -> bool:
    """Whether the columns by which requests would be recognised tell the log's rows apart."""
    if flat is None or any(folded(name) == folded(settings.request or "") for name in flat.columns):
        return True
    clock = _clock(flat, settings)
    seconds = clock.read(flat) if clock else np.empty(0)
    columns = find_request(flat, replace(settings, request=None), clock.column if clock else None, seconds)
    return len(unique(request_keys(flat, columns))) > 0.99 * len(unique(flat.rows))


def _one_item_each(table: Chunk, log: Source, settings: Settings) -> Chunk:
    """The outcomes with the log's name for the item, and a row for each item if a row lists several."""
    item = listed_item(log) or settings.item
    if not item or not log.has(item):
        return table
    names = sorted(table.columns, key=lambda name: folded(name) != folded(item))
    if not (name := next((name for name in names if stem(name) == stem(item)), None)):
        return table
    shown = cells.canonical(_first_rows(log, [item])[item])
    separator = list_separator(table[name], shown)
    items = split(table[name], separator) if separator else table[name]
    others = replace(table, columns={key: column for key, column in table.columns.items() if key != name})
    if separator:
        others, items = others.take(pc.list_parent_indices(items).to_numpy()), items.flatten()
    return replace(others, columns={**others.columns, item: items})


@dataclass(frozen=True)
class _Join:
    """Gives the rows of a log their labels."""

    labels: list[str]  # all of them, in their order
    given: list[str]  # those that the outcomes give
    keys: list[str]
    clock: Clock | None  # of the log, if outcomes are matched by their times too
    outcomes: Outcomes
    positive: str | None  # as the user spells the first label

    def columns(self, chunk: Chunk) -> dict[str, pa.Array]:
        keys = match_keys(chunk, self.keys)
        values, seconds = self.outcomes.of_rows(
            timed_keys(keys, self.clock.read(chunk)) if self.clock else keys
        )
        columns = dict(zip(self.given, map(pa.array, values.T.copy()), strict=True))
        if self.positive and self.labels[0] in columns:
            columns[self.labels[0]] = pc.if_else(values[:, 0] > 0, self.positive, f"not {self.positive}")
        happened = np.full((len(chunk), len(self.labels)), np.nan)
        happened[:, [self.labels.index(name) for name in self.given]] = seconds
        return columns | {
            OUTCOME_TIMES: pa.FixedSizeListArray.from_arrays(happened.ravel(), len(self.labels))
        }


def _join(logs: list[Source], rows: Chunk, settings: Settings) -> _Join:
    log, first = logs[0], _first_rows(logs[0], logs[0].columns)
    labels = list(dict.fromkeys(filter(None, [*settings.label.split(","), *settings.value_label])))
    if not (given := [name for name in labels if not log.has(name)]):
        has = f"{log.name} has the label {listing(labels)} already" if labels else "no label is named"
        raise InputError(f"{has}. Give --label a new name, such as click, for what {rows.origin} holds.")
    clock = _clock(first, settings)
    table = OutcomeTable(rows, settings, clock, bool(clock and has_hours(clock.read(first))))
    made = log.added if isinstance(log, ExpandedSource) else []
    unusable = set(map(folded, [*labels, *table.dates, *made, settings.weight or ""]))
    keys = {
        name: theirs
        for name, values in first.columns.items()
        if (theirs := table.column(name)) and folded(name) not in unusable and not is_saved_index(name)
        if not pa.types.is_nested(values.type)
    }
    keys = _checked_keys(logs, rows, keys)
    values, unknown = table.values(given), np.full(len(rows), np.nan)
    seconds = np.stack([unknown if (read := table.seconds(name)) is None else read for name in given], axis=1)
    moments = table.shown_seconds()
    moments = np.fmin.reduce(seconds, axis=1) if moments is None else moments
    requests = [name for name in keys if is_request_id(name) or name == settings.request]
    names_request = not all(map(is_session_id, requests))  # A session may repeat an item.
    item = listed_item(log) or settings.item
    lacks_item = item and folded(item) not in map(folded, keys)
    if (names_request or lacks_item) and len(unique(match_keys(first, list(keys)))) < 0.7 * len(first):
        raise _no_item(rows, list(keys))
    by_time = clock if np.isfinite(moments).any() and not names_request else None
    hashes = match_keys(rows, list(keys.values()))
    hashes, unmatched = _matched(logs, list(keys), hashes, by_time, moments), hashes
    if by_time:  # Outcomes from before the log began tell nothing of its zone.
        during = moments >= np.fmin.reduce(by_time.read(first), initial=np.inf)
        count = np.count_nonzero(hashes[during])
        few = 0 < count < during.sum() / 3
        if few and (untimed := np.count_nonzero(_matched(logs, list(keys), unmatched[during]))) > 3 * count:
            raise InputError(
                f"{untimed - count:,} outcomes in {rows.origin} come before their item was shown, and only"
                f" {count:,} after. If one table's times have no zone, give it with --timezone."
            )
    _report(log, rows, list(keys), hashes, bool(by_time))
    if clock and len(matched := moments[hashes != 0]) and np.isfinite(matched).all():
        _refuse_early_end(logs, rows, clock, matched)
    outcomes = Outcomes.of(hashes, values, seconds)
    return _Join(labels, given, list(keys), by_time, outcomes, settings.positive)


def _refuse_early_end(logs: list[Source], rows: Chunk, clock: Clock, moments: np.ndarray) -> None:
    """Rows that were shown after the export of the outcomes would all count as negatives."""
    # An outcome that has only a date may have come at any time of that day.
    last, counts = moments.max() + (0 if has_hours(moments) else 86400), np.zeros(2, np.int64)
    for chunk in (chunk for log in logs for chunk in log.chunks(clock.columns)):
        counts += np.bincount(clock.read(chunk) > last, minlength=2)
    if counts[1] > 0.02 * counts[0] and counts[1] * len(moments) > 30 * counts[0]:
        raise InputError(
            f"{counts[1]:,} rows were shown after the last outcome in {rows.origin}, and would all count as"
            " negatives. Export both tables up to the same time, and check --timezone."
        )


def _no_item(rows: Chunk, keys: list[str]) -> InputError:
    return InputError(
        f"{rows.origin} has only {listing(keys)} in common with the log, which does not tell which item is"
        " meant. Give the items' column the same name in both."
    )


def _checked_keys(logs: list[Source], rows: Chunk, keys: dict[str, str]) -> dict[str, str]:
    """The columns that both tables have, without an id by which each numbers its own rows."""
    for name in [name for name in keys if _ROW_ID.fullmatch(folded(name)) and len(keys) > 2]:
        others = {ours: theirs for ours, theirs in keys.items() if ours != name}
        with_id, without = (
            _matched(logs, list(some), match_keys(rows, list(some.values()))) for some in (keys, others)
        )
        if np.count_nonzero(with_id) < np.count_nonzero(without) / 10:
            keys = others
    if not keys:
        raise InputError(
            f"{rows.origin} and {logs[0].name} have no column in common besides times. Give both the ids of"
            " the request and the item, or of the user and the item, under the same names."
        )
    return keys


def _matched(
    logs: list[Source],
    names: list[str],
    keys: np.ndarray,
    clock: Clock | None = None,
    moments: np.ndarray | float = np.nan,
) -> np.ndarray:
    """The outcomes' keys, with 0 for one that matches no row. With a clock, each goes to one showing."""
    wanted, shown_keys, shown_seconds = pa.array(keys[keys != 0]).unique(), [keys[:0]], [np.empty(0)]
    wanted = np.sort(np.append(wanted, np.iinfo(np.int64).max))
    for chunk in (chunk for log in logs for chunk in log.chunks([*names, *(clock.columns if clock else ())])):
        hashes = match_keys(chunk, names)
        matches = wanted[wanted.searchsorted(hashes)] == hashes
        shown_keys.append(hashes[matches])
        shown_seconds += [clock.read(chunk)[matches]] if clock else []
    if not clock:
        return np.asarray(keys * np.isin(keys, np.concatenate(shown_keys)))
    moments = np.where(np.isnan(moments), np.inf, moments)
    latest = latest_showings(keys, moments, np.concatenate(shown_keys), np.concatenate(shown_seconds))
    return np.asarray(timed_keys(keys, latest) * np.isfinite(latest))


def _report(log: Source, rows: Chunk, keys: list[str], matched: np.ndarray, by_time: bool) -> None:
    """Say how the tables were joined, and refuse outcomes of which hardly any match."""
    count, how = np.count_nonzero(matched), listing(keys) + by_time * ", each to the last showing before it"
    if count <= 0.001 * len(rows):
        first, spelled = _first_rows(log, keys), {folded(name): name for name in rows.columns}
        ours = listing(first[name][0].as_py() for name in keys)
        theirs = listing(rows[spelled[folded(name)]][0].as_py() for name in keys)
        raise InputError(
            f"{count:,} of the {len(rows):,} outcomes in {rows.origin} match a row of {log.name} by {how}."
            f" The first outcome has {theirs}, and the first row {ours}. Check that both cover the same"
            " period and write those columns alike, and rename any that means something else in each."
        )
    repeats = count - len(unique(matched[matched != 0]))
    notes = [f"{count:,} of {len(rows):,} outcomes match a row that was shown, by {how}."]
    if count < len(rows):
        notes.append(f"The first that matches none is in {rows.place(int((matched == 0).argmax()))}.")
    if repeats:
        notes.append(f"{repeats:,} are further outcomes of a row, in which each label counts once.")
    logger.info(" ".join(notes))


class _LabelledSource(DerivedSource):
    """A log with the labels that its outcomes give it."""

    def __init__(self, inner: Source, join: _Join, outcomes: Source) -> None:
        super().__init__(inner, join.given)
        self._join, self._outcomes, self.carried = join, outcomes, [OUTCOME_TIMES]

    def protect(self, out: Any) -> None:
        super().protect(out)
        self._outcomes.protect(out)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        join = self._join
        labels = {folded(name): name for name in join.given}
        needed = [*join.keys, *(join.clock.columns if join.clock else ())]
        for chunk in self.inner.chunks([*(name for name in names if folded(name) not in labels), *needed]):
            columns = {**chunk.columns, **join.columns(chunk)}
            wanted = {name: columns[labels.get(folded(name), name)] for name in [*names, OUTCOME_TIMES]}
            yield replace(chunk, columns=wanted)
