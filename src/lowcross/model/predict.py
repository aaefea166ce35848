"""Scoring raw rows a chunk at a time, into an array or a file."""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from lowcross.data import cells
from lowcross.data.batches import in_background
from lowcross.data.plain import read_plain
from lowcross.data.source import Chunk, Source
from lowcross.errors import InputError
from lowcross.files import new_file
from lowcross.findings import Finding, announce
from lowcross.model.drift import LEAST_ROWS, Drift
from lowcross.model.metrics import sigmoid
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress, log

OUTPUT = "probability"
_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"^[+-]?[\d.,]*([eE][+-]?\d+)?$"


class Scoring:
    """One pass over raw rows. Iterating gives each chunk with its logits; `findings` is filled at the end."""

    def __init__(self, scorer: Scorer, source: Source, progress: Progress, also: Sequence[str] = ()) -> None:
        self.scorer, self.source, self.progress = scorer, source, progress
        self.names = [*scorer.encoder.inputs, *also]
        self.drift = Drift(scorer.encoder)
        self.findings: list[Finding] = []

    def _encoded(self) -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        for chunk in self.source.chunks(self.names):
            self.drift.rows += len(chunk)
            yield chunk, *self.scorer.encoder.encode(chunk, absent=self.drift.absent)

    def __iter__(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        self.progress.start("Scoring")
        with closing(in_background(self._encoded())) as encoded:
            for chunk, codes, values in encoded:
                yield chunk, self.scorer.logits(codes, values)
                self.progress.advance(len(chunk))
        self.findings = announce(self.drift.findings())


def plain_probabilities(scorer: Scorer, data: Any) -> np.ndarray | None:
    """The same as `probabilities`, and much sooner, if the data is a few rows that `read_plain` takes."""
    if (read := read_plain(data, scorer.encoder)) is None:
        return None
    drift = Drift(scorer.encoder)
    drift.rows = len(read.chunk)
    logits = scorer.score(read, drift.absent if drift.rows >= LEAST_ROWS else None)
    announce(drift.findings())
    return sigmoid(logits)


def probabilities(scorer: Scorer, source: Source, progress: Progress) -> np.ndarray:
    """One probability for each row, in order."""
    return sigmoid(
        np.concatenate([np.empty(0), *(logits for _, logits in Scoring(scorer, source, progress))])
    )


def write_probabilities(
    scorer: Scorer, source: Source, out: Path, keep: Sequence[str], progress: Progress
) -> dict[str, Any]:
    """Write the kept columns and the probability, as Parquet or as delimited text, by the file's suffix."""
    names = list(dict.fromkeys(name for pattern in keep for name in source.matching(pattern, " for --keep")))
    if OUTPUT in names:
        raise InputError(f"--keep {OUTPUT} would give two columns of that name. Rename the data's column.")
    scoring = Scoring(scorer, source, progress, names)
    with new_file(out) as draft, closing(_Output(draft, [*names, OUTPUT])) as output:
        for chunk, logits in scoring:
            output.write([*(chunk[name] for name in names), pa.array(sigmoid(logits))])
    if output.defused:
        log.warning(
            f"{output.defused:,} kept cells would run as formulas in a spreadsheet,"
            " so each now starts with an apostrophe. A .parquet file keeps them as they are."
        )
    return {"rows": scoring.drift.rows, "out": str(out), "findings": scoring.findings}


class _Output:
    """The first rows decide the columns' types."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names, self.defused = path, names, 0
        self.as_text = path.suffix.lower() not in (".parquet", ".parq", ".pq")
        self.opened = ExitStack()
        self.writer: Any = None

    def write(self, columns: list[pa.Array]) -> None:
        if self.as_text:
            columns = [*map(self._text, columns[:-1]), columns[-1]]
        if self.writer is None:
            self._open([column.type for column in columns])
        try:
            self.writer.write_table(pa.table(columns, names=self.schema.names).cast(self.schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"the files give a kept column different types ({error}). Write CSV.") from None

    def _open(self, types: list[pa.DataType]) -> None:
        names = self._text(pa.array(self.names)).to_pylist() if self.as_text else self.names
        self.schema = pa.schema(zip(names, types, strict=True))
        if not self.as_text:
            self.writer = self.opened.enter_context(pq.ParquetWriter(self.path, self.schema))
            return
        suffixes = [suffix.lower() for suffix in self.path.suffixes[-2:]]
        file = self.opened.enter_context((gzip.open if ".gz" in suffixes else open)(self.path, "wb"))
        delimiter = "\t" if ".tsv" in suffixes else ","
        quoted = (name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in names)
        file.write(f"{delimiter.join(quoted)}\n".encode())
        options = csv.WriteOptions(include_header=False, delimiter=delimiter)
        self.writer = self.opened.enter_context(csv.CSVWriter(file, self.schema, write_options=options))

    def _text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type):
            column = pa.array(
                [None if cell is None else str(cell) for cell in column.to_pylist()], pa.string()
            )
        written = cells.text(column)
        risky = pc.match_substring_regex(written, _FORMULA)
        if not pc.any(risky).as_py():
            return written
        risky = pc.and_not(risky, pc.match_substring_regex(written, _HARMLESS))
        self.defused += pc.sum(risky).as_py()
        return pc.if_else(risky, pc.binary_join_element_wise("'", written, ""), written)

    def close(self) -> None:
        if self.writer is None:  # no rows: the header alone
            self._open([pa.string()] * (len(self.names) - 1) + [pa.float64()])
        self.opened.close()
