"""Kernels that turn raw values into codes and positions. They are serial: loader threads call them."""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import serial
from lowcross.jit.intrinsics import prefetch

AHEAD = 16  # how many keys ahead of its use a bucket is prefetched


@serial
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
            word = uint64(0)
            for byte in range(at, min(at + 8, end)):
                word = (word << uint64(8)) | uint64(data[uint64(byte)])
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


@serial
def _bucket(buckets: ndarray, key: int) -> np.int64:
    return np.int64(_mix(uint64(key)) & uint64(len(buckets) - 1))


@serial
def fill_buckets(buckets: ndarray, keys: ndarray, values: ndarray) -> None:
    """Enter distinct keys into a hash table of (key, value) rows, in which a value of 0 marks a free one."""
    for i in range(len(keys)):
        at = _bucket(buckets, keys[i])
        while buckets[at, 1] != 0:
            at = (at + 1) & (len(buckets) - 1)
        buckets[at, 0], buckets[at, 1] = keys[i], values[i]


@serial
def find_keys(buckets: ndarray, keys: ndarray) -> ndarray:
    """The value of each key, or 0."""
    found = np.empty(len(keys), np.int32)
    for i in range(len(keys)):
        prefetch(buckets, _bucket(buckets, keys[min(i + AHEAD, len(keys) - 1)]))
        at = _bucket(buckets, keys[i])
        while buckets[at, 1] != 0 and buckets[at, 0] != keys[i]:
            at = (at + 1) & (len(buckets) - 1)
        found[i] = buckets[at, 1]
    return found


@serial
def table_rows(codes: ndarray, limits: ndarray, unknown_rows: ndarray) -> ndarray:
    """Each code's row in the embedding table. One past its slot's limit is unknown; an empty slot stays."""
    ids = np.empty_like(codes)
    for i in range(len(codes)):
        for slot in range(len(limits)):
            code = codes[i, slot]
            ids[i, slot] = code if code < 0 else unknown_rows[slot] + code * (code < limits[slot])
    return ids


@serial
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


@serial
def combination_keys(entries: ndarray, salts: ndarray, combinations: ndarray, owner_bits: int) -> ndarray:
    """For each row and combination, the sum of its members' salts below its own number, or -1 for entry 0."""
    keys, own = np.empty((len(entries), len(combinations)), np.int64), np.empty(entries.shape[1], np.int64)
    for i in range(len(entries)):
        for place in range(len(own)):
            prefetch(salts, entries[min(i + 1, len(entries) - 1), place])
            own[place] = salts[entries[i, place]] if entries[i, place] else -(1 << owner_bits)
        for index in range(len(combinations)):
            total = 0
            for member in range(combinations.shape[1]):
                if combinations[index, member] < 0:
                    break
                total += own[combinations[index, member]]
            keys[i, index] = -1 if total < 0 else total + (index << owner_bits)
    return keys


@serial
def shared_error(cells: ndarray, errors: ndarray, variances: ndarray) -> float:
    """The sum of the products of different rows' errors within cells, in its own standard errors."""
    sums = np.zeros((cells.max() + 1, 4))
    for i in range(len(cells)):
        sums[cells[i], 0] += errors[i]
        sums[cells[i], 1] += variances[i]
        sums[cells[i], 2] += errors[i] ** 2
        sums[cells[i], 3] += variances[i] ** 2
    total = spread = 0.0
    for cell in range(len(sums)):
        weight = 1 / (sums[cell, 1] + 5)  # Large cells count about equally, and tiny ones little.
        total += weight * (sums[cell, 0] ** 2 - sums[cell, 2])
        spread += 2 * weight**2 * (sums[cell, 1] ** 2 - sums[cell, 3])
    return total / np.sqrt(max(spread, 1e-9))


@serial
def add_counts(counts: ndarray, entries: ndarray, amounts: ndarray) -> None:
    """Add each row's `amounts` to the counts of all its entries, but for entry 0."""
    for i in range(len(entries)):
        for counter in range(entries.shape[1]):
            prefetch(counts, entries[min(i + 1, len(entries) - 1), counter])
            for column in range(amounts.shape[1] if entries[i, counter] else 0):
                counts[entries[i, counter], column] += amounts[i, column]


@serial
def interpolate(numbers: ndarray, knots: ndarray, levels: ndarray, blanks: ndarray) -> ndarray:
    """For each column, `np.interp` on its own knots and levels; NaN gives its entry of `blanks`.

    `numbers` is (columns, rows). Each column's knots rise, and are padded by repeating the last.
    """
    out = np.empty(numbers.shape, np.float32)
    for column in range(len(numbers)):
        for i in range(numbers.shape[1]):
            value = min(max(numbers[column, i], knots[column, 0]), knots[column, -1])
            low = 0
            for knot in range(1, knots.shape[1] - 1):  # counting has no branches, and beats a search
                low += knots[column, knot] < value
            left, right = np.float64(knots[column, low]), np.float64(knots[column, low + 1])
            part = (value - left) / (right - left) if right > left else 0.0
            level = levels[column, low] + part * (levels[column, low + 1] - levels[column, low])
            out[column, i] = blanks[column] if np.isnan(numbers[column, i]) else level
    return out
