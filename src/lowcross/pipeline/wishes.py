"""What a list must be like, as Python, the command and the server are all told it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.features.index import id_keys
from lowcross.live.names import NO_KEYS
from lowcross.schema.settings import MOST_ITEMS, TOP_K


class Wishes(NamedTuple):
    """Values and ids are hashes."""

    top_k: int = TOP_K
    where: Mapping[str, np.ndarray] = {}
    exclude: np.ndarray = NO_KEYS
    at_most: Mapping[str, int] = {}
    repeats: bool | None = None  # None is for what the log shows people do

    @classmethod
    def of(cls, top_k: Any, where: Any, exclude: Any, at_most: Any, repeats: Any) -> "Wishes":
        """From the user's values. Each but the first may be None."""
        if not _is_count(top_k) or top_k > MOST_ITEMS:
            raise InputError(
                f"top_k must be a whole number from 1 to {MOST_ITEMS:,}, not {listing([top_k])}."
            )
        if not isinstance(where, Mapping | None):
            raise InputError('"where" must give the values of each column, as {"genre": ["drama"]}.')
        if not isinstance(at_most, Mapping | None) or not all(map(_is_count, (at_most or {}).values())):
            raise InputError('"at_most" must give each column a whole number from 1, as {"genre": 3}.')
        if not isinstance(repeats, bool | None):
            raise InputError('"repeats" must be true or false.')
        wanted = {str(name): _as_flags_too(_keys(values, "where")) for name, values in (where or {}).items()}
        excluded = NO_KEYS if exclude is None else _keys(exclude, "exclude")
        return cls(int(top_k), wanted, excluded, dict(at_most or {}), repeats)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


def _as_flags_too(keys: np.ndarray) -> np.ndarray:
    """In a column of flags, 1 is true and 0 is false."""
    flags = id_keys(pa.array(["0", "1", "true", "false"]))
    return np.concatenate([keys, flags[::-1][np.isin(flags, keys)]])


def _keys(values: Any, key: str) -> np.ndarray:
    many = isinstance(values, Collection) and not isinstance(values, str | Mapping)
    values = list(values) if many else [values]
    if not all(isinstance(value, str | int | float | np.generic) for value in values):
        raise InputError(f'"{key}" takes lists of strings or numbers.')
    return id_keys(pa.array([str(value).encode(errors="replace") for value in values], pa.string()))
