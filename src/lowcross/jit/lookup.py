"""Kernels that turn raw values into codes and positions. They are serial: loader threads call them."""

import numpy as np
from numpy import float32, ndarray, uint64

from lowcross.jit.compiler import in_place, inner, serial
from lowcross.jit.intrinsics import eight_bytes, prefetch
from lowcross.schema.layout import KNOTS

LOG_2 = np.log(2)
CELLS = 65521  # a prime
AHEAD = 16  # how many keys ahead of its use a bucket is prefetched


@inner
def _mix(value: uint64) -> uint64:
    """The finaliser of SplitMix64: a bijection in which every bit moves every other."""
    value = (value ^ (value >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> uint64(27))) * uint64(0x94D049BB133111EB)
    return value ^ (value >> uint64(31))


@serial
def hash_text(offsets: ndarray, data: ndarray) -> ndarray:
    """A 64-bit key for each string of an Arrow array, and 0 for an empty one."""
    keys = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(keys)):
        start, end = offsets[i], offsets[i + 1]
        key = _mix(uint64(end - start))
        for at in range(start, end, 8):
            if at + 8 <= len(data):
                word = eight_bytes(data, at) >> uint64(8 * (at + 8 - end) * (at + 8 > end))
            else:
                word = uint64(0)
                for byte in range(at, end):
                    word = (word << uint64(8)) | uint64(data[byte])
            key = _mix(key ^ word)
        keys[i] = key
    return keys


@serial
def untidy_places(offsets: ndarray, data: ndarray, codes: ndarray) -> ndarray:
    """Where a string has no code, and might be a blank, a truth value or a number in another spelling."""
    places, count = np.empty(len(codes), np.int64), 0
    for i in range(len(codes)):
        start, length = offsets[i], offsets[i + 1] - offsets[i]
        if codes[i] or not length:
            continue
        digits = letters = 0
        for byte in data[start : start + length]:
            digits += ord("0") <= byte <= ord("9")
            letters += (ord("a") <= byte | 32 <= ord("z")) | (byte == ord("_"))
        first = data[start] | 32
        word = digits == 0 and length <= 5 and (first == ord("n") or first == ord("t") or first == ord("f"))
        places[count] = i
        count += word or digits + letters < length
    return places[:count]


@inner
def _bucket(buckets: ndarray, key: int) -> np.int64:
    return np.int64(_mix(uint64(key)) & uint64(len(buckets) - 1))


@inner
def _place(buckets: ndarray, keys: ndarray, i: int) -> int:
    """The row that holds key i in a hash table of (key, value) rows, or else a free one, whose value is 0."""
    if i + AHEAD < len(keys):
        prefetch(buckets, _bucket(buckets, keys[i + AHEAD]))
    at = _bucket(buckets, keys[i])
    while buckets[at, 1] != 0 and buckets[at, 0] != keys[i]:
        at = (at + 1) & (len(buckets) - 1)
    return at


@in_place
def add_keys(buckets: ndarray, keys: ndarray, amounts: ndarray, new: ndarray) -> int:
    """Add a positive amount to each key's value. List the places of `new` keys, and count those."""
    count = 0
    for i in range(len(keys)):
        at = _place(buckets, keys, i)
        new[count] = i
        count += buckets[at, 1] == 0
        buckets[at, 0] = keys[i]
        buckets[at, 1] += amounts[i] if len(amounts) else 1
    return count


@in_place
def find_keys(buckets: ndarray, keys: ndarray, found: ndarray) -> None:
    """Fill `found` with the value of each key, or 0."""
    for i in range(len(keys)):
        found[i] = buckets[_place(buckets, keys, i), 1]


@in_place
def number_distinct(keys: ndarray, buckets: ndarray, firsts: ndarray, places: ndarray) -> int:
    """Give each key its place among the distinct ones, list where those first stand, and count them.

    `buckets` starts as zeros. It holds only places, from 1, so that it stays in the cache.
    """
    count, mask = 0, uint64(len(buckets) - 1)
    for i in range(len(keys)):
        at = (uint64(keys[i]) * uint64(0x9E3779B97F4A7C15) >> uint64(40)) & mask
        while buckets[at] and keys[uint64(firsts[uint64(buckets[at] - 1)])] != keys[i]:
            at = (at + uint64(1)) & mask
        if not buckets[at]:
            firsts[count] = i
            count += 1
            buckets[at] = count
        places[i] = buckets[at] - 1
    return count


