"""What the server's requests hold: reading them, scoring them, and their JSON schemas."""

import json
from typing import Any

import numpy as np

from lowcross.errors import InputError, listing, suggestion
from lowcross.scoring.metrics import sigmoid
from lowcross.scoring.scorer import Scorer
from lowcross.tables.records import RecordChunk

MAX_BODY_BYTES, MAX_ROWS = 16 << 20, 10_000
_SCALARS = frozenset((str, int, float, bool, type(None)))


class Refusal(InputError):
    """A bad request whose status is not the usual 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _content(body: bytes, key: str) -> dict[str, Any]:
    """The body's object, whose `key` is a list of objects."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}.") from None
    if not isinstance(content, dict) or not isinstance(content.get(key), list):
        raise InputError(f'the body must be an object with a list under "{key}". See /docs.')
    if len(content[key]) > MAX_ROWS:
        raise Refusal(
            413,
            f"{len(content[key]):,} {key} were sent, and the limit is {MAX_ROWS:,}. Send fewer at a time.",
        )
    for number, row in enumerate(content[key], 1):
        if not isinstance(row, dict):
            raise InputError(f"{key}, row {number}: a row must be an object of columns and values.")
    return content


def _probabilities(scorer: Scorer, rows: list[dict[str, Any]], origin: str) -> np.ndarray:
    columns = {}
    for name in scorer.encoder.inputs:
        try:
            columns[name] = cells = [row[name] for row in rows]
        except KeyError:
            number = next(number for number, row in enumerate(rows, 1) if name not in row)
            missing = listing(other for other in scorer.encoder.inputs if other not in rows[number - 1])
            raise InputError(
                f"{origin}, row {number}: column {missing} is missing. Send null for a blank."
            ) from None
        if not _SCALARS.issuperset(map(type, cells)):
            lists = scorer.encoder.features[name].POOLED
            for number, cell in enumerate(cells, 1):
                if not _SCALARS.issuperset(map(type, cell if lists and isinstance(cell, list) else [cell])):
                    raise InputError(
                        f"{origin}, row {number}, column {name!r}: send a string,"
                        f" a number or null{', or a list of them' * lists}."
                    )
    return sigmoid(scorer.score(RecordChunk(columns, origin, np.arange(1, len(rows) + 1))))


def predict(scorer: Scorer, body: bytes) -> dict[str, Any]:
    """{"rows": [...]} -> {"probabilities": [...]}"""
    return {"probabilities": _probabilities(scorer, _content(body, "rows")["rows"], "rows").tolist()}


def rank(scorer: Scorer, body: bytes) -> dict[str, Any]:
    """{"context": {...}, "candidates": [...]} -> {"ranking": [{"index", "probability"}, ...]}, best first."""
    content = _content(body, "candidates")
    if not isinstance(context := content.get("context", {}), dict):
        raise InputError('"context" must be an object of the columns that all candidates share.')
    for number, candidate in enumerate(content["candidates"], 1):
        if candidate and candidate.keys().isdisjoint(scorer.encoder.inputs):
            hint = suggestion(next(iter(candidate))[:100], scorer.encoder.inputs)
            raise InputError(f"candidates, row {number}: none of its columns is the model's. {hint}")
    context = {name: context[name] for name in scorer.encoder.inputs if name in context}
    if len(json.dumps(context)) * len(content["candidates"]) > 4 * MAX_BODY_BYTES:
        raise Refusal(
            413,
            f"the context, repeated for each candidate, is over {4 * MAX_BODY_BYTES:,} bytes. Send fewer.",
        )
    scores = _probabilities(
        scorer, [context | candidate for candidate in content["candidates"]], "candidates"
    )
    order = np.argsort(-scores, kind="stable").tolist()
    return {"ranking": [{"index": index, "probability": float(scores[index])} for index in order]}


def schemas(scorer: Scorer) -> dict[str, dict[str, Any]]:
    """The JSON schema of each route's body, with the model's own columns."""
    encoder = scorer.encoder
    row = {
        "type": "object",
        "properties": {name: feature.JSON_SCHEMA for name, feature in encoder.features.items()},
    }
    rows = {"type": "array", "maxItems": MAX_ROWS}
    return {
        "/predict": {
            "type": "object",
            "required": ["rows"],
            "properties": {"rows": rows | {"items": row | {"required": encoder.inputs}}},
        },
        "/rank": {
            "type": "object",
            "required": ["candidates"],
            "properties": {"context": row, "candidates": rows | {"items": row}},
        },
    }
