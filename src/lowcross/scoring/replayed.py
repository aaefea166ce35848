"""A model beside a labelled log that it is measured on, with the events that each of the log's rows saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.live.memory import LiveMemory
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.circumstances import live_keys
from lowcross.pipeline.events import replay
from lowcross.pipeline.pipeline import Events
from lowcross.progress import Progress
from lowcross.scoring.moments import logits_at_one_moment
from lowcross.scoring.passes import ScoringPass, columns_to_read
from lowcross.tables.source import Source


@dataclass(frozen=True)
class Replayed:
    """The source must be spooled if there are `events`, since it is then read several times."""

    model: TrainedModel
    source: Source
    events: Events
    progress: Progress

    @classmethod
    def of(
        cls,
        model: TrainedModel,
        live: LiveMemory | None,
        source: Source,
        progress: Progress,
        negative_rate: float,
        who: str,
    ) -> "Replayed":
        """Walk through the log, if the model has live features. `who` is what a message calls the model."""
        if live is None:
            return cls(model, source, None, progress)
        timeline, is_old = replay(model.pipeline, model.labels, live, source, progress, negative_rate)
        if is_old:
            raise InputError(
                f"{source.name} has rows as old as those that {who} learned from, so its figures would"
                " flatter it. Evaluate on rows that came after the training rows."
            )
        return cls(model, source, timeline, progress)

    def at_one_moment(self, sample: Arrays, lists: np.ndarray) -> np.ndarray:
        """The logits by which a sample's lists would have been ranked. The model has live features."""
        order, encoded = np.argsort(sample["places"]), dict[str, np.ndarray]()
        places = sample["places"][order]
        for batch_places, arrays in self._encoded():
            matches = places.searchsorted(batch_places).clip(max=len(places) - 1)
            sampled = places[matches] == batch_places
            for name, array in arrays.items():
                if name not in encoded:
                    encoded[name] = _on_disk((len(places), array.shape[1]), array.dtype)
                encoded[name][order[matches[sampled]]] = array[sampled]
        rows = np.arange(len(places))
        return logits_at_one_moment(
            self.model.pipeline, self.model.scorer, encoded, rows, lists, sample["times"]
        )

    def _encoded(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        model, spec = self.model, self.model.pipeline.live
        assert spec
        chunks = self.source.chunks(columns_to_read(model, self.source, (), replaying=True))
        for batch, (codes, values, _), _ in ScoringPass(model, chunks, self.events).run(self.progress):
            yield batch.places, {"codes": codes, "values": values, "live_keys": live_keys(spec, batch.chunk)}


def _on_disk(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array in a temporary file, which goes when the array does."""
    if 0 in shape:
        return np.empty(shape, dtype)
    with TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=tuple(shape))
