"""A simulated week on the commands of docs/daily.md, beside a model that is never retrained.

Both servers meet the same visits, and get their own clicks and the new items. So both have live features.
Most visitors are rare, and what readers of each device like drifts through the week. The first model
learns from a day of random lists. The click rate is the mean of the shown items' true probabilities.
"""

import shutil
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
from harness import LOWCROSS, Client, arguments, heading, in_scratch, output, row, served

DAY, DAYS = 86400, 7
USERS, TOPICS, NEW_ITEMS, CANDIDATES, PLACES = 3000, 8, 60, 30, 5
DEVICES = ["phone", "tablet", "desktop", "television"]


class World:
    """Items appear each day, and are candidates for two."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.start, count = time.time() - (DAYS + 2) * DAY, NEW_ITEMS * (DAYS + 2)
        self.topic, self.words = random.integers(TOPICS, size=count), random.integers(100, 2000, count)
        self.appeal = 0.6 * random.normal(size=count) - 0.3 * np.log(self.words / 800)
        self.taste = 0.4 * random.normal(size=(USERS, TOPICS))
        self.first_liking, self.last_liking = 0.8 * random.normal(size=(2, len(DEVICES), TOPICS))

    def items(self, day):
        """Those that appear on a day. The first day, which is 0, also has those of day -1."""
        ids = np.arange(NEW_ITEMS * (day + 1), NEW_ITEMS * (day + 2))
        return pd.DataFrame(
            {"item_id": ids, "topic": [f"topic {n}" for n in self.topic[ids]], "words": self.words[ids]}
        )

    def visits(self, day, count):
        """Each one's context, its candidates, their chances of a click, and whether they would get one."""
        random = self.random
        for moment in np.sort(day + random.random(count)):
            user, device = int(USERS * random.random() ** 2), random.integers(len(DEVICES))
            items = NEW_ITEMS * day + random.choice(2 * NEW_ITEMS, CANDIDATES, replace=False)
            turn = np.pi / 2 * moment / (DAYS + 1)
            liking = np.cos(turn) * self.first_liking[device] + np.sin(turn) * self.last_liking[device]
            chances = 1 / (
                1 + np.exp(2 - self.appeal[items] - (liking + self.taste[user])[self.topic[items]])
            )
            stamp = f"{np.datetime64(int(self.start + moment * DAY), 's')}Z"
            context = {"time": stamp, "user_id": user, "device": DEVICES[device]}
            yield context, items.tolist(), chances, random.random(CANDIDATES) < chances


def first_model(world, folder, requests):
    rows = [
        context | {"item_id": items[index], "click": int(clicks[index])}
        for context, items, _, clicks in world.visits(0, requests)
        for index in range(PLACES)
    ]
    pd.DataFrame(rows).to_csv(folder / "log.csv", index=False)
    pd.concat([world.items(-1), world.items(0)]).to_csv(folder / "items.csv", index=False)
    live = "--label click --time time --user user_id --item item_id".split()
    output(
        *LOWCROSS,
        "train",
        folder / "log.csv",
        *live,
        "--join",
        folder / "items.csv",
        "--out",
        folder / "model",
    )


def visit(client, context, items, chances, clicks):
    """What a site does for one visitor. Returns the click rate to expect."""
    candidates = [{"item_id": item} for item in items]
    answer = client.call(
        "/rank", {"context": context, "candidates": candidates, "top_k": PLACES, "record": True}
    )
    shown = [item["index"] for item in answer["ranking"]]
    if rows := [
        {"request": answer["request"], "item_id": items[at], "click": 1} for at in shown if clicks[at]
    ]:
        client.call("/events", {"rows": rows})
    return chances[shown].mean()


def gate_and_swap(model, candidate, log, port):
    gate = [*LOWCROSS, "evaluate", candidate, log, "--baseline", model, "--require", "not-worse"]
    judged, before = (
        subprocess.run(gate, capture_output=True, text=True),
        Client(port).call("/health")["model"],
    )
    assert judged.returncode in (0, 1), judged.stderr
    if judged.returncode == 0:
        output(*LOWCROSS, "swap", candidate, model)
        while Client(port).call("/health")["model"] == before:
            time.sleep(0.2)
    return "refused" if judged.returncode else "swapped in"


def main(folder):
    options = arguments(__doc__, requests=400, seed=0)
    world, model, candidate = World(options.seed), folder / "model", folder / "candidate"
    first_model(world, folder, options.requests)
    never, log = shutil.copytree(model, folder / "never"), folder / "model.events.sqlite"
    heading("day", "last night's candidate", "click rate, retrained", "never retrained", "difference")
    with ExitStack() as servers:
        ports = [servers.enter_context(served(place))[1] for place in (model, never)]
        for day in range(1, DAYS + 1):
            for port in ports:
                Client(port).call("/items", {"rows": world.items(day).to_dict("records")})
            rates, verdict = [], ""
            for number, visitor in enumerate(world.visits(day, options.requests)):
                if day > 1 and number == options.requests // 4:
                    verdict = gate_and_swap(model, candidate, log, ports[0])
                rates.append([visit(Client(port), *visitor) for port in ports])
            gains = np.subtract(*np.transpose(rates))
            margin = 1.96 * gains.std() / len(gains) ** 0.5
            row(
                day,
                verdict,
                *(f"{rate:.4f}" for rate in np.mean(rates, axis=0)),
                f"{gains.mean():+.4f} ± {margin:.4f}",
            )
            if day < DAYS:
                output(*LOWCROSS, "train", log, "--init", model, "--out", candidate, "--overwrite")


if __name__ == "__main__":
    in_scratch(main)
