"""Turns the members of structs and of nested dicts into columns with names such as user.age."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MAX_DEPTH = 16
MOST_MEMBERS = 1000  # Dicts with more keys than this are maps from ids to values, and stay whole.

Keys = tuple[Any, ...]  # the way from a row to one of its values


def dotted(keys: Keys) -> str:
    """The name of the column that these keys lead to."""
    return ".".join(map(str, keys))


def typed_members(keys: Keys, kind: pa.DataType) -> Iterator[tuple[Keys, pa.DataType]]:
    """The columns that a column of this type gives, each with its own type."""
    if pa.types.is_struct(kind) and kind.num_fields and len(keys) < MAX_DEPTH:
        for field in kind:
            yield from typed_members((*keys, field.name), field.type)
    else:
        yield keys, kind


def python_members(
    keys: Keys, cells: Iterable[Any], most: float = MOST_MEMBERS
) -> Iterator[tuple[Keys, list[Any]]]:
    """The columns that Python objects give, each with its cells that are not blank."""
    members: dict[Any, list[Any]] = {}
    filled = [cell for cell in cells if cell is not None and not (type(cell) is float and cell != cell)]
    others = []
    for cell in filled:
        if isinstance(cell, Mapping) and len(keys) < MAX_DEPTH:
            for key, value in cell.items():
                members.setdefault(key, []).append(value)
        else:
            others.append(cell)
    if len(members) > most:
        members, others = {}, filled
    if others or not members:
        yield keys, others
    for key, values in members.items():
        yield from python_members((*keys, key), values, most)


def member(cells: Any, keys: Keys) -> Any:
    """What the keys lead to in each cell, or a blank. The cells are Arrow structs or Python objects."""
    for key in keys:
        if isinstance(cells, pa.Array | pa.ChunkedArray):
            cells = pc.struct_field(cells, [key])
        else:
            cells = [cell.get(key) if isinstance(cell, Mapping) else None for cell in cells]
    return cells


def without_dicts(cells: list[Any]) -> list[Any]:
    """What is left of a column of dicts and other cells, once the dicts' members have their own columns."""
    return [None if isinstance(cell, Mapping) else cell for cell in cells]


def parents(members: Iterable[Keys]) -> set[str]:
    """The names of the structs that hold these members."""
    return {dotted(keys[:depth]) for keys in members for depth in range(1, len(keys))}
