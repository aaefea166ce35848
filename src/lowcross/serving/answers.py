"""What each route's request and its answer hold. The cells are read in `records.py`."""

import json
import math
import time
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from lowcross.arrays import Arrays
from lowcross.errors import InputError, Refusal, listing, suggestion
from lowcross.eventlog.entries import Record
from lowcross.features.outputs import PROBABILITY, SCORE
from lowcross.live.memory import LiveMemory
from lowcross.model.reasons import MOST_REASONS, Strongest
from lowcross.model.scorer import Scorer
from lowcross.model.swaps import joined
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.schema.settings import MOST_ITEMS
from lowcross.scoring.passes import score, sizes_of
from lowcross.serving.monitor import Monitor
from lowcross.serving.records import now_cell, read_candidates, read_rows, shown_rows

BATCH_BYTES = 4 << 20  # of encoded rows that are scored at a time
MAX_ROWS = 10_000
MAX_EXPLAINED = 100  # rows, since each takes as long as scoring hundreds or thousands
MAX_BRACKETS = 1_000_000  # Once parsed, a list or an object takes some thirty times its size in the body.
_QUICK_BYTES = 1 << 18  # of a body that is parsed in a few milliseconds
_RANK_KEYS = ("context", "candidates", "top_k", "reasons", "label", "record")


class Served(NamedTuple):
    """A model in use. A call takes this once, so its answer and the id that it carries belong together."""

    model: TrainedModel
    live: LiveMemory | None
    id: str
    monitor: Monitor


class Shown(NamedTuple):
    """What a user is shown, in its order. The server records it before it answers."""

    time: float  # of day
    rows: list[Record]  # each with its context
    chances: list[float]  # that each row had of being shown


class Answer(NamedTuple):
    """What a route makes of a request."""

    text: bytes  # a JSON object
    rows: int  # that were scored, or taken as events
    shown: Shown | None

    @classmethod
    def of(cls, content: dict[str, Any], rows: int, shown: Shown | None = None) -> "Answer":
        """The answer with this content, which is not empty."""
        return cls(to_json(content), rows, shown)

    def with_keys(self, more: dict[str, str]) -> bytes:
        """The text, with more keys at its end."""
        return self.text[:-1] + b"," + to_json(more)[1:]


def parse_json(body: bytes) -> Any:
    """Whatever the body holds."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise Refusal(413, f"the body has over {MAX_BRACKETS:,} lists and objects. Send fewer rows.")
    try:
        # The parser holds the interpreter's lock except in a hook, so this one lets /health answer meanwhile.
        return json.loads(body, object_hook=(lambda record: record) if len(body) > _QUICK_BYTES else None)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}.") from None


def parse(body: bytes, key: str) -> dict[str, Any]:
    """The body's object, whose `key` is a list of rows."""
    content = parse_json(body)
    if not isinstance(content, dict) or not isinstance(content.get(key), list):
        raise InputError(f'the body must be an object with a list under "{key}". See /docs.')
    if len(content[key]) > MAX_ROWS:
        raise Refusal(
            413,
            f"{len(content[key]):,} {key} were sent, and the limit is {MAX_ROWS:,}. Send fewer at a time.",
        )
    return content


def count(content: dict[str, Any], key: str, most: float = math.inf) -> int | None:
    """An optional whole number of the request."""
    value = content.get(key)
    if value is not None and not (type(value) is int and 1 <= value <= most):
        limit = f" and at most {most}" if most < math.inf else ""
        raise InputError(f'"{key}" must be a whole number of at least 1{limit}.')
    return value


def check_keys(content: dict[str, Any], known: Collection[str], route: str) -> None:
    """Refuse a body that has any other key."""
    for key in content.keys() - known:
        raise InputError(f"{route} does not take {key[:100]!r}. {suggestion(key[:100], known)}")


def is_recorded(content: dict[str, Any]) -> bool:
    """Whether the request is to be recorded."""
    if not isinstance(content.get("record"), bool | None):
        raise InputError('"record" must be true or false.')
    return bool(content.get("record"))


def _explained(scorer: Scorer, label: Any) -> str:
    """The label that the request wants reasons for, or the score."""
    try:
        return scorer.explained(label and str(label))
    except InputError:
        choices = scorer.labels.columns + ([SCORE] if scorer.settings.blend else [])
        raise InputError(f'"label" must be one of {listing(choices)}.') from None


