"""Kernels for runs of coalitions, each of which differs from the one before it in a few players."""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import in_place
from lowcross.jit.intrinsics import add_scaled


@in_place
def mix(
    present: ndarray,
    spans: ndarray,
    own: ndarray,
    others: ndarray,
    joint_columns: ndarray,
    joint_inputs: ndarray,
    states: ndarray,
    x0: ndarray,
    changed: ndarray,
) -> None:
    """Fill x0 with each run's `own` row, or with its `others` where a player is absent.

    Args:
        present: (runs, steps, players)
        spans: Each is a player, and the start and the stop of some of its columns.
        states: For each row of x0, the row of `joint_inputs` that fills its `joint_columns`.
        changed: For each row of x0, how many columns differ from the row before it, and then which.
    """
    runs, steps, _ = present.shape
    for run in range(runs):
        for step in range(steps):
            i, count = run * steps + step, 0
            row, before = x0[i], x0[i - 1] if step else own[run]
            for j in range(len(row)):
                row[j] = before[j]
            for span in range(len(spans)):
                player = uint64(spans[span, 0])
                if present[run, step, player] != (present[run, step - 1, player] if step else np.True_):
                    source = own[run] if present[run, step, player] else others[run]
                    for j in range(uint64(spans[span, 1]), uint64(spans[span, 2])):
                        count += row[j] != source[j]
                        changed[i, count if row[j] != source[j] else 0], row[j] = j, source[j]
            for place in range(0 if step and states[i] == states[i - 1] else len(joint_columns)):
                column, value = uint64(joint_columns[place]), joint_inputs[states[i], place]
                count += row[column] != value
                changed[i, count if row[column] != value else 0], row[column] = column, value
            changed[i, 0] = count


@in_place
def carry_product(x0: ndarray, changed: ndarray, weight: ndarray, steps: int, out: ndarray) -> None:
    """Fill `out` with x0·weight, from that of each run's first row and from what has `changed` since."""
    for i in range(len(x0)):
        if i % steps:
            for j in range(out.shape[1]):
                out[i, j] = out[i - 1, j]
            for at in range(changed[i, 0]):
                j = changed[i, 1 + at]
                add_scaled(out, i, 0, x0[i, j] - x0[i - 1, j], weight, j, 0, out.shape[1])
