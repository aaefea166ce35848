"""Scores raw rows a chunk at a time, into an array or a file."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.features.encoder import Encoded
from lowcross.files import new_file
from lowcross.model.reasons import Reasons
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress, logger
from lowcross.schema.findings import announce
from lowcross.scoring.drift import Drift, drift_of
from lowcross.scoring.inputs import Inputs
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.writer import TableWriter
from lowcross.threads import streamed

_EXPLAINED_ROWS = 256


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
    source.keep_frame_rows()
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


def source_contributions(
    scorer: Scorer, source: Source, label: str | None, replay: bool, progress: Progress
) -> Arrays:
    """Each column's contribution to the logit of every row, in order."""
    reasons, drift, inputs = scorer.reasons(label), Drift(scorer.encoder), Inputs(scorer)
    chunks = scored_chunks(scorer, completed(inputs, source, replay, progress), drift, Progress())
    parts = [reasons.contributions(*piece) for _, rows, _ in chunks for piece in _pieces(rows, progress)]
    announce(inputs.findings() + drift.findings())
    if not parts:
        raise InputError("there are no rows to explain.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _pieces(rows: Encoded, progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Explaining is slow, so it takes the rows of a chunk a few at a time."""
    progress.start("Explaining", len(rows.codes))
    for start in range(0, len(rows.codes), _EXPLAINED_ROWS):
        yield (
            (codes := rows.codes[start : start + _EXPLAINED_ROWS]),
            rows.values[start : start + _EXPLAINED_ROWS],
        )
        progress.advance(len(codes))


def _reason_columns(reasons: Reasons, rows: Encoded, count: int, progress: Progress) -> list[np.ndarray]:
    """The name and the effect of the first reason, then those of the second, and so on."""
    found = [reasons.strongest(*piece, count) for piece in _pieces(rows, progress)]
    names, effects = (np.concatenate(arrays).T for arrays in zip(*found, strict=True))
    blanks = [np.full(len(rows.codes), None)] * 2 * (count - len(names))  # A small model has few reasons.
    return [column for pair in zip(names, effects, strict=True) for column in pair] + blanks


def write_outputs(
    scorer: Scorer,
    source: Source,
    out: Path,
    keep: Sequence[str],
    replay: bool,
    progress: Progress,
    reasons: int = 0,
    label: str | None = None,
) -> dict[str, Any]:
    """Write the kept columns, the outputs and so many `reasons` for a label to a file."""
    inputs = Inputs(scorer)
    names = list(
        dict.fromkeys(
            name for pattern in keep for name in inputs.joined(source).matching(pattern, " for --keep")
        )
    )
    written = dict.fromkeys(scorer.output_names, pa.float64())
    for number in range(1, reasons + 1):
        written |= {f"reason_{number}": pa.string(), f"reason_{number}_effect": pa.float64()}
    if clashes := [name for name in names if name in written]:
        raise InputError(
            f"--keep {clashes[0]} would give two columns of that name. Rename the data's column."
        )
    drift, source = Drift(scorer.encoder), completed(inputs, source, replay, progress)
    with new_file(out) as draft, closing(TableWriter(draft, names, written)) as writer:
        for chunk, rows, logits in scored_chunks(scorer, source, drift, progress, names):
            why = _reason_columns(scorer.reasons(label), rows, reasons, progress) if reasons else []
            writer.write([chunk[name] for name in names], [*scorer.outputs(logits).values(), *why])
    findings = announce(inputs.findings() + drift.findings())
    return {
        "rows": drift.rows,
        "out": str(out),
        "outputs": list(written),
        "findings": findings,
    } | inputs.summary()
