import numpy as np
import pandas as pd
import pytest
from support import LIVE, clicks, news, quick

import lowcross

EVENTS = news(500)[0]
WITH_ID = EVENTS.assign(event_id=[f"e{number}" for number in range(len(EVENTS))])


def resent(log, minutes=5):
    copies = log.sample(frac=0.3, random_state=0)
    copies["time"] += pd.Timedelta(minutes=minutes)
    return pd.concat([log, copies]).sort_values("time", kind="stable")


def rows_of(log):
    return lowcross.plan(log, label="click", valid=log[:100], counters=False)["training_rows"]


COPIES = {
    "an event's id": resent(WITH_ID),
    "an id of any name": resent(WITH_ID).rename(columns={"event_id": "nonce"}).drop(columns="request_id"),
    "a request's id": resent(EVENTS),
    "no id, at the same time": resent(EVENTS.drop(columns="request_id"), minutes=0),
    "with a count of attempts": resent(EVENTS).assign(attempt=lambda log: log.index.duplicated() + 1),
}


@pytest.mark.parametrize("kind", COPIES)
def test_an_event_that_was_sent_again_trains_once(kind):
    assert rows_of(COPIES[kind]) == len(EVENTS)


HONEST = {
    "a session shows an item again": pd.concat(
        [EVENTS, EVENTS.assign(click=EVENTS["click"][::-1].to_numpy())]
    ).rename(columns={"request_id": "session_id"}),
    "the event is a concert": EVENTS.drop(columns="request_id").rename(columns={"item_id": "event_id"}),
    "ids start again in each file": EVENTS.assign(event_id=np.arange(len(EVENTS)) % 1250),
    "few columns": clicks(2000)[["user_id", "colour", "click"]],
    "the lines of an order share its label": clicks(2000).assign(
        order_id=np.arange(2000) // 2, user_id=np.arange(2000) // 20, click=np.arange(2000) // 2 % 3 == 0
    ),
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_repeats_all_count(kind):
    assert rows_of(HONEST[kind]) == len(HONEST[kind])


def test_copies_change_neither_the_model_nor_its_measures_nor_a_replay(tmp_path):
    old, new = WITH_ID[:2000], WITH_ID[2000:]
    clean = quick(old, **LIVE)
    quick(resent(old), **LIVE).save(tmp_path / "model")
    model = lowcross.load(tmp_path / "model")
    assert model.report["test"] == clean.report["test"]
    new = new[new["time"] > old["time"].max() + pd.Timedelta(minutes=5)]
    noisy = resent(new)
    measured, expected = model.evaluate(noisy), clean.evaluate(new)
    assert (measured["rows"], measured["auc"]) == (len(new), pytest.approx(expected["auc"]))
    scores = pd.Series(clean.predict(new, replay=True), new.index)
    originals = ~noisy.index.duplicated()
    replayed = model.predict(noisy, replay=True)
    np.testing.assert_allclose(replayed[originals], scores[noisy.index[originals]], atol=1e-6)


def test_a_click_that_comes_later_completes_its_event():
    model = quick(WITH_ID[:2000])
    new = WITH_ID[2000:]
    measured = model.evaluate(pd.concat([new.assign(click=0), new[new["click"] == 1]]))
    assert (measured["rows"], measured["click_rate"]) == (len(new), pytest.approx(new["click"].mean()))
