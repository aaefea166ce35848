"""Knows which columns tell one event from another, so that an event that was sent again counts once.

`Pipeline.event` holds them: an id, such as `event_id`, and beside it the ids of the user and the item. Those
keep events apart where the first id is a whole request's, or starts again from 1 in each file.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from lowcross.arrays import unique
from lowcross.features.index import column_keys, id_keys
from lowcross.features.sample import ColumnSample, name_words
from lowcross.jit.identities import ODD
from lowcross.schema.settings import Settings
from lowcross.tables.chunk import Chunk

NO_IDENTITY = 0  # the key of a row that lacks its id, and is therefore never taken for a copy
_MOST_COMPANIONS, _MOST_TRIED, _MOST_COMPARED = 4, 10, 100  # columns
_EVENT_ID = re.compile(
    r"(.* )?(event|evt|message|msg|insert|log|dedupe?|idempotency) ?(id|uuid|guid|key)|uuid|guid"
)
# What the delivery of an event adds to it, and what therefore differs between its copies.
_DELIVERY = re.compile(r"attempt|retr[yi]|offset|partition|ingest|receiv|deliver|batch|kafka|resen[dt]")


def event_keys(chunk: Chunk, columns: Sequence[str]) -> np.ndarray:
    """A key for each row, which the copies of one event share. Without the columns, it is NO_IDENTITY."""
    if not columns or not all(name in chunk.columns for name in columns):
        return np.full(len(chunk), NO_IDENTITY, np.int64)
    keys = ids = column_keys(chunk, columns[0])
    for name in columns[1:]:
        keys = keys * ODD + column_keys(chunk, name)
    return np.where(ids != 0, keys, NO_IDENTITY)


def find_event(
    chunk: Chunk, settings: Settings, labels: np.ndarray, clock: str | None, dates: Collection[str]
) -> tuple[str, ...]:
    """The columns whose equal values mark one event, if the log's first rows show any.

    Args:
        labels: A key for each row's label.
        dates: Every column of times. They may all differ between the copies of an event that has an id.
    """
    samples = {
        name: ColumnSample(name, chunk, settings)
        for name in chunk.columns
        if name not in dates
        and not pa.types.is_nested(chunk[name].type)
        and not _DELIVERY.search(name.lower())
    }
    ids = [name for name, sample in samples.items() if sample.named_like_id or _is_event_id(name)]
    texts = [name for name in samples if chunk[name].type == pa.string() and name not in ids]
    entities = [name for name in ids if samples[name].named_like_entity and not _is_event_id(name)]
    entities += [name for name in samples if name in (settings.user, settings.item) and name not in entities]
    variety = {name: _distinct(id_keys(chunk[name])) for name in (*entities, *ids, *texts[:_MOST_COMPARED])}
    companions = sorted(entities, key=lambda name: -variety[name])[:_MOST_COMPANIONS]
    others = [name for name in variety if name not in entities and variety[name] > len(chunk) / 500]
    others.sort(key=lambda name: (not _is_event_id(name), -variety[name]))

    for name in [*others[:_MOST_TRIED], *([clock] if clock and len(companions) > 1 else [])]:
        keys = event_keys(chunk, columns := (name, *companions))
        events = _distinct(keys)
        # Rows of one moment cannot leak into each other, so with no id to go by, a few of them are let be.
        if events < len(chunk) / 5 or (name == clock and events > 0.95 * len(chunk)):
            continue
        # The id of a concert is no such id: it comes with many users.
        if _is_event_id(name) and variety[name] > 0.98 * events:
            return columns
        if name in ids and companions and variety[name] == len(chunk):
            return columns
        if _are_copies(keys, labels, chunk, list(samples)[:_MOST_COMPARED]):
            return columns
    return ()


def _is_event_id(name: str) -> bool:
    return bool(_EVENT_ID.fullmatch(" ".join(name_words(name))))


def _distinct(keys: np.ndarray) -> int:
    return len(unique(keys[keys != NO_IDENTITY]))


def _are_copies(keys: np.ndarray, labels: np.ndarray, chunk: Chunk, compared: Sequence[str]) -> bool:
    """Whether rows of one key agree in every cell. Honest repeats would often differ in their labels."""
    order = np.argsort(keys, kind="stable")
    twins = (np.diff(keys[order]) == 0) & (keys[order][1:] != NO_IDENTITY)
    first, second = order[:-1][twins], order[1:][twins]
    shares = np.unique(labels[first], return_counts=True)[1] / max(len(first), 1)
    by_chance = len(first) * (1 - shares @ shares)
    if by_chance < 10 or (labels[first] != labels[second]).sum() > by_chance / 10:
        return False
    return all(
        (cells[first] == cells[second]).mean() > 0.97 for cells in map(id_keys, map(chunk.single, compared))
    )
