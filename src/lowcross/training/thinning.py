"""Samples a whole log's non-clicks, for a warm start from a model whose own log kept only some of them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowcross.dataset.log_files import LogFiles
from lowcross.model.trained import TrainedModel
from lowcross.progress import logger
from lowcross.scoring.negative_rate import negative_rate_of
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource


def sampled_like(model: TrainedModel, files: LogFiles, scratch: Path) -> LogFiles:
    """The files, in which each whole log now keeps the model's share of non-clicks, as its weights expect."""
    rate, label, weight = model.settings.negative_rate, model.labels[0], files.settings.weight
    if rate == 1 or not label.is_named(files.labels[0]):
        return files

    def thinned(source: Source) -> Iterator[Chunk]:
        random = np.random.default_rng(0)
        for chunk in source.chunks(list(dict.fromkeys([label.column, *source.readable(source.columns)]))):
            yield chunk.select((label.read(chunk) != 0) | (random.random(len(chunk)) < rate))
        source.report_omissions(0)
        logger.info(f"{source.name} is a whole log, so {rate:g} of its non-clicks are kept, as for --init.")

    sampled: dict[int, Source] = {
        part: SpooledSource(source, thinned(source), scratch)
        for part, source in files.sources.items()
        if source.has(label.column)
        and negative_rate_of(source, [model], weight if weight and source.has(weight) else None) == 1
    }
    return replace(files, sources=files.sources | sampled) if sampled else files
