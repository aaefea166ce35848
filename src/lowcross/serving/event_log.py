"""The log of events, in a SQLite file or in Redis. Every server builds its live state from it."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from lowcross.errors import InputError, needs_extra
from lowcross.files import as_path

KEPT_SECONDS = 7 * 86400  # A batch stays this long, so that a new model can catch up and a retry is noticed.
KEPT_MODELS = 4  # The snapshots of this many recent models stay.
_READ_BATCHES = 16


class Unavailable(Exception):
    """The log cannot be reached now."""


class Bookmark(NamedTuple):
    """How far one model has followed the log."""

    start: int  # the last position when the model was first served
    position: int  # the last position in the snapshot
    snapshot: bytes  # empty until one is saved


class EventLog(Protocol):
    """Batches of bytes at rising positions. Every method may raise `Unavailable`."""

    def append(self, key: str | None, batch: bytes) -> int | None:
        """Store a batch for good, and return its position, or None if its key came before."""

    def read(self, after: int) -> list[tuple[int, bytes]]:
        """The next few batches, with their positions."""

    def bookmark(self, model: str) -> Bookmark:
        """A model's bookmark, which is made when it is first asked for."""

    def save(self, model: str, bookmark: Bookmark) -> None:
        """Store a snapshot, and drop the old batches that it holds."""


def open_log(place: str) -> EventLog:
    """The log at a path or a URL. Nothing is connected to yet."""
    if place.startswith(("redis://", "rediss://", "unix://")):
        return RedisLog(place)
    if "://" in place:
        raise InputError(
            "--events takes the path of a SQLite file, or a URL such as redis://127.0.0.1:6379/0."
        )
    return SqliteLog(place)


class SqliteLog:
    """For the servers of one machine."""

    _SETUP = """
        PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        CREATE TABLE IF NOT EXISTS batches (
            position INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, received REAL, batch BLOB);
        CREATE TABLE IF NOT EXISTS bookmarks (
            model TEXT PRIMARY KEY, saved REAL, start INTEGER, position INTEGER, snapshot BLOB);
    """

    def __init__(self, path: str) -> None:
        self.path = as_path(path)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if self._connection is None:
                    connection = sqlite3.connect(self.path, check_same_thread=False)
                    connection.executescript(self._SETUP)
                    self._connection = connection
                with self._connection:
                    yield self._connection
        except sqlite3.Error as error:
            raise Unavailable(f"{self.path}: {error}") from None

    def append(self, key: str | None, batch: bytes) -> int | None:
        with self._transaction() as sql:
            added = sql.execute(
                "INSERT OR IGNORE INTO batches VALUES (NULL, ?, ?, ?)", (key, time.time(), batch)
            )
            return added.lastrowid if added.rowcount else None

    def read(self, after: int) -> list[tuple[int, bytes]]:
        with self._transaction() as sql:
            query = "SELECT position, batch FROM batches WHERE position > ? ORDER BY position LIMIT ?"
            return sql.execute(query, (after, _READ_BATCHES)).fetchall()

    def bookmark(self, model: str) -> Bookmark:
        with self._transaction() as sql:
            sql.execute(
                "INSERT OR IGNORE INTO bookmarks SELECT ?, ?, coalesce(max(position), 0), 0, x''"
                " FROM batches",
                (model, time.time()),
            )
            query = "SELECT start, position, snapshot FROM bookmarks WHERE model = ?"
            return Bookmark(*sql.execute(query, (model,)).fetchone())

    def save(self, model: str, bookmark: Bookmark) -> None:
        with self._transaction() as sql:
            sql.execute("REPLACE INTO bookmarks VALUES (?, ?, ?, ?, ?)", (model, time.time(), *bookmark))
            newest = "SELECT model FROM bookmarks ORDER BY saved DESC LIMIT ?"
            sql.execute(f"DELETE FROM bookmarks WHERE model NOT IN ({newest})", (KEPT_MODELS,))
            old = (bookmark.position, time.time() - KEPT_SECONDS)
            sql.execute("DELETE FROM batches WHERE position <= ? AND received < ?", old)


class RedisLog:
    """A stream that several replicas share.

    A position is an entry's id, as milliseconds * 2^20 + sequence.
    """

    _STREAM, _MODELS = "lowcross:batches", "lowcross:models"
    _APPEND = """
        if KEYS[2] and redis.call('EXISTS', KEYS[2]) == 1 then return false end
        local id = redis.call('XADD', KEYS[1], '*', 'batch', ARGV[1])
        if KEYS[2] then redis.call('SET', KEYS[2], '', 'EX', ARGV[2]) end
        return id
    """

    def __init__(self, url: str) -> None:
        with needs_extra("redis"):
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        self._error = redis.RedisError
        try:  # The client must not repeat a command: the first try may have stored its batch.
            limits = {"socket_connect_timeout": 1, "socket_timeout": 3, "retry": Retry(NoBackoff(), 0)}
            self._client: Any = redis.Redis.from_url(url, protocol=2, **limits)
        except ValueError as error:
            raise InputError(f"--events is not a Redis URL: {error}.") from None

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            yield self._client
        except self._error as error:
            raise Unavailable(f"Redis: {error}".rstrip(".")) from None

    def append(self, key: str | None, batch: bytes) -> int | None:
        keys = [self._STREAM, f"lowcross:key:{key}"] if key else [self._STREAM]
        with self._connected() as client:
            entry = client.eval(self._APPEND, len(keys), *keys, batch, KEPT_SECONDS)
        return _position(entry) if entry else None

    def read(self, after: int) -> list[tuple[int, bytes]]:
        with self._connected() as client:
            entries = client.xrange(self._STREAM, _entry(after + 1), count=_READ_BATCHES)
        return [(_position(entry), fields[b"batch"]) for entry, fields in entries]

    def bookmark(self, model: str) -> Bookmark:
        with self._connected() as client:
            last = client.xrevrange(self._STREAM, count=1)
            client.hsetnx(f"lowcross:model:{model}", "start", _position(last[0][0]) if last else 0)
            client.zadd(self._MODELS, {model: time.time()})
            start, position, snapshot = client.hmget(f"lowcross:model:{model}", Bookmark._fields)
        return Bookmark(int(start), int(position or 0), snapshot or b"")

    def save(self, model: str, bookmark: Bookmark) -> None:
        with self._connected() as client:
            client.hset(f"lowcross:model:{model}", mapping=bookmark._asdict())
            client.zadd(self._MODELS, {model: time.time()})
            for old in client.zrange(self._MODELS, 0, -KEPT_MODELS - 1):
                client.delete(b"lowcross:model:" + old)
                client.zrem(self._MODELS, old)
            oldest = min(bookmark.position + 1, int(1000 * (time.time() - KEPT_SECONDS)) << 20)
            client.xtrim(self._STREAM, minid=_entry(oldest), approximate=False)


def _position(entry: bytes) -> int:
    milliseconds, sequence = map(int, entry.split(b"-"))
    return milliseconds << 20 | sequence


def _entry(position: int) -> str:
    return f"{position >> 20}-{position % 2**20}"
