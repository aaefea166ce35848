"""Reads what the user gave `--join`, and checks it against the log or against a model's stored tables."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError, listing
from lowcross.features.index import text_keys
from lowcross.features.roles import is_saved_index
from lowcross.features.sample import separator_among_ids
from lowcross.files import as_path
from lowcross.live.spec import hashes
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.repeats import Repeats
from lowcross.pipeline.side_tables import SideTable, key_ids
from lowcross.pipeline.versions import RowTime, dates_versions, find_start, names_validity, read_versions
from lowcross.progress import logger
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, concatenate, folded
from lowcross.tables.header import find_column
from lowcross.tables.remote import as_written, is_url
from lowcross.tables.source import Source

_CHECKED_ROWS = 1 << 16  # at a time

Keys = dict[str, str]  # for each column of a key, its name in the log and its name in the table
# Looks for the log's times, given the tables that were joined so far. Only a table of versions needs them.
FindTime = Callable[[Sequence[SideTable]], RowTime | None]


def _entries(join: Any) -> list[tuple[Any, list[str]]]:
    """Each table with its key as written, if it has one. One is a path, PATH:KEY, a frame or (table, key)."""
    if join is None:
        return []
    several = isinstance(join, list | tuple) and not _is_pair(join)
    entries = []
    for entry in join if several else [join]:
        if is_url(entry):  # Other colons come before a secret, a port or the minutes of a time.
            written = re.fullmatch(r"(.*):([^\d/@&?:][^/@&?:]*)", entry)
            entry = written.groups() if written else entry
        elif isinstance(entry, str | os.PathLike) and not as_path(entry).exists():
            path, _, key = str(entry).rpartition(":")
            entry = (path, key) if len(path) > 1 and "/" not in key else entry
        data, key = entry if isinstance(entry, tuple) else (entry, [])
        entries.append((data, list(filter(None, key.split(",") if isinstance(key, str) else key))))
    return entries


def _is_pair(join: Sequence[Any]) -> bool:
    """Whether this is one table and its key, and not two tables."""
    if not isinstance(join, tuple) or len(join) != 2:
        return False
    names = join[1] if isinstance(join[1], list | tuple) else [join[1]]
    return all(isinstance(name, str) and not (is_url(name) or Path(name).suffix) for name in names)


def written_paths(join: Any) -> list[str]:
    """The tables that are files, as `--join` takes them."""
    return [
        as_written(data) + (f":{','.join(key)}" if key else "")
        for data, key in _entries(join)
        if isinstance(data, str | os.PathLike)
    ]


def _source(data: Any, number: int, encoding: str, written: list[str], choices: Sequence[str]) -> Source:
    expected = [pair.split("=")[-1] for pair in written] or choices[:200]
    return Source(data, encoding, expected, f"side table {number}")


def _named_keys(source: Source, written: list[str], choices: Sequence[str], owner: str) -> Keys:
    """The key that the user wrote, among the `choices` of the log or the model."""
    if (whole := ",".join(written)).partition("=")[0] in choices:  # A column's name may hold a comma.
        written = written if "," in whole.partition("=")[2] else [whole]
    return {
        find_column(ours, choices, owner, " for --join"): source.find(theirs or ours, " for --join")
        for ours, _, theirs in (pair.partition("=") for pair in written)
    }


def _shared_keys(table: Chunk, common: Keys, settings: Settings, owner: str) -> Keys:
    """The key among the columns that both have. It is all of them, if no one of them tells the rows apart."""
    if len(common) > 1:
        common = {ours: name for ours, name in common.items() if not dates_versions(name, table, settings)}
    is_unique = (pc.count_distinct(key_ids(table, [name])).as_py() == len(table) for name in common.values())
    if not common or (len(common) > 1 and any(is_unique)):
        raise _unclear_key(table.origin, owner, common)
    return common


def _unclear_key(table: str, owner: str, common: Collection[str]) -> InputError:
    shared = f"the columns {listing(common)}" if common else "no column"
    return InputError(
        f"{table} and {owner} have {shared} in common, so the key is unclear. Name it as in"
        " --join FILE:KEY, or as in --join FILE:LOG_COLUMN=FILE_COLUMN where the names differ."
    )


def _whole(source: Source, names: Sequence[str]) -> Chunk:
    chunks = list(source.chunks(names))
    source.report_omissions(0)
    if not chunks:
        raise InputError(f"{source.name} has no rows to join.")
    return concatenate(chunks, names, source.name)


def _side_table(
    table: Chunk,
    keys: Keys,
    settings: Settings,
    find_time: Callable[[], RowTime | None],
    stored: SideTable | None = None,
) -> SideTable:
    """A file's rows, with one for each key or for each version of it. They may replace a `stored` table."""
    ids = key_ids(table, list(keys.values()))
    if ids.null_count:
        logger.warning(
            f"{table.origin}: {ids.null_count:,} rows have a blank {listing(keys.values())} and are left out."
        )
        table, ids = table.select(cells.mask(ids.is_valid())), ids.drop_null()
    names = [name for name in table.columns if name not in keys.values()]
    content = replace(table, columns={name: table[name] for name in names})
    repeats, versions = Repeats(content, text_keys(ids)), None
    changing = repeats.differing(names)
    dating = [name for name in names if names_validity(name) and len(table[name].unique()) > 1]
    dating = [name for name in dating if not (stored and name in stored.columns)]  # A feature stays one.
    clock = find_time() if changing or dating else None
    start = find_start(content, [*changing, *(dating if clock else [])], settings, clock)
    dropped = [name for name in names if any(fnmatchcase(name, pattern) for pattern in settings.drop)]
    read = (
        [name for name in names if name in stored.columns]
        if stored
        else [name for name in names if name not in dropped]
    )
    if start and (start in dating or set(changing).intersection(read) - {start}):
        if not clock:
            raise InputError(
                f"{table.origin} has several versions of a key, by {start!r}, and the log has no times"
                " by which to choose one. Train with --time, and name the log's column of times."
            )
        versions, spent = read_versions(content, text_keys(ids), start, settings, clock)
        lasting = np.flatnonzero(versions.starts < versions.ends)
        content, ids, versions = content.take(lasting), ids.take(lasting), versions.take(lasting)
        repeats = Repeats(content, versions.keys, versions.starts)
    else:  # Snapshots in which nothing changes hold for all times.
        spent = [start] if start else []
    names = read if stored else [name for name in names if name not in spent]
    rows, content = repeats.merged(names, [name for name in read if name not in spent], ids)
    if not names or not len(rows):
        raise InputError(f"{table.origin} has no {'rows' if names else 'columns besides its key'} to join.")
    return SideTable(
        Path(table.origin).name,
        tuple(keys),
        ids if len(rows) == len(ids) else ids.take(rows),
        {name: portable(content, name) for name in names},
        versions=versions and versions.take(rows),
        lines=replace(content, columns={}),
    )


