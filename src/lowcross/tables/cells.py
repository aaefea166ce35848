"""What a cell means, whichever type its file or frame gave it: an id, a number or a list of ids."""

import re
import unicodedata
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables import offsets
from lowcross.tables.layouts import lists_like
from lowcross.zones import zone_name

BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?")
BLANK_PATTERN = r"(?i)\s*(" + "|".join(map(re.escape, BLANKS)) + r")\s*"
LIST_WRAPPERS = "[]'\" "  # what a printed list leaves around its values
_BLANKS, _WORDS = pa.array(BLANKS), pa.array([*BLANKS, "true", "false"])
_NOTHING = pa.scalar(None, pa.string())
_NOT_TEXT = re.compile("[\0-\x1f\x7f\ufffd]")
# How Spark and Arrow write a decimal zero, and how Spark writes a float of ten million or more.
_SPARK_EXPONENT = r"^(0[Ee]-\d\d?|-?\d\.\d+E([7-9]|1[0-4]))$"
# The accents, Hangul vowels and kana marks that macOS stores apart from their letters.
_COMBINING = "[\u0300-\u036f\u1161-\u11c2\u3099\u309a]"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


def is_list(cells: pa.Array) -> bool:
    """Whether the cells are real lists."""
    return bool(pa.types.is_list(cells.type))


def is_usable(cells: pa.Array) -> bool:
    """Whether each cell is a single value or a list of single values."""
    return not pa.types.is_nested(cells.type.value_type if is_list(cells) else cells.type)


def is_number(cells: pa.Array) -> bool:
    """Whether the cells have a numeric type."""
    kind = cells.type
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def text(cells: pa.Array) -> pa.Array:
    """The cells as strings. A whole number is written without a point or an exponent."""
    if cells.type == pa.string():
        return cells
    if pa.types.is_dictionary(cells.type):
        return text(cells.dictionary).take(cells.indices)
    if pa.types.is_duration(cells.type):
        return text(_seconds(cells))
    if cells.type in (pa.binary(), pa.uuid()) or pa.types.is_fixed_size_binary(cells.type):
        return _binary_text(cells)
    if pa.types.is_timestamp(cells.type) and cells.type.tz:
        return _zoned_text(cells)
    written = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
        integers = pc.if_else(whole, cells, pa.scalar(0, cells.type)).cast(pa.int64(), safe=False)
        return pc.if_else(whole, integers.cast(pa.string()), written)
    return written


