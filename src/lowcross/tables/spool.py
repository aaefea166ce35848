"""Keeps rows as they were parsed, so that a job which needs several passes reads its files only once."""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import numpy as np
import pyarrow as pa

from lowcross.files import writing
from lowcross.tables.chunk import Chunk, Coded
from lowcross.tables.header import find_column
from lowcross.tables.source import Source

MEMORY_BYTES = 16 << 20  # A shorter spool never reaches the disk.
_CODED = {b"lowcross": b"coded"}  # sets a coded column apart from one that its file stored as a dictionary


class Spool:
    """A list of record batches. Past the first few, they lie in a temporary file that has no name."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(gettempdir())
        self._batches: list[pa.RecordBatch | tuple[int, int]] = []  # a batch, or its offset and size
        self._bytes = 0
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, batch: pa.RecordBatch) -> None:
        """Keep one more batch."""
        self._bytes += batch.get_total_buffer_size()
        if self._bytes <= MEMORY_BYTES:
            self._batches.append(batch)
            return
        with writing(self._folder):
            self._file.write(bytes(-self._file.tell() % mmap.ALLOCATIONGRANULARITY))
            offset = self._file.tell()
            with pa.ipc.new_stream(self._file, batch.schema) as stream:
                stream.write(batch)
            self._file.flush()
        self._batches.append((offset, self._file.tell() - offset))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        """The batches in order. Each is mapped into memory, so a column that is not used is not read."""
        for entry in self._batches:
            if isinstance(entry, tuple):
                mapped = mmap.mmap(self._file.fileno(), entry[1], offset=entry[0], access=mmap.ACCESS_READ)
                entry = pa.ipc.open_stream(pa.py_buffer(mapped)).read_next_batch()
            yield entry


def packed(chunk: Chunk) -> pa.RecordBatch:
    """The numbers of a chunk's rows, and then its columns. A coded one stays coded."""
    arrays, fields = [pa.array(chunk.rows)], [pa.field("", pa.from_numpy_dtype(chunk.rows.dtype))]
    for name in chunk.columns:
        if isinstance(column := chunk.taken(name), Coded):
            places = column.places.astype(np.min_scalar_type(len(column.source)))
            arrays.append(pa.DictionaryArray.from_arrays(places, column.source[name], safe=False))
        else:
            arrays.append(chunk[name])
        fields.append(pa.field(name, arrays[-1].type, metadata=_CODED if isinstance(column, Coded) else None))
    return pa.record_batch(arrays, schema=pa.schema(fields))


def unpacked(batch: pa.RecordBatch, header: Chunk, names: Sequence[str] | None) -> Chunk:
    """The chunk again, with the named columns or with all. `header` tells where it comes from."""
    columns, numbers = {}, {name: number for number, name in enumerate(batch.schema.names) if number}
    for name in numbers if names is None else names:
        cells = batch.column(number := numbers[find_column(name, numbers, header.origin)])
        if batch.field(number).metadata == _CODED:
            cells = header.coded(name, cells.dictionary, cells.indices.to_numpy())
        columns[name] = cells
    return replace(header, columns=columns, rows=np.array(batch.column(0)))


class ChunkSpool:
    """Chunks that can be gone through many times."""

    def __init__(self, chunks: Iterable[Chunk], folder: Path | None = None) -> None:
        self._spool = Spool(folder)
        self._headers: list[Chunk] = []  # each chunk without its cells and the numbers of its rows
        for chunk in chunks:
            self._spool.append(packed(chunk))
            self._headers.append(replace(chunk, columns={}, rows=np.empty(0)))

    def __iter__(self) -> Iterator[Chunk]:
        return self.read(None)

    def read(self, names: Sequence[str] | None) -> Iterator[Chunk]:
        """The chunks with the named columns, or with all."""
        for header, batch in zip(self._headers, self._spool, strict=True):
            yield unpacked(batch, header, names)


class SpooledSource(Source):
    """Stands in for a source, of which it holds some chunks."""

    def __init__(self, source: Source, chunks: Iterable[Chunk], folder: Path | None = None) -> None:
        vars(self).update(vars(source))
        self._chunks = ChunkSpool(chunks, folder)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        return self._chunks.read([*names, *self.carried])

    def report_omissions(self, blank_labels: int) -> None:
        """Whoever filled the spool has reported them."""
