"""A column of quantities."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError, listing
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.categorical import why_numbers_are_ids
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.progress import logger
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

MAX_WORDS = 20  # distinct words that a numeric column may hold in place of a blank
# A number with a currency, a percent sign, thousands marks or an accountant's minus.
_FORMATTED_NUMBER = r"^[(+\x{2212}-]?[$€£¥]? ?-?\d[\d,.' \x{a0}\x{202f}]* ?[%$€£¥)-]?$"


@dataclass
class NumericFeature(Feature):
    """A few words among the numbers, such as "unknown", are read as blanks."""

    ROLE, NUMERIC = "numeric", True
    JSON_SCHEMA: ClassVar = {"type": ["number", "null"]}

    words: list[str] = field(default_factory=list)  # the text that stands for a blank
    offset: float = 0.0  # This is taken off first, where float32 could not tell the numbers apart.
    duration_unit: str = "seconds"  # or "own", to read a duration as a count of its type's unit

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        if not len(sample.filled) or why_numbers_are_ids(sample) or sample.separator_among_ids:
            return None
        numbers, words = sample.numbers
        if len(words):
            if _words_stand_for_blanks(sample):
                return cls(sample.name, "numbers, and a few words")
            _refuse_formatted_numbers(sample)
            return None
        if not sample.whole or not len(numbers):
            return cls(sample.name, "fractional numbers")
        unique = len(sample.distinct) == len(sample.filled) >= 20
        if unique and ((np.diff(numbers) > 0).all() or np.ptp(numbers) < 1.5 * len(numbers)):
            return Column(sample.name, "a row number")
        return cls(sample.name, "integers")

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        if len(numbers := sample.numbers[0]) > 1:
            low, middle, high = np.quantile(numbers, [0.25, 0.5, 0.75], method="lower").tolist()
            if (high - low or np.ptp(numbers)) < 1000 * abs(middle) * np.finfo(np.float32).eps:
                self.offset = middle
        return [Field(self.name, self.name, "number")]

    def adapt(self, chunk: Chunk, settings: Settings) -> None:
        if not len(bad := chunk.parsed(self.name)[1]):
            return
        for index, word in zip(bad, cells.canonical(chunk[self.name].take(bad)).to_pylist(), strict=True):
            if word in self.words:
                continue
            if len(self.words) == MAX_WORDS or self.forced or any(map(str.isdigit, word)):
                remedy = "Mend it, leave the cell blank, or take the column as --categorical."
                raise chunk.error(self.name, index, f"is not a number. {remedy}")
            self.words.append(word)
            logger.warning(chunk.error(self.name, index, "is not a number, and is read as a blank.").message)

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> np.ndarray:
        if names := [feature.name for feature in features if feature.duration_unit == "own"]:
            counts = {
                name: chunk[name].cast(pa.int64()) for name in names if pa.types.is_duration(chunk[name].type)
            }
            chunk = replace(chunk, columns={**chunk.columns, **counts})
        numbers = chunk.stacked_numbers({feature.name: feature.words for feature in features})
        with np.errstate(over="ignore"):
            return (numbers - np.array([[feature.offset] for feature in features])).astype(np.float32)

    def value_name(self, item: Field, value: Any) -> str:
        return np.format_float_positional(self.onnx_type()(float(value) + self.offset), 8, trim="-")

    def export(self, cells: Value) -> list[Value]:
        return [(cells - self.offset).cast(np.float32).expand()]

    def onnx_type(self) -> type:
        return np.float64 if self.offset else np.float32

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        return np.asarray(self.read([self], chunk)[0].astype(self.onnx_type()) + self.offset)

    def onnx_form(self) -> str:
        return self.onnx_type().__name__

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        knots = self.fields[0].knots or [0.0]
        between = np.interp(random.random(50) * len(knots), range(len(knots)), knots)
        return [*(np.array([*known, *knots, *between]) + self.offset), np.nan, np.nan, np.inf, -1e30]


def _words_stand_for_blanks(sample: ColumnSample) -> bool:
    words = sample.numbers[1]
    if len(words) > min(MAX_WORDS, len(sample.distinct) // 20) or (sample.whole and sample.named_like_id):
        return False
    return not pc.any(pc.match_substring_regex(words, r"\d" if sample.whole else _FORMATTED_NUMBER)).as_py()


def _refuse_formatted_numbers(sample: ColumnSample) -> None:
    """Amounts such as $1,200 must not pass for ids, and their marks differ too much by country to guess."""
    distinct = sample.distinct[:20_000]
    if len(distinct) <= 50 or sample.named_like_list or sample.named_like_id:
        return
    grouped = pc.mean(pc.match_substring_regex(distinct, r"^\D*\d{1,3}(\D\d{3})*([.,]\d+)?\D*$")).as_py()
    amounts = grouped > 0.99 or pc.max(pc.count_substring_regex(distinct, r"\d+")).as_py() <= 2
    if amounts and pc.all(pc.match_substring_regex(distinct, _FORMATTED_NUMBER)).as_py():
        raise InputError(
            f"column {sample.name!r} has numbers written like {listing(sample.numbers[1][:1].to_pylist())}."
            " Save them plainly, as 1234.5, without units or thousands marks; if they are not quantities,"
            f" pass --categorical or --multi with {sample.name!r}."
        )
