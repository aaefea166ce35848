"""Reads what the user gave `--join`, and checks it against the log or against a model's stored tables."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.features.index import text_keys
from lowcross.features.roles import is_saved_index
from lowcross.features.sample import separator_among_ids
from lowcross.files import as_path
from lowcross.pipeline.side_tables import SideTable
from lowcross.progress import logger
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, concatenate, folded
from lowcross.tables.header import find_column
from lowcross.tables.source import Source


def _entries(join: Any) -> list[tuple[Any, str]]:
    """Each table with its key as written, or "". One is a path, PATH:KEY, a frame or (table, key)."""
    if join is None:
        return []
    is_pair = isinstance(join, tuple) and len(join) == 2 and isinstance(join[1], str)
    several = isinstance(join, list | tuple) and not (is_pair and not as_path(join[1]).suffix)
    entries = []
    for entry in join if several else [join]:
        if isinstance(entry, str | os.PathLike) and not as_path(entry).exists():
            path, _, key = str(entry).rpartition(":")
            entry = (path, key) if len(path) > 1 and "/" not in key else entry
        entries.append(entry if isinstance(entry, tuple) else (entry, ""))
    return entries


def written_paths(join: Any) -> list[str]:
    """The tables that are files, as `--join` takes them."""
    return [
        f"{data}:{key}" if key else str(data)
        for data, key in _entries(join)
        if isinstance(data, str | os.PathLike)
    ]


def _key_columns(source: Source, written: str, choices: Sequence[str], owner: str) -> tuple[str, str]:
    """The key's name among the `choices` of the log or the model, and its name in the table."""
    if written:
        ours, _, theirs = written.partition("=")
        return find_column(ours, choices, owner, " for --join"), source.find(theirs or ours, " for --join")
    common = [name for name in choices if source.has(name)]
    if len(common) != 1:
        found = f"the columns {listing(common)}" if common else "no column"
        raise InputError(
            f"{source.name} and {owner} have {found} in common, so the key is unclear. Name it as in"
            " --join FILE:KEY, or as in --join FILE:LOG_COLUMN=FILE_COLUMN where the names differ."
        )
    return common[0], source.find(common[0])


def _read(source: Source, key: str, table_key: str, names: Sequence[str]) -> SideTable:
    chunks = list(source.chunks([table_key, *names]))
    source.report_omissions(0)
    if not chunks or not names:
        raise InputError(f"{source.name} has no {'columns besides its key' if chunks else 'rows'} to join.")
    whole = concatenate(chunks, [table_key, *names], source.name)
    ids = cells.canonical(whole.single(table_key))
    if ids.null_count:
        logger.warning(f"{source.name}: {ids.null_count:,} rows have a blank {table_key!r} and are left out.")
        whole, ids = whole.select(cells.mask(ids.is_valid())), ids.drop_null()
    codes = ids.dictionary_encode().indices.to_numpy()
    if len(repeats := np.flatnonzero(codes != np.arange(len(codes)))):
        first = whole.rows[codes[repeats[0]]]
        raise whole.error(
            table_key, repeats[0], f"is also the key of row {first}. Keep one row for each key."
        )
    return SideTable(Path(source.name).name, key, ids, {name: portable(whole, name) for name in names})


def portable(chunk: Chunk, name: str) -> pa.Array:
    """The column as numbers if it has decimal commas, since the rows that it joins may have none."""
    column = chunk[name]
    if chunk.decimal_comma and column.type == pa.string() and len(cells.numbers(column)[1]):
        numbers, bad = cells.numbers(column, decimal_comma=True)
        return (
            column
            if len(bad) or separator_among_ids(column.drop_null())
            else pa.array(numbers, from_pandas=True)
        )
    return column


def _source(data: Any, number: int, encoding: str, expected: Sequence[str]) -> Source:
    return Source(data, encoding, expected[:200], f"side table {number}")


def read_tables(join: Any, log: Source, encoding: str, dropped: Sequence[str]) -> tuple[SideTable, ...]:
    """The side tables of a log. A later table's key may be a column of an earlier one."""
    tables, columns = list[SideTable](), log.columns
    for number, (data, written) in enumerate(_entries(join), 1):
        source = _source(data, number, encoding, [written.split("=")[-1]] if written else columns)
        taken = set(map(folded, columns))
        # Both may lie in folders such as dt=2024-03-01, which tell of their export and not of their rows.
        in_files = {folded(name) for part in source.parts for name in part.columns}
        names = [name for name in source.columns if folded(name) in in_files or folded(name) not in taken]
        choices = [name for name in columns if not is_saved_index(name)]
        if not written:
            choices = [name for name in choices if folded(name) in map(folded, names)]
            choices = [name for name in choices if log.has(name)] or choices
        key, table_key = _key_columns(source, written, choices, log.name)
        names = [name for name in names if name != table_key and not is_saved_index(name)]
        if clashes := [name for name in names if folded(name) in taken and name not in dropped]:
            raise InputError(
                f"{source.name} has {listing(clashes)}, and so has {log.name} or an earlier side table."
                " Rename or remove one of each."
            )
        tables.append(_read(source, key, table_key, [name for name in names if folded(name) not in taken]))
        columns = [*columns, *tables[-1].columns]
    return tuple(tables)


def replace_tables(stored: Sequence[SideTable], join: Any, encoding: str) -> tuple[SideTable, ...]:
    """A model's tables, with the given ones in the place of those that have their keys."""
    tables = list(stored)
    for number, (data, written) in enumerate(_entries(join), 1):
        if not stored:
            raise InputError("this model was trained without --join, so it has no side table to replace.")
        keys = list(dict.fromkeys(table.key for table in stored))
        source = _source(data, number, encoding, [written.split("=")[-1]] if written else keys)
        fitting = [
            table.key for table in stored if all(map(source.has, [table.key, *_wanted(table, source)]))
        ]
        key, table_key = _key_columns(
            source, written or "".join(fitting[:1]), keys, "the model's side tables"
        )
        places = [place for place, table in enumerate(stored) if table.key == key]
        place = max(places, key=lambda place: sum(map(source.has, stored[place].columns)))
        old = stored[place]
        new = tables[place] = old.replaced_by(_read(source, key, table_key, _wanted(old, source)))
        if len(new.ids) >= 20 and (old.places(text_keys(new.ids)) >= 0).sum() < 0.01 * len(old.ids):
            ours, theirs = (listing(table.ids[:2].to_pylist()) for table in (new, old))
            logger.warning(
                f"{source.name} has hardly any key of the table that it replaces: it has {ours}"
                f" where that had {theirs}. Check that the keys are written alike."
            )
    return tuple(tables)


def _wanted(table: SideTable, replacement: Source) -> list[str]:
    """The columns to read from a table's replacement."""
    return [name for name in table.columns if name not in table.from_log or replacement.has(name)]
