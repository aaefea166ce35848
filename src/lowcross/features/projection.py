"""Reduces vectors to their principal components. Given every element, a network learns its items by heart."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

COMPONENTS = 16
_MOST_FITTED = 20_000  # vectors


@dataclass(frozen=True)
class Projection:
    """A centre and some axes. They are lists, so that they can be saved as JSON."""

    centre: list[float]
    axes: list[list[float]]  # (components, elements)

    @classmethod
    def fit(cls, vectors: np.ndarray) -> "Projection":
        """From distinct vectors without blanks. Short vectors are only turned, and lose nothing."""
        vectors = vectors[:: len(vectors) // _MOST_FITTED + 1].astype(np.float64)
        centre = vectors.mean(axis=0)
        variances, axes = np.linalg.eigh((vectors - centre).T @ (vectors - centre))
        # An axis along which they do not vary would give only rounding errors, which scaling then blows up.
        axes = (axes * (variances > 1e-12 * variances[-1])).T[::-1]
        return cls(centre.tolist(), (axes if len(axes) <= 2 * COMPONENTS else axes[:COMPONENTS]).tolist())

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.centre, np.float32), np.array(self.axes, np.float32)

    def centred(self, vectors: np.ndarray) -> np.ndarray:
        """The vectors less their centre."""
        return np.asarray(vectors - self._arrays[0])

    def components(self, vectors: np.ndarray) -> np.ndarray:
        """(rows, elements) -> (rows, components)"""
        # BLAS would round a row's sums by its place among the others.
        return np.asarray(np.einsum("re,ce->rc", self.centred(vectors), self._arrays[1]))
