"""Works out the flags that would give a log live features."""

import re
import shlex
from collections.abc import Iterable

from lowcross.dataset.click_log import ClickLog
from lowcross.features.sample import name_words

_USERS = "user u customer member visitor viewer reader shopper client account device".split()
_ITEMS = (
    "item product article video movie film ad creative sku asin song track news doc document post listing"
    " content book game offer job hotel"
).split()


def live_flags(log: ClickLog, features: Iterable[str]) -> str | None:
    """The flags, if live features are off and the model reads a user and an item of a log with times."""
    settings = log.settings
    if (
        not log.clock
        or settings.user
        or settings.item
        or log.split.span[1] - log.split.span[0] < 10 * settings.delay
    ):
        return None
    kinds = {
        re.sub(r"(id|uuid|key)$", "", "".join(name_words(name))): name
        for name in features
        if name in log.sources[0].columns
    }
    user, item = (next((kinds[kind] for kind in usual if kind in kinds), None) for usual in (_USERS, _ITEMS))
    return shlex.join(["--time", log.clock.column, "--user", user, "--item", item]) if user and item else None
