"""Side tables, such as one of users and one of items, which are left-joined to the rows by a key."""

import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.features.index import KeyIndex, id_keys, text_keys
from lowcross.schema.findings import Finding, finding
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, join_arrays


class SideTable:
    """A table in memory, with one row for each value of the log's column `key`.

    Args:
        from_log: The columns that training copied from the log, which the user's file need not have.
    """

    def __init__(
        self, name: str, key: str, ids: pa.Array, columns: dict[str, pa.Array], from_log: Sequence[str] = ()
    ) -> None:
        self.name, self.key, self.ids, self.columns = name, key, ids, columns
        self.from_log = [column for column in from_log if column in columns]
        self._index = KeyIndex(text_keys(ids), np.arange(1, len(ids) + 1))

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The row for each hash of an id, or -1."""
        return self._index.find(keys) - 1

    def with_columns(self, names: Collection[str]) -> "SideTable":
        """The table with only those of its columns that are among these."""
        kept = {name: column for name, column in self.columns.items() if name in names}
        return SideTable(self.name, self.key, self.ids, kept, self.from_log)

    def replaced_by(self, new: "SideTable") -> "SideTable":
        """The new table. It takes the columns that it lacks from this one, for the keys that both have."""
        places = self.places(text_keys(new.ids))
        rows = pa.array(places, mask=places < 0)
        carried = {
            name: column.take(rows) for name, column in self.columns.items() if name not in new.columns
        }
        return SideTable(new.name, new.key, new.ids, new.columns | carried, self.from_log)

    def _serialised(self) -> pa.Buffer:
        about = {"lowcross": json.dumps({"name": self.name, "key": self.key, "from_log": self.from_log})}
        batch = pa.record_batch([self.ids, *self.columns.values()], ["", *self.columns], metadata=about)
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write(batch)
        return sink.getvalue()

    def digest(self) -> str:
        """A checksum of its content."""
        return hashlib.sha256(self._serialised()).hexdigest()

    def save(self, path: Path) -> None:
        """Write it as an Arrow file whose first column holds the ids."""
        path.write_bytes(self._serialised())

    @classmethod
    def load(cls, path: Path) -> "SideTable":
        """Read what `save` wrote."""
        batch = pa.ipc.open_file(pa.py_buffer(path.read_bytes())).get_batch(0)
        batch.validate(full=True)
        about = json.loads(batch.schema.metadata[b"lowcross"])
        columns = {name: batch[name] for name in batch.schema.names[1:]}
        return cls(about["name"], about["key"], batch[0].cast(pa.string()), columns, about["from_log"])


class Join:
    """An `Extension` that looks rows up in a side table, and counts the keys that the table lacks."""

    def __init__(self, table: SideTable) -> None:
        self.table, self.columns, self.needs = table, list(table.columns), [table.key]
        self.rows = self.unknown = 0  # of the rows whose key is not blank
        self._example: Any = None

    def cells(self, chunk: Chunk, names: Sequence[str], offset: int = 0) -> dict[str, pa.Array]:
        ids = chunk.single(self.table.key)
        keys = id_keys(ids)
        places = self.table.places(keys)
        unknown = np.flatnonzero((places < 0) & (keys != 0))
        if offset == 0:  # A source may be read several times.
            self.rows = self.unknown = 0
        self.rows, self.unknown = self.rows + int((keys != 0).sum()), self.unknown + len(unknown)
        if len(unknown):
            self._example = ids[int(unknown[0])].as_py()
        rows = pa.array(places, mask=places < 0)
        found = {name: self.table.columns[name].take(rows) for name in names}
        return {
            name: _filled(name, chunk[name], own) if name in chunk.columns else own
            for name, own in found.items()
        }

    def evidence(self) -> str:
        """How many keys were not found, with one of them beside some of the table's."""
        return (
            f"{self.unknown:,} of {self.rows:,} rows have a {self.table.key!r} that {self.table.name} lacks,"
            f" such as {listing([self._example])}, where it has {listing(self.table.ids[:2].to_pylist())}."
        )

    def check_match(self) -> None:
        """Refuse keys that hardly ever match."""
        if self.unknown > 0.95 * self.rows:
            raise InputError(
                f"{self.evidence()} Write the keys alike in both, or name the key as in --join FILE:KEY."
            )

    def findings(self) -> list[Finding]:
        if self.rows < 30 or self.unknown < 0.2 * self.rows:
            return []
        advice = (
            "Their columns are blank."
            " Check that the keys are written alike, or give a newer table with --join."
        )
        return [finding("unknown-keys", self.evidence(), advice, self.table.key)]

    def summary(self) -> dict[str, Any]:
        """For the JSON of a command."""
        return {"table": self.table.name, "key": self.table.key, "rows": self.rows, "unknown": self.unknown}


def _filled(name: str, own: pa.Array, stored: pa.Array) -> pa.Array:
    """A row's own cell wins, so a new item can bring its attributes along. The table fills the blanks."""
    blank = cells.mask((own if pa.types.is_nested(own.type) else cells.canonical(own)).is_null())
    return (
        join_arrays(name, [own, stored]).take(np.arange(len(own)) + len(own) * blank) if blank.any() else own
    )
