"""What each column is taken for, and why. Values and general naming conventions decide."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.data import cells, times
from lowcross.data.source import Chunk, Source
from lowcross.errors import InputError, listing
from lowcross.settings import Settings

FEATURES = ("categorical", "numeric", "multi", "time")
MAX_WORDS = 20  # distinct words that a numeric column may hold in place of a blank
_SEPARATORS = "|;,^\uff0c\u3001 "  # with the two commas of Chinese
_ID_WORDS = frozenset(
    "id ids uid uuid guid key idx code user item customer product sku asin ad advertiser creative publisher"
    " site app device movie shop seller brand category cat cate type zip zipcode postcode city country region"
    " ip hash".split()
)
_COUNT_WORDS = frozenset("n num number count cnt total sum avg mean per is has since".split())
_TIME_WORDS = frozenset("time timestamp ts date datetime dt ds day hour at epoch".split())
_LIST_WORDS = frozenset("history hist seq sequence list ids items tags keywords genres".split())
_FRACTIONS = r"^\[ *-?\d+\.\d*[1-9]"
_VECTORS = "vectors of numbers; to use them, give each element a column"
_DRESSED_NUMBER = r"^[(+\x{2212}-]?[$€£¥]? ?-?\d[\d,.' \x{a0}\x{202f}]* ?[%$€£¥)-]?$"


@dataclass
class Column:
    """A column of the raw table."""

    name: str
    role: str  # label, weight, dropped, or one of FEATURES
    reason: str
    form: str = ""  # a list's separator, or one of `times.FORMS`
    words: list[str] = field(default_factory=list)  # text that stands for a blank among numbers
    forced: bool = False  # the user chose the role


def chosen_roles(source: Source, settings: Settings) -> dict[str, str]:
    """The roles that the settings give. A name beats a glob."""
    by_glob: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for option in ("categorical", "numeric", "multi", "drop"):
        for pattern in getattr(settings, option):
            roles = by_name if source.has(pattern) else by_glob
            for name in source.matching(pattern, f" for --{option}"):
                if roles.setdefault(name, option) != option:
                    raise InputError(f"column {name!r} is in both --{roles[name]} and --{option}. Keep one.")
    for name, option in ((settings.label or "", "label"), (settings.weight or "", "weight")):
        if name in by_name and (by_name[name] != "drop" or option == "label"):
            raise InputError(f"column {name!r} is in both --{option} and --{by_name[name]}. Keep one.")
    return by_glob | by_name


def _words(name: str) -> list[str]:
    """userID, user_id and "User Id" are all user, id."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def named_like_id(name: str) -> bool:
    """Whether a name follows a convention for ids: user_id, item, adid, C14, cat_3."""
    words = [word for word in _words(re.sub(r"\d+$", "", name)) if not word.isdigit()] or [""]
    joined = words[-1].endswith("id") and words[-1][:-2] in _ID_WORDS
    numbered = bool(re.fullmatch(r"(?i)(c|sparse)_?\d+", name))
    named = (
        words[-1] in _ID_WORDS or joined or words[0] == "id" or name.endswith(("编号", "编码", "ID", "类目"))
    )
    return numbered or (named and not _COUNT_WORDS.intersection(words))


def time_form(name: str, values: pa.Array, settings: Settings) -> str | None:
    """How a column's cells, none of them blank, are to be read as times; None if they are not times."""
    forms = times.written_forms(values)
    if len(forms) > 1:
        if settings.date_order is None:
            raise InputError(
                f"column {name!r} has dates such as {values[0].as_py()!r}, in which day and month could be"
                " either way round. Pass --date-order dmy or --date-order mdy."
            )
        return settings.date_order
    if forms:
        return forms[0]
    if name == settings.time or _TIME_WORDS.intersection(_words(name)) or name.endswith(("时间", "日期")):
        numbers, bad = cells.numbers(values)
        return None if len(bad) else times.numeric_form(numbers)
    return None


def infer_role(name: str, sample: Chunk, chosen: str | None, settings: Settings) -> Column:
    """Decide from a sample of training rows. Whether a column is constant or unique is settled on all."""
    values = sample[name]
    if cells.is_list(values) and not pa.types.is_nested(values.type.value_type):
        if chosen not in (None, "multi"):
            raise InputError(
                f"column {name!r} holds lists, so --{chosen} cannot apply. Use --multi or --drop."
            )
        if (
            not chosen
            and pa.types.is_floating(values.type.value_type)
            and np.any(cells.numbers(values.flatten())[0] % 1 > 0)
        ):
            return Column(name, "dropped", _VECTORS)
        return Column(name, "multi", "lists", settings.separator or "|", forced=bool(chosen))
    try:
        filled = values.drop_null() if times.is_temporal(values) else cells.canonical(values).drop_null()
    except pa.ArrowException:
        return Column(name, "dropped", f"cells of type {values.type} cannot be read")
    if chosen:
        form = (settings.separator or _likeliest_separator(filled)) if chosen == "multi" else ""
        return Column(name, chosen, f"--{chosen}", form, forced=True)
    if re.fullmatch(r"Unnamed: 0|__index_level_\d+__", name):
        return Column(name, "dropped", "a saved index")
    if not len(filled):
        return Column(name, "categorical", "nearly always blank")
    if layout := time_form(name, filled, settings):
        return Column(name, "time", "dates or timestamps", layout)
    if pa.types.is_dictionary(values.type) and not len(cells.numbers(filled)[1]):
        return Column(name, "categorical", "a categorical type")
    listed = _LIST_WORDS.intersection(_words(name))
    return _as_number(name, filled, sample.decimal_comma and not listed) or _as_text(name, filled, settings)


