"""A column of free text, such as titles, which is read by its words."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.kinds.base import Column
from lowcross.features.kinds.lists import ListFeature, Tokens
from lowcross.features.sample import ColumnSample
from lowcross.schema.layout import Field
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.tables.layouts import lists_of

# A character of a script that leaves no spaces between its words, with its marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"
_LEAST_TEXTS, _LEAST_WORDS, _LEAST_CHARACTERS = 50, 2.5, 6  # distinct cells, and their mean lengths
_READ_CHARACTERS = 2000  # of a cell


@dataclass
class TextFeature(ListFeature):
    """The network gets the mean embedding of a cell's first words."""

    ROLE, HOLDS_LISTS = "text", False
    JSON_SCHEMA: ClassVar = {"type": ["string", "null"]}

    separator: str = " "

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        texts = sample.distinct[:2000]
        if len(texts) < _LEAST_TEXTS or texts.type != pa.string() or sample.named_like_list:
            return None

        def mean(pattern: str) -> float:
            return float(pc.mean(pc.count_substring_regex(texts, pattern)).as_py())

        spaces, lists = mean(r"[^\s,;|]\s+\S"), mean(r"\S[|^]\S|^\[.*\]$|\pL[,;]\pL")
        in_words = spaces + 1 >= _LEAST_WORDS and mean(r"\pL\pM*\pL") > 3 * mean(r"\d")
        in_characters = mean(_UNSPACED) >= _LEAST_CHARACTERS and mean("[\uff0c\u3001,;]") * 4 < mean(
            _UNSPACED
        )
        return cls(sample.name, "free text") if (in_words or in_characters) and lists < 0.5 else None

    @classmethod
    def force(cls, sample: ColumnSample, reason: str) -> Self:
        return cls(sample.name, reason, forced=True)

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        return [Field(self.name, self.name, "list", slots=1)]

    def remark(self) -> str:
        cut = f"{self.long_cells:,} long cells keep their first {self.slots} words (--max-length)"
        return cut if self.long_cells else ""

    def column(self, chunk: Chunk) -> pa.Array:
        return cells.text(chunk.single(self.name))

    def split(self, listed: pa.Array, most: int) -> Tokens:
        return cells.tokens(pc.list_slice(words(listed), 0, most), self.separator, most)

    def onnx_form(self) -> str:
        return "string, the words that `onnx_inputs` gives, joined by ' '"

    def examples(self, known: list[str], random: np.random.Generator) -> list[str]:
        plain = [word for word in known if word.isascii()] + ["unseenword"]
        return [" ".join(random.choice(plain, size)) for size in random.integers(self.slots + 1, size=50)]


def words(texts: pa.Array) -> pa.Array:
    """Each text's words in lower case. A script without spaces gives each character and each pair of them."""
    texts = pc.utf8_slice_codeunits(cells.canonical(texts), 0, _READ_CHARACTERS)
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return pc.ascii_split_whitespace(
            pc.ascii_trim_whitespace(pc.replace_substring_regex(pc.ascii_lower(texts), "[^a-z0-9]+", " "))
        )
    texts = pc.replace_substring_regex(
        pc.utf8_lower(pc.utf8_normalize(texts, "NFKD")), f"({_UNSPACED})", r" \1 "
    )
    lists = pc.ascii_split_whitespace(
        pc.ascii_trim_whitespace(pc.replace_substring_regex(texts, r"[^\pL\pN\pM]+", " "))
    )
    single, rows = lists.flatten(), np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0))
    unspaced = cells.mask(pc.match_substring_regex(single, f"^{_UNSPACED}$"))
    first = np.flatnonzero(unspaced[:-1] & unspaced[1:] & (rows[:-1] == rows[1:]))
    pairs = pc.binary_join_element_wise(single.take(first), single.take(first + 1), "")
    order = np.argsort(np.concatenate([np.arange(len(single)), first]), kind="stable")
    lengths = np.bincount(np.concatenate([rows, rows[first]]), minlength=len(lists))
    return lists_of(pa.concat_arrays([single, pairs]).take(order), pa.array(lengths))
