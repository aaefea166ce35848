"""Writes named arrays as a safetensors file, which holds no code and is not compressed."""

import errno
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

Arrays = dict[str, np.ndarray]


def save_arrays(arrays: Mapping[str, np.ndarray], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write the file. A failed write, as on a full disk, is an `OSError` like any other."""
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None
