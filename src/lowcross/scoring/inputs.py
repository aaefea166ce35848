"""Gives raw rows the columns that a model adds: those of its side tables, and its live features."""

from dataclasses import replace
from typing import Any

from lowcross.live.columns import LiveColumns
from lowcross.model.scorer import Scorer
from lowcross.pipeline.side_tables import Join
from lowcross.progress import Progress, logger
from lowcross.schema.findings import Finding
from lowcross.tables.chunk import Chunk
from lowcross.tables.extended import ExtendedSource, Extension
from lowcross.tables.source import Source


class Inputs:
    """Serves one source or one chunk, and counts its unknown keys and its stale rows."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.joins = scorer, [Join(table) for table in scorer.tables]
        self.live = LiveColumns(scorer.live.state) if scorer.live else None
        self.seen_before = False  # whether a replay found the rows to be as old as the training rows

    def _extensions(self) -> list[Extension]:
        return [*self.joins, *filter(None, [self.live])]

    def of_chunk(self, chunk: Chunk) -> Chunk:
        """The chunk with every added column."""
        for extension in self._extensions():
            chunk = replace(chunk, columns={**chunk.columns, **extension.cells(chunk, extension.columns, 0)})
        return chunk

    def joined(self, source: Source) -> Source:
        """The source with the side tables' columns. One that it has itself wins."""
        for join in self.joins:
            source = ExtendedSource(source, join)
        return source

    def of_source(self, source: Source) -> Source:
        """The source with every added column. Live features read the model's state as it stands."""
        source = self.joined(source)
        return ExtendedSource(source, self.live, overrides=True) if self.live else source

    def replaying(self, source: Source, progress: Progress, negative_rate: float = 1.0) -> Source:
        """The same for a labelled log, in which each row also sees the rows before it."""
        if live := self.scorer.live:
            timeline, seconds = live.replay(self.joined(source), self.scorer.labels, negative_rate, progress)
            if (start := live.state_before(seconds)) is None:
                self.seen_before = True
            else:
                timeline.state = start
                if not live.precedes(seconds):
                    logger.warning(
                        "the model holds events as new as these, so the replay starts from its training rows."
                    )
            timeline.walk(progress)
            self.live = LiveColumns(timeline)
        return self.of_source(source)

    def findings(self) -> list[Finding]:
        """What was wrong with the rows' keys and times."""
        return [item for extension in self._extensions() for item in extension.findings()]

    def summary(self) -> dict[str, Any]:
        """How many keys each side table lacked, for a command's JSON."""
        return {"joins": [join.summary() for join in self.joins]} if self.joins else {}
