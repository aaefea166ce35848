"""What a column's name says about whether it is known before a row is shown."""

import re
from enum import IntEnum

from lowcross.features.sample import name_words

# These patterns are for a name's words, joined by spaces.
_DONE = (
    r"click|clicked|like|liked|disliked?|hate|favou?rited|purchased?|buy|bought|ordered|convert|converted"
    r"|conversion|attributed|refund(ed)?|add(ed)? to cart|bounced?|skip(ped)?|watched|dwell"
)
_DONE_IF_FLAG = r"follow|share|comment|forward|collect|view|order|play|cart|install|finish|profile enter"
_SPENT = (
    r"(watch|play|view|stay|listen|dwell) ?(time|seconds|secs?|ms|minutes|duration|ratio|pct|percent(age)?)"
    r"|time (spent|on page)|scroll (depth|percent(age)?)|(long|valid) (view|play)"
)
_SURE = re.compile(
    rf"((is|was|did) )?({_DONE}|{_SPENT})( (flag|label|at|time|ts|timestamp|ms|s|secs?|seconds))*"
    rf"|(is|did) ({_DONE_IF_FLAG})|conversion value|(是否)?(点击|点赞|购买|转化)|(停留|观看|播放)时[长间]"
)
# These may as well describe the user or the item, as a hotel's rating or a loan's duration does.
_POSSIBLE = re.compile(
    rf"\b({_DONE}|{_SPENT}|clicks|likes|purchases|orders|conversions|rating|rated|stars|paid|revenue|gmv|cart"
    r"|checkout|install(ed|s)?|scroll|finish(ed)?|completed?|completion|label|target|outcome|reward|duration"
    r"|read ?time|ctr|cvr|position|pos|rank|slot)\b|点击|点赞|购买|转化|停留|观看|评分"
)
_PAST = re.compile(
    r"\b(before|prev|previous|prior|past|last|recent|hist|history|historical|lag|since|ago|ever|start|old"
    r"|pred|predicted|expected|score|\d+ ?[hdwm]|days?|weeks?|months?)\b|历史"
)
# A word that makes it a summary or a property, which may well be known.
_WEAKENING = re.compile(
    r"\b(avg|average|mean|median|max|min|total|sum|num|n|number|count|cnt|rate|ctr|cvr"
    r"|id|type|user|item|credit|age|position|pos|rank|slot)\b|率"
)
_CONDITION = re.compile(r"stock|availab|eligib|enabled|allowed|active|logged|consent|opt|block|\bcan\b")


class Suspicion(IntEnum):
    """How far a name suggests an outcome."""

    NONE = 0
    WEAK = 1  # as `total_clicks` or `position`, which are honest unless they were logged wrongly
    POSSIBLE = 2  # as `rating`
    SURE = 3  # as `is_like`


def suspicion(name: str) -> Suspicion:
    """How far this name suggests an outcome."""
    words = " ".join(name_words(name))
    if _SURE.fullmatch(" ".join(name_words(name.rpartition(".")[2]))) and not _PAST.search(words):
        return Suspicion.SURE
    if not _POSSIBLE.search(words) or _PAST.search(words):
        return Suspicion.NONE
    return Suspicion.WEAK if _WEAKENING.search(words) else Suspicion.POSSIBLE


def is_named_as_known(name: str) -> bool:
    """Whether it speaks of the past, of a forecast, or of a condition such as being in stock."""
    words = " ".join(name_words(name))
    return bool(_PAST.search(words) or _CONDITION.search(words))
