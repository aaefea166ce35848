"""A trained model, which never changes. Its live state stands beside it, in a `LiveMemory`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from lowcross.features.background import Background
from lowcross.features.label import Labels
from lowcross.features.outputs import blend_weights
from lowcross.features.seen import SeenRows
from lowcross.model.game import Game
from lowcross.model.provenance import Provenance
from lowcross.model.reasons import Reasons
from lowcross.model.report import Report
from lowcross.model.scorer import Scorer
from lowcross.model.swaps import Swaps
from lowcross.pipeline.joins import check_cells, replace_tables
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.side_tables import SideTable
from lowcross.pipeline.versions import RowTime
from lowcross.schema.config import parse_options
from lowcross.schema.settings import ResolvedSettings, Settings


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """The pipeline takes raw rows to the network's inputs, and the scorer takes those to the outputs."""

    pipeline: Pipeline
    scorer: Scorer
    background: Background
    seen: SeenRows
    report: Report
    provenance: Provenance
    explanation: dict[str, Any] | None = None  # for the HTML report, which is all that the folder keeps of it

    @property
    def settings(self) -> ResolvedSettings:
        return self.scorer.settings

    @property
    def labels(self) -> Labels:
        return self.scorer.labels

    def known(self, column: str) -> pa.Array:
        """The ids that training saw in a column, if it has a vocabulary of them."""
        encoder = self.pipeline.encoder
        fields = [item for item in encoder.fields if item.column == column and item.slots and not item.knots]
        return encoder.vocabulary(fields[0]).values.drop_null() if fields else pa.array([], pa.string())

    @cached_property
    def shown_items(self) -> SideTable:
        """Those of the items, as a table."""
        return SideTable("the log", str(self.settings.item), self.known(str(self.settings.item)), {})

    @property
    def item(self) -> str | None:
        """The column of items, if the user named it or the log held lists of them."""
        return self.settings.item or self.provenance.listed_item

    def blending(self, blend: Any) -> "TrainedModel":
        """The same model with another --blend, unless that is None."""
        if blend is None:
            return self
        settings = replace(self.settings, **parse_options({"blend": blend}))
        blend_weights(self.labels, settings.blend)
        return replace(self, scorer=replace(self.scorer, settings=settings))

    def joining(self, join: Any, encoding: str = "utf-8") -> "TrainedModel":
        """The same model with newer side tables, unless there are none."""
        if join is None:
            return self
        settings = replace(Settings(**vars(self.settings)), encoding=encoding)
        tables = replace_tables(self.pipeline.tables, join, settings, lambda _: self._row_time())
        for table in set(tables).difference(self.pipeline.tables):
            check_cells(self.pipeline, table.cells)
        return replace(self, pipeline=replace(self.pipeline, tables=tables))

    def with_logs(self, logs: dict[str, int]) -> "TrainedModel":
        """The same model, which has learned event logs up to these positions."""
        return replace(self, provenance=replace(self.provenance, logs=logs))

    def _row_time(self) -> RowTime | None:
        """The column by which the model would join a table of versions."""
        pipeline, name = self.pipeline, self.settings.time
        clocks = [table.versions.clock for table in pipeline.tables if table.versions]
        if clocks or not name:
            return next(iter(clocks), None)
        form = (
            pipeline.live.time_form
            if pipeline.live
            else getattr(pipeline.encoder.features.get(name), "form", "number")
        )
        return RowTime(name, form, self.settings.timezone)

    def shares_events_with(self, other: "TrainedModel") -> bool:
        """Whether either's live state could serve the other, as with a model and its successor."""
        spec = self.pipeline.live
        return bool(spec and spec == other.pipeline.live and self.labels.same_outcomes(other.labels))

    def reasons(self, label: str | None = None) -> Reasons:
        """What explains a label's logit, or the blended score."""
        if (name := self.scorer.explained(label)) not in self._reasons:
            self._reasons[name] = Reasons(Game(Swaps(self.pipeline, self.scorer, name)), self.background)
        return self._reasons[name]

    @cached_property
    def _reasons(self) -> dict[str, Reasons]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reasons"}
