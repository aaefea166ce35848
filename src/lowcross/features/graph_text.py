"""Trimming and splitting in ONNX, whose only way to take a string apart is `StringSplit`."""

from collections.abc import Sequence

import numpy as np

from lowcross.graph import Value, join
from lowcross.tables.cells import BLANK_PATTERN

WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # Unicode has none past U+3000.
MOST_DENSE_VALUES = 64  # A split pads every row to the longest, so a longer list is split by itself.
_WHOLE = r"-?\d+\.0+"
_START, _END = "\ufdd0", "\ufdd1"  # Unicode keeps these out of text, for a program's own use.


def trimmed(text: Value, characters: str = WHITE_SPACE, ids: bool = False) -> Value:
    """The strings without these characters, which include the space, at either end.

    With `ids`, 7.0 also becomes 7, since pandas writes an id so in a column that has blanks.
    """
    marks = _any_of(characters)

    def untidy(strings: Value) -> Value:
        return strings.matches(f"(?s){marks}.*|.*{marks}" + f"|{_WHOLE}" * ids)

    def tidy_further(strings: Value, rows: Value) -> list[Value]:
        chosen = strings.op("Compress", rows, axis=0)
        bare = chosen.matches(f"{marks}*")
        shorter = _trimmed_once(chosen.unless(bare, "?"), characters).unless(bare, "")
        if ids:
            digits = (shorter + ".").op("StringSplit", delimiter=".", maxsplit=1).columns(0)
            shorter = shorter.unless(shorter.matches(_WHOLE), digits)
        strings = strings.op("ScatterND", rows.places(), shorter)
        return [strings, untidy(strings)]

    flat = text.along("Reshape", [-1])
    tidy, _ = text.graph.repeat([flat, untidy(flat)], tidy_further, lambda _, rows: rows.any())
    return tidy.op("Reshape", text.op("Shape", dtype=np.int64))


def _trimmed_once(text: Value, characters: str) -> Value:
    """Strings without the spaces at their ends, and then without one more of the characters at each end."""
    text = text.op("StringSplit", maxsplit=0).columns(0)  # ONNX Runtime trims only the plain space here.
    text = text.graph.constant(_START, str) + text + _END
    # A character is at an end if it stands beside the mark. The first cut takes the mark away.
    for ending in (*characters, ""):
        text = text.op("StringSplit", delimiter=ending + _END, maxsplit=1).columns(0)
    rests = join(
        [text.op("StringSplit", delimiter=_START + first, maxsplit=1)[:, 1:] for first in (*characters, "")]
    )
    first_filled = (~rests.matches("")).cast(np.int32).op("ArgMax", dtype=np.int64, axis=1)
    return rests.op("GatherElements", first_filled, axis=1).columns(0)


def last_values(text: Value, separators: Sequence[str], count: int, wrappers: str) -> Value:
    """(rows) -> (rows, count): the values that `cells.tokens` keeps, last first, and then blanks.

    The first separator is the usual one. A value loses the `wrappers` around it, and then its white space.
    """
    usual, *others = separators
    around, space = _any_of(wrappers), _any_of(WHITE_SPACE)
    blank = f"{around}*{space}*(?:{BLANK_PATTERN}){space}*{around}*"

    def last(values: Value) -> Value:
        filled = (~values.matches(blank)).cast(np.int64)
        # A value's place counts from 1 and a blank's is 0, so the largest places are the last values.
        places = (filled.along("CumSum", -1) * filled).along("TopK", [count], output=1)
        return values.op("GatherElements", places, axis=-1)

    def split_alone(index: Value) -> Value:
        values = index.pick(lists).expand()
        for mark in separators:
            values = values.op("StringSplit", delimiter=mark).along("Reshape", [-1])
            values = values.op("Compress", ~values.matches(""), axis=0)
        return last(values.op("Concat", [""] * count, axis=0))

    text = text.unless(text.matches(BLANK_PATTERN), "")
    unusual = [f"(?:.*?{_literal(usual)}){{{MOST_DENSE_VALUES}}}.*", *(f".*{_literal(m)}.*" for m in others)]
    alone = text.matches("(?s)" + "|".join(unusual))
    lists = text.op("Compress", alone, axis=0)
    together = last((text.unless(alone, "") + usual * count).op("StringSplit", delimiter=usual))
    each = text.graph.concatenate(text.graph.constant([], str), lists.op("Size", dtype=np.int64), split_alone)
    each = each.along("Reshape", [-1, count])
    return trimmed(trimmed(together.op("ScatterND", alone.places(), each), wrappers), ids=True)


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _any_of(characters: str) -> str:
    return f"[{_literal(characters)}]"
