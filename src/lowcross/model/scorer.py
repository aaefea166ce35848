"""Takes encoded rows to their logits and their outputs."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.features.encoder import Encoder
from lowcross.features.label import Labels
from lowcross.features.outputs import SCORE, expectations, named_outputs, overall_logits
from lowcross.network.cpu import CpuBackend
from lowcross.network.forward import Ops, Step, forward
from lowcross.network.spec import POSITION, POSITION_SCALE, NetworkSpec
from lowcross.schema.settings import ResolvedSettings
from lowcross.tables.chunk import Chunk


class Backend(Ops, Protocol):
    """Runs a network on one device."""

    def run(self, network: Step, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Pass any number of rows through a network that was built from this backend's operations."""


@dataclass(frozen=True, eq=False)
class Scorer:
    """A network's weights, ready to run on one device."""

    settings: ResolvedSettings
    labels: Labels
    encoder: Encoder
    weights: Arrays  # with the names and shapes of `NetworkSpec.shapes`
    backend: Backend = field(default_factory=CpuBackend)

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
        return self.corrected(self.sampled_logits(codes, values), values)

    def corrected(self, logits: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Correct the network's own logits in place. x0 will do for `values`, since it begins as they do."""
        if np.isnan(logits).any():
            raise InputError("the model's weights give no score. Copy its folder again, or train it again.")
        logits[:, 0] += np.float32(math.log(self.settings.negative_rate))
        if comparison := self.encoder.comparison:  # Its last input is 0 only for a row alone.
            logits[values[:, self.encoder.layout.comparison_columns.stop - 1] == 0] += comparison.alone_shifts
        return logits

    def position_terms(self, codes: np.ndarray) -> np.ndarray:
        """What each row's position adds to its logits."""
        return np.asarray(self.weights[POSITION][codes] * np.float32(POSITION_SCALE))

    def outputs(self, logits: np.ndarray) -> Arrays:
        """Every output by its name."""
        return named_outputs(self.labels, expectations(self.labels, list(logits.T)), self.settings)

    @cached_property
    def output_names(self) -> list[str]:
        return list(self.outputs(np.empty((0, len(self.labels)))))

    def score(self, chunk: Chunk, comparisons: np.ndarray) -> np.ndarray:
        """The logits of rows that have every column of the encoder, and these comparisons."""
        codes, values, _ = self.encoder.encode(chunk)
        values[:, self.encoder.layout.comparison_columns] = comparisons
        return self.logits(codes, values)

    def explained(self, label: str | None) -> str:
        """The label that was asked for, or `score`. By default, the one that `probability` stands for."""
        columns = self.labels.columns
        if label == SCORE and self.settings.blend and SCORE not in columns:
            return SCORE
        two_valued = [item.column for item in self.labels.items if not item.numeric]
        return columns[self.labels.index(label)] if label else (two_valued or columns)[0]

    def explained_output(self, name: str, logits: np.ndarray) -> np.ndarray:
        """The score, or a label's log-odds. For a number, the log of its mean above its lowest value."""
        if name not in self.labels.columns:
            return self.outputs(logits)[SCORE]
        label = self.labels[index := self.labels.columns.index(name)]
        return overall_logits(self.labels, logits, index) + (math.log(label.scale) if label.numeric else 0.0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_network"}
