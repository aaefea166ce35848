"""An event log in a Redis stream, which several replicas share. It needs Redis 5 or later."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lowcross import migrations
from lowcross.errors import InputError, needs_extra
from lowcross.eventlog.store import (
    READ_BYTES,
    READ_ENTRIES,
    TRIMMED,
    EventLog,
    Full,
    Unavailable,
    Unsafe,
    position_at,
)

# The braces put all three in one slot of a cluster. None expires, so no volatile-* policy evicts one.
_STREAM, _KEYS, _NOTES = "lowcross:batches", "{lowcross:batches}:keys", "{lowcross:batches}:notes"
_APPEND = """
    if ARGV[1] ~= '' and redis.call('HEXISTS', KEYS[2], ARGV[1]) == 1 then return false end
    local id = redis.call('XADD', KEYS[1], '*', 'key', ARGV[1], 'batch', ARGV[2])
    if ARGV[1] ~= '' then redis.call('HSET', KEYS[2], ARGV[1], id) end
    return id
"""
_READ = """
    local entries, size, start = {}, 0, ARGV[1]
    while #entries < tonumber(ARGV[2]) and size < tonumber(ARGV[3]) do
        local page = redis.call('XRANGE', KEYS[1], start, '+', 'COUNT', 8)
        for _, entry in ipairs(page) do
            local batch = entry[2][#entry[2]]
            entries[#entries + 1], size = {entry[1], batch}, size + #batch
        end
        if #page < 8 then break end
        local milliseconds, sequence = string.match(page[8][1], '(%d+)-(%d+)')
        start = milliseconds .. '-' .. (sequence + 1)
    end
    return entries
"""
_FIND = """
    local id = redis.call('HGET', KEYS[2], ARGV[1])
    local entry = id and redis.call('XRANGE', KEYS[1], id, id)[1]
    return entry and entry[2][#entry[2]]
"""
_HOLDS = "return #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])"
# At `maxmemory`, Redis lets a script go on writing if its first write deletes. These two count on that.
_TRIM = """
    local last
    for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', ARGV[1], 'COUNT', 100)) do
        redis.call('XDEL', KEYS[1], entry[1])
        if entry[2][1] == 'key' then redis.call('HDEL', KEYS[2], entry[2][2]) end
        last = entry[1]
    end
    if last then redis.call('HSET', KEYS[3], ARGV[2], last) end
    return last
"""
_WRITE_NOTE = """
    redis.call('DEL', KEYS[4])
    redis.call(ARGV[1], KEYS[3], ARGV[2], ARGV[3])
"""
_SCRIPT_KEYS = _STREAM, _KEYS, _NOTES, "{lowcross:batches}:nothing"

Result = TypeVar("Result")


class RedisLog(EventLog):
    """A position is an entry's id, as milliseconds * 2^20 + sequence."""

    def __init__(self, url: str, lossy: bool) -> None:
        with needs_extra("redis"):
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        self._redis, self._lossy = redis, lossy
        try:  # The client must not repeat a command: the first try may have stored its entry.
            limits = {"socket_connect_timeout": 1, "socket_timeout": 3, "retry": Retry(NoBackoff(), 0)}
            self._given: Any = redis.Redis.from_url(url, protocol=2, **limits)
        except ValueError as error:
            raise InputError(f"the event log's place is not a Redis URL: {error}.") from None
        self._client = self._given  # or, in a cluster, a client of the node that has the log
        self._checked = False
        self.place = f"Redis at {urlsplit(url).netloc.rpartition('@')[2] or urlsplit(url).path}"

    def _call(self, command: Callable[[Any], Result]) -> Result:
        errors = self._redis.exceptions
        try:
            try:
                return command(self._client)
            except errors.MovedError as moved:
                pool = self._given.connection_pool
                options = pool.connection_kwargs | {"host": moved.host, "port": moved.port}
                self._client = self._redis.Redis(
                    connection_pool=self._redis.ConnectionPool(pool.connection_class, **options)
                )
                return command(self._client)
        except errors.RedisError as error:
            self._client, self._checked = self._given, False
            kind = Full if "'maxmemory'" in str(error) else Unavailable
            raise kind(f"{self.place}: {error}".rstrip(".")) from None

    def _run(self, script: str, *arguments: Any) -> Any:
        return self._call(lambda client: client.eval(script, len(_SCRIPT_KEYS), *_SCRIPT_KEYS, *arguments))

    def exists(self) -> bool:
        return bool(self._call(lambda client: client.exists(_STREAM, _NOTES)))

    def check_writable(self) -> None:
        if not self._checked:
            self.exists()  # In a cluster, this finds the node.
            self._call(lambda client: migrations.upgrade_redis(client, _KEYS))
        if not self._lossy and (needed := self._call(self._lacking_settings)):
            self._checked = False
            raise Unsafe(
                f"{self.place} is set so that it can lose events which it has acknowledged. Run it with"
                f" {' and '.join(f'`{setting}`' for setting in needed)}, or accept that with --lossy-events"
            )
        self._checked = True

    def _lacking_settings(self, client: Any) -> list[str]:
        syncs = "always"
        with suppress(self._redis.exceptions.ResponseError):  # Hosted servers hide their settings.
            syncs = client.config_get("appendfsync").get("appendfsync", syncs)
        memory = client.info("memory")
        is_met = {
            "appendonly yes": client.info("persistence").get("aof_enabled"),
            "appendfsync always": syncs == "always",
            "maxmemory-policy noeviction": not (
                memory.get("maxmemory") and memory.get("maxmemory_policy", "").startswith("allkeys")
            ),
        }
        return [setting for setting, met in is_met.items() if not met]

    def append(self, key: str | None, entry: bytes) -> int | None:
        if not self._checked:
            self.check_writable()
        added = self._run(_APPEND, key or "", entry)
        return _position(added) if added else None

    def read(self, after: int) -> list[tuple[int, bytes]]:
        entries = self._run(_READ, _id(after + 1), READ_ENTRIES, READ_BYTES)
        return [(_position(name), entry) for name, entry in entries]

    def find(self, key: str) -> bytes | None:
        return self._run(_FIND, key)

    def holds(self, position: int) -> bool:
        return bool(self._run(_HOLDS, _id(position)))

    def trim(self, through: int, before: float) -> None:
        while self._run(_TRIM, _id(min(through, position_at(before))), TRIMMED):
            pass

    def trimmed(self) -> int:
        return _position(self.note(TRIMMED) or b"0-0")

    def note(self, name: str) -> bytes | None:
        return self._call(lambda client: client.hget(_NOTES, name))

    def note_names(self) -> list[str]:
        return [name.decode() for name in self._call(lambda client: client.hkeys(_NOTES))]

    def write_note(self, name: str, content: bytes, replace: bool = True) -> None:
        self._run(_WRITE_NOTE, "HSET" if replace else "HSETNX", name, content)

    def delete_note(self, name: str) -> None:
        self._call(lambda client: client.hdel(_NOTES, name))

    def former_bookmark(self, model: str) -> tuple[int, int, bytes] | None:
        return self._call(lambda client: migrations.redis_bookmark(client, model))


def _position(name: bytes) -> int:
    milliseconds, sequence = map(int, name.split(b"-"))
    return milliseconds << 20 | sequence


def _id(position: int) -> str:
    return f"{position >> 20}-{position % 2**20}"
