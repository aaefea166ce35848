"""Finds the rows of a log that repeat an event, and reads the log without them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowcross.features.label import Labels
from lowcross.pipeline.identity import NO_IDENTITY, event_keys
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import logger
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source


class Timing(NamedTuple):
    """How to read the times of a log's rows."""

    columns: Sequence[str]
    read: Callable[[Chunk], np.ndarray]


class Resends(NamedTuple):
    """The copies in a log. Of each event, the row with most outcomes is the original, or else the oldest."""

    places: np.ndarray  # in the whole log, rising
    original_times: np.ndarray

    def restore(self, places: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of some successive rows are copies, and their times with each copy at its original's."""
        ours = slice(*np.searchsorted(self.places, [places[0], places[-1] + 1]))
        copies, seconds = np.isin(places, self.places[ours]), seconds.copy()
        seconds[copies] = self.original_times[ours]
        return copies, seconds


def find_resends(pipeline: Pipeline, labels: Labels, source: Source, timing: Timing | None) -> Resends:
    """It holds 8 bytes for each row, and reads the log a second time only if there are copies."""
    none = Resends(np.empty(0, np.int64), np.empty(0))
    if not pipeline.event or len(source.readable(pipeline.event)) < len(pipeline.event):
        return none
    keys = np.concatenate(
        [none.places, *(event_keys(chunk, pipeline.event) for chunk in source.chunks(pipeline.event))]
    )
    keys.sort()
    repeated = np.setdiff1d(keys[1:][keys[1:] == keys[:-1]], [NO_IDENTITY])
    if not len(repeated):
        return none

    names, pieces = [*pipeline.event, *source.readable(labels.columns)], []
    for batch in pipeline.read(source, [*names, *(timing.columns if timing else ())]):
        keys, outcomes = event_keys(batch.chunk, pipeline.event), labels.read(batch.chunk)
        known = (~np.isnan(outcomes)).sum(axis=1) + (outcomes > 0).sum(axis=1)
        seconds = timing.read(batch.chunk) if timing else np.zeros(len(batch))
        shared = repeated[np.searchsorted(repeated, keys).clip(max=len(repeated) - 1)] == keys
        pieces.append([array[shared] for array in (keys, known, seconds, batch.places)])
    keys, known, seconds, places = map(np.concatenate, zip(*pieces, strict=True))
    order = np.lexsort((seconds, -known, keys))
    originals = order[np.searchsorted(keys[order], keys)]
    copies = originals != np.arange(len(keys))
    logger.info(
        f"{source.name}: {copies.sum():,} rows repeat an event of the same {', '.join(pipeline.event)}."
        " Each event counts once."
    )
    return Resends(places[copies], seconds[originals[copies]])


def without_resends(pipeline: Pipeline, labels: Labels, source: Source, timing: Timing | None) -> Source:
    """The source with one row for each event."""
    copies = find_resends(pipeline, labels, source, timing).places
    return _Thinned(source, copies) if len(copies) else source


class _Thinned(Source):
    """Stands in for a source, without the rows at some places."""

    def __init__(self, source: Source, left_out: np.ndarray) -> None:
        vars(self).update(vars(source))
        self._whole, self._left_out = source, left_out

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        start = 0
        for chunk in self._whole.chunks(names):
            first, last = np.searchsorted(self._left_out, [start, start + len(chunk)])
            keep = np.ones(len(chunk), bool)
            keep[self._left_out[first:last] - start] = False
            start += len(chunk)
            if keep.any():
                yield chunk.select(keep)

    def report_omissions(self, blank_labels: int) -> None:
        self._whole.report_omissions(blank_labels)
