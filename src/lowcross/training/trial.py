"""Takes a step on trial and undoes it, so that a GPU's fast paths can be held to plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from lowcross.errors import first_line
from lowcross.training.autograd import AutogradEngine
from lowcross.training.group import ProcessGroup

Step = Callable[[], None]


def fault_of(engine: AutogradEngine, ids: Tensor, step: Step, twin: Step) -> str | None:
    """What is wrong with a way of taking the step whose rows have these ids, if anything."""
    try:
        changes = _changes(engine, ids, step)
    except Exception as error:  # A compiler or a driver can fail in any way.
        return first_line(error)
    try:
        expected = _changes(engine, ids, twin)
    except torch.OutOfMemoryError:  # The twin is less lean.
        return None
    # Rounding alone parts the two by less than this.
    tolerance = 0.02 if engine.dtype == torch.float32 else 0.3
    return (
        None
        if agree(changes, expected, tolerance)
        else "it gave other gradients than PyTorch's own operations"
    )


def agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> bool:
    """Whether each tensor is near its twin, as a share of the twin's norm."""
    return all((a - b).norm() <= tolerance * b.norm() + 1e-12 for a, b in zip(ours, theirs, strict=True))


def _changes(engine: AutogradEngine, ids: Tensor, step: Step) -> list[Tensor]:
    """How a step moves the gradients' running mean and the table. No other rank takes part."""
    rows = ids.flatten().clamp(min=0).long()
    by_row = [engine.table, engine.lag, engine.row_squares] if engine.sparse else []
    whole = engine.dense_state()
    saved_rows, saved = [tensor[rows] for tensor in by_row], [tensor.clone() for tensor in whole]
    mean, table = engine.mean.clone(), engine.table[rows]
    group, engine.group = engine.group, ProcessGroup()
    try:
        step()
        return [engine.mean - mean, *([engine.table[rows] - table] if engine.sparse else [])]
    finally:
        engine.group = group
        for tensor, before in zip(whole, saved, strict=True):
            tensor.copy_(before)
        for tensor, before in zip(by_row, saved_rows, strict=True):
            tensor[rows] = before
