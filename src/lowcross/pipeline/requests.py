"""Recognises a log's requests, which are the rows that were shown together."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lowcross.arrays import unique
from lowcross.features.comparison import ALONE
from lowcross.features.index import id_keys
from lowcross.features.sample import ColumnSample, name_words
from lowcross.jit.identities import ODD
from lowcross.live.coverage import usual_period
from lowcross.schema.settings import Settings
from lowcross.tables.chunk import Chunk, folded

REQUEST = "request(row)"  # the column that is added to a log of lists, if it has no id for its rows
_LEAST_REPEATED = 30  # values that must recur, before anything is said of a column
_LONGEST_VISIT = 3600  # seconds
_REQUEST = re.compile(
    r"(impression|imp|request|req|session|auction|page ?view|pv|slate|search|srch|q) ?(id|key|uuid)"
)


def is_request_id(name: str) -> bool:
    """Whether a column is named like the id of a request."""
    return bool(_REQUEST.fullmatch(" ".join(name_words(name))))


def is_session_id(name: str) -> bool:
    """Whether a request's column is named like a session's, which holds several requests."""
    return "session" in folded(name)


def request_keys(chunk: Chunk, columns: Sequence[str]) -> np.ndarray:
    """A key for each row's request. A row that lacks a value for one of the columns is ALONE."""
    keys = np.full(len(chunk), ALONE, np.int64)
    if not all(name in chunk.columns for name in columns):
        return keys
    filled = np.ones(len(chunk), bool)
    for name in columns:
        hashes = id_keys(chunk.single(name))
        keys, filled = keys * ODD + hashes, filled & (hashes != 0)
    return np.where(filled, keys, ALONE)


def at_one_moment(requests: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Keys that part a session's rows by time, since its later rows tell of the earlier ones' labels.

    The moments are seconds, or the hashes of cells.
    """
    return np.where(
        (requests != ALONE) & np.isfinite(moments), requests * ODD + moments.view(np.int64), ALONE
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
    brief = lifetimes < min(np.ptp(usual_period(seconds)) / 200, _LONGEST_VISIT)
    return bool(np.average(brief, weights=counts - 1) > 0.95)


def find_request(chunk: Chunk, settings: Settings, clock: str | None, seconds: np.ndarray) -> tuple[str, ...]:
    """The columns whose equal values mark the rows of one request, if the log's first rows show any."""
    if settings.request:
        return (settings.request,)
    if REQUEST in chunk.columns:
        return (REQUEST,)
    others = (clock, settings.user, settings.item)
    single = [
        name for name in chunk.columns if name not in others and not pa.types.is_nested(chunk[name].type)
    ]
    for name in single:
        if is_request_id(name) and _repeats(id_keys(chunk[name])):
            return (name,)
    if clock is None:
        return ()
    if settings.group in single and never_returns(chunk[settings.group], seconds):
        return (settings.group,)
    moment = (settings.user, clock) if settings.user and settings.user in chunk.columns else (clock,)
    keys = request_keys(chunk, moment)
    if (seconds % 60).any() and _repeats(keys) and len(unique(keys)) < 0.8 * len(keys):
        return moment
    ids = [name for name in single if ColumnSample(name, chunk, settings).named_like_id]
    return next(((name,) for name in ids[:50] if never_returns(chunk[name], seconds)), ())


def _repeats(keys: np.ndarray) -> bool:
    """Whether values recur, and yet are many enough to split by."""
    counts = np.unique(keys[keys != 0], return_counts=True)[1]
    return bool((counts > 1).sum() >= _LEAST_REPEATED and counts.max() < 0.05 * len(keys))
