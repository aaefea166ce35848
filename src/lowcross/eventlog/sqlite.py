"""An event log in a SQLite file, for the servers of one machine."""

import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from lowcross import migrations
from lowcross.eventlog.store import READ_BYTES, READ_ENTRIES, TRIMMED, EventLog, Unavailable, position_at

_TABLES = """
    CREATE TABLE IF NOT EXISTS batches (
        position INTEGER PRIMARY KEY, key TEXT UNIQUE, received REAL, batch BLOB);
    CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, content BLOB);
"""
_TRIMMED_ENTRIES = 500  # in one transaction


class SqliteLog(EventLog):
    """Every commit is in the one file, since a write-ahead log is not safe on a network disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.place = path.absolute(), str(path)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file that was opened

    def _connected(self) -> sqlite3.Connection:
        if self._inode is not None and not self.path.exists():
            raise Unavailable(f"{self.place} was deleted. Put it back, or restart the server for a new log")
        if self._connection and self.path.stat().st_ino == self._inode:
            return self._connection
        connection = sqlite3.connect(self.path, check_same_thread=False)
        weakref.finalize(self, connection.close)
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if tables and "batches" not in tables:
            raise Unavailable(f"{self.place} is a database, but no event log")
        with suppress(sqlite3.OperationalError):  # The mode stays while another program has the file open.
            connection.execute("PRAGMA journal_mode = DELETE")
        # Some builds would overwrite each deleted snapshot, which takes as long as writing it did.
        connection.executescript(f"PRAGMA synchronous = EXTRA; PRAGMA secure_delete = FAST; {_TABLES}")
        self._connection, self._inode = connection, self.path.stat().st_ino
        return connection

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connected() as connection:
                yield connection
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise Unavailable(f"{self.place}: {error}") from None

    def _value(self, query: str, *parameters: Any) -> Any:
        with self._transaction() as sql:
            rows = sql.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def exists(self) -> bool:
        return self._inode is not None or self.path.exists()

    def check_writable(self) -> None:
        self._value("DELETE FROM notes WHERE 0")

    def append(self, key: str | None, entry: bytes) -> int | None:
        now = time.time()
        with self._transaction() as sql:
            added = sql.execute(
                "INSERT OR IGNORE INTO batches SELECT max(coalesce(max(position), 0) + 1, ?), ?, ?, ?"
                " FROM batches",
                (position_at(now), key, now, entry),
            )
            return added.lastrowid if added.rowcount else None

    def read(self, after: int) -> list[tuple[int, bytes]]:
        query = "SELECT position, CAST(batch AS BLOB) FROM batches WHERE position > ? ORDER BY 1 LIMIT ?"
        entries, size = [], 0
        with self._transaction() as sql, closing(sql.execute(query, (after, READ_ENTRIES))) as rows:
            for position, entry in rows:
                if position <= after:
                    raise sqlite3.DatabaseError("the file is damaged")
                entries.append((after := position, entry or b""))
                if (size := size + len(entry or b"")) > READ_BYTES:
                    break
        return entries

    def find(self, key: str) -> bytes | None:
        return self._value("SELECT CAST(batch AS BLOB) FROM batches WHERE key = ?", key)

    def holds(self, position: int) -> bool:
        return bool(self._value("SELECT 1 FROM batches WHERE position = ?", position))

    def trim(self, through: int, before: float) -> None:
        oldest = "SELECT position, received FROM batches ORDER BY position LIMIT ?"
        while last := self._value(
            f"SELECT max(position) FROM ({oldest}) WHERE position <= ? AND received < ?",
            _TRIMMED_ENTRIES,
            through,
            before,
        ):
            with self._transaction() as sql:
                sql.execute("DELETE FROM batches WHERE position <= ?", (last,))
                sql.execute("REPLACE INTO notes VALUES (?, ?)", (TRIMMED, str(last).encode()))

    def note(self, name: str) -> bytes | None:
        return self._value("SELECT CAST(content AS BLOB) FROM notes WHERE name = ?", name)

    def note_names(self) -> list[str]:
        with self._transaction() as sql:
            return [str(name) for (name,) in sql.execute("SELECT name FROM notes")]

    def write_note(self, name: str, content: bytes, replace: bool = True) -> None:
        self._value(f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO notes VALUES (?, ?)", name, content)

    def delete_note(self, name: str) -> None:
        self._value("DELETE FROM notes WHERE name = ?", name)

    def former_bookmark(self, model: str) -> tuple[int, int, bytes] | None:
        with self._transaction() as sql:
            return migrations.sqlite_bookmark(sql, model)
