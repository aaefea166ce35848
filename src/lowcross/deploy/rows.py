"""The rows of a request: from JSON objects to chunks, and from chunks to probabilities."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lowcross.errors import InputError, listing, suggestion
from lowcross.features.kinds.base import Feature
from lowcross.scoring.metrics import sigmoid
from lowcross.scoring.scorer import Scorer
from lowcross.tables.chunk import Chunk
from lowcross.tables.records import RecordChunk

CONTEXT = "context"
BATCH_BYTES = 4 << 20  # of encoded rows that are scored at a time
_SCALARS = frozenset((str, int, float, bool, type(None)))

Record = dict[str, Any]


class RequestChunk(RecordChunk):
    """An error names its place as a path in the JSON, so it counts from 0 as the ranking's `index` does."""

    def place(self, index: int) -> str:
        return CONTEXT if self.origin == CONTEXT else f"{self.origin}[{self.rows[index] - 1}]"


@dataclass(frozen=True)
class Rows:
    """Rows to score. With a `context`, `given` marks the rows that have their own cell in each column.

    Every other cell is the context's. Both chunks have all columns, with a blank where nothing was sent.
    """

    own: Chunk
    context: Chunk | None = None  # one row
    given: Mapping[str, np.ndarray] = field(default_factory=dict)


def read_rows(records: list[Any], features: Mapping[str, Feature], origin: str) -> Rows:
    """Rows that each hold every column."""
    named = _with_model_names(records, features, origin)
    _require(named, set(features), features, origin)
    return Rows(_chunk(named, features, origin))


def read_candidates(context: Any, records: list[Any], features: Mapping[str, Feature]) -> Rows:
    """Rows that take the columns they lack from the context."""
    if not isinstance(context, dict):
        raise InputError('"context" must be an object of the columns that all candidates share.')
    shared = _renamed(context, _model_names(context, features, CONTEXT))
    named = _with_model_names(records, features, "candidates")
    for index, (record, row) in enumerate(zip(records, named, strict=True)):
        if record and not row:
            hint = suggestion(next(iter(record))[:100], features)
            raise InputError(f"candidates[{index}]: none of its columns is the model's. {hint}")
    _require(named, features.keys() - shared.keys(), features, "candidates")
    given = {name: np.array([name in row for row in named]) for name in set().union(*named)}
    return Rows(_chunk(named, features, "candidates"), _chunk([shared], features, CONTEXT), given)


def probabilities(scorer: Scorer, rows: Rows) -> np.ndarray:
    """The score of each row. The context is encoded once, however many rows share it."""
    encoder, own = scorer.encoder, rows.own
    shared = None if rows.context is None else encoder.encode(rows.context, count=False)
    size, logits = max(BATCH_BYTES // encoder.layout.row_bytes, 1), []
    for start in range(0, max(len(own), 1), size):
        part = slice(start, start + size)
        columns = {name: cells[part] for name, cells in own.columns.items()}
        chunk = replace(own, columns=columns, rows=own.rows[part])
        if shared is None:
            logits.append(scorer.score(chunk))
        else:
            given = {name: marks[part] for name, marks in rows.given.items()}
            logits.append(scorer.logits(*encoder.encode_over(shared, chunk, given)))
    return sigmoid(np.concatenate(logits))


def _model_names(keys: Iterable[str], features: Mapping[str, Feature], place: str) -> dict[str, str]:
    """The model's column for each key that has one. As in a file, an exact name wins over another case."""
    names = {key: key for key in keys if key in features}
    free: dict[str, list[str]] = {}
    for name in features.keys() - names.keys():
        free.setdefault(name.strip().casefold(), []).append(name)
    found = [
        (key, name) for key in keys if key not in features for name in free.get(key.strip().casefold(), ())
    ]
    key_uses, name_uses = Counter(key for key, _ in found), Counter(name for _, name in found)
    if unclear := sorted({name for key, name in found if key_uses[key] > 1 or name_uses[name] > 1}):
        raise InputError(
            f"{place}: letter case alone leaves it unclear which key is column {listing(unclear)}."
            " Write the name exactly so."
        )
    return names | dict(found)


def _renamed(record: Record, names: Mapping[str, str]) -> Record:
    return {name: record[key] for key, name in names.items()}


def _with_model_names(records: list[Any], features: Mapping[str, Feature], origin: str) -> list[Record]:
    """The records under the model's column names, and without their spare columns."""
    named, known = [], {}
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{origin}[{index}]: a row must be an object of columns and values.")
        if not record.keys() <= features.keys():
            if (keys := tuple(record)) not in known:
                known[keys] = _model_names(keys, features, f"{origin}[{index}]")
            record = _renamed(record, known[keys])
        named.append(record)
    return named


def _require(records: list[Record], needed: set[str], order: Iterable[str], origin: str) -> None:
    for index, record in enumerate(records):
        if not record.keys() >= needed:
            missing = listing(name for name in order if name in needed and name not in record)
            raise InputError(f"{origin}[{index}]: column {missing} is missing. Send null for a blank.")


def _chunk(records: list[Record], features: Mapping[str, Feature], origin: str) -> RequestChunk:
    columns = {name: [record.get(name) for record in records] for name in features}
    chunk = RequestChunk(columns, origin, np.arange(1, len(records) + 1))
    for name, cells in columns.items():
        if _SCALARS.issuperset(map(type, cells)):
            continue
        lists = features[name].POOLED
        for index, cell in enumerate(cells):
            if not _SCALARS.issuperset(map(type, cell if lists and isinstance(cell, list) else [cell])):
                raise InputError(
                    f"{chunk.place(index)}, column {name!r}: send a string,"
                    f" a number or null{', or a list of them' * lists}."
                )
    return chunk
