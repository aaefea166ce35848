"""A few encoded rows that a model keeps. The reasons for a score say how its row differs from these."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowcross.arrays import save_arrays
from lowcross.features.encoder import Encoder
from lowcross.schema.layout import EMPTY, KNOTS
from lowcross.stored import Files
from lowcross.tables.records import blank_row

FILE = "background.safetensors"
_MOST_ROWS, _MOST_BYTES = 512, 1 << 20


def background_rows(encoder: Encoder) -> int:
    """How many rows are kept."""
    return min(max(_MOST_BYTES // encoder.layout.row_bytes, 16), _MOST_ROWS)


class Background(NamedTuple):
    """Rows in a random order, as `RowLayout` describes them."""

    codes: np.ndarray
    values: np.ndarray

    def widened(self, old: Encoder, new: Encoder) -> "Background":
        """The same rows for an encoder whose lists have more slots."""
        codes = np.full((len(self.codes), len(new.layout.slot_fields)), EMPTY, np.int32)
        for item in old.fields:
            slots = old.layout.slots(item)
            codes[:, new.layout.slots(item)[: len(slots)]] = self.codes[:, slots]
        return Background(codes, self.values)

    def save(self, folder: Path) -> None:
        save_arrays(self._asdict(), folder / FILE)

    @classmethod
    def load(cls, files: Files, encoder: Encoder) -> "Background":
        """Read and check the file, since kernels check no bounds. Without it, there is one row of blanks."""
        if FILE not in files:
            return cls(*encoder.encode(blank_row(encoder.inputs))[:2])
        (codes, values), layout = cls(**files[FILE]), encoder.layout
        sizes = [len(encoder.vocabulary(item).values) for item in layout.slot_fields]
        shaped = (
            codes.shape == (len(values), len(sizes))
            and values.shape[1:] == (layout.value_count,)
            and len(codes)
        )
        if not (
            shaped and (codes.dtype, values.dtype) == (np.int32, np.float32) and np.isfinite(values).all()
        ):
            raise ValueError("the background rows do not fit the encoder")
        positions = values[:, layout.curve_columns]
        if ((codes < EMPTY) | (codes > sizes)).any() or ((positions < 0) | (positions > KNOTS)).any():
            raise ValueError("the background rows are impossible")
        return cls(codes, values)