def portable(chunk: Chunk, name: str) -> pa.Array:
    """The column without decimal commas, since the rows that it joins may have none."""
    column = chunk[name]
    if not (chunk.decimal_comma and column.type == pa.string() and len(cells.numbers(column)[1])):
        return column
    numbers, bad = cells.numbers(column, decimal_comma=True)
    if separator_among_ids(cells.canonical(column).drop_null()):
        return column
    if not len(bad):
        return pa.array(numbers, from_pandas=True)
    holds_lists = cells.mask(pc.match_substring_regex(column.take(bad), ",.*,")).any()
    if holds_lists or len(bad) >= np.isfinite(numbers).sum():
        return column
    return pc.if_else(np.isfinite(numbers), pc.replace_substring(column, ",", "."), column)


def read_tables(join: Any, log: Source, settings: Settings, find_time: FindTime) -> tuple[SideTable, ...]:
    """The side tables of a log. A later table's key may be a column of an earlier one."""
    tables, columns = list[SideTable](), log.columns
    for number, (data, written) in enumerate(_entries(join), 1):
        choices = [name for name in columns if not is_saved_index(name)]
        source = _source(data, number, settings.encoding, written, choices)
        keys = _named_keys(source, written, choices, log.name)
        whole = _whole(
            source, [name for name in source.columns if name in keys.values() or not is_saved_index(name)]
        )
        # Both may lie in folders such as dt=2024-03-01, which tell of their export and not of their rows.
        in_files = {folded(name) for part in source.parts for name in part.columns}
        if not keys:
            common = [name for name in choices if folded(name) in in_files]
            common = [name for name in common if log.has(name)] or common
            keys = _shared_keys(whole, {name: source.find(name) for name in common}, settings, log.name)
        if any(part.decimal_comma for part in log.parts):  # Among the log's cells, 1,5 passes for a number.
            whole = replace(whole, decimal_comma=True)
        table = _side_table(whole, keys, settings, partial(find_time, tuple(tables)))
        taken = set(map(folded, columns))
        clashes = [name for name in table.columns if folded(name) in taken & in_files]
        if clashes := [name for name in clashes if name not in settings.drop]:
            raise InputError(
                f"{source.name} has {listing(clashes)}, and so has {log.name} or an earlier side table."
                " Rename or remove one of each, or add them to the key, as in --join FILE:A,B."
            )
        tables.append(table.with_columns([name for name in table.columns if folded(name) not in taken]))
        columns = [*columns, *tables[-1].columns]
    return tuple(tables)


