"""Made-up logs for the demo: ads whose crosses are known, a news feed, and a shop's purchases."""

import numpy as np
import pyarrow as pa

PLANTED = (("city", "category"), ("device", "price"), ("age", "position"))
_CITIES = ["Beijing", "Berlin", "Cairo", "Lagos", "Lima", "Mumbai", "Paris", "Seoul", "Sydney", "Toronto"]
_CATEGORIES = ["books", "fashion", "food", "games", "garden", "music", "sport", "travel"]
_DEVICES = ["desktop", "phone", "tablet", "tv"]
_TAGS = np.array(["new", "sale", "video", "brand", "local", "eco"])


def click_log(rows: int, seed: int = 0) -> pa.Table:
    """Ad impressions with the label `click`. Besides single effects, only the `PLANTED` pairs matter."""
    random = np.random.default_rng(seed)
    city, category, device = (
        random.integers(len(names), size=rows) for names in (_CITIES, _CATEGORIES, _DEVICES)
    )
    user, ad = ((count * random.random(rows) ** 2).astype(int) for count in (3000, 300))
    age, position = random.integers(18, 70, rows), random.integers(1, 11, rows)
    log_price = random.normal(size=rows)
    tags = random.random((rows, len(_TAGS))) < 0.3
    taste = random.normal(size=(len(_CITIES), len(_CATEGORIES)))
    logits = (
        -1.6
        + 0.6 * random.normal(size=300)[ad]
        + 0.4 * random.normal(size=3000)[user]
        - 0.12 * (position - 5.5)
        + 0.4 * tags[:, 1]
        + 0.9 * taste[city, category]
        + np.array([0.7, -0.9, -0.3, 0.5])[device] * log_price
        + 0.6 * (age - 43.5) / 15 * (position - 5.5) / 2.9
    )
    return pa.table(
        {
            "shown_at": np.datetime64("2024-03-01T00:00:00")
            + np.sort(random.integers(14 * 86400, size=rows)),
            "user_id": user,
            "age": pa.array(age, mask=random.random(rows) < 0.03),
            "city": np.array(_CITIES)[city],
            "device": np.array(_DEVICES)[device],
            "ad_id": np.char.add("ad", ad.astype(str)),
            "category": np.array(_CATEGORIES)[category],
            "tags": ["|".join(_TAGS[chosen]) for chosen in tags],
            "price": np.round(20 * np.exp(log_price), 2),
            "position": position,
            "click": (random.logistic(size=rows) < logits).astype(np.int8),
        }
    )


def shop(purchases: int, seed: int = 0, end: float = 1_710_000_000) -> tuple[pa.Table, pa.Table]:
    """Eight weeks of purchases up to the time `end`, with their items. Nobody buys an item twice.

    Each user has a favourite category, and each item sells best in the weeks after its launch.
    """
    random, day = np.random.default_rng(seed), 86400
    user_count, item_count = max(purchases // 12, 20), max(purchases // 40, 60)
    category, appeal = random.integers(len(_CATEGORIES), size=item_count), random.normal(size=item_count)
    launch = np.sort(random.uniform(-28, 56, item_count))
    favourite = random.integers(len(_CATEGORIES), size=user_count)
    days, user = np.sort(random.uniform(0, 56, purchases)), random.integers(user_count, size=purchases)
    item, owned = np.empty(purchases, int), np.zeros((user_count, item_count), bool)
    for row, (now, buyer) in enumerate(zip(days, user, strict=True)):
        wish = appeal + 3 * (category == favourite[buyer]) - (now - launch) / 14
        wish += random.gumbel(size=item_count) - 1000 * (owned[buyer] | (launch > now))
        item[row] = wish.argmax()
        owned[buyer, item[row]] = True
    ids = np.char.add("item", np.arange(item_count).astype(str))
    times = pa.array((end - (56 - days) * day).astype(int), pa.timestamp("s", "UTC"))
    items = {
        "item_id": ids,
        "category": np.array(_CATEGORIES)[category],
        "tags": ["|".join(_TAGS[chosen]) for chosen in random.random((item_count, len(_TAGS))) < 0.3],
        "price": np.round(20 * np.exp(random.normal(size=item_count)), 2),
    }
    return pa.table({"time": times, "user_id": user, "item_id": ids[item]}), pa.table(items)


def news_feed(
    requests: int, seed: int = 0, end: float = 1_710_000_000
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """A week of events up to the time `end`, with their users and their items.

    A visit has four requests, and each shows five items. Every visit has moods of its own.
    An item is shown for about a day, and no column tells how good it is.
    A click may be followed by a `like` and by some `seconds` of reading, and lower places get fewer clicks.
    """
    random, week, slate = np.random.default_rng(seed), 7 * 86400, 5
    user_count, item_count = max(requests // 25, 20), 280
    topic, appeal = random.integers(len(_CATEGORIES), size=item_count), random.normal(size=item_count)
    age, words = random.integers(18, 70, user_count), random.integers(100, 2000, item_count)
    taste = 0.7 * random.normal(size=(user_count, len(_CATEGORIES)))
    taste += np.outer((age - 43.5) / 15, random.normal(size=len(_CATEGORIES)) / 2)

    visit, visits = np.arange(requests) // 4, requests // 4 + 1
    elapsed = random.integers(week - 900, size=visits)[visit] + random.integers(900, size=requests)
    visit, elapsed = visit[np.argsort(elapsed)].repeat(slate), np.sort(elapsed)
    mood = 0.6 * (random.normal(size=(visits, 1)) + random.normal(size=(visits, len(_CATEGORIES))))
    fresh = np.argsort(random.random((requests, 35)), axis=1)[:, :slate]  # among the newest items
    item = (fresh + elapsed[:, None] * (item_count - 35) // week).ravel()
    user = random.integers(user_count, size=visits)[visit]
    position = np.tile(np.arange(slate), requests)
    interest = appeal[item] + taste[user, topic[item]] + mood[visit, topic[item]]
    click = random.logistic(size=len(item)) < interest - 1 - 0.2 * position
    like = click & (random.logistic(size=len(item)) < interest - 2.5)
    seconds = click * np.ceil(words[item] / 20 * np.exp(0.3 * interest + 0.7 * random.normal(size=len(item))))
    events = {
        "time": pa.array((int(end) - week + elapsed).repeat(slate), pa.timestamp("s", "UTC")),
        "request_id": np.arange(requests).repeat(slate),
        "user_id": user,
        "item_id": item,
        "position": position + 1,
    }
    events |= {
        name: values.astype(int) for name, values in (("click", click), ("like", like), ("seconds", seconds))
    }
    users = {"user_id": np.arange(user_count), "age": age, "city": random.choice(_CITIES, user_count)}
    items = {"item_id": np.arange(item_count), "topic": np.array(_CATEGORIES)[topic], "words": words}
    return pa.table(events), pa.table(users), pa.table(items)
