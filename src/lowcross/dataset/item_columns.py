"""Copies the log's columns that are fixed for each item into the items' side table.

A candidate then needs only its id, although it was the log that held, say, its duration.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.split import TRAIN
from lowcross.features.encoder import Encoder
from lowcross.features.index import id_keys, text_keys
from lowcross.pipeline.joins import portable
from lowcross.pipeline.side_tables import SideTable
from lowcross.tables.chunk import join_arrays


def with_item_columns(log: ClickLog, encoder: Encoder, going_on: bool) -> tuple[SideTable, ...]:
    """The log's side tables, with those columns.

    A model that is `going_on` from another keeps that one's choice of columns, which its requests rely on.
    """
    tables, settings = list(log.pipeline.tables), log.settings
    keys = [table.key for table in tables]
    if settings.item not in keys or settings.positives:
        return tuple(tables)
    place = keys.index(settings.item)
    keys = [name for table in tables for name in table.keys]
    if going_on:
        names = tables[place].from_log
    else:
        single = [name for name, feature in encoder.features.items() if not feature.HOLDS_LISTS]
        names = [name for name in single if name not in (*keys, settings.user, settings.time)]
    if names := [name for name in names if name in log.sources[TRAIN].columns]:
        tables[place] = _with_columns(tables[place], log, names, must_be_fixed=not going_on)
    return tuple(tables)


def _with_columns(table: SideTable, log: ClickLog, names: Collection[str], must_be_fixed: bool) -> SideTable:
    """Each item takes its cells from the first row that shows it."""
    size = len(table.ids)
    pieces: dict[str, list[pa.Array]] = {name: [] for name in names}
    hashes = {name: np.zeros(size, np.int64) for name in names}
    origins = np.arange(size)  # Each item's place among the table's own cells, and after them the pieces.
    shown = taken = 0
    for batch in log.batches(log.pipeline, [table.key, *names], "Reading the items' columns"):
        if not pieces or log.only_measured(batch).any():
            break
        chunk = log.pipeline.complete(batch, [table.key, *names]).chunk
        places = table.places(id_keys(chunk.single(table.key)))
        chunk, places = chunk.select(places >= 0), places[places >= 0]
        items, first = np.unique(places, return_index=True)
        is_new = origins[items] < size
        items, first = items[is_new], first[is_new]
        origins[items] = size + taken + np.arange(len(items))
        shown, taken = shown + len(places), taken + len(items)
        for name in list(pieces):
            keys = id_keys(chunk.single(name))
            hashes[name][items] = keys[first]
            pieces[name].append(portable(chunk, name).take(first))
            if must_be_fixed and (keys != hashes[name][places]).any():
                del pieces[name]
    if not taken or (must_be_fixed and shown < 2 * taken):  # Where items seldom recur, all looks fixed.
        return table
    origins = origins[table.places(text_keys(table.ids))]  # Every version of an item gets the same cells.
    columns = {
        name: join_arrays(name, [table.columns.get(name, pa.nulls(size, cells[0].type)), *cells]).take(
            origins
        )
        for name, cells in pieces.items()
    }
    return table.with_log_columns(columns)
