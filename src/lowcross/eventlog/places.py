"""Opens an event log by its path or its URL."""

import os
from contextlib import suppress
from typing import Any

from lowcross.errors import InputError
from lowcross.eventlog.redis import RedisLog
from lowcross.eventlog.sqlite import SqliteLog
from lowcross.eventlog.store import EventLog
from lowcross.files import AnyPath, as_path

_REDIS = ("redis://", "rediss://", "unix://")


def open_log(place: AnyPath, lossy: bool = False) -> EventLog:
    """Nothing is connected to yet. With `lossy`, Redis may be set up so that it can lose entries."""
    if str(place).startswith(_REDIS):
        return RedisLog(str(place), lossy)
    if "://" in str(place):
        raise InputError(
            "an event log is the path of a SQLite file, or a URL such as redis://127.0.0.1:6379/0."
        )
    return SqliteLog(as_path(place))


def names_log(data: Any) -> bool:
    """Whether this is the place of an event log, and not a table."""
    if not isinstance(data, str | os.PathLike):
        return False
    with suppress(OSError, ValueError):
        if as_path(data).is_file():
            with as_path(data).open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return str(data).startswith(_REDIS)
