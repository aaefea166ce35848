"""Divides the parsing of a log's files among the processes of a job.

Each process leaves its files' coded chunks in a folder that all share. The leader takes them in the files'
order, and so meets exactly the chunks that it would have read alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import columns_to_read
from lowcross.dataset.log_files import LogFiles
from lowcross.errors import InputError
from lowcross.features.index import coded
from lowcross.files import writing
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.tables.spool import packed, unpacked
from lowcross.threads import streamed


def parse_share(files: LogFiles, request: tuple[str, ...], folder: Path, rank: int, ranks: int) -> LogFiles:
    """Parse one rank's files. Once all ranks have, the files that come back are read from the folder."""
    sources, count = dict(files.sources), 0
    for part, names in columns_to_read(files, request).items():
        # Rows that are worked out from lists or outcomes may depend on those of other files.
        if type(source := files.sources[part]) is Source and source.parts[0].path:
            places = [folder / f"{count + number}.arrows" for number in range(len(source.parts))]
            sources[part] = parsed = _ParsedSource(source, names, places)
            for number in range((rank - count) % ranks, len(places), ranks):
                with suppress(InputError), writing(folder):  # The leader will meet the fault, and report it.
                    parsed.parse(number)
            count += len(places)
    return replace(files, sources=sources)


class _ParsedSource(Source):
    """Stands in for a source, of whose parts the named columns may lie parsed in some places."""

    def __init__(self, source: Source, names: list[str], places: list[Path]) -> None:
        vars(self).update(vars(source))
        self._names, self._places = list(dict.fromkeys(names)), places

    def parse(self, number: int) -> None:
        """Fill a part's place, unless it has rows to leave out, of which only the leader can tell."""
        part, draft = self.parts[number], self._places[number].with_suffix(".draft")
        with draft.open("wb") as file:
            for chunk in streamed(coded, super().part_chunks(number, self._names)):
                with pa.ipc.new_stream(file, (batch := packed(chunk)).schema) as stream:
                    stream.write(batch)
        if not (part.summary_rows or part.summary_lines() or part.omissions()):
            draft.rename(self._places[number])

    def part_chunks(self, number: int, names: Sequence[str]) -> Iterator[Chunk]:
        if names != self._names or not self._places[number].exists():
            yield from super().part_chunks(number, names)
            return
        part = self.parts[number]
        header = Chunk({}, part.name, np.empty(0), part.decimal_comma)
        with pa.OSFile(str(self._places[number])) as file:
            while file.tell() < file.size():
                (batch,) = pa.ipc.open_stream(file)
                yield unpacked(batch, header, names)
