"""The one way from raw rows to the network's inputs, for training, scoring, evaluating and serving.

    raw rows ─► side tables ─► live features ─► the items' content ─► encode ─► compare within requests

To recommend, `retrieval` gives the raw rows. `dataset.fit` fits the stages in this order, each on
what the ones before it give.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lowcross.features import storage
from lowcross.features.comparison import ALONE
from lowcross.features.encoder import Encoded, Encoder
from lowcross.features.index import id_keys
from lowcross.live.memory import LiveMemory
from lowcross.live.spec import LiveSpec
from lowcross.live.timeline import Walked
from lowcross.pipeline.batch import AnyBatch, Batch
from lowcross.pipeline.content import Content
from lowcross.pipeline.requests import at_one_moment, request_keys
from lowcross.pipeline.retrieval import Retrieval
from lowcross.pipeline.side_tables import SideTable
from lowcross.pipeline.spanning import Spanning, compare_spanning
from lowcross.stored import Files, write_json
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source

FILE = "pipeline.json"

# What live features read: a model's state as it stands, or what each row of a log saw in a walk through it.
Events = LiveMemory | Walked | None


@dataclass(frozen=True)
class Pipeline:
    """The fitted stages. Applying them changes nothing, so several threads may do that at once."""

    request: tuple[str, ...] = ()  # the columns whose equal values mark the rows of one request
    tables: tuple[SideTable, ...] = ()
    live: LiveSpec | None = None
    content: Content = field(default_factory=Content)
    encoder: Encoder = field(default_factory=lambda: Encoder([], []))
    event: tuple[str, ...] = ()  # the columns whose equal values mark the copies of one event; see `identity`
    retrieval: Retrieval = field(default_factory=Retrieval)
    moment: tuple[str, ...] = ()  # the columns of the time, if a request's rows must also share that

    # Which columns are needed

    @cached_property
    def joined(self) -> list[str]:
        """The columns that the side tables give."""
        return [name for table in self.tables for name in table.columns]

    @property
    def grouping(self) -> tuple[str, ...]:
        """The columns that tell which rows are compared. A row need not have them."""
        return (*self.request, *self.moment)

    @cached_property
    def needs(self) -> list[str]:
        """The columns that the encoder's inputs come from, whether a row has them or a side table."""
        return self.sources_of(self.encoder.inputs)

    @cached_property
    def columns(self) -> list[str]:
        """The columns that a row must have."""
        return [name for name in self.needs if name not in self.joined]

    def sources_of(self, names: Collection[str]) -> list[str]:
        """These columns, with the sources of computed ones in their place, and the keys to join by."""
        names = dict.fromkeys(source for name in names for source in self.content.needs.get(name, [name]))
        computed = self.live.columns if self.live else []
        sources = dict.fromkeys(name for name in names if name not in computed)
        if self.live and len(sources) < len(names):
            sources |= dict.fromkeys(self.live.needs)
        for table in reversed(self.tables):
            if not table.columns.keys().isdisjoint(sources):
                sources |= dict.fromkeys(table.needs)
        return list(sources)

    def raw_columns(self, names: Collection[str], has: Callable[[str], bool]) -> list[str]:
        """What to read of a log for these columns. It may lack a key if it has all that the key gives."""
        sources = self.sources_of(names)
        lacking = {name for name in names if not has(name)}
        required = {*names, *self.sources_of(lacking)}.difference(self.joined)
        return [name for name in sources if name in required or has(name)]

    def credited_columns(self) -> dict[str, tuple[str, ...]]:
        """For each of the encoder's inputs, the raw columns that an explanation credits it to."""
        computed = (self.live.sources if self.live else {}) | self.content.sources
        return {name: computed.get(name, (name,)) for name in self.encoder.inputs}

    # Applying the stages

    def batches(self, chunks: Iterable[Chunk]) -> Iterator[Batch]:
        """The raw chunks of one log as batches. If they lack the request's columns, each row stands alone."""
        start = 0
        for chunk in chunks:
            requests = request_keys(chunk, self.request)
            for name in filter(chunk.columns.__contains__, self.moment):
                requests = at_one_moment(requests, id_keys(chunk.single(name)))
            yield Batch(chunk, start + np.arange(len(chunk)), requests)
            start += len(chunk)

    def complete(self, batch: AnyBatch, names: Collection[str], events: Events = None) -> AnyBatch:
        """The batch with those of the named columns that the stages before the encoder give."""
        if self.tables:
            wanted = set(self.sources_of(names))
            for number, table in enumerate(self.tables):
                batch = table.join(batch, wanted, number)
        if isinstance(events, Walked):
            batch = batch.with_columns(events.spec.as_columns(events.readings(batch.places)))
        elif events is not None:
            values = events.spec.values(batch.chunk)
            batch = replace(batch, times=values[events.spec.time])
            batch = batch.with_columns(events.spec.as_columns(events.state.read(values)))
        if any(name in names for name in self.content.needs):
            added = self.content.columns(batch.chunk, self.encoder.features, self.tables, self.encoder)
            batch = batch.with_columns(added)
        return batch

    def apply(
        self,
        batch: AnyBatch,
        events: Events,
        also: Sequence[str] = (),
        spanning: Spanning | None = None,
    ) -> tuple[AnyBatch, Encoded]:
        """Run every stage. The batch that comes back has the encoder's inputs, and the columns in `also`.

        Each request must lie whole in the batch, unless it is among the `spanning` ones.
        """
        batch = self.complete(batch, [*self.encoder.inputs, *also], events)
        encoded, requests = self.encoder.encode(batch.chunk), batch.requests
        if spanning:
            elsewhere, comparisons = spanning.of(batch)
            requests = np.where(elsewhere, ALONE, requests)
        self.encoder.compare(encoded.values, requests)
        if spanning:
            encoded.values[elsewhere, self.encoder.layout.comparison_columns] = comparisons
        return batch, encoded

    def spanning(
        self,
        batches: Callable[[], Iterator[Batch]],
        events: Events,
        scratch: Path | None = None,
    ) -> Spanning | None:
        """What `apply` needs to know of the requests that lie in several of a log's raw batches."""

        def encode(batch: Batch) -> np.ndarray:
            chunk = self.complete(batch, self.encoder.inputs, events).chunk
            return self.encoder.encode(chunk).values[:, self.encoder.compared_columns]

        comparison = self.encoder.comparison
        return compare_spanning(comparison, batches, encode, scratch) if comparison else None

    def read(self, source: Source, names: Collection[str], events: Events = None) -> Iterator[Batch]:
        """Every row of a source, with the named columns."""
        chunks = source.chunks(self.raw_columns(names, source.has))
        return (self.complete(batch, names, events) for batch in self.batches(chunks))

    # Saving

    def save(self, folder: Path) -> None:
        """Write every stage."""
        live = self.live and asdict(self.live)
        write_json(
            folder / FILE,
            {"request": self.request, "event": self.event, "tables": len(self.tables), "live": live}
            | {"retrieval": asdict(self.retrieval), "moment": self.moment},
        )
        for number, table in enumerate(self.tables):
            table.save(folder / f"side-{number}.arrow")
        self.content.save(folder)
        storage.save_encoder(self.encoder, folder)

    @classmethod
    def load(cls, files: Files) -> "Pipeline":
        """Read what `save` wrote."""
        saved = files[FILE]
        return cls(
            tuple(map(str, saved["request"])),
            tuple(SideTable.load(files[f"side-{number}.arrow"]) for number in range(saved["tables"])),
            saved["live"] and LiveSpec(**saved["live"]),
            Content.load(files),
            storage.load_encoder(files),
            event=tuple(map(str, saved["event"])),
            retrieval=Retrieval(**saved.get("retrieval", {})),
            moment=tuple(map(str, saved.get("moment", ()))),
        )
