"""Takes raw rows through a model. The library, the command and the server all score rows here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import numpy as np

from lowcross.errors import listing
from lowcross.features.comparison import ALONE
from lowcross.features.encoder import Encoded
from lowcross.live.memory import LiveMemory
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.events import event_columns, replay
from lowcross.pipeline.pipeline import Events
from lowcross.pipeline.spanning import Spanning
from lowcross.pipeline.tally import Tally
from lowcross.progress import Progress, logger
from lowcross.schema.findings import Finding
from lowcross.scoring.drift import Drift
from lowcross.scoring.negative_rate import negative_rate_of
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.spool import ChunkSpool, SpooledSource
from lowcross.threads import streamed


class ScoredBatch(NamedTuple):
    """A batch that has been through every stage and the network."""

    batch: Batch
    encoded: Encoded
    logits: np.ndarray  # (rows, labels)


def score(
    model: TrainedModel,
    raw: Batch,
    events: Events,
    also: Sequence[str] = (),
    spanning: Spanning | None = None,
) -> ScoredBatch:
    """Score raw rows. The batch that comes back also has the columns in `also`."""
    batch, encoded = model.pipeline.apply(raw, events, also, spanning)
    return ScoredBatch(batch, encoded, model.scorer.logits(encoded.codes, encoded.values))


def sizes_of(batches: Iterable[Batch]) -> Counter[int]:
    """How many of these rows each request has. Those that stand alone are not counted."""
    return Counter(chain.from_iterable(x.requests[x.requests != ALONE].tolist() for x in batches))


class ScoringPass:
    """One pass of a model over some raw chunks. It notices unknown keys, stale events and drift."""

    def __init__(
        self, model: TrainedModel, chunks: Iterable[Chunk], events: Events, also: Sequence[str] = ()
    ) -> None:
        self.model, self._chunks, self._events, self._also = model, chunks, events, also
        self.tally, self._drift = Tally(model.pipeline, events), Drift(model.pipeline)

    def run(self, progress: Progress) -> Iterator[ScoredBatch]:
        """The scored rows, in order."""
        pipeline, chunks, spanning = self.model.pipeline, self._chunks, None
        if pipeline.encoder.comparison and not (isinstance(chunks, list) and len(chunks) == 1):
            chunks = self._spooled(progress)
            spanning = pipeline.spanning(lambda: pipeline.batches(chunks), self._events)
        progress.start("Scoring")
        batches = pipeline.batches(chunks)
        with closing(
            streamed(lambda batch: score(self.model, batch, self._events, self._also, spanning), batches)
        ) as results:
            for scored in results:
                self.tally.add(scored.batch)
                self._drift.add(scored.encoded, scored.batch.chunk)
                yield scored
                progress.advance(len(scored.batch))

    def _spooled(self, progress: Progress) -> ChunkSpool:
        if not isinstance(self._chunks, ChunkSpool):
            self._chunks = ChunkSpool(progress.track("Reading", self._chunks))
        return self._chunks

    def request_sizes(self, progress: Progress) -> Counter[int]:
        """How many rows each request has, wherever they lie. Ask before `run`."""
        pipeline = self.model.pipeline
        return sizes_of(pipeline.batches(self._spooled(progress)) if pipeline.request else ())

    def findings(self) -> list[Finding]:
        """What was wrong with the rows so far."""
        return self.tally.findings() + self._drift.findings()


def columns_to_read(model: TrainedModel, source: Source, also: Sequence[str], replaying: bool) -> list[str]:
    """The raw columns that scoring a source takes."""
    pipeline = model.pipeline
    events = event_columns(pipeline, model.labels, source) if replaying and pipeline.live else []
    names = [*pipeline.encoder.inputs, *also, *events, *filter(source.has, pipeline.grouping)]
    if pipeline.encoder.comparison and (lacking := [n for n in pipeline.request if not source.has(n)]):
        logger.warning(
            f"{source.name} lacks {listing(lacking)}, so each row is scored alone. The model orders a request"
            " better if it can compare its rows."
        )
    return pipeline.raw_columns(names, source.has)


def prepare_source(
    model: TrainedModel,
    live: LiveMemory | None,
    source: Source,
    replaying: bool,
    progress: Progress,
    also: Sequence[str] = (),
) -> tuple[Iterator[Chunk], Events]:
    """A source's raw chunks, and the events that they see: the model's and, in a replay, the log's."""
    source.keep_frame_rows()
    names = columns_to_read(model, source, also, replaying)
    if not (live and replaying):
        return source.chunks(names), live
    source = SpooledSource(source, progress.track("Reading", source.chunks(names)))
    timeline, is_old = replay(
        model.pipeline, model.labels, live, source, progress, negative_rate_of(source, [model])
    )
    if is_old:
        logger.warning(
            "these rows are as old as those that the model learned from, so the replay starts from no"
            " events at all. If the model trained on them, their scores flatter it."
        )
    return source.chunks(names), timeline
