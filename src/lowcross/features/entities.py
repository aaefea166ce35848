"""Knows a log's user and item by their columns' names."""

import re
from collections.abc import Iterable

from lowcross.features.sample import name_words

# The likeliest come first.
_USERS = "user u customer member visitor viewer reader shopper client account device".split()
_ITEMS = (
    "item product article video movie film ad creative sku asin song track news doc document post listing"
    " content book game offer job hotel"
).split()
_WITHOUT_ID = ("user", "customer", "item", "product", "article", "sku", "asin")
LABEL_LIKE = re.compile(r"(?i)click|label|target|like|conver|purchas|bought|^y$")


def user_and_item(names: Iterable[str]) -> tuple[str | None, str | None]:
    """The columns that are named like the id of a row's user and of its item."""
    spelled = {"".join(name_words(name)): name for name in names}

    def first(kinds: list[str]) -> str | None:
        usual = (kind + end for kind in kinds for end in ("id", "uuid", "") if end or kind in _WITHOUT_ID)
        return next((spelled[name] for name in usual if name in spelled), None)

    return first(_USERS), first(_ITEMS)
