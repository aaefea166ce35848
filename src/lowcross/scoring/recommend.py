"""Makes lists: it retrieves a request's candidates, scores them as any other rows, and keeps the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.features.encoder import Encoded
from lowcross.features.index import id_keys
from lowcross.features.outputs import SCORE
from lowcross.jit.retrieval import HALF_LIVES, POPULARITY
from lowcross.live.catalogue import Retrieved, as_readings
from lowcross.live.memory import LiveMemory
from lowcross.model.reasons import Strongest
from lowcross.model.swaps import take
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.in_order import InOrder, Replayer, Window
from lowcross.pipeline.retrieval import Retriever
from lowcross.pipeline.wishes import Wishes
from lowcross.progress import Progress
from lowcross.scoring.passes import score
from lowcross.tables.chunk import Chunk, Taken

_BATCH_REQUESTS = 128


class Lists(NamedTuple):
    """The lists of some requests."""

    contexts: Chunk  # a row for each request
    candidates: Sequence[Retrieved]
    owners: np.ndarray  # the request of each candidate. It and the next four have all requests' in a row.
    items: np.ndarray
    ids: pa.Array
    scores: np.ndarray
    encoded: Encoded
    order: np.ndarray  # of those, by request and then best first
    chosen: list[np.ndarray]  # for each request, the places of its list among them


def by_signal(signals: np.ndarray, column: int) -> np.ndarray:
    """The scores of a simple rule. Where its signal is 0, popularity decides."""
    fallback = signals[:, POPULARITY + 2 * HALF_LIVES - 3].astype(float) - 1
    return np.where(signals[:, column] > 0, signals[:, column], fallback)


def reasons_for(model: TrainedModel, lists: Lists, places: np.ndarray, count: int) -> list[Strongest]:
    """What sets these candidates apart from the others of their requests. They come request by request."""
    if rule := model.pipeline.retrieval.rule:
        return [[(rule, score)] for score in lists.scores[places].tolist()]
    reasons = []
    for owner in np.unique(owners := lists.owners[places]):
        start, stop = np.searchsorted(lists.owners, [owner, owner + 1])
        candidates = take(lists.encoded[:2], slice(start, stop))
        reasons += model.reasons().strongest_among(candidates, places[owners == owner] - start, count)
    return reasons


def require_catalogue(live: LiveMemory | None) -> LiveMemory:
    """The live state of a model that can recommend."""
    if not (live and live.spec.recommends):
        raise InputError("this model knows no catalogue to recommend from. Train it with --user and --item.")
    return live


def catalogue_size(model: TrainedModel, live: LiveMemory) -> int:
    """How many items could be recommended."""
    return len(Recommender(model, live, Wishes(repeats=True)).retriever.permitted(0, np.nan)[0])


def context_columns(model: TrainedModel) -> list[str]:
    """The raw columns that a request must have, besides its time."""
    names = dict.fromkeys([*model.pipeline.columns, str(model.settings.user)])
    return [name for name in names if name not in (model.settings.item, model.settings.time)]


class Recommender:
    """Makes lists for one set of wishes, from a live state as it stands at each call."""

    def __init__(self, model: TrainedModel, live: LiveMemory, wishes: Wishes) -> None:
        self.model, self.live, pipeline = model, live, model.pipeline
        if wishes.repeats is None:
            wishes = wishes._replace(repeats=pipeline.retrieval.repeats)
        tables = [*pipeline.tables, *([] if live.spec.positives else [model.shown_items])]
        self.retriever = Retriever(live.state.catalogue, tables, pipeline.encoder.features, wishes)

    def recommend(self, contexts: Chunk) -> Iterator[Lists]:
        """A list for each row."""
        for start in range(0, len(contexts), _BATCH_REQUESTS):
            rows = contexts.take(np.arange(start, min(start + _BATCH_REQUESTS, len(contexts))))
            yield self.rank(rows, [self.retriever.candidates(*request) for request in self.requests(rows)])

    def requests(self, contexts: Chunk) -> list[tuple[int, float]]:
        """Each row's user and time."""
        spec, state = self.live.spec, self.live.state
        if not len(state.catalogue) and not len(self.retriever.listed):
            raise InputError("the catalogue is empty. Give the model events, or a table of items.")
        blank = Batch.of(contexts).with_columns({str(spec.item): pa.nulls(len(contexts), pa.string())})
        values = spec.values(self.model.pipeline.complete(blank, spec.needs).chunk)
        state.release(np.nanmax(values[spec.time], initial=-np.inf))
        return list(zip(spec.hashed_keys(values)[:, 0], values[spec.time], strict=True))

    def rank(self, contexts: Chunk, candidates: Sequence[Retrieved]) -> Lists:
        """Score the candidates of some requests, and choose each one's list."""
        model, spec, sizes = self.model, self.live.spec, [len(request.items) for request in candidates]
        owners, items = np.arange(len(sizes)).repeat(sizes), np.concatenate([x.items for x in candidates])
        ids, seen = self.retriever.ids(items), as_readings(candidates)
        rows = replace(contexts, columns={}).take(owners)
        batch = Batch(rows, np.arange(len(owners)), owners + 1)
        batch = batch.with_columns(dict.fromkeys(contexts.columns, Taken(contexts, owners)))
        batch = batch.with_columns({str(spec.item): ids} | (spec.as_columns(seen) if spec.positives else {}))
        scored = score(model, batch, None if spec.positives else self.live)
        outputs, retrieval = model.scorer.outputs(scored.logits), model.pipeline.retrieval
        scores = outputs.get(SCORE, next(iter(outputs.values())))
        if retrieval.rule:
            scores = by_signal(seen.statistics[:, 0], retrieval.baselines[retrieval.rule])
        order = np.lexsort((items, -scores, owners))
        chosen = [
            places[self.retriever.within_caps(items[places], self.retriever.wishes.top_k, request.time)]
            for places, request in zip(np.split(order, np.cumsum(sizes)[:-1]), candidates, strict=True)
        ]
        ids = retrieval.typed(str(spec.item), ids)
        return Lists(contexts, candidates, owners, items, ids, scores, scored.encoded, order, chosen)


