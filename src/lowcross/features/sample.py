"""What is known about a column while its role is decided: its name, and a sample of its cells."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk

LIST_MARKS = "|;,^\uff0c\u3001 "  # with the two commas of Chinese
_PLAIN_ID_WORDS = frozenset("id ids uuid guid key idx code hash".split())
_ID_WORDS = _PLAIN_ID_WORDS | frozenset(
    "uid user item customer product sku asin ad advertiser creative publisher"
    " site app device movie shop seller brand category cat cate type zip zipcode postcode city country region"
    " ip os browser platform channel campaign segment author video article".split()
)
# Words that end in "id" and name no id.
_WORDS_IN_ID = r".*([plsr]aid|valid|bid|grid|hybrid|oid|[lq]uid|acid|solid|rapid|lipid|covid|humid|kid)"
_COUNT_WORDS = frozenset("n num number count cnt total sum avg mean per is has since".split())
_TIME_WORDS = frozenset("time timestamp ts date datetime dt ds day hour at epoch".split())
_LIST_WORDS = frozenset("history hist seq sequence list ids items tags keywords genres".split())


def name_words(name: str) -> list[str]:
    """Split a name, so that userID, user_id and "User Id" all give user and id."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def separator_among_ids(filled: pa.Array, given: str | None = None) -> str | None:
    """The mark that joins ids in some of these cells, where others hold such ids alone, if there is one."""
    written = cells.characters(filled) if filled.type == pa.string() else b""
    marks = [mark for mark in (given, *LIST_MARKS) if mark and mark.encode() in written]
    return next((mark for mark in marks if _joins_ids(filled, mark)), None)


def _joins_ids(filled: pa.Array, mark: str) -> bool:
    is_joined = pc.match_substring(filled, mark)
    if not 0 < (share := pc.mean(is_joined).as_py() or 0) < 0.95:
        return False
    alone = filled.filter(pc.invert(is_joined)).unique()
    later = pc.list_slice(pc.split_pattern(filled.filter(is_joined), mark), 1).flatten()
    later = pc.utf8_trim_whitespace(later)
    kinds = later.unique()
    if len(kinds) < 5 or (mark == " " and not pc.all(pc.ascii_is_decimal(kinds)).as_py()):
        return False
    known, known_kinds = (cells.mask(pc.is_in(ids, alone)) for ids in (later, kinds))
    # A few ids may never stand alone and yet be in most lists, so the kinds of id count as well as the cells.
    if max(known.mean(), known_kinds.mean()) <= 0.5:
        return False
    if cells.mask(pc.match_substring_regex(later.filter(~known), r"^0\d")).sum() > 0.02 * len(later):
        return False  # These are cents, or thousands.
    # Where most cells have the mark, they may be fractions, whose few endings are whole numbers too.
    are_tenths = (
        pc.all(pc.match_substring_regex(kinds, r"^\d$")).as_py() and len(later) == pc.sum(is_joined).as_py()
    )
    return bool(share < 0.5 or (known_kinds.sum() > len(alone) / 3 and not are_tenths))


@dataclass(frozen=True)
class ColumnSample:
    """One column of some training rows."""

    name: str
    chunk: Chunk
    settings: Settings

    @property
    def values(self) -> pa.Array:
        """The cells, as their file typed them."""
        return self.chunk[self.name]

    @property
    def holds_lists(self) -> bool:
        """Whether the cells are real lists of single values."""
        return cells.is_list(self.values) and not pa.types.is_nested(self.values.type.value_type)

    @cached_property
    def filled(self) -> pa.Array:
        """The single values that are not blank, as canonical text unless they are typed as times."""
        if self.holds_lists:
            return pa.array([], pa.string())
        return (self.values if times.is_temporal(self.values) else cells.canonical(self.values)).drop_null()

    @cached_property
    def distinct(self) -> pa.Array:
        """The distinct values of `filled`, in the order in which they first come."""
        return self.filled.unique()

    @cached_property
    def numbers(self) -> tuple[np.ndarray, pa.Array]:
        """The distinct values that are finite numbers, and those that are no numbers at all."""
        lists = self.named_like_list or self.separator_among_ids
        numbers, bad = cells.numbers(self.distinct, self.chunk.decimal_comma and not lists)
        return numbers[np.isfinite(numbers)], self.distinct.take(bad)

    @cached_property
    def separator_among_ids(self) -> str | None:
        """The separator, if some cells hold one id and others hold several of the same ids, as in "39,68"."""
        return separator_among_ids(self.filled, self.settings.separator)

    @property
    def whole(self) -> bool:
        """Whether none of the numbers has a fraction."""
        return not (self.numbers[0] % 1).any()

    @property
    def named_like_id(self) -> bool:
        """Whether the name follows a convention for ids, such as user_id, item, adid, C14 or cat_3."""
        if self.name.endswith((":token", ":float")):  # as RecBole marks ids and numbers
            return self.name.endswith(":token")
        if re.fullmatch(r"(?i)(c|sparse|cat|categorical)[_ ]?(feat|feature|col|var)?[_ ]?\d+", self.name):
            return True
        words = [word for word in name_words(re.sub(r"\d+$", "", self.name)) if not word.isdigit()] or [""]
        joined = words[-1].endswith("id") and (
            words[-1][:-2] in _ID_WORDS or not re.fullmatch(_WORDS_IN_ID, words[-1])
        )
        chinese = self.name.endswith(("编号", "编码", "ID", "类目"))
        named = words[-1] in _ID_WORDS or words[0] == "id" or joined or chinese
        return named and not _COUNT_WORDS.intersection(words)

    @property
    def named_like_entity(self) -> bool:
        """Whether the name is that of a user's or an item's id, or of one of their properties."""
        words = name_words(re.sub(r"(?i)id$", "", self.name))
        return bool((_ID_WORDS - _PLAIN_ID_WORDS).intersection(words))

    @property
    def named_like_time(self) -> bool:
        """Whether the name follows a convention for times, such as ts or created_at."""
        return bool(_TIME_WORDS.intersection(name_words(self.name))) or self.name.endswith(("时间", "日期"))

    @property
    def named_like_list(self) -> bool:
        """Whether the name follows a convention for lists, such as history or tags."""
        return bool(_LIST_WORDS.intersection(name_words(self.name)))
