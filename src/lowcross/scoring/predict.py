"""Gathers the results of a scoring pass: in arrays, or in a file."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.files import new_file
from lowcross.model.reasons import BASE, PIECE_ROWS, Strongest
from lowcross.model.swaps import EncodedRows, take
from lowcross.progress import Progress
from lowcross.schema.findings import announce
from lowcross.scoring.passes import ScoredBatch, ScoringPass
from lowcross.tables.writer import TableWriter


def outputs(scoring: ScoringPass, progress: Progress) -> Arrays:
    """The outputs of every row, in order."""
    logits = [scored.logits for scored in scoring.run(progress)]
    announce(scoring.findings())
    return scoring.model.scorer.outputs(np.concatenate([np.empty((0, len(scoring.model.labels))), *logits]))


def contributions(scoring: ScoringPass, label: str | None, progress: Progress) -> Arrays:
    """Each column's contribution to the logit of every row, in order."""
    reasons, parts = scoring.model.reasons(label), []
    progress.start("Explaining")
    for scored in scoring.run(Progress()):
        for start in range(0, len(scored.batch), PIECE_ROWS):
            parts.append(reasons.contributions(take(scored.encoded[:2], slice(start, start + PIECE_ROWS))))
            progress.advance(len(parts[-1][BASE]))
    announce(scoring.findings())
    if not parts:
        raise InputError("there are no rows to explain.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def reason_types(count: int) -> dict[str, pa.DataType]:
    """The columns that so many reasons take in a table."""
    kinds = {"": pa.string(), "_effect": pa.float64()}
    return {f"reason_{number + 1}{end}": kind for number in range(count) for end, kind in kinds.items()}


def reason_columns(rows: Sequence[Strongest], count: int) -> list[np.ndarray]:
    """Their cells, which are blank where a row has fewer reasons."""
    cells = np.full((len(rows), 2 * count), None)
    for row, reasons in zip(cells, rows, strict=True):
        row[: 2 * len(reasons)] = [cell for reason in reasons for cell in reason]
    return list(cells.T)


def _explained(
    scoring: ScoringPass, count: int, label: str | None, progress: Progress
) -> Iterator[tuple[ScoredBatch, list[np.ndarray]]]:
    """Each batch with the columns of its reasons. It waits for those in which its requests go on."""
    waiting, why = deque[ScoredBatch](), list[Strongest]()

    def parts() -> Iterator[tuple[np.ndarray, EncodedRows]]:
        for scored in scoring.run(Progress()):
            waiting.append(scored)
            yield scored.batch.requests, scored.encoded[:2]

    sizes = scoring.request_sizes(progress)
    progress.start("Explaining")
    for piece in scoring.model.reasons(label).in_turn(parts(), sizes, count):
        why += piece
        progress.advance(len(piece))
        while waiting and len(why) >= (size := len(waiting[0].batch)):
            yield waiting.popleft(), reason_columns(why[:size], count)
            del why[:size]


def write_outputs(
    scoring: ScoringPass, out: Path, kept: Sequence[str], reasons: int, label: str | None, progress: Progress
) -> dict[str, Any]:
    """Write the kept columns, the outputs and so many `reasons` for a label to a file."""
    model = scoring.model
    written = dict.fromkeys(model.scorer.output_names, pa.float64()) | reason_types(reasons)
    if clashes := [name for name in kept if name in written]:
        raise InputError(
            f"--keep {clashes[0]} would give two columns of that name. Rename the data's column."
        )
    with new_file(out) as draft, closing(TableWriter(draft, list(kept), written)) as writer:
        unexplained = ((scored, list[np.ndarray]()) for scored in scoring.run(progress))
        for (batch, _, logits), why in (
            _explained(scoring, reasons, label, progress) if reasons else unexplained
        ):
            writer.write([batch.chunk[name] for name in kept], [*model.scorer.outputs(logits).values(), *why])
    result = {"rows": scoring.tally.rows, "out": str(out), "outputs": list(written)}
    return result | {"findings": announce(scoring.findings())} | scoring.tally.summary()
