"""Takes the sample of training rows from which roles, scales and pairs of fields are chosen."""

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.errors import InputError, listing
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.tables.layouts import lists_like

SAMPLE_ROWS, SAMPLE_CELLS = 50_000, 4_000_000


def sample_rows(log: ClickLog, names: list[str]) -> tuple[Chunk, np.ndarray]:
    """Training rows taken at random from the whole log, in their order, and their labels."""
    if not names:
        raise InputError(f"{log.source.name} has no column to learn from. Check its separator and --drop.")
    wanted = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 1000))
    chance, random = wanted / max(log.rows * log.training_share, 1), np.random.default_rng(0)
    chunks, labels = [], []
    for found in log.read(names, "Sampling columns", only_training=True, warn=False):
        taken = random.random(len(found.chunk)) < chance
        chunks.append(found.chunk.select(taken))
        labels.append(found.labels[taken])
    if not sum(map(len, chunks)):
        raise InputError("no rows are left to train on. Check --split.")
    columns = {name: _join(name, [chunk[name] for chunk in chunks]) for name in names}
    rows = np.concatenate([chunk.rows for chunk in chunks])
    decimal_comma = any(chunk.decimal_comma for chunk in chunks)
    return Chunk(columns, log.source.name, rows, decimal_comma), np.concatenate(labels)


def _join(name: str, pieces: list[pa.Array]) -> pa.Array:
    """One array from files that may each have typed the column in their own way."""
    if unusable := [piece.type for piece in pieces if not cells.is_usable(piece)]:
        return pa.nulls(sum(map(len, pieces)), unusable[0])  # The column will be dropped for its type.
    filled = [piece for piece in pieces if piece.null_count < len(piece)] or pieces[:1]
    kinds = {piece.type for piece in filled}
    try:
        if len(kinds) == 1:
            alike = pieces
        elif all(map(cells.is_list, filled)):
            alike = [lists_like(p, cells.text(p.flatten())) if cells.is_list(p) else p for p in pieces]
        else:
            alike = [cells.printed(piece) if cells.is_list(piece) else cells.text(piece) for piece in pieces]
    except TypeError:
        raise InputError(
            f"the files give column {name!r} the types {listing(kinds)}. Use one, or --drop it."
        ) from None
    kind = next((piece for piece in alike if piece.null_count < len(piece)), alike[0]).type
    return pa.concat_arrays([piece if piece.type == kind else pa.nulls(len(piece), kind) for piece in alike])