def _as_number(name: str, filled: pa.Array, decimal_comma: bool) -> Column | None:
    distinct = filled.unique()
    numbers, bad = cells.numbers(distinct, decimal_comma)
    numbers = numbers[np.isfinite(numbers)]
    whole = bool((numbers == np.floor(numbers)).all())
    if len(bad):
        strays = distinct.take(bad)
        if len(bad) > min(MAX_WORDS, len(distinct) // 20) or (whole and named_like_id(name)):
            return None
        dressed = pc.any(pc.match_substring_regex(strays, r"\d" if whole else _DRESSED_NUMBER)).as_py()
        return None if dressed else Column(name, "numeric", "numbers, and a few words")
    if not whole or not len(numbers):
        return Column(name, "numeric", "fractional numbers")
    if pc.any(pc.match_substring_regex(distinct, r"^0\d+$")).as_py():
        return Column(name, "categorical", "integers with leading zeros")
    if named_like_id(name):
        return Column(name, "categorical", "integers, named like an id")
    unique = len(distinct) == len(filled) >= 20
    if unique and ((np.diff(numbers) > 0).all() or np.ptp(numbers) < 1.5 * len(numbers)):
        return Column(name, "dropped", "a row number")
    if np.abs(numbers).max() >= 2**53 or (np.quantile(np.abs(numbers), 0.1) > 2**24 and _repeats(filled)):
        return Column(name, "categorical", "long integers")
    return Column(name, "numeric", "integers")


def _repeats(filled: pa.Array) -> bool:
    """Whether long integers recur as ids do, without being the round sums that prices are."""
    round_share = pc.mean(pc.ends_with(filled.unique(), "000")).as_py()
    return bool(len(filled.unique()) < 0.8 * len(filled) and round_share < 0.5)


def _likeliest_separator(filled: pa.Array) -> str:
    if pc.any(pc.starts_with(filled, "[")).as_py():
        return "|"
    found = {mark: pc.sum(pc.match_substring(filled, mark)).as_py() or 0 for mark in _SEPARATORS}
    return next((mark for mark in _SEPARATORS if found[mark] > 0.2 * max(found.values())), "|")


def _as_text(name: str, filled: pa.Array, settings: Settings) -> Column:
    distinct = filled.unique()[:20_000]
    listed = bool(_LIST_WORDS.intersection(_words(name)))
    dressed = pc.match_substring_regex(distinct, _DRESSED_NUMBER)
    lengths = pc.count_substring_regex(distinct, r"\d+").to_numpy()
    grouped = pc.mean(pc.match_substring_regex(distinct, r"^\D*\d{1,3}(\D\d{3})*([.,]\d+)?\D*$")).as_py()
    amounts = grouped > 0.99 or lengths.max() <= 2
    if len(distinct) > 50 and pc.all(dressed).as_py() and amounts and not listed and not named_like_id(name):
        example = listing(distinct.take(cells.numbers(distinct)[1][:1]).to_pylist())
        raise InputError(
            f"column {name!r} has numbers written like {example}. Save them plainly, as 1234.5, without units"
            f" or thousands marks; if they are not quantities, pass --categorical or --multi with {name!r}."
        )
    if pc.all(pc.and_(pc.starts_with(distinct, "["), pc.ends_with(distinct, "]"))).as_py():
        if pc.mean(pc.match_substring_regex(distinct, _FRACTIONS)).as_py() > 0.9:
            return Column(name, "dropped", _VECTORS)
        return Column(name, "multi", "printed lists", "|")
    separator = settings.separator or _likeliest_separator(distinct)
    values, rows, _ = cells.tokens(distinct, separator, settings.max_length)
    lengths = np.bincount(rows, minlength=1)
    kinds = len(values.unique())
    if lengths.max() > 1 and (separator == settings.separator or listed):
        is_list = True
    elif separator == "|":
        is_list = (lengths > 1).mean() > 0.05 and kinds < 0.9 * len(values)
    else:  # names and phrases hold these marks too, but they do not recombine a few words in many ways
        is_list = len(distinct) >= 20 and lengths.std() > 0.5 and len(values) > 4 * kinds
    if is_list:
        return Column(name, "multi", f"values joined by {separator!r}", separator)
    return Column(name, "categorical", "text")
