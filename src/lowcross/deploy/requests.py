"""What each route's request holds and what it is answered. The cells are read in `rows.py`."""

import json
from typing import Any, NamedTuple

import numpy as np

from lowcross.deploy.rows import probabilities, read_candidates, read_rows
from lowcross.errors import InputError
from lowcross.scoring.scorer import Scorer

MAX_ROWS = 10_000
MAX_BRACKETS = 1_000_000  # Once parsed, a list or an object takes some thirty times its size in the body.


class Refusal(InputError):
    """A bad request whose status is not the usual 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Answer(NamedTuple):
    """What a route makes of a request."""

    content: dict[str, Any]
    scored_rows: int


def parse(body: bytes, key: str) -> dict[str, Any]:
    """The body's object, whose `key` is a list of rows."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise Refusal(413, f"the body has over {MAX_BRACKETS:,} lists and objects. Send fewer rows.")
    try:
        # The parser holds the interpreter's lock except in a hook, so this one lets /health answer meanwhile.
        content = json.loads(body, object_hook=lambda record: record)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}.") from None
    if not isinstance(content, dict) or not isinstance(content.get(key), list):
        raise InputError(f'the body must be an object with a list under "{key}". See /docs.')
    if len(content[key]) > MAX_ROWS:
        raise Refusal(
            413,
            f"{len(content[key]):,} {key} were sent, and the limit is {MAX_ROWS:,}. Send fewer at a time.",
        )
    return content


def predict(scorer: Scorer, body: bytes) -> Answer:
    """{"rows": [...]} -> {"probabilities": [...]}"""
    rows = read_rows(parse(body, "rows")["rows"], scorer.encoder.features, "rows")
    scores = probabilities(scorer, rows)
    return Answer({"probabilities": scores.tolist()}, len(scores))


def rank(scorer: Scorer, body: bytes) -> Answer:
    """{"context": {...}, "candidates": [...]} -> {"ranking": [{"index", "probability"}, ...]}, best first."""
    content = parse(body, "candidates")
    rows = read_candidates(content.get("context", {}), content["candidates"], scorer.encoder.features)
    scores = probabilities(scorer, rows)
    order = np.argsort(-scores, kind="stable").tolist()
    ranking = [{"index": index, "probability": float(scores[index])} for index in order]
    return Answer({"ranking": ranking}, len(scores))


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
