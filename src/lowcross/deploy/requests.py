"""What each route's request holds and what it is answered. The cells are read in `rows.py`."""

import json
from typing import Any, NamedTuple

import numpy as np

from lowcross.deploy.monitor import Monitor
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
    rows: int  # that were scored, or taken as events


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


def predict(scorer: Scorer, monitor: Monitor, body: bytes) -> Answer:
    """{"rows": [...]} -> {"probabilities": [...]}"""
    rows = read_rows(parse(body, "rows")["rows"], scorer)
    scores = probabilities(scorer, rows, monitor)
    return Answer({"probabilities": scores.tolist()}, len(scores))


def rank(scorer: Scorer, monitor: Monitor, body: bytes) -> Answer:
    """{"context": {...}, "candidates": [...]} -> {"ranking": [{"index", "probability"}, ...]}, best first."""
    content = parse(body, "candidates")
    if (most := content.get("top_k")) is not None and not (type(most) is int and most >= 1):
        raise InputError('"top_k" must be a whole number of at least 1.')
    rows = read_candidates(content.get("context", {}), content["candidates"], scorer)
    scores = probabilities(scorer, rows, monitor)
    order = np.argsort(-scores, kind="stable")[:most].tolist()
    ranking = [{"index": index, "probability": float(scores[index])} for index in order]
    return Answer({"ranking": ranking}, len(scores))


def schemas(scorer: Scorer) -> dict[str, dict[str, Any]]:
    """The JSON schema of each route's body, with the model's own columns."""
    features, any_value = scorer.encoder.features, {"type": ["string", "number", "boolean", "null"]}
    cells = {name: features[name].JSON_SCHEMA if name in features else any_value for name in scorer.needs}
    row = {"type": "object", "properties": cells}
    required = [name for name in scorer.columns if name != scorer.settings.time]
    live, label = scorer.live, scorer.label.column
    event = {name: cells[name] for name in (scorer.with_keys(live.spec.needs) if live else ())} | {
        label: any_value
    }
    rows = {"type": "array", "maxItems": MAX_ROWS}
    return {
        "/predict": {
            "type": "object",
            "required": ["rows"],
            "properties": {"rows": rows | {"items": row | {"required": required}}},
        },
        "/rank": {
            "type": "object",
            "required": ["candidates"],
            "properties": {
                "context": row,
                "candidates": rows | {"items": row},
                "top_k": {"type": "integer", "minimum": 1},
            },
        },
        "/events": {
            "type": "object",
            "required": ["rows"],
            "properties": {
                "id": {"type": "string"},
                "rows": rows | {"items": {"type": "object", "properties": event, "required": [label]}},
            },
        },
    }
