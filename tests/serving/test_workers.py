"""Under load a server scores in several processes, and no answer tells which of them gave it."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
from fastapi.testclient import TestClient
from serving.clients import LATER, PROBE, Server, scores_after
from support import records

import lowcross
from lowcross.serving import answers, server, workers


class Loaded(Server):
    """A server that may start one worker, and does so as soon as a request waits."""

    def __init__(self, place, monkeypatch):
        monkeypatch.setattr(workers, "WAITING_REQUESTS", 1)
        monkeypatch.setattr("lowcross.serving.watch.POLL_SECONDS", 1000)
        super().__init__(place)
        self.scorers = workers.Scorers(self.watcher, 1)
        monkeypatch.setattr(server, "Scorers", lambda *_: self.scorers)
        self.client = TestClient(server.create_app(self.watcher, "token"), headers=self.client.headers)
        self.scored_here, score = 0, answers.score

        def counting(*arguments):
            self.scored_here += 1
            return score(*arguments)

        monkeypatch.setattr(answers, "score", counting)

    def shared(self, call):
        """The results of calls that are made together, until the worker has answered one."""
        results, before, deadline = [], self.scored_here, time.monotonic() + 120
        with ThreadPoolExecutor(4) as pool:
            while self.scored_here - before == len(results):
                assert time.monotonic() < deadline
                results += pool.map(lambda _: call(), range(4))
        return results

    def metric(self, name):
        return float(re.search(rf"(?m)^{re.escape(name)} (.*)", self.client.get("/metrics").text)[1])


@pytest.fixture
def loaded(place, monkeypatch):
    loaded = Loaded(place, monkeypatch)
    with loaded.client:
        yield loaded
    assert all(worker.process.returncode is not None for worker in loaded.scorers.workers)


def test_a_worker_knows_all_that_the_server_has_acknowledged(loaded, place, live_folder):
    def assert_all_give(expected):
        for scores in loaded.shared(loaded.scores):
            np.testing.assert_allclose(scores, expected, atol=1e-6)

    loaded.send(LATER[:100])
    assert_all_give(scores_after(live_folder, LATER[:100]))
    for start in (100, 200, 300):
        loaded.send(LATER[start : start + 100])
        assert_all_give(loaded.scores())
    before = loaded.scores()
    loaded.post("/items", rows=[{"item_id": int(PROBE["item_id"].iloc[0]), "topic": "new", "words": 5}])
    assert loaded.scores()[0] != before[0]
    assert_all_give(after := loaded.scores())

    lowcross.train(LATER[:400], init=place, epochs=1, split="9:1", refit=True).save(place, overwrite=True)
    loaded.watcher.check()
    assert loaded.scores() != after
    assert_all_give(loaded.scores())

    context, numbers = records(PROBE[["time", "user_id"]])[0], count()
    unknown = 'lowcross_unknown_keys_total{column="item_id"}'
    before = loaded.metric(unknown)
    rank = partial(loaded.post, "/rank", context=context, record=True)
    ranked = loaded.shared(lambda: rank(candidates=[{"item_id": f"new {next(numbers)}"}]))
    assert loaded.metric(unknown) == before + len(ranked) and loaded.metric("lowcross_processes") == 2
    assert all(loaded.feed.log.find(answer["request"]) for answer in ranked)

    # A bad request and a worker's end cost no answer.
    expected = loaded.scores()
    with ThreadPoolExecutor(4) as pool:
        for refusal in pool.map(lambda _: loaded.post("/predict", 422, rows=[{}]), range(12)):
            assert "'user_id'" in refusal["detail"]
        (worker,) = loaded.scorers.workers
        os.kill(worker.process.pid, 9)
        while worker in loaded.scorers.workers:
            assert list(pool.map(lambda _: loaded.scores(), range(4))) == [expected] * 4


def test_no_worker_starts_without_memory_to_spare(loaded, monkeypatch):
    asked = []
    monkeypatch.setattr(workers, "spare_memory", lambda: asked.append(1) or 1e6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: loaded.scores(), range(40)))
    assert asked and not loaded.scorers.workers


def test_a_worker_is_tried_again_if_a_request_changed_the_model_while_it_was_sent(loaded, monkeypatch):
    class Growing:
        def __reduce__(self):
            cache["more"] = 1
            return int, ()

    cache, copy = {"first": Growing(), "second": 1}, loaded.feed.copy
    copies = [(None, cache)]
    monkeypatch.setattr(loaded.feed, "copy", lambda: copies.pop() if copies else copy())
    loaded.shared(loaded.scores)
    assert "more" in cache and loaded.metric("lowcross_processes") == 2