def _zoned_text(stamps: pa.Array) -> pa.Array:
    """Wall times with their offsets, as Arrow writes them on a system that has a zone database."""
    unit, zone = stamps.type.unit, zone_name(stamps.type.tz) or "UTC"
    ticks = stamps.cast(pa.int64()).fill_null(0).to_numpy()
    per_second = np.timedelta64(1, "s") // np.timedelta64(1, unit)
    minutes = offsets.to_wall(zone).at(ticks // per_second)
    walls = pa.array(ticks + minutes * 60 * per_second, pa.timestamp(unit), mask=mask(stamps.is_null()))
    amounts, places = np.unique(minutes, return_inverse=True)
    endings = [
        "Z" if zone == "UTC" else f"{np.sign(m) * (abs(m) // 60 * 100 + abs(m) % 60):+05d}" for m in amounts
    ]
    return pc.binary_join_element_wise(
        walls.cast(pa.string()), pa.array(endings, pa.string()).take(places), ""
    )


def _seconds(durations: pa.Array) -> pa.Array:
    """Durations as seconds. Whole seconds are taken apart first, so that every unit rounds alike."""
    per_second = np.timedelta64(1, "s") // np.timedelta64(1, durations.type.unit)
    whole, rest = np.divmod(durations.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
    return pa.array(whole + rest / per_second, mask=mask(durations.is_null()))


def _binary_text(cells: pa.Array) -> pa.Array:
    """Bytes as the text that they hold. Other bytes are written as a UUID if there are 16, or else in hex."""
    are_uuids = cells.type == pa.uuid()

    def written(cell: bytes) -> str:
        decoded = cell.decode(errors="replace")
        if not are_uuids and not _NOT_TEXT.search(decoded):
            return decoded
        return str(UUID(bytes=cell)) if len(cell) == 16 else f"0x{cell.hex()}"

    distinct = (cells.storage if are_uuids else cells).dictionary_encode()
    return pa.array(map(written, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


def printed(lists: pa.Array) -> pa.Array:
    """Real lists as text that `tokens` reads back, for a column whose other cells are text."""
    values = text(lists.flatten()).fill_null("")
    if pc.any(pc.match_substring_regex(values, "[,|]")).as_py():  # `tokens` would split such a value.
        raise TypeError("a column mixes lists and text")
    return pc.binary_join_element_wise("['", pc.binary_join(lists_like(lists, values), "','"), "']", "")


def characters(strings: pa.Array) -> bytes:
    """The bytes of all the strings, and perhaps more. It is far quicker to rule a character out in these."""
    return bytes(strings.buffers()[2] or b"")


def canonical(cells: pa.Array) -> pa.Array:
    """Each id's one spelling: trimmed, 7 for 7.0, true for TRUE, and null for every way to write a blank."""
    if pa.types.is_integer(cells.type):
        return text(cells)
    ids = pc.utf8_trim_whitespace(text(cells))
    written, lower = characters(ids), pc.ascii_lower(ids)
    if pc.any(words := pc.is_in(lower, _WORDS)).as_py():
        ids = pc.if_else(pc.is_in(lower, _BLANKS), _NOTHING, pc.if_else(words, lower, ids))
    if (b"." in written and b".0" in written) or (b"," in written and b",0" in written):
        ids = pc.replace_substring_regex(ids, r"^(-?\d+)(\.0+|,00?|,0000+)$", r"\1")  # 2,000 is not 2
        ids = pc.replace_substring_regex(ids, r"^(\d\d:\d\d:\d\d)\.0+$", r"\1")  # a time of day, in any unit
    has_exponents = (b"E" in written or b"e" in written) and (b"-" in written or b"." in written)
    if has_exponents and pc.any(exponents := pc.match_substring_regex(ids, _SPARK_EXPONENT)).as_py():
        ids = pc.if_else(exponents, text(pc.if_else(exponents, ids, _NOTHING).cast(pa.float64())), ids)
    if not written.isascii() and pc.any(pc.match_substring_regex(ids, _COMBINING)).as_py():
        ids = pa.array([cell and unicodedata.normalize("NFC", cell) for cell in ids.to_pylist()], pa.string())
    return ids


def numbers(cells: pa.Array, decimal_comma: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The cells as float64 with NaN for a blank, and the places of those that are not numbers (NaN too)."""
    none = np.empty(0, np.int64)
    try:
        typed = cells if is_number(cells) or pa.types.is_boolean(cells.type) else text(cells)
        return typed.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), none
    except pa.ArrowInvalid:
        written = canonical(cells)
    if decimal_comma:
        written = pc.replace_substring(written, ",", ".")
    valid = pc.match_substring_regex(written, _NUMBER)
    parsed = pc.if_else(valid, pc.utf8_ltrim(written, "+"), _NOTHING).cast(pa.float64())
    return parsed.to_numpy(zero_copy_only=False), np.flatnonzero(~mask(valid, blank=True))


def mask(flags: pa.Array, blank: bool = False) -> np.ndarray:
    """Arrow booleans as NumPy's, with `blank` for a null."""
    return np.asarray(flags.fill_null(blank).to_numpy(zero_copy_only=False))


def tokens(cells: pa.Array, separator: str, most: int) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The last `most` ids of each list cell, with the row of each and its place in what the row keeps."""
    if is_list(cells):
        lists, values = cells, cells.flatten()
    else:
        written = pc.utf8_trim_whitespace(text(cells))
        printed = pc.and_(pc.starts_with(written, "["), pc.ends_with(written, "]"))
        if pc.any(printed).as_py():  # as Python, JSON or NumPy print a list: ['a', 'b'] or [1 2]
            commas = written
            for _ in range(2):  # Matches cannot overlap, and a single digit belongs to two.
                commas = pc.replace_substring_regex(commas, r"(['\"\d])\s+(['\"\d-])", r"\1,\2")
            written = pc.if_else(printed, pc.replace_substring(commas, ",", separator), written)
        lists = pc.split_pattern(pc.if_else(canonical(written).is_null(), _NOTHING, written), separator)
        values = pc.utf8_trim(lists.flatten(), LIST_WRAPPERS)
    if not pa.types.is_integer(values.type):  # Integers are written out only if they are kept.
        values = canonical(values)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    filled = np.flatnonzero(mask(values.is_valid()))
    rows = np.repeat(np.arange(len(cells)), lengths)[filled]
    counts = np.bincount(rows, minlength=len(cells))
    from_end = np.cumsum(counts)[rows] - np.arange(len(rows))
    kept = from_end <= most
    return text(values.take(filled[kept])), rows[kept], (np.minimum(counts, most)[rows] - from_end)[kept]
