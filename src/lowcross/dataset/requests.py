"""Recognises the ids of requests, whose rows belong together and whose values are never met again."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.features.index import id_keys
from lowcross.features.kinds.time import time_form
from lowcross.features.sample import ColumnSample, name_words
from lowcross.schema.settings import Settings
from lowcross.tables import times
from lowcross.tables.chunk import Chunk

_LEAST_REPEATED = 30  # values that must recur, before anything is said of a column
_LONGEST_VISIT = 3600  # seconds
_REQUEST = re.compile(
    r"(impression|imp|request|req|session|auction|page ?view|pv|slate|search|srch|q) ?(id|key|uuid)"
)


_PROPERTY = re.compile(
    r"publi|birth|dob|born|sign|regist|releas|join|upload|launch|expir|install|first|last|since"
)


def never_returns(ids: pa.Array, seconds: np.ndarray) -> bool:
    """Whether the rows of nearly every id lie within a moment, compared with the whole log."""
    keys = id_keys(ids)
    usable = (keys != 0) & np.isfinite(seconds)
    order = np.lexsort((seconds[usable], keys[usable]))
    keys, seconds = keys[usable][order], seconds[usable][order]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    if (counts > 1).sum() < _LEAST_REPEATED:
        return False
    lifetimes = seconds[first + counts - 1] - seconds[first]
    brief = lifetimes < min(np.ptp(seconds) / 200, _LONGEST_VISIT)
    return bool(np.average(brief, weights=counts - 1) > 0.95)


def find_clock(chunk: Chunk, settings: Settings) -> tuple[str | None, np.ndarray]:
    """The column that most likely tells when each row happened, which is the finest one, and its times."""
    head = chunk.select(np.arange(len(chunk)) % (len(chunk) // 300 + 1) == 0)
    clocks, single = {}, [name for name in chunk.columns if not pa.types.is_nested(chunk[name].type)]
    for name in (name for name in single if not _PROPERTY.search(name.lower())):
        with suppress(InputError):  # Ambiguous dates are refused later, unless they are dropped.
            if form := time_form(ColumnSample(name, head, settings)):
                clocks[name] = times.seconds(chunk[name], form)[0]
    entities = [name for name in single if ColumnSample(name, chunk, settings).named_like_entity][:20]
    filled = [
        name
        for name, seconds in clocks.items()
        # A time that is fixed for each user or item is a property of it.
        if np.isfinite(seconds).mean() > 0.99
        and not any(never_returns(chunk[own], seconds) for own in entities)
    ]
    if not filled:
        return None, np.empty(0)
    finest = max(filled, key=lambda name: ((clocks[name] % 60).any(), len(np.unique(clocks[name]))))
    return finest, clocks[finest]


def find_request(chunk: Chunk, settings: Settings, clock: str | None, seconds: np.ndarray) -> str | None:
    """The column whose equal values mark the rows of one request, if the log's first rows show one."""
    single = [name for name in chunk.columns if name != clock and not pa.types.is_nested(chunk[name].type)]
    ids = [
        name for name in single if name == settings.group or ColumnSample(name, chunk, settings).named_like_id
    ]
    for name in single:
        if _REQUEST.fullmatch(" ".join(name_words(name))) and _repeats(id_keys(chunk[name])):
            return name
    if clock is None:
        return None
    if settings.group in single and never_returns(chunk[settings.group], seconds):
        return settings.group
    if (seconds % 60).any() and _repeats(seconds) and len(np.unique(seconds)) < 0.8 * len(seconds):
        return clock
    return next((name for name in ids[:50] if never_returns(chunk[name], seconds)), None)


def _repeats(keys: np.ndarray) -> bool:
    """Whether values recur, and yet are many enough to split by."""
    counts = np.unique(keys[keys != 0], return_counts=True)[1]
    return bool((counts > 1).sum() >= _LEAST_REPEATED and counts.max() < 0.05 * len(keys))
