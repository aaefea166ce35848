"""Recognises rows that a model has learned from, in any order and any form of file.

A model keeps the lowest hashes of its rows. Whether a row's hash is that low is a matter of chance, so the
rows that have one are a fair sample of any log.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lowcross.arrays import save_arrays, unique
from lowcross.features.encoder import Encoder
from lowcross.features.index import column_keys, number_keys
from lowcross.jit.identities import ODD
from lowcross.stored import Files
from lowcross.tables.chunk import Chunk

FILE = "seen.safetensors"
KEPT = 1 << 16
_IDS, _NUMBERS = 10, 30  # the most columns of each kind that are hashed


def row_keys(encoder: Encoder, chunk: Chunk, numbers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A hash of each row's ids, its `Encoded.numbers` and its first label."""
    ids = [name for name, feature in encoder.features.items() if feature.role == "categorical"]
    places = [
        place
        for place, item in enumerate(encoder.numeric_fields)
        if not encoder.features[item.column].COMPUTED
    ]
    columns = [column_keys(chunk, name) for name in ids[:: len(ids) // _IDS + 1]]
    keys = number_keys(labels[:, 0])
    for column in (*columns, *number_keys(numbers[places[:: len(places) // _NUMBERS + 1]])):
        keys = (keys ^ (keys >> 29)) * ODD + column
    return np.asarray((keys ^ (keys >> 29)) * ODD)


@dataclass
class SeenRows:
    """The lowest hashes of some rows, in order."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    chance: float = 0.0  # the share of held-out rows that equal one of them, at the most
    complete: bool = True  # False if the model has also learned from rows of which it kept no hashes

    def sampled(self, keys: np.ndarray) -> np.ndarray:
        """Those hashes that are low enough to have been kept."""
        return keys if len(self.keys) < KEPT else keys[keys <= self.keys[-1]]

    def add(self, keys: np.ndarray) -> None:
        """Take more rows."""
        keys = unique(self.sampled(keys))
        places = self.keys.searchsorted(keys)
        is_new = places == self.keys.searchsorted(keys, "right")
        self.keys = np.insert(self.keys, places[is_new], keys[is_new])[:KEPT]

    def remembering(self, earlier: "SeenRows", held_out: "SeenRows") -> "SeenRows":
        """These rows and the earlier ones. The `held_out` rows tell how often a new row equals one."""
        together = SeenRows(self.keys)
        together.add(earlier.keys)
        share, sampled = together.share_of(held_out)
        return SeenRows(
            together.keys,
            min(share + 2 * (share * (1 - share) / max(sampled, 1)) ** 0.5, 1.0),
            earlier.complete,
        )

    def share_of(self, other: "SeenRows") -> tuple[float, int]:
        """The share of the other's distinct rows that are among these, and on how many that rests."""
        sample = self.sampled(other.keys)
        return float(np.isin(sample, self.keys).sum() / max(len(sample), 1)), len(sample)

    def learned_share(self, other: "SeenRows") -> float:
        """The same beyond what chance explains, or 0 if that is too little to be sure of."""
        share, rows = self.share_of(other)
        noise = 4 * np.sqrt((self.chance * (1 - self.chance) + 1 / max(rows, 1)) / max(rows, 1))
        return (
            (share - self.chance) / (1 - self.chance)
            if share - self.chance > max(noise, 0.02 + 0.2 * self.chance)
            else 0.0
        )

    def save(self, folder: Path) -> None:
        """Write the one file."""
        save_arrays(
            {"keys": self.keys, "chance": np.array(self.chance), "complete": np.array(self.complete)},
            folder / FILE,
        )

    @classmethod
    def load(cls, files: Files) -> "SeenRows":
        """Read what `save` wrote."""
        arrays = files[FILE]
        return cls(arrays["keys"].astype(np.int64).ravel(), float(arrays["chance"]), bool(arrays["complete"]))
