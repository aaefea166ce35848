"""A seeded walk through all that can happen to a server, against a replay of the set of events."""

import numpy as np
import pandas as pd
from serving.clients import LATER, PROBE, Server

import lowcross
from lowcross.api.folders import observe_in_place, swap
from lowcross.eventlog import store
from lowcross.serving import feed, follower

REQUESTS = [rows for _, rows in LATER.groupby("request_id", sort=False)]


class World:
    """Each step is a method. `known` holds every event that anything was told, with its highest label."""

    def __init__(self, place, events, monkeypatch):
        self.place, self.events, self.monkeypatch = place, events, monkeypatch
        self.random, self.start = np.random.default_rng(0), lowcross.load(place)._live
        self.server, self.known, self.batches, self.unanswered = Server(place, events), [], [], []
        self.reached = 0

    def some_rows(self):
        """New requests, with some of earlier hours that may or may not have come before."""
        self.reached += 8
        chosen = self.random.choice(self.reached, min(12, self.reached), replace=False)
        self.known.append(rows := pd.concat(REQUESTS[index] for index in chosen))
        return rows

    def send(self):
        self.batches.append((self.some_rows(), self.random.choice([None, f"batch {len(self.batches)}"])))
        self.server.send(self.batches[-1][0], id=self.batches[-1][1])

    def resend(self):
        rows, name = self.batches[self.random.integers(len(self.batches))]
        self.server.send(rows, id=name)
        self.server.send(rows.sample(frac=0.5, random_state=0))

    def show_and_then_label(self):
        rows = self.some_rows()
        self.server.send(rows.drop(columns="click"))
        self.server.tick()
        self.server.send(rows)

    def record(self):
        self.reached += 2
        for rows in REQUESTS[self.reached - 2 : self.reached]:
            rows = rows.assign(time=rows["time"] + pd.Timedelta(seconds=1), click=0)
            self.unanswered.append(self.server.record(rows))
            self.known.append(rows)

    def click_late(self):
        self.record()
        for request, rows in self.unanswered[::2]:
            self.server.click(request, rows[:2].assign(click=1))
            self.known.append(rows[:2].assign(click=1))

    def observe(self):
        observe_in_place(self.place, self.some_rows())

    def retrain(self):
        self.send()
        self.send()
        data = self.events if self.random.random() < 0.5 else pd.concat(self.known[-2:]).drop_duplicates()
        candidate = self.place.with_name("candidate")
        lowcross.train(data, init=self.place, out=candidate, overwrite=True, epochs=1, refit=False)
        swap(candidate, self.place)

    def go_back(self):
        swap(self.place.with_name("model.previous"), self.place)

    def trim(self):
        with self.monkeypatch.context() as patched:
            patched.setattr(store, "KEPT_SECONDS", -1)
            patched.setattr(follower, "SNAPSHOT_ROWS", 0)
            self.server.tick()
        assert not self.server.feed.log.read(0)
        self.unanswered = []

    def kill(self):
        self.server = Server(self.place, self.events)

    def stop(self):
        self.server.feed.save_if_due(stopping=True)
        self.kill()

    def observe_while_stopped(self):
        self.observe()
        self.kill()

    def go_back_while_stopped(self):
        self.go_back()
        self.kill()

    def oracle(self):
        """The served weights, and a replay of each event once on top of the first model's state."""
        rows = pd.concat(self.known).sort_values("click")
        rows = rows.drop_duplicates(["time", "request_id", "item_id"], keep="last")
        model = lowcross.Model(lowcross.load(self.place)._trained, self.start)
        return model.predict(pd.concat([rows, PROBE]), replay=True)[len(rows) :]


def test_the_scores_are_those_of_the_set_of_events_after_every_step(place, events, monkeypatch):
    monkeypatch.setattr(feed, "_RESTS", 0)
    world = World(place, events, monkeypatch)
    steps = "send resend show_and_then_label record click_late observe retrain go_back trim kill stop"
    steps = [*steps.split(), "observe_while_stopped", "go_back_while_stopped"]
    for number, step in enumerate(["send", "retrain", *world.random.permutation(2 * steps)]):
        getattr(world, step)()
        world.server.watcher.check()
        assert world.server.health()["status"] == "ok"
        np.testing.assert_allclose(
            world.server.scores(), world.oracle(), atol=1e-4, err_msg=f"{number} {step}"
        )