class _Scores:
    """The outputs of a body's rows, and the reasons for some of them if it asks for those."""

    def __init__(self, served: Served, batch: Batch, content: dict[str, Any], returned: int) -> None:
        model = served.model
        self.reason_count = count(content, "reasons", MOST_REASONS)
        if self.reason_count and returned > MAX_EXPLAINED:
            raise Refusal(
                413, f'reasons are given for at most {MAX_EXPLAINED} rows. Send fewer, or set "top_k".'
            )
        self.explained = _explained(model.scorer, content.get("label")) if self.reason_count else None
        self._reasons = model.reasons(self.explained) if self.reason_count else None
        self._batch, self._parts = batch, []
        logits = [np.empty((0, len(model.labels)), np.float32)]
        encoder = model.pipeline.encoder  # If it compares rows, a request must stay whole.
        for piece in batch.pieces(
            MAX_ROWS if encoder.comparison else max(BATCH_BYTES // encoder.layout.row_bytes, 1)
        ):
            scored = score(model, piece, served.live)
            served.monitor.add(scored)
            logits.append(scored.logits)
            if self._reasons:
                self._parts.append((piece.requests, scored.encoded[:2]))
        self.outputs: Arrays = model.scorer.outputs(np.concatenate(logits))

    def reasons(self, best: np.ndarray | None = None) -> list[list[dict[str, Any]]]:
        """Those of every row or, if all rows are the candidates of one request, those of the `best`."""
        if not (self._reasons and self.reason_count and self._parts):
            return []
        if best is None:
            return as_reasons(
                chain(*self._reasons.in_turn(self._parts, sizes_of([self._batch]), self.reason_count))
            )
        candidates = joined(rows for _, rows in self._parts)
        return as_reasons(self._reasons.strongest_among(candidates, best, self.reason_count))


def as_reasons(rows: Iterable[Strongest]) -> list[list[dict[str, Any]]]:
    """Each row's reasons, as an answer gives them."""
    return [[{"reason": name, "effect": effect} for name, effect in row] for row in rows]


def predict(served: Served, body: bytes) -> Answer:
    """{"rows": [...]} -> {"probabilities": [...]}"""
    content = parse(body, "rows")
    rows = read_rows(content["rows"], served.model)
    scores = _Scores(served, rows, content, len(rows))
    outputs = {name: values.tolist() for name, values in scores.outputs.items()}
    answer: dict[str, Any] = {"probabilities": outputs[PROBABILITY]} if PROBABILITY in outputs else {}
    if list(outputs) != [PROBABILITY]:
        answer["outputs"] = outputs
    if scores.reason_count:
        answer |= {"reasons": scores.reasons(), "reasons_for": scores.explained}
    return Answer.of(answer, len(rows))


def rank(served: Served, body: bytes) -> Answer:
    """{"context": {...}, "candidates": [...]} -> {"ranking": [{"index", "probability"}, ...]}, best first."""
    content = parse(body, "candidates")
    most, context, now = count(content, "top_k"), content.get("context", {}), time.time()
    rows = read_candidates(context, content["candidates"], served.model, now)
    if is_recorded(content):
        check_keys(content, _RANK_KEYS, "a recorded /rank")  # With "topk", all would count as shown.
        _check_shown(len(rows), most)
    scores = _Scores(served, rows, content, min(len(rows), most or MAX_ROWS))
    outputs = scores.outputs
    order = np.argsort(-outputs[SCORE if SCORE in outputs else next(iter(outputs))], kind="stable")[:most]
    columns = {name: values[order].tolist() for name, values in outputs.items()}
    if scores.reason_count:
        columns["reasons"] = scores.reasons(order)
    ranking = [{"index": index} for index in order.tolist()]
    for name, cells in columns.items():
        for entry, cell in zip(ranking, cells, strict=True):
            entry[name] = cell
    about = {"reasons_for": scores.explained} if scores.reason_count else {}
    shown = None
    if is_recorded(content):
        best = shown_rows(context, [content["candidates"][index] for index in order], served.model, now)
        shown = Shown(now, best, [1.0] * len(best))
    return Answer.of({"ranking": ranking} | about, len(rows), shown)


def _check_shown(candidates: int, top_k: int | None) -> None:
    """Every recorded row without a click is learned as a negative, so it must really have been shown."""
    if (shown := min(candidates, top_k or candidates)) > MOST_ITEMS:
        raise InputError(
            f'"record" would store {shown:,} candidates as shown. Set "top_k" to the number of places that'
            f" the user sees, which is at most {MOST_ITEMS:,}."
        )


def required_columns(model: TrainedModel) -> list[str]:
    """What a row to score must have. One without its time is scored as of now."""
    return [name for name in model.pipeline.columns if name not in now_cell(model, 0)]


def schemas(model: TrainedModel) -> dict[str, dict[str, Any]]:
    """The JSON schema of each route's body, with the model's own columns."""
    pipeline, features = model.pipeline, model.pipeline.encoder.features
    any_value = {"type": ["string", "number", "boolean", "null"]}
    cells = {name: features[name].JSON_SCHEMA if name in features else any_value for name in pipeline.needs}
    row = {"type": "object", "properties": cells}
    event = {
        name: cells[name] for name in (pipeline.sources_of(pipeline.live.needs) if pipeline.live else ())
    }
    event |= dict.fromkeys(model.labels.columns, any_value) | {"request": {"type": "string"}}
    rows = {"type": "array", "maxItems": MAX_ROWS}
    why = {"reasons": {"type": "integer", "minimum": 1, "maximum": MOST_REASONS}, "label": {"type": "string"}}
    table_rows = {"type": "object", "required": ["rows"], "properties": {"rows": rows | {"items": row}}}
    return {
        "/items": table_rows,
        "/users": table_rows,
        "/predict": {
            "type": "object",
            "required": ["rows"],
            "properties": {"rows": rows | {"items": row | {"required": required_columns(model)}}, **why},
        },
        "/rank": {
            "type": "object",
            "required": ["candidates"],
            "properties": {
                "context": row,
                "candidates": rows | {"items": row},
                "top_k": {"type": "integer", "minimum": 1},
                "record": {"type": "boolean"},
                **why,
            },
        },
        "/recommend": {
            "type": "object",
            "required": ["context"],
            "properties": {
                "context": row,
                "top_k": {"type": "integer", "minimum": 1, "maximum": MOST_ITEMS},
                "where": {"type": "object", "additionalProperties": {"type": "array"}},
                "exclude": {"type": "array"},
                "at_most": {"type": "object", "additionalProperties": {"type": "integer", "minimum": 1}},
                "repeats": {"type": "boolean"},
                "record": {"type": "boolean"},
                "reasons": why["reasons"],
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
