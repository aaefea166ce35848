"""Works out the flags that would give a log's user and item live features."""

import shlex

from lowcross.dataset.click_log import ClickLog
from lowcross.features.entities import user_and_item


def live_flags(log: ClickLog) -> str | None:
    """The flags, if live features are off in a log that has times, a user and an item."""
    settings, (first, last) = log.settings, log.split.span
    if not log.clock or settings.user or settings.item or last - first < 10 * settings.delay:
        return None
    user, item = user_and_item(log.files.header.columns)
    return shlex.join(["--time", log.clock.column, "--user", user, "--item", item]) if user and item else None
