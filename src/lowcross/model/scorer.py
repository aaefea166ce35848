"""An encoder and a network's weights together, which is everything that scoring needs."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.features.background import Background
from lowcross.features.encoder import Encoder
from lowcross.features.label import Labels
from lowcross.features.outputs import SCORE, blend_weights, expectations, named_outputs, overall_logits
from lowcross.features.seen import SeenRows
from lowcross.live.memory import LiveMemory
from lowcross.model.provenance import Provenance
from lowcross.model.reasons import Reasons
from lowcross.network.cpu import CpuBackend
from lowcross.network.forward import Ops, Step, forward
from lowcross.network.spec import POSITION, POSITION_SCALE, NetworkSpec
from lowcross.pipeline.side_tables import SideTable
from lowcross.schema.config import parse_options
from lowcross.schema.settings import ResolvedSettings
from lowcross.tables.chunk import Chunk
from lowcross.tables.records import RecordChunk


class Backend(Ops, Protocol):
    """Runs a network on one device."""

    def run(self, network: Step, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Pass any number of rows through a network that was built from this backend's operations."""


@dataclass
class Scorer:
    """A trained model."""

    settings: ResolvedSettings
    labels: Labels
    encoder: Encoder
    weights: Arrays  # with the names and shapes of `NetworkSpec.shapes`
    report: dict[str, Any] = field(default_factory=dict)  # the history, metrics and speed of its training
    provenance: Provenance = field(default_factory=Provenance)
    backend: Backend = field(default_factory=CpuBackend)
    tables: list[SideTable] = field(default_factory=list)
    live: LiveMemory | None = None
    seen: SeenRows = field(default_factory=SeenRows)
    background: Background | None = None  # Format 1 has none.

    @cached_property
    def needs(self) -> list[str]:
        """The columns that features and keys are read from, whether a row has them or a side table."""
        names = [name for name, feature in self.encoder.features.items() if not feature.COMPUTED]
        return self.with_keys(names + (self.live.spec.needs if self.live else []))

    def with_keys(self, columns: list[str]) -> list[str]:
        """The columns, and the keys by which side tables give them."""
        names = list(columns)
        for table in reversed(self.tables):
            if not table.columns.keys().isdisjoint(names):
                names.append(table.key)
        return list(dict.fromkeys(names))

    @cached_property
    def joined(self) -> list[str]:
        """The columns that the side tables give."""
        return [name for table in self.tables for name in table.columns]

    @cached_property
    def columns(self) -> list[str]:
        """The columns that a row must have."""
        return [name for name in self.needs if name not in self.joined]

    @cached_property
    def spec(self) -> NetworkSpec:
        return self.labels.network(self.settings, self.encoder.layout)

    @cached_property
    def _network(self) -> Step:
        with np.errstate(all="ignore"):  # Training validates networks that have diverged, and says so itself.
            return forward(self.spec, self.weights, self.backend)

    def sampled_logits(self, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The network's own logits, which speak of a log that kept only some of its non-clicks."""
        return self.backend.run(self._network, self.encoder.ids(codes), values)

    def logits(self, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each label's logit where its condition holds, (rows, labels), corrected for sampled non-clicks."""
        logits = self.sampled_logits(codes, values)
        if np.isnan(logits).any():
            raise InputError("the model's weights give no score. Copy its folder again, or train it again.")
        logits[:, 0] += np.float32(math.log(self.settings.negative_rate))
        return logits

    def position_terms(self, codes: np.ndarray) -> np.ndarray:
        """What each row's position adds to its logits."""
        return np.asarray(self.weights[POSITION][codes] * np.float32(POSITION_SCALE))

    def outputs(self, logits: np.ndarray) -> Arrays:
        """Every output by its name."""
        return named_outputs(self.labels, expectations(self.labels, list(logits.T)), self.settings.blend)

    @cached_property
    def output_names(self) -> list[str]:
        return list(self.outputs(np.empty((0, len(self.labels)))))

    def shares_events_with(self, other: "Scorer") -> bool:
        """Whether either's live state could serve the other, as with a model and its successor."""
        return bool(
            self.live
            and other.live
            and self.live.spec == other.live.spec
            and self.labels.same_outcomes(other.labels)
        )

    def blending(self, blend: Any) -> "Scorer":
        """The same model with another --blend, unless that is None."""
        if blend is None:
            return self
        settings = replace(self.settings, **parse_options({"blend": blend}))
        blend_weights(self.labels, settings.blend)
        return replace(self, settings=settings)

    def score(self, chunk: Chunk) -> np.ndarray:
        """The logits of rows that have every column of the encoder."""
        return self.logits(*self.encoder.encode(chunk)[:2])

    def explained(self, label: str | None) -> str:
        """The label that was asked for, or `score`. By default, the one that `probability` stands for."""
        columns = self.labels.columns
        if label == SCORE and self.settings.blend and SCORE not in columns:
            return SCORE
        two_valued = [item.column for item in self.labels.items if not item.numeric]
        return columns[self.labels.index(label)] if label else (two_valued or columns)[0]

    def reasons(self, label: str | None = None) -> Reasons:
        """What explains a label's logit, or the blended score."""
        if (name := self.explained(label)) not in self._reasons:
            computed = self.live.spec.sources if self.live else {}
            sources = {column: computed.get(column, (column,)) for column in self.encoder.inputs}
            blanks = RecordChunk({column: [None] for column in self.encoder.inputs}, "", np.ones(1, int))
            background = self.background or Background(*self.encoder.encode(blanks)[:2])
            self._reasons[name] = Reasons(self.encoder, partial(self._explained, name), background, sources)
        return self._reasons[name]

    @cached_property
    def _reasons(self) -> dict[str, Reasons]:
        return {}

    def _explained(self, name: str, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The score, or a label's log-odds. For a number, the log of its mean above its lowest value."""
        logits = self.logits(codes, values)
        if name not in self.labels.columns:
            return self.outputs(logits)[SCORE]
        label = self.labels[index := self.labels.columns.index(name)]
        return overall_logits(self.labels, logits, index) + (math.log(label.scale) if label.numeric else 0.0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_network", "_reasons")}
