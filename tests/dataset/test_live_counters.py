"""Which pairs get counters beside live features."""

import numpy as np
import pandas as pd
from support import LIVE, quick


def test_a_small_live_log_counts_a_cross_of_the_context_and_the_item_but_none_of_the_user():
    random, rows = np.random.default_rng(0), 3000
    user, item, device = (random.integers(count, size=rows) for count in (10, 200, 4))
    liking, taste = 1.5 * random.normal(size=(4, 8)), random.normal(size=(10, 8))
    log = pd.DataFrame(
        {
            "time": pd.to_datetime(1_700_000_000 + 31 * np.arange(rows), unit="s"),
            "user_id": user,
            "item_id": item,
            "device": np.array(list("abcd"))[device],
            "topic": np.array(list("stuvwxyz"))[item % 8],
            "click": random.logistic(size=rows) < liking[device, item % 8] + taste[user, item % 8],
        }
    )
    counted, uncounted = (quick(log, **LIVE, **more).report for more in ({}, {"pairs": 0}))
    assert counted["counters"]["pairs"] == 1
    assert counted["valid"]["auc"] > uncounted["valid"]["auc"] + 0.02
