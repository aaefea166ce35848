"""A made-up click log whose crosses are known, for the demo."""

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