class Replayed(NamedTuple):
    """Lists from a replay, and what their users really took."""

    lists: Lists
    taken: list[np.ndarray]
    counts: list[np.ndarray]  # how often each of those items had been taken before


def replay(
    model: TrainedModel,
    live: LiveMemory,
    log: InOrder,
    wishes: Wishes,
    progress: Progress,
    wanted: Callable[[Window], np.ndarray] | None = None,
) -> Iterator[Replayed]:
    """The lists of a log's requests in time order, or of those that are `wanted`."""
    replayer = Replayer(live, log, model.labels)
    recommender = Recommender(model, replayer.live, wishes)
    # Other live features are read while the rows are scored, which must be before the state moves on.
    size, catalogue = _BATCH_REQUESTS if live.spec.positives else 1, replayer.live.state.catalogue
    progress.start("Recommending", log.rows)
    for window in replayer:
        _require_contexts(model, window)
        numbers = np.flatnonzero(wanted(window)) if wanted else np.arange(len(window.firsts))
        for start in range(0, len(numbers), size):
            candidates, taken, counts = [], [], []
            for number in (batch := numbers[start : start + size]):
                user, time = window.request(number)
                replayer.advance(time)
                candidates.append(recommender.retriever.candidates(user, time))
                taken.append(window.taken(number))
                counts.append(catalogue.counts(taken[-1]))
            contexts = window.chunk.take(window.firsts[batch])
            names = [*context_columns(model), live.spec.time]
            contexts = replace(contexts, columns={name: contexts[name] for name in names})
            yield Replayed(recommender.rank(contexts, candidates), taken, counts)
        progress.advance(len(window.chunk))


def _require_contexts(model: TrainedModel, window: Window) -> None:
    """A column that varies within requests tells of their items, and a candidate has no cell in it."""
    firsts = window.firsts.repeat(np.diff(window.bounds))
    single = [name for name in context_columns(model) if not pa.types.is_nested(window.chunk[name].type)]
    keys = {name: id_keys(window.chunk[name]) for name in single}
    if varying := [name for name in single if (keys[name] != keys[name][firsts]).mean() > 0.2]:
        raise InputError(
            f"the model reads {listing(varying)}, which the log gives only for the items that it holds."
            " To recommend others, train with those columns in a table of items, by --join."
        )
