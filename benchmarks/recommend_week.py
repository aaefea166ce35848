"""A simulated week of a shop that lists 30 new items a day, served with and without exploration.

    python benchmarks/recommend_week.py [--requests 600] [--seeds 3]

A user takes an item that is shown with a chance that follows its hidden quality and their taste for its
category. New items are like the old ones, and no column tells their quality. The best tenth are `good`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import lowcross
from lowcross.serving.recommending import recommend
from lowcross.serving.watch import Watcher

USERS, OLD, NEW_A_DAY, DAYS, CATEGORIES, TOP_K = 600, 150, 30, 7, 6, 10
DAY, START = 86400, pd.Timestamp("2024-03-01", tz="UTC")


class Shop:
    def __init__(self, seed):
        self.random, count = np.random.default_rng(seed), OLD + NEW_A_DAY * DAYS
        self.quality, category = self.random.normal(size=count), self.random.integers(CATEGORIES, size=count)
        taste = self.random.normal(size=(USERS, CATEGORIES))
        self.chances = 1 / (1 + np.exp(3.5 - self.quality - 0.7 * taste[:, category]))
        self.items = pd.DataFrame({"item_id": np.arange(count), "category": [f"c{x}" for x in category]})

    def past(self, rows):
        """Two weeks in which users browsed the old items at random."""
        users, items = self.random.integers(USERS, size=rows), self.random.integers(OLD, size=rows)
        times = START - pd.to_timedelta(self.random.integers(14 * DAY, size=rows), "s")
        log = pd.DataFrame({"time": times, "user_id": users, "item_id": items})
        log = log[self.random.random(rows) < self.chances[users, items]]
        return log.drop_duplicates(["user_id", "item_id"])


def week(shop, folder, explore, requests):
    """Each day's expected click rate, and the share of the good new items that were listed on their merit."""
    watcher, rates, earned = Watcher(folder / "model", events=str(folder / f"{explore}.sqlite")), [], set()

    def body(**content):
        return json.dumps(content).encode()

    for day in range(DAYS):
        new = shop.items[OLD + day * NEW_A_DAY :][:NEW_A_DAY]
        watcher.feed.post_table_rows("item", body(rows=new.to_dict("records")))
        chances = []
        for second in np.linspace(day * DAY, (day + 1) * DAY, requests, endpoint=False):
            user = int(shop.random.integers(USERS))
            context = {"user_id": user, "time": str(START + pd.Timedelta(seconds=int(second)))}
            text, _, shown = recommend(
                watcher.current, body(context=context, top_k=TOP_K, record=True), explore
            )
            answer, request = json.loads(text), watcher.feed.record(watcher.current, shown)
            items = np.array([item["item_id"] for item in answer["items"]])
            earned |= {item["item_id"] for item in answer["items"] if "explored" not in item}
            chances.append(shop.chances[user, items])
            if taken := items[shop.random.random(len(items)) < chances[-1]].tolist():
                watcher.feed.post_events(body(rows=[{"request": request, "item_id": item} for item in taken]))
        rates.append(np.concatenate(chances).mean())
    good = [item for item in np.flatnonzero(shop.quality > np.quantile(shop.quality, 0.9)) if item >= OLD]
    return [rates[0], rates[-1], np.mean(rates), np.mean([item in earned for item in good])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=600, help="a day")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments, results = parser.parse_args(), {0.0: [], 0.05: []}
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            shop, names = Shop(seed), {"time": "time", "user": "user_id", "item": "item_id"}
            out = Path(folder, "model")
            lowcross.train(
                shop.past(80_000), join=shop.items[:OLD], out=out, threads=arguments.threads, **names
            )
            for explore, rows in results.items():
                rows.append(week(Shop(seed), Path(folder), explore, arguments.requests))
    print("| `--explore` | click rate, first day | last day | whole week | good new items listed on merit |")
    print("| --- " * 5 + "|")
    for explore, rows in results.items():
        print(f"| {explore:g} | {' | '.join(f'{figure:.1%}' for figure in np.mean(rows, axis=0))} |")


if __name__ == "__main__":
    main()
