"""A network is a list of operations. A backend makes a step of each, or declines, and `follow` runs those."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lowcross.network.blocks import Block


class Operation(NamedTuple):
    """A block, and what it reads. Its name stands for its output, and begins the names of its weights."""

    name: str
    block: Block
    inputs: tuple[str, ...]  # the names of earlier operations, or "ids", "values" or "positions"


class Declined(Exception):
    """A backend cannot run an operation."""


def follow(operations: Sequence[Operation], steps: Iterable[Callable[..., Any]], **known: Any) -> Any:
    """Call each operation's step on its inputs, of which some are `known`, and return the last output."""
    for operation, step in zip(operations, steps, strict=True):
        known[operation.name] = step(*[known[name] for name in operation.inputs])
    return known[operations[-1].name]