def replace_tables(
    stored: Sequence[SideTable], join: Any, settings: Settings, find_time: FindTime
) -> tuple[SideTable, ...]:
    """A model's tables, with the given ones in the place of those that have their keys."""
    tables, owner = list(stored), "the model's side tables"
    for number, (data, written) in enumerate(_entries(join), 1):
        if not stored:
            raise InputError("this model was trained without --join, so it has no side table to replace.")
        choices = list(dict.fromkeys(name for table in stored for name in table.keys))
        source = _source(data, number, settings.encoding, written, choices)
        keys = _named_keys(source, written, choices, owner)
        fitting = [
            table
            for table in stored
            if (set(table.keys) == set(keys) if keys else all(map(source.has, table.keys)))
        ]
        if not fitting:
            raise _unclear_key(source.name, owner, list(filter(source.has, choices)))
        old = max(fitting, key=lambda table: sum(map(source.has, table.columns)))
        keys = {name: keys.get(name) or source.find(name) for name in old.keys}
        wanted = [name for name in old.columns if name not in old.from_log or source.has(name)]
        others = [name for name in source.readable(source.columns) if folded(name) not in map(folded, wanted)]
        whole = _whole(source, list(dict.fromkeys([*keys.values(), *wanted, *others])))
        place = stored.index(old)
        new = _side_table(whole, keys, settings, partial(find_time, stored[:place]), old)
        tables[place] = old.replaced_by(new)
        if shares_few_keys(old, new):
            ours, theirs = (listing(table.ids[:2].to_pylist()) for table in (new, old))
            logger.warning(
                f"{source.name} has hardly any key of the table that it replaces: it has {ours}"
                f" where that had {theirs}. Check that the keys are written alike."
            )
    return tuple(tables)


def shares_few_keys(old: SideTable, new: SideTable) -> bool:
    """Whether a table has hardly any key of the one that it replaces."""
    return len(new.ids) >= 20 and bool((old.places(text_keys(new.ids)) >= 0).sum() < 0.01 * len(old.ids))


def check_cells(pipeline: Pipeline, rows: Chunk) -> None:
    """Refuse rows of a side table unless the model can read them. The error names the row and the cell."""
    features, live = pipeline.encoder.features, pipeline.live
    for start in range(0, len(rows), _CHECKED_ROWS):
        piece = (
            rows
            if len(rows) <= _CHECKED_ROWS
            else rows.take(np.arange(start, min(start + _CHECKED_ROWS, len(rows))))
        )
        for name in piece.columns:
            if name in features:
                features[name].read([features[name]], piece)
            if live and name in live.needs[1:]:
                hashes(piece, name, live.separators.get(name))
