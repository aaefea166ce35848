"""Converts a column of Python objects to Arrow, so that each cell means what it would mean alone.

Arrow takes a column's type from its first cells and bends the others to it: after a date, a datetime loses
its hour. So cells of different types are converted apart, and then meet as text.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError
from lowcross.tables import cells
from lowcross.tables.layouts import lists_of, plain

NOT_CONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)
_NOTHING = type(None)
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_TYPES = {frozenset([str]): pa.string(), frozenset([int]): pa.int64(), frozenset([bool]): pa.bool_()}


@contextmanager
def converting(origin: str) -> Iterator[None]:
    """Report cells that Arrow cannot hold as the user's mistake."""
    try:
        yield
    except (pa.ArrowException, TypeError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"cannot read {origin}: {error}. Give columns of equal length, with valid text."
        ) from None


def holds_objects(values: Any) -> bool:
    """Whether a column has no type of its own."""
    return (
        not isinstance(values, pa.Array | pa.ChunkedArray)
        and str(getattr(values, "dtype", "object")) == "object"
    )


def to_arrow(values: Any) -> Any:
    """A frame's column, or a list of cells, as an Arrow array."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not holds_objects(values):
        with suppress(*NOT_CONVERTIBLE):
            return pa.array(values, from_pandas=True)
    values = list(values)
    kinds = set(map(type, values)) - {_NOTHING}
    if kinds <= {str, float} or kinds <= {int, float} or kinds == {bool}:
        with suppress(*NOT_CONVERTIBLE):  # Arrow's own guess of a type takes longer than a few cells do.
            return pa.array(values, _TYPES.get(frozenset(kinds)), from_pandas=True)
    values = [None if _is_blank(cell) else cell for cell in values]
    if any(issubclass(kind, _LISTS) for kind in kinds):
        return _with_lists(values)
    if any(issubclass(kind, Mapping) for kind in kinds):
        pairs = [list(cell.items()) if isinstance(cell, Mapping) else None for cell in values]
        printed = [cell and [(str(key), str(value)) for key, value in cell] for cell in pairs]
        return pa.array(printed, pa.map_(pa.string(), pa.string()))
    return _single_values(values)


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _form(cell: Any) -> tuple[Any, ...]:
    """What cells must share to be converted together."""
    scale = cell.as_tuple().exponent if isinstance(cell, Decimal) else None
    return type(cell), scale, getattr(cell, "dtype", None), str(getattr(cell, "tzinfo", None))


def _single_values(values: list[Any]) -> pa.Array:
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, cell in enumerate(values):
        if cell is not None:
            groups.setdefault(_form(cell), []).append(index)
    if len(groups) <= 1:
        return _alike(values)
    written = np.full(len(values), None)
    for places in groups.values():
        written[places] = cells.text(_alike([values[index] for index in places])).to_pylist()
    return pa.array(written, pa.string())


def _alike(values: list[Any]) -> pa.Array:
    try:
        return plain(pa.array(values, from_pandas=True))
    except NOT_CONVERTIBLE:
        return pa.array([None if cell is None else _printed(cell) for cell in values], pa.string())


def _printed(cell: Any) -> str:
    """A cell of a type that Arrow lacks, such as NumPy's durations in minutes or days."""
    return str(cell / np.timedelta64(1, "s") if isinstance(cell, np.timedelta64) else cell)


def _with_lists(values: list[Any]) -> pa.Array:
    """Real lists or, if some other cell is not blank, text in which the lists are printed."""
    # A set's own order changes from one process to the next.
    values = [sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell for cell in values]
    lengths = pa.array([len(cell) if isinstance(cell, _LISTS) else None for cell in values], pa.int32())
    items = [item for cell in values if isinstance(cell, _LISTS) for item in _items(cell)]
    lists = lists_of(to_arrow(items), lengths)
    others = cells.text(_single_values([None if isinstance(cell, _LISTS) else cell for cell in values]))
    if not cells.is_usable(lists) or cells.canonical(others).null_count == len(others):
        return lists
    return pc.coalesce(cells.printed(lists), others)


def _items(cell: Any) -> Any:
    """A list's values. NumPy's own integers and strings would take the slow way through `to_arrow`."""
    return cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype.kind in "iuU" else cell
