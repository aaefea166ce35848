"""Reads the requests of a table, and gives their lists as columns, as a file or as metrics."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays
from lowcross.errors import InputError, listing
from lowcross.features.outputs import SCORE
from lowcross.files import new_file
from lowcross.live.memory import LiveMemory
from lowcross.model.report import Metrics
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.events import event_columns
from lowcross.pipeline.in_order import SECONDS, InOrder
from lowcross.pipeline.wishes import Wishes
from lowcross.progress import Progress, logger
from lowcross.schema.findings import finding
from lowcross.scoring.baseline import caught_up
from lowcross.scoring.list_metrics import MODEL, TOP_K, ListMeasurement
from lowcross.scoring.predict import reason_columns, reason_types
from lowcross.scoring.recommend import (
    Lists,
    Recommender,
    catalogue_size,
    context_columns,
    reasons_for,
    replay,
)
from lowcross.scoring.verdict import BETTER, UNCLEAR
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.writer import TableWriter


def _in_order(model: TrainedModel, live: LiveMemory, source: Source, progress: Progress) -> InOrder:
    names = [*event_columns(model.pipeline, model.labels, source), *context_columns(model)]
    batches = progress.track("Reading", model.pipeline.read(source, names))
    return InOrder((x.chunk, live.spec.event_values(x.chunk)[live.spec.time]) for x in batches)


def _contexts(model: TrainedModel, live: LiveMemory, source: Source | None) -> Iterator[Chunk]:
    """The rows of a table, or every known user. One without a time follows the newest event."""
    names, user, time = context_columns(model), str(live.spec.user), live.spec.time
    if source:
        source.keep_frame_rows()
        chunks = source.chunks([*names, *filter(source.has, [time])])
    elif others := [name for name in names if name != user]:
        raise InputError(f"the model also reads {listing(others)}. Give DATA with a row for each request.")
    else:
        ids = live.state.catalogue.user_ids() if len(live.state.catalogue) else model.known(user)
        ids = model.pipeline.retrieval.typed(user, ids).sort()
        chunks = iter([Chunk({user: ids}, "the known users", np.arange(len(ids)) + 1)])
    for chunk in chunks:
        blank = {} if time in chunk.columns else {time: pa.nulls(len(chunk), pa.string())}
        yield Batch.of(chunk).with_columns(blank).chunk


class ListTable:
    """A row for each place of each list: the `copied` columns, and then the `computed` ones."""

    def __init__(
        self, model: TrainedModel, live: LiveMemory, source: Source | None, replaying: bool, reasons: int
    ) -> None:
        if replaying and not source:
            raise InputError("--replay needs the log to replay as DATA.")
        self._model, self._live, self._source, self._replaying = model, live, source, replaying
        self._requests, self._reasons = [*[live.spec.time] * replaying, str(live.spec.user)], reasons
        self.copied, self.lists = [*self._requests, "rank", str(live.spec.item)], 0
        self.computed = {SCORE: pa.float64()} | reason_types(reasons)

    def _lists(self, recommender: Recommender, progress: Progress) -> Iterator[Lists]:
        model, live, source = self._model, self._live, self._source
        if source and self._replaying:
            log = _in_order(model, live, source, progress)
            yield from (
                batch.lists for batch in replay(model, live, log, recommender.retriever.wishes, progress)
            )
        else:
            for contexts in progress.track("Recommending", _contexts(model, live, source)):
                yield from recommender.recommend(contexts)

    def _pieces(
        self, wishes: Wishes, progress: Progress
    ) -> Iterator[tuple[list[pa.Array], list[np.ndarray]]]:
        recommender, empty = Recommender(self._model, self._live, wishes), 0
        for lists in self._lists(recommender, progress):
            self.lists += len(lists.chosen)
            empty += sum(not len(chosen) for chosen in lists.chosen)
            places = np.concatenate(lists.chosen)
            ranks = np.concatenate([np.arange(len(chosen)) + 1 for chosen in lists.chosen])
            requests = [lists.contexts[name].take(lists.owners[places]) for name in self._requests]
            count = self._reasons
            why = reason_columns(reasons_for(self._model, lists, places, count), count) if count else []
            yield [*requests, pa.array(ranks), lists.ids.take(places)], [lists.scores[places], *why]
        if empty:
            logger.warning(
                f"{empty:,} of {self.lists:,} lists are empty: {recommender.retriever.why_empty()}"
            )

    def columns(self, wishes: Wishes, progress: Progress) -> Arrays:
        """All of it in memory."""
        pieces = [
            [*(column.to_numpy(zero_copy_only=False) for column in copied), *computed]
            for copied, computed in self._pieces(wishes, progress)
        ]
        names = [*self.copied, *self.computed]
        return {name: np.concatenate([x[place] for x in pieces] or [[]]) for place, name in enumerate(names)}

    def write(self, out: Path, wishes: Wishes, progress: Progress) -> dict[str, Any]:
        """Write it to a file, in bounded memory."""
        rows = 0
        with new_file(out) as draft, closing(TableWriter(draft, self.copied, self.computed)) as writer:
            for copied, computed in self._pieces(wishes, progress):
                writer.write(copied, computed)
                rows += len(computed[0])
        return {"lists": self.lists, "rows": rows, "out": str(out)}


def evaluate_lists(
    model: TrainedModel,
    live: LiveMemory,
    source: Source,
    progress: Progress,
    baseline: tuple[TrainedModel, LiveMemory] | None = None,
) -> Metrics:
    """Replay a log of positives, and measure every request's list."""

    findings = []

    def measured(ranker: TrainedModel, memory: LiveMemory, rules: dict[str, int]) -> ListMeasurement:
        log = _in_order(ranker, memory, source, progress)
        if ranker is model and memory.state_before(log.sampled(SECONDS)) is None:
            evidence = (
                "some rows are as old as those that the model trained on, so these figures may flatter it."
            )
            findings.append(finding("seen-rows", evidence, "Evaluate on newer rows."))
        return ListMeasurement(
            replay(ranker, memory, log, Wishes(TOP_K), progress), rules, str(memory.spec.user)
        )

    measurement, size = measured(model, live, model.pipeline.retrieval.baselines), catalogue_size(model, live)
    if not (metrics := measurement.result(size)):
        raise InputError(f"{source.name} has no row in which an item was taken.")
    if baseline:
        if baseline[1].spec.needs[:3] != live.spec.needs[:3]:
            raise InputError(
                "the --baseline model has another --time, --user or --item. Give one with the same."
            )
        events, doubts = caught_up(*baseline, model, live)
        findings += doubts
        metrics["baseline"] = measurement.against(measured(baseline[0], events, {}), MODEL, size)
        verdict = metrics["baseline"]["verdict"]
        metrics["verdict"] = UNCLEAR if findings and verdict == BETTER else verdict
        metrics["baseline"]["verdict"] = metrics["verdict"]
    return metrics | {"ranker": model.pipeline.retrieval.rule or "network", "findings": findings}
