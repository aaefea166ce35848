"""Kernels that walk through events and readings in order. Their plain twin is in tests/live_twin.py.

A table is a hash table of float64 rows, and `bits` is the same memory as int64, in which a key of 0 marks
a free row. `order` gives the records to visit. A record is an event if its place in `outputs` is -1, and
otherwise a reading that fills that row of `out`. A walk stops early if the table could become too full,
and returns how far it came and how many keys it added.
"""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import serial
from lowcross.jit.intrinsics import prefetch

KEY, LAST, FIRST, LAST_CLICK, SUMS = range(5)  # Then come clicks and non-clicks, by half-life and label.
RECENT = 2  # A row of histories has a key and a last time too, and then pairs of a time and an item.
NEVER = 1e10  # the age of what has not happened
FAINT = 0.01  # A count that has faded to this reads as 0.


@serial
def _home(bits: ndarray, key: int) -> np.int64:
    return np.int64((uint64(key) >> uint64(32)) * uint64(len(bits)) >> uint64(32))


@serial
def _find(bits: ndarray, key: int) -> np.int64:
    """The key's row, or the free row where it belongs."""
    at = _home(bits, key)
    while bits[at, KEY] != 0 and bits[at, KEY] != key:
        at = at + 1 if at + 1 < len(bits) else 0
    return at


@serial
def insert_rows(bits: ndarray, rows: ndarray) -> None:
    """Copy the rows that have a key into a table."""
    for i in range(len(rows)):
        if rows[i, KEY] != 0:
            at = _find(bits, rows[i, KEY])
            for column in range(rows.shape[1]):
                bits[at, column] = rows[i, column]


@serial
def remove_rows(bits: ndarray, removed: ndarray) -> None:
    """Free the marked rows, and move each other row up into any gap between its home and itself."""
    start = _find(bits, 0)  # No run of rows reaches across a free one.
    for step in range(1, len(bits)):
        row = (start + step) % len(bits)
        if bits[row, KEY] == 0:
            continue
        at = -1 if removed[row] else _find(bits, bits[row, KEY])
        for column in range(bits.shape[1] if at != row else 0):
            if at >= 0:
                bits[at, column] = bits[row, column]
            bits[row, column] = 0


@serial
def walk_counts(
    table: ndarray,
    bits: ndarray,
    room: int,
    order: ndarray,
    outputs: ndarray,
    times: ndarray,
    keys: ndarray,
    clicks: ndarray,
    weights: ndarray,
    rates: ndarray,
    priors: ndarray,
    out: ndarray,
) -> tuple[int, int]:
    """Add events to their keys' fading sums, and read those sums. `out` is (readings, keys, statistics).

    A sum is stored as it stood at its key's last event. `rates` holds the inverse half-lives, and `priors`
    each label's base rate and how many rows it takes to move away from that. A label whose weight is 0
    turns a non-click that was counted before into a click.
    """
    labels, added = clicks.shape[1], 0
    for step in range(len(order)):
        record, coming = order[step], order[min(step + 2, len(order) - 1)]
        time, output = times[record], outputs[record]
        if output < 0 and added + keys.shape[1] > room:
            return step, added
        # The rows of a request read many of the same keys.
        before = order[max(step - 1, 0)]
        follows = step > 0 and output >= 0 and outputs[before] >= 0 and times[before] == time
        for k in range(keys.shape[1]):
            if follows and keys[record, k] == keys[before, k]:
                for column in range(out.shape[2]):
                    out[uint64(output), k, column] = out[uint64(outputs[before]), k, column]
                continue
            home = _home(bits, keys[coming, k])
            for row in range(home, home + 3):  # A row spans cache lines, and a search may pass a few rows.
                prefetch(bits, row)
            key = keys[record, k]
            at = _find(bits, key)
            known = key != 0 and bits[at, KEY] != 0
            age = time - table[at, LAST]
            if output >= 0 and known:
                for h in range(len(rates)):
                    fade, most = np.exp2(-max(age, 0) * rates[h]), 0.0
                    for label in range(labels):
                        place = SUMS + 2 * (h * labels + label)
                        total = table[at, place] + table[at, place + 1]
                        count = max(total * fade - FAINT, 0)
                        lift = table[at, place] / total - priors[label, 0] if count else 0.0
                        out[output, k, (1 + label) * len(rates) + h] = (
                            lift * count / (count + priors[label, 1])
                        )
                        most = max(most, count)
                    out[output, k, h] = most
                for column in range(3):
                    out[output, k, column - 3] = min(max(time - table[at, LAST + column], 0), NEVER)
            elif output >= 0:
                for column in range(out.shape[2]):
                    out[output, k, column] = NEVER if column >= out.shape[2] - 3 else 0
            elif key != 0:
                if not known:
                    bits[at, KEY], table[at, FIRST], table[at, LAST], table[at, LAST_CLICK] = (
                        key,
                        time,
                        time,
                        -np.inf,
                    )
                    added, age = added + 1, 0.0
                for h in range(len(rates)):
                    fade = np.exp2(-abs(age) * rates[h])
                    old, new = (fade, 1.0) if age > 0 else (1.0, fade)  # A late event has itself faded.
                    for label in range(labels):
                        place, click = SUMS + 2 * (h * labels + label), clicks[record, label]
                        blank = np.isnan(click)
                        table[at, place] = table[at, place] * old + (0 if blank else new * click)
                        missed = 0 if blank else new * (weights[record, label] - click)
                        table[at, place + 1] = max(table[at, place + 1] * old + missed, 0)
                table[at, FIRST], table[at, LAST] = min(table[at, FIRST], time), max(table[at, LAST], time)
                if clicks[record, 0] > 0.5:
                    table[at, LAST_CLICK] = max(table[at, LAST_CLICK], time)
    return len(order), added


@serial
def walk_histories(
    table: ndarray,
    bits: ndarray,
    room: int,
    order: ndarray,
    outputs: ndarray,
    times: ndarray,
    users: ndarray,
    items: ndarray,
    out: ndarray,
) -> tuple[int, int]:
    """Keep each user's latest items, newest first, and read them.

    An event's item is 0 unless it was clicked.
    """
    added = 0
    for step in range(len(order)):
        record = order[step]
        user, item, time = users[record], items[record], times[record]
        at = _find(bits, user)
        if outputs[record] >= 0:
            for place in range(out.shape[1]):
                out[outputs[record], place] = bits[at, RECENT + 2 * place + 1] if user != 0 else 0
        elif user != 0 and item != 0:
            if bits[at, KEY] == 0:
                if added == room:
                    return step, added
                bits[at, KEY], added = user, added + 1
            for place in range(RECENT, table.shape[1], 2):  # Ties go by item, so that order cannot matter.
                if item != 0 and (
                    bits[at, place + 1] == 0 or (time, item) > (table[at, place], bits[at, place + 1])
                ):
                    table[at, place], time = time, table[at, place]
                    bits[at, place + 1], item = item, bits[at, place + 1]
            table[at, LAST] = table[at, RECENT]
    return len(order), added
