"""Gathers the results of a scoring pass: in arrays, or in a file."""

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
from lowcross.model.swaps import EncodedRows
from lowcross.progress import Progress
from lowcross.schema.findings import announce
from lowcross.scoring.passes import ScoringPass
from lowcross.tables.writer import TableWriter

_EXPLAINED_ROWS = 256


def outputs(scoring: ScoringPass, progress: Progress) -> Arrays:
    """The outputs of every row, in order."""
    logits = [scored.logits for scored in scoring.run(progress)]
    announce(scoring.findings())
    return scoring.model.scorer.outputs(np.concatenate([np.empty((0, len(scoring.model.labels))), *logits]))


def contributions(scoring: ScoringPass, label: str | None, progress: Progress) -> Arrays:
    """Each column's contribution to the logit of every row, in order."""
    reasons = scoring.model.reasons(label)
    parts = [
        reasons.contributions(*piece)
        for scored in scoring.run(Progress())
        for piece in _pieces(scored.encoded, progress)
    ]
    announce(scoring.findings())
    if not parts:
        raise InputError("there are no rows to explain.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _pieces(rows: Encoded, progress: Progress) -> Iterator[EncodedRows]:
    """Explaining is slow, so it takes the rows of a chunk a few at a time."""
    progress.start("Explaining", len(rows.codes))
    for start in range(0, len(rows.codes), _EXPLAINED_ROWS):
        piece = slice(start, start + _EXPLAINED_ROWS)
        yield rows.codes[piece], rows.values[piece]
        progress.advance(len(rows.codes[piece]))


def _reason_columns(reasons: Reasons, rows: Encoded, count: int, progress: Progress) -> list[np.ndarray]:
    """The name and the effect of the first reason, then those of the second, and so on."""
    pieces = [reasons.strongest(*piece, count) for piece in _pieces(rows, progress)]
    names, effects = (np.concatenate(arrays).T for arrays in zip(*pieces, strict=True))
    blanks = [np.full(len(rows.codes), None)] * 2 * (count - len(names))  # A small model has few reasons.
    return [column for pair in zip(names, effects, strict=True) for column in pair] + blanks


def write_outputs(
    scoring: ScoringPass, out: Path, kept: Sequence[str], reasons: int, label: str | None, progress: Progress
) -> dict[str, Any]:
    """Write the kept columns, the outputs and so many `reasons` for a label to a file."""
    model = scoring.model
    written = dict.fromkeys(model.scorer.output_names, pa.float64())
    for number in range(1, reasons + 1):
        written |= {f"reason_{number}": pa.string(), f"reason_{number}_effect": pa.float64()}
    if clashes := [name for name in kept if name in written]:
        raise InputError(
            f"--keep {clashes[0]} would give two columns of that name. Rename the data's column."
        )
    with new_file(out) as draft, closing(TableWriter(draft, list(kept), written)) as writer:
        for batch, encoded, logits in scoring.run(progress):
            why = _reason_columns(model.reasons(label), encoded, reasons, progress) if reasons else []
            writer.write([batch.chunk[name] for name in kept], [*model.scorer.outputs(logits).values(), *why])
    result = {"rows": scoring.tally.rows, "out": str(out), "outputs": list(written)}
    return result | {"findings": announce(scoring.findings())} | scoring.tally.summary()
