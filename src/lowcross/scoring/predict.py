"""Scores raw rows a chunk at a time, into an array or a file."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.features.encoder import Encoded
from lowcross.files import new_file
from lowcross.progress import Progress, logger
from lowcross.schema.findings import announce
from lowcross.scoring.drift import Drift, drift_of
from lowcross.scoring.inputs import Inputs
from lowcross.scoring.scorer import Scorer
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.writer import TableWriter
from lowcross.threads import streamed


def scored_chunks(
    scorer: Scorer, source: Source, drift: Drift, progress: Progress, also: Sequence[str] = ()
) -> Iterator[tuple[Chunk, Encoded, np.ndarray]]:
    """Each chunk, with the columns named in `also`, encoded and as logits. `drift` sees every row."""
    encoder = scorer.encoder
    progress.start("Scoring")

    def scored(chunk: Chunk) -> tuple[Chunk, Encoded, np.ndarray]:
        rows = encoder.encode(chunk)
        return chunk, rows, scorer.logits(rows.codes, rows.values)

    with closing(streamed(scored, source.chunks([*encoder.inputs, *also]))) as ready:
        for chunk, rows, logits in ready:
            drift.add(rows, chunk)
            yield chunk, rows, logits
            progress.advance(len(chunk))


def chunk_outputs(scorer: Scorer, chunk: Chunk) -> Arrays:
    """The outputs of a few rows, without the fixed costs of going through a source."""
    inputs = Inputs(scorer)
    rows = scorer.encoder.encode(chunk := inputs.of_chunk(chunk))
    announce(inputs.findings() + drift_of(scorer.encoder, chunk, rows))
    return scorer.outputs(scorer.logits(rows.codes, rows.values))


def completed(inputs: Inputs, source: Source, replay: bool, progress: Progress) -> Source:
    """The source with the model's added columns."""
    source = inputs.replaying(source, progress) if replay else inputs.of_source(source)
    if inputs.seen_before:
        logger.warning(
            "these rows are as old as those that the model learned from, so the replay starts from no"
            " events at all."
            " If the model trained on them, their scores flatter it."
        )
    return source


def source_outputs(scorer: Scorer, source: Source, replay: bool, progress: Progress) -> Arrays:
    """The outputs of every row, in order."""
    drift, inputs = Drift(scorer.encoder), Inputs(scorer)
    chunks = scored_chunks(scorer, completed(inputs, source, replay, progress), drift, progress)
    logits = [logits for _, _, logits in chunks]
    announce(inputs.findings() + drift.findings())
    return scorer.outputs(np.concatenate([np.empty((0, len(scorer.labels))), *logits]))


def write_outputs(
    scorer: Scorer, source: Source, out: Path, keep: Sequence[str], replay: bool, progress: Progress
) -> dict[str, Any]:
    """Write the kept columns and the outputs to a file."""
    inputs = Inputs(scorer)
    names = list(
        dict.fromkeys(
            name for pattern in keep for name in inputs.joined(source).matching(pattern, " for --keep")
        )
    )
    if clashes := [name for name in names if name in scorer.output_names]:
        raise InputError(
            f"--keep {clashes[0]} would give two columns of that name. Rename the data's column."
        )
    drift, source = Drift(scorer.encoder), completed(inputs, source, replay, progress)
    with new_file(out) as draft, closing(TableWriter(draft, names, scorer.output_names)) as writer:
        for chunk, _, logits in scored_chunks(scorer, source, drift, progress, names):
            writer.write([chunk[name] for name in names], list(scorer.outputs(logits).values()))
    findings = announce(inputs.findings() + drift.findings())
    return {
        "rows": drift.rows,
        "out": str(out),
        "outputs": scorer.output_names,
        "findings": findings,
    } | inputs.summary()
