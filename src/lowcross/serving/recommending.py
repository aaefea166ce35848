"""`POST /recommend`: the catalogue's best items for one context."""

import time
from typing import Any

import numpy as np

from lowcross.errors import InputError, Refusal
from lowcross.features.outputs import SCORE
from lowcross.model.reasons import MOST_REASONS
from lowcross.pipeline.wishes import Wishes
from lowcross.schema.settings import TOP_K
from lowcross.scoring.exploration import explored_list
from lowcross.scoring.recommend import Recommender, reasons_for, require_catalogue
from lowcross.serving import answers, records
from lowcross.serving.answers import MAX_EXPLAINED, Answer, Served, Shown

_KEYS = ("context", "top_k", "where", "exclude", "at_most", "repeats", "reasons", "record")


def recommend(served: Served, body: bytes, explore: float) -> Answer:
    """{"context": {...}, "top_k": 20} -> {"items": [{ITEM: id, "score": x}, ...]}, best first.

    `explore` is the share of a recorded list's places that go to items of which little is known.
    """
    content, model, now = answers.parse_json(body), served.model, time.time()
    live = require_catalogue(served.live)
    if not isinstance(content, dict) or not isinstance(context := content.get("context"), dict):
        raise InputError('the body must be an object with the user\'s columns under "context". See /docs.')
    answers.check_keys(content, _KEYS, "/recommend")  # A filter that was misspelled must not go unnoticed.
    top_k = TOP_K if content.get("top_k") is None else content["top_k"]
    wishes = Wishes.of(top_k, *map(content.get, ("where", "exclude", "at_most", "repeats")))
    reasons, is_recorded = answers.count(content, "reasons", MOST_REASONS), answers.is_recorded(content)
    if reasons and wishes.top_k > MAX_EXPLAINED:
        raise Refusal(413, f'reasons are given for at most {MAX_EXPLAINED} items. Lower "top_k".')

    recommender, row = Recommender(model, live, wishes), records.read_context(context, model, now)
    lists, places, chances, explored = explored_list(
        recommender, row, explore * is_recorded, np.random.default_rng()
    )
    served.monitor.note_overdue(lists.candidates[0].overdue)
    item, ids = str(live.spec.item), lists.ids.take(places).to_pylist()
    items: list[dict[str, Any]] = [
        {item: name, SCORE: score} | ({"explored": True} if is_explored else {})
        for name, score, is_explored in zip(ids, lists.scores[places].tolist(), explored, strict=True)
    ]
    if reasons and items:
        for entry, strongest in zip(
            items, answers.as_reasons(reasons_for(model, lists, places, reasons)), strict=True
        ):
            entry["reasons"] = strongest
    rows = records.shown_rows(context, [{item: name} for name in ids], model, now) if is_recorded else []
    shown = Shown(now, rows, chances.tolist()) if is_recorded else None
    why = {} if items else {"detail": recommender.retriever.why_empty()}
    return Answer.of({"items": items} | why, len(lists.items), shown)
