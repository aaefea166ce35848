"""What each route's request holds and what it is answered. The cells are read in `rows.py`."""

import json
from typing import Any, NamedTuple

import numpy as np

from lowcross.deploy.monitor import Monitor
from lowcross.deploy.rows import outputs, read_candidates, read_rows
from lowcross.errors import InputError
from lowcross.features.outputs import PROBABILITY, SCORE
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
    found = {name: values.tolist() for name, values in outputs(scorer, rows, monitor).items()}
    content = {"probabilities": found[PROBABILITY]} if PROBABILITY in found else {}
    return Answer(content if list(found) == [PROBABILITY] else content | {"outputs": found}, len(rows.own))


def rank(scorer: Scorer, monitor: Monitor, body: bytes) -> Answer:
    """{"context": {...}, "candidates": [...]} -> {"ranking": [{"index", "probability"}, ...]}, best first."""
    content = parse(body, "candidates")
    if (most := content.get("top_k")) is not None and not (type(most) is int and most >= 1):
        raise InputError('"top_k" must be a whole number of at least 1.')
    rows = read_candidates(content.get("context", {}), content["candidates"], scorer)
    found = outputs(scorer, rows, monitor)
    order = np.argsort(-found[SCORE if SCORE in found else next(iter(found))], kind="stable")[:most]
    keys, columns = (
        ("index", *found),
        [order.tolist(), *(values[order].tolist() for values in found.values())],
    )
    ranking = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    return Answer({"ranking": ranking}, len(rows.own))


def schemas(scorer: Scorer) -> dict[str, dict[str, Any]]:
    """The JSON schema of each route's body, with the model's own columns."""
    features, any_value = scorer.encoder.features, {"type": ["string", "number", "boolean", "null"]}
    cells = {name: features[name].JSON_SCHEMA if name in features else any_value for name in scorer.needs}
    row = {"type": "object", "properties": cells}
    required = [name for name in scorer.columns if name != scorer.settings.time]
    event = {name: cells[name] for name in (scorer.with_keys(scorer.live.spec.needs) if scorer.live else ())}
    event |= dict.fromkeys(scorer.labels.columns, any_value)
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
                "rows": rows | {"items": {"type": "object", "properties": event}},
            },
        },
    }