@serial
def table_rows(codes: ndarray, limits: ndarray, unknown_rows: ndarray) -> ndarray:
    """Each code's row in the embedding table. One past its slot's limit is unknown; an empty slot stays."""
    ids = np.empty_like(codes)
    for i in range(len(codes)):
        for slot in range(len(limits)):
            code = codes[i, slot]
            ids[i, slot] = code if code < 0 else unknown_rows[slot] + code * (code < limits[slot])
    return ids


@in_place
def hide_ids(ids: ndarray, chances: ndarray, least: ndarray, unknown_rows: ndarray, seed: int) -> None:
    """Make ids unknown, in place, by each table row's chance or, if it is higher, the slot's `least`."""
    for i in range(len(ids)):
        for slot in range(len(unknown_rows)):
            prefetch(chances, max(ids[min(i + 2, len(ids) - 1), slot], 0))
            row = ids[i, slot]
            noise = _mix(uint64(seed + i * len(unknown_rows) + slot)) >> uint64(40)
            hidden = (row >= 0) & (
                np.int32(noise) < max(chances[max(row, 0)], least[slot]) * np.float32(2**24)
            )
            ids[i, slot] = row + hidden * (unknown_rows[slot] - row)


@in_place
def single_entries(codes: ndarray, slots: ndarray, starts: ndarray, entries: ndarray) -> None:
    """Fill the first columns of `entries` with those of the counted slots. Unknown values get 0."""
    for i in range(len(codes)):
        for place in range(len(slots)):
            code = codes[i, slots[place]]
            entries[i, place] = (starts[place] + code) * (code > 0)


@in_place
def combination_keys(
    entries: ndarray, salts: ndarray, combinations: ndarray, owner_bits: int, own: ndarray, keys: ndarray
) -> None:
    """For each combination and row, the sum of its members' salts below its own number, or -1 for entry 0.

    `own` is room for each slot's salt. It starts as 0 for the slots that are in no combination.
    """
    for i in range(len(entries)):
        for place in range(len(own)):
            if own[place]:
                prefetch(salts, entries[min(i + 2, len(entries) - 1), place])
                own[place] = 1 + salts[entries[i, place]] if entries[i, place] else -(1 << owner_bits)
        for index in range(len(combinations)):
            total = 0
            for member in range(combinations.shape[1]):
                if combinations[index, member] < 0:
                    break
                total += own[combinations[index, member]] - 1
            keys[index, i] = -1 if total < 0 else total + (index << owner_bits)


@inner
def _log(x: float32) -> float32:
    """The logarithm of a positive number. Unlike the C library's, it lets a loop vectorise."""
    bits = float32(x).view(np.int32)
    power = np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23)  # so that the rest is between √½ and √2
    rest = np.int32(bits - (power << np.int32(23))).view(float32)
    z = (rest - float32(1)) / (rest + float32(1))
    series = float32(2) + z * z * (float32(2 / 3) + z * z * (float32(2 / 5) + z * z * float32(2 / 7)))
    return float32(np.int32(power)) * float32(LOG_2) + z * series


@in_place
def describe_counts(
    counts: ndarray, entries: ndarray, units: ndarray, first: int, room: ndarray, out: ndarray
) -> None:
    """Write each entry's inputs into `out`, from a column on.

    They are each label's log-odds, and then the first label's clicks and non-clicks. `units` holds the
    clicks and the non-clicks that every count starts with. `room` is (2 * labels + inputs, counters).
    """
    labels, counters, one = len(units), entries.shape[1], float32(1)
    inputs = room[2 * labels :]
    for i in range(len(entries)):
        for counter in range(counters):
            if i + 1 < len(entries):
                prefetch(counts, entries[i + 1, counter])
            for side in range(2 * labels):
                # Rounding may leave one below 0.
                room[side, counter] = abs(counts[entries[i, counter], side])
        for label in range(labels):
            click_unit, other_unit = units[label, 0], units[label, 1]
            clicks, others, odds = room[2 * label], room[2 * label + 1], inputs[label]
            for counter in range(counters):
                odds[counter] = _log(
                    (one + clicks[counter] / click_unit) / (one + others[counter] / other_unit)
                )
        for side in range(2):
            count, size = room[side], inputs[labels + side]
            for counter in range(counters):
                # The second term sets "never" well apart from "once", which a logarithm alone does not.
                size[counter] = _log(one + count[counter]) / float32(8) - float32(0.7) / (
                    one + count[counter]
                )
        for j in range(len(inputs)):
            for counter in range(counters):
                out[i, uint64(first + counter * len(inputs) + j)] = inputs[j, counter]


