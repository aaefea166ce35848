"""Side tables, such as one of users and one of items, which are left-joined to the rows by a key."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.index import KeyIndex, text_keys
from lowcross.live.spec import hashes
from lowcross.pipeline.batch import AnyBatch
from lowcross.pipeline.versions import RowTime, Versions
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, Taken, join_arrays

UNKNOWN_KEY, BLANK_KEY, NO_VERSION = -1, -2, -3  # in the place of a row of the table

Values = tuple[np.ndarray, np.ndarray]  # the hash of each value in some cells, and its cell's place


def key_ids(chunk: Chunk, names: Sequence[str]) -> pa.Array:
    """Each row's key as one text, or null if any of its columns is blank."""
    ids = [cells.canonical(chunk.single(name)) for name in names]
    if len(ids) == 1:
        return ids[0]
    return pc.binary_join_element_wise(*(pc.replace_substring(part, ",", ",,") for part in ids), " , ")


class SideTable:
    """A table in memory, which never changes. It has one row for each key, or for each version of a key.

    Args:
        keys: The log's columns that it is joined by. `key` names them in one text.
        from_log: The columns that training copied from the log, which the user's file need not have.
        lines: A chunk without columns, which tells where in its file each row stood.
    """

    def __init__(
        self,
        name: str,
        keys: str | Sequence[str],
        ids: pa.Array,
        columns: dict[str, pa.Array],
        from_log: Sequence[str] = (),
        versions: Versions | None = None,
        lines: Chunk | None = None,
    ) -> None:
        self.name, self.ids, self.columns, self.versions = name, ids, columns, versions
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        self.key = ",".join(self.keys)
        self.from_log = [column for column in from_log if column in columns]
        self._lines = Chunk({}, name, np.arange(1, len(ids) + 1)) if lines is None else lines
        newest = versions.newest if versions else np.arange(len(ids))
        self.hashes, self._values = text_keys(ids), dict[str, Values]()
        self._index = KeyIndex(self.hashes[newest], newest + 1)

    @property
    def needs(self) -> list[str]:
        """The log's columns that choose a row."""
        return [*self.keys, self.versions.clock.column] if self.versions else list(self.keys)

    @cached_property
    def cells(self) -> Chunk:
        """The columns as a chunk, whose errors name the table's file and row."""
        return replace(self._lines, columns=self.columns)

    def values(self, name: str, split: Callable[[pa.Array], Values]) -> Values:
        """What `split` makes of a whole column. The first result is kept."""
        if name not in self._values:
            self._values[name] = split(self.columns[name])
        return self._values[name]

    def ids_of(self, chunk: Chunk) -> pa.Array:
        """The keys of some rows of the log, as `ids` writes them."""
        return key_ids(chunk, self.keys)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The row for each hash of an id, or UNKNOWN_KEY. Of several versions it is the newest."""
        return self._index.find(keys) - 1

    def places_at(self, keys: np.ndarray, seconds: np.ndarray | float) -> np.ndarray:
        """The same, with the version that held at each time, or NO_VERSION. NaN is after all times."""
        places = self.places(keys)
        if not self.versions:
            return places
        current = self.versions.at(
            places.clip(0), np.broadcast_to(np.nan_to_num(seconds, nan=1e300), len(keys))
        )
        return np.where(places < 0, places, np.where(current < 0, NO_VERSION, current))

    def join(self, batch: AnyBatch, wanted: Collection[str], number: int) -> AnyBatch:
        """The batch with this table's `wanted` columns, if it has the key. `number` names the table there."""
        chunk, names = batch.chunk, [name for name in self.columns if name in wanted]
        if not names or not all(name in chunk.columns for name in self.keys):
            return batch
        keys = hashes(chunk, self.key) if len(self.keys) == 1 else text_keys(self.ids_of(chunk))
        seconds = self.versions.clock.of_rows(chunk) if self.versions else np.nan
        if self.versions and batch.times is not None:  # In a log, a row without a time counts as the oldest.
            seconds = np.where(np.isnan(batch.times), -np.inf, seconds)
        matches = np.where(keys == 0, BLANK_KEY, self.places_at(keys, seconds))
        rows = Taken(self.cells, np.maximum(matches, -1))
        columns = {name: _filled(chunk, name, rows) if name in chunk.columns else rows for name in names}
        joined_from = {**chunk.joined_from, **dict.fromkeys(names, self.cells)}
        chunk = replace(chunk, columns={**chunk.columns, **columns}, joined_from=joined_from)
        return replace(batch, chunk=chunk, matches={**batch.matches, number: matches})

    # Tables that are made from this one

    def _with(self, columns: dict[str, pa.Array], from_log: Sequence[str]) -> "SideTable":
        table = copy(self)
        vars(table).pop("cells", None)
        table._values = {}
        table.columns, table.from_log = columns, [name for name in dict.fromkeys(from_log) if name in columns]
        return table

    def with_columns(self, names: Collection[str]) -> "SideTable":
        """The table with only those of its columns that are among these."""
        return self._with({name: self.columns[name] for name in self.columns if name in names}, self.from_log)

    def with_log_columns(self, columns: dict[str, pa.Array]) -> "SideTable":
        """The table with columns that were copied from the log."""
        return self._with(self.columns | columns, [*self.from_log, *columns])

    def replaced_by(self, new: "SideTable") -> "SideTable":
        """The new table. It takes the columns that it lacks from this one, for the keys that both have."""
        rows = Taken(self.cells, self.places(new.hashes))
        carried = {name: rows.cells(name) for name in self.columns if name not in new.columns}
        return new._with(new.columns | carried, self.from_log)

    def upserted(self, rows: Chunk, now: float) -> "SideTable":
        """The table with these rows added, or in the place of those with their keys. Of equals the last wins.

        A column that the rows lack is blank, except that one copied from the log keeps its cells. In a table
        of versions each row is a new version, which begins at the time that it gives, or else `now`.
        The rows that the table had keep their places.
        """
        ids, size = self.ids_of(rows), len(self.ids)
        for name in self.keys if ids.null_count else ():
            if len(blank := np.flatnonzero(cells.mask(cells.canonical(rows[name]).is_null()))):
                raise rows.error(name, blank[0], "is no key. Give every row its key.")
        keys, versions = text_keys(ids), self.versions
        places = self.places(keys)
        if versions:
            starts = versions.starts_of(rows, now)
            latest = versions.at(places.clip(0), starts)
            places = np.where((places >= 0) & (latest >= 0) & (versions.starts[latest] == starts), latest, -1)
            keys = keys + starts.view(np.int64)
        last = np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])
        added, changed = last[places[last] < 0], last[places[last] >= 0]
        origins = np.append(np.arange(size), size + added)  # among the table's rows, followed by the new
        origins[places[changed]] = size + changed
        given = {name: rows[name] for name in self.columns if name in rows.columns}
        kept = Taken(self.cells, self.places(text_keys(ids)))
        for name in self.from_log:
            given[name] = _filled(rows, name, kept) if name in given else kept.cells(name)
        columns = {
            name: join_arrays(name, [column, _typed_like(column, given.get(name, pa.nulls(len(rows))))]).take(
                origins
            )
            for name, column in self.columns.items()
        }
        if not len(added) and not versions:
            return self._with(columns, self.from_log)
        if versions:
            versions = versions.followed_by(text_keys(ids), starts).take(origins)
        ids = pa.concat_arrays([self.ids, ids.take(added)])
        return SideTable(self.name, self.keys, ids, columns, self.from_log, versions)

    # Saving

    def _serialised(self, more: Mapping[str, Any]) -> pa.Buffer:
        """The ids, the columns, and then the arrays that are no columns: those of versions, and `more`."""
        key = self.keys if len(self.keys) > 1 else self.key
        about: dict[str, Any] = {"name": self.name, "key": key, "from_log": self.from_log}
        if self.versions:
            about["versions"] = {"clock": asdict(self.versions.clock), "column": self.versions.column}
            more = {"starts": self.versions.starts, "ends": self.versions.ends, **more}
        if more:
            about["more"] = list(more)
        batch = pa.record_batch(
            [self.ids, *self.columns.values(), *more.values()],
            ["", *self.columns, *more],
            metadata={"lowcross": json.dumps(about)},
        )
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write(batch)
        return sink.getvalue()

    def digest(self) -> str:
        """A checksum of its content. Checkpoints store it, so it can never change."""
        return hashlib.sha256(self._serialised({})).hexdigest()

    def save(self, path: Path) -> None:
        """Write it as an Arrow file whose first column holds the ids."""
        lines = self._lines
        origins = {} if lines.origins is None else {"origins": lines.origins}
        path.write_bytes(self._serialised({"rows": lines.rows} | origins))

    @classmethod
    def load(cls, content: bytes) -> "SideTable":
        """Read what `save` wrote."""
        batch = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)
        batch.validate(full=True)
        about, ids = json.loads(batch.schema.metadata[b"lowcross"]), batch[0].cast(pa.string())
        named = list(zip(batch.schema.names, batch.columns, strict=True))
        end = len(named) - len(about.get("more", ()))
        columns, more = dict(named[1:end]), dict(named[end:])
        versions = lines = None
        if saved := about.get("versions"):
            starts, ends = (np.asarray(more[name], np.float64) for name in ("starts", "ends"))
            versions = Versions(RowTime(**saved["clock"]), saved["column"], text_keys(ids), starts, ends)
        if "rows" in more:
            lines = Chunk({}, about["name"], np.asarray(more["rows"]), origins=more.get("origins"))
        return cls(about["name"], about["key"], ids, columns, about["from_log"], versions, lines)


def _filled(chunk: Chunk, name: str, stored: Taken) -> pa.Array | Taken:
    """A row's own cell wins, so a new item can bring its attributes along. The table fills the blanks."""

    def are_blank(rows: Chunk) -> np.ndarray:
        is_typed = pa.types.is_nested(rows[name].type) or cells.is_number(rows[name])
        return cells.mask((rows[name] if is_typed else cells.canonical(rows[name])).is_null(nan_is_null=True))

    blank = chunk.per_cell((_filled,), name, are_blank)
    if not blank.any():
        return chunk.taken(name) or chunk[name]
    return join_arrays(name, [chunk[name], stored.cells(name)]).take(
        np.arange(len(chunk)) + len(chunk) * blank
    )


def _typed_like(column: pa.Array, new: pa.Array) -> pa.Array:
    """New cells in a column's type if both hold numbers, so that the column need not be turned into text."""
    if new.null_count == len(new):
        return pa.nulls(len(new), column.type)
    lists = cells.is_list(column) and cells.is_list(new)
    if all(cells.is_number(array.values if lists else array) for array in (column, new)):
        with suppress(pa.ArrowInvalid):
            return new.cast(column.type)
    return new
