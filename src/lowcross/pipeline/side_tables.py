"""Side tables, such as one of users and one of items, which are left-joined to the rows by a key."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from lowcross.features.index import KeyIndex, id_keys, text_keys
from lowcross.pipeline.batch import AnyBatch
from lowcross.tables import cells
from lowcross.tables.chunk import join_arrays

UNKNOWN_KEY, BLANK_KEY = -1, -2  # in the place of a row of the table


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
        """The row for each hash of an id, or UNKNOWN_KEY."""
        return self._index.find(keys) - 1

    def join(self, batch: AnyBatch, wanted: Collection[str], number: int) -> AnyBatch:
        """The batch with this table's `wanted` columns, if it has the key. `number` names the table there."""
        chunk, names = batch.chunk, [name for name in self.columns if name in wanted]
        if not names or self.key not in chunk.columns:
            return batch
        keys = id_keys(chunk.single(self.key))
        matches = np.where(keys == 0, BLANK_KEY, self.places(keys))
        rows = pa.array(matches, mask=matches < 0)
        columns = {name: self.columns[name].take(rows) for name in names}
        columns |= {
            name: _filled(name, chunk[name], columns[name]) for name in names if name in chunk.columns
        }
        return replace(batch.with_columns(columns), matches={**batch.matches, number: matches})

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
    def load(cls, content: bytes) -> "SideTable":
        """Read what `save` wrote."""
        batch = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)
        batch.validate(full=True)
        about = json.loads(batch.schema.metadata[b"lowcross"])
        columns = {name: batch[name] for name in batch.schema.names[1:]}
        return cls(about["name"], about["key"], batch[0].cast(pa.string()), columns, about["from_log"])


def _filled(name: str, given: pa.Array, stored: pa.Array) -> pa.Array:
    """A row's own cell wins, so a new item can bring its attributes along. The table fills the blanks."""
    blank = cells.mask((given if pa.types.is_nested(given.type) else cells.canonical(given)).is_null())
    if not blank.any():
        return given
    return join_arrays(name, [given, stored]).take(np.arange(len(given)) + len(given) * blank)
