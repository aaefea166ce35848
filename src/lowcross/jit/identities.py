"""Kernels that tell whether an event came before, and what is new about it. See `live.identities`.

`names` has a row for each known event. `index` has two hash tables, one for each column of `names`, which
hold an event's row plus one, or 0 where they are free.
"""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import serial

NAME, ID = 0, 1  # a hash of the user, the item and the time; and one of the event's own id, or 0
# The lowest bits of a name tell whether several events may have it: anywhere, or within one batch or file.
VAGUE, REPEATABLE = 1, 2
ODD = 0x5851F42D4C957F2D  # mixes hashes. Models store those, so it can never change.


@serial
def _slot(index: ndarray, names: ndarray, column: int, value: int) -> np.int64:
    """The value's place in its table, or the free place where it belongs."""
    size = index.shape[1]
    at = np.int64((uint64(value * ODD) >> uint64(32)) * uint64(size) >> uint64(32))
    while index[column, at] != 0 and names[index[column, at] - 1, column] != value:
        at = np.int64(at + 1 if at + 1 < size else 0)
    return at


@serial
def _row(index: ndarray, names: ndarray, column: int, value: int) -> np.int64:
    return np.int64(index[column, _slot(index, names, column, value)] - 1 if value != 0 else -1)


@serial
def _enter(index: ndarray, names: ndarray, row: int) -> None:
    for column in range(2):
        if names[row, column] != 0:
            index[column, _slot(index, names, column, names[row, column])] = row + 1


@serial
def fill_index(index: ndarray, names: ndarray) -> None:
    """Enter every event in an empty index."""
    for row in range(len(names)):
        _enter(index, names, row)


@serial
def place_events(
    index: ndarray,
    names: ndarray,
    repeats: ndarray,
    used: int,
    arrivals: ndarray,
    may_add: ndarray,
    deliveries: ndarray,
    rows: ndarray,
) -> int:
    """Write each arrival's row, or -1 if it is unknown and may not be added. Returns the rows in use.

    `repeats` holds the last delivery that brought a name, and how often it has brought it again.
    """
    for i in range(len(arrivals)):
        name, event_id, delivery = arrivals[i, NAME], arrivals[i, ID], deliveries[i]
        row = _row(index, names, ID, event_id)
        if row < 0:
            row, twin = _row(index, names, NAME, name), 0
            if row >= 0 and event_id != 0:
                twin = event_id if names[row, ID] != 0 else 0
            elif row >= 0 and name & (VAGUE | REPEATABLE) and delivery != 0:
                twin = repeats[row, 1] + 1 if repeats[row, 0] == delivery else 0
                repeats[row, 0], repeats[row, 1] = delivery, twin
            if twin != 0:  # Another event has this name, so this one gets a name of its own.
                name = ((name ^ (name >> 29)) + twin * ODD) * 4
                row = _row(index, names, NAME, name)
        if row < 0 and may_add[i]:
            row, used = used, used + 1
            names[row, NAME], names[row, ID] = name, event_id
            repeats[row, 0], repeats[row, 1] = delivery, 0
            _enter(index, names, row)
        elif row >= 0 and may_add[i] and event_id != 0 and names[row, ID] == 0:
            names[row, ID] = event_id
            _enter(index, names, row)
        rows[i] = row
    return used


@serial
def raise_marks(marks: ndarray, rows: ndarray, amounts: ndarray, weights: ndarray) -> None:
    """Keep the highest amount of each event and column in `marks`, and leave in `amounts` what it gained.

    NaN is nothing. A weight is 1 where an event has its first amount, and 0 where it corrects one.
    """
    for i, row in enumerate(rows):
        for column in range(amounts.shape[1]):
            amount, mark = amounts[i, column], marks[row, column]
            weights[i, column] = np.isnan(mark)
            if np.isnan(mark):
                marks[row, column] = amount
            elif not np.isnan(amount) and amount > mark + 1e-6:
                marks[row, column], amounts[i, column] = amount, amount - mark
            else:
                amounts[i, column] = np.nan