@in_place
def copy_entries(inputs: ndarray, entries: ndarray, first: int, out: ndarray) -> None:
    """Write each entry's row of `inputs` into `out`, from a column on."""
    for i in range(len(entries)):
        for counter in range(entries.shape[1]):
            if i + 1 < len(entries):
                prefetch(inputs, entries[i + 1, counter])
            for j in range(inputs.shape[1]):
                out[i, uint64(first + counter * inputs.shape[1] + j)] = inputs[entries[i, counter], j]


@in_place
def place_rows(source: ndarray, rows: ndarray, columns: ndarray, out: ndarray) -> None:
    """out[:, columns] = source[rows]"""
    for i in range(len(rows)):
        for j in range(len(columns)):
            out[i, uint64(columns[j])] = source[uint64(rows[i]), j]


@in_place
def join_cells(first: ndarray, second: ndarray, cells: ndarray) -> None:
    """Hash each row's pair of values into one of some cells."""
    for i in range(len(cells)):
        cells[i] = uint64(first[i] * 40503 + second[i]) % uint64(CELLS)


@serial
def shared_error(cells: ndarray, errors: ndarray, variances: ndarray) -> float:
    """The sum of the products of different rows' errors within cells, in its own standard errors."""
    sums = np.zeros((CELLS, 4), float32)
    for i in range(len(cells)):
        sums[cells[i], 0] += errors[i]
        sums[cells[i], 1] += variances[i]
        sums[cells[i], 2] += errors[i] ** 2
        sums[cells[i], 3] += variances[i] ** 2
    total = spread = 0.0
    for cell in range(len(sums)):
        # Large cells count about equally, and tiny ones little.
        weight = float32(1) / (sums[cell, 1] + float32(5))
        total += weight * (sums[cell, 0] ** 2 - sums[cell, 2])
        spread += 2 * weight**2 * (sums[cell, 1] ** 2 - sums[cell, 3])
    return total / np.sqrt(max(spread, 1e-9))


@in_place
def add_counts(counts: ndarray, entries: ndarray, amounts: ndarray) -> None:
    """Add each row's `amounts` to the counts of all its entries, but for entry 0."""
    for i in range(len(entries)):
        for counter in range(entries.shape[1]):
            prefetch(counts, entries[min(i + 2, len(entries) - 1), counter])
            entry = uint64(entries[i, counter])
            for column in range(0, amounts.shape[1] if entry else 0, 2):
                counts[entry, uint64(column)] += amounts[i, uint64(column)]
                counts[entry, uint64(column + 1)] += amounts[i, uint64(column + 1)]


_HALVINGS = tuple((KNOTS - 1) >> shift for shift in range(1, (KNOTS - 1).bit_length()))


@in_place
def interpolate(
    numbers: ndarray,
    sources: ndarray,
    knots: ndarray,
    levels: ndarray,
    blanks: ndarray,
    columns: ndarray,
    out: ndarray,
) -> None:
    """For each curve, `np.interp` of a row of `numbers` into a column of `out`. NaN gives its `blanks`.

    Each curve's knots rise, and are padded to KNOTS by repeating the last.
    """
    for start in range(0, numbers.shape[1], 32):  # So many rows of `out` stay in the cache.
        for curve in range(len(sources)):
            given, own, heights, column = numbers[sources[curve]], knots[curve], levels[curve], columns[curve]
            low, high, before, level = own[0], own[-1], float32(np.nan), 0.0
            for i in range(start, min(start + 32, len(given))):
                value = given[uint64(i)]
                if value != before:  # Most live features are equal within a request.
                    inside, below = min(max(value, low), high), uint64(0)
                    for step in _HALVINGS:  # a search that has no branches
                        below += uint64(step) * uint64(own[below + uint64(step)] < inside)
                    above, left = below + uint64(1), np.float64(own[below])
                    part = (inside - left) / max(own[above] - left, 1e-300)
                    level = heights[below] + part * (heights[above] - heights[below])
                    before, level = value, level if value == value else blanks[curve]
                out[uint64(i), uint64(column)] = level


@in_place
def take_from_donors(given: ndarray, donors: ndarray, owners: ndarray, rows: ndarray) -> None:
    """Replace each cell by that of the `given` row which is the donor for its column's owner. -1 is none."""
    for i in range(len(rows)):
        for j in range(len(owners)):
            if owners[j] >= 0 and donors[i, owners[j]] >= 0:
                rows[i, j] = given[donors[i, owners[j]], j]
