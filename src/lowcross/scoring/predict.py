"""Scores raw rows a chunk at a time, into an array or a file."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lowcross.errors import InputError
from lowcross.files import new_file
from lowcross.progress import Progress
from lowcross.schema.findings import announce
from lowcross.scoring.drift import Drift, drift_of
from lowcross.scoring.metrics import sigmoid
from lowcross.scoring.scorer import Scorer
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.writer import TableWriter
from lowcross.threads import prefetched

OUTPUT = "probability"


def scored_chunks(
    scorer: Scorer, source: Source, drift: Drift, progress: Progress, also: Sequence[str] = ()
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk, with the columns named in `also`, and its logits. `drift` sees every row."""
    encoder = scorer.encoder
    progress.start("Scoring")
    encoded = ((chunk, encoder.encode(chunk)) for chunk in source.chunks([*encoder.inputs, *also]))
    with closing(prefetched(encoded)) as ready:
        for chunk, rows in ready:
            drift.add(chunk, rows)
            yield chunk, scorer.logits(rows.codes, rows.values)
            progress.advance(len(chunk))


def chunk_probabilities(scorer: Scorer, chunk: Chunk) -> np.ndarray:
    """The probabilities of a few rows, without the fixed costs of going through a source."""
    rows = scorer.encoder.encode(chunk)
    announce(drift_of(scorer.encoder, chunk, rows))
    return sigmoid(scorer.logits(rows.codes, rows.values))


def probabilities(scorer: Scorer, source: Source, progress: Progress) -> np.ndarray:
    """One probability for each row, in order."""
    drift = Drift(scorer.encoder)
    logits = [logits for _, logits in scored_chunks(scorer, source, drift, progress)]
    announce(drift.findings())
    return sigmoid(np.concatenate([np.empty(0), *logits]))


def write_probabilities(
    scorer: Scorer, source: Source, out: Path, keep: Sequence[str], progress: Progress
) -> dict[str, Any]:
    """Write the kept columns and the probability to a file."""
    names = list(dict.fromkeys(name for pattern in keep for name in source.matching(pattern, " for --keep")))
    if OUTPUT in names:
        raise InputError(f"--keep {OUTPUT} would give two columns of that name. Rename the data's column.")
    drift = Drift(scorer.encoder)
    with new_file(out) as draft, closing(TableWriter(draft, names, [OUTPUT])) as writer:
        for chunk, logits in scored_chunks(scorer, source, drift, progress, names):
            writer.write([chunk[name] for name in names], [sigmoid(logits)])
    return {"rows": drift.rows, "out": str(out), "findings": announce(drift.findings())}
