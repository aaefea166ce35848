"""The catalogue's signals against their definitions, written out plainly."""

from collections import defaultdict

import numpy as np
import pytest

from lowcross.jit import retrieval
from lowcross.live.catalogue import Catalogue, Positives
from lowcross.live.names import NO_KEYS
from lowcross.live.spec import LiveSpec

SPEC = LiveSpec(
    time="time",
    time_form="number",
    zone="UTC",
    user="user",
    item="item",
    keys=[["user"], ["item"]],
    delay=1,
    half_lives=[5, 160],
    usual_wait=100,
    span=200,
    base_rates=[0.5],
    history=4,
    memory=1e6,
    negative_rate=1,
    positives=True,
)
NAMES = [f"{','.join(key)}.{name}" for key, names in SPEC.signals.items() for name in names]
HALF_LIVES = [5, 10, 20, 40, 80, 160]


def some_events(count, users=20, items=40):
    """With many ties in time, and some copies."""
    random = np.random.default_rng(0)
    times = random.integers(200, size=count).astype(float)
    return Positives(
        times, random.integers(1, users, count), (1 + items * random.random(count) ** 2).astype(int)
    )


def holding(*parts, most_bytes=1e6):
    catalogue = Catalogue(SPEC, most_bytes, {})
    for events in parts:
        catalogue.add(events)
    return catalogue


def neighbours(events, user, now):
    """The sums over the paths from the user's items to others who took them, and on to what those took."""
    of_user = defaultdict(list)
    for time, who, item in sorted(events, key=lambda event: (event[0], event[2])):
        of_user[who].append((time, item))
    moments, sums, peers = (
        sorted({time for time, _ in of_user[user]})[::-1],
        defaultdict(float),
        defaultdict(float),
    )
    for seed, last in {item: time for time, item in of_user[user]}.items():
        weight, takers = 0.85 ** moments.index(last), [event for event in events if event[2] == seed]
        for time, peer, _ in (event for event in takers if event[1] != user):
            share = weight * 2 ** ((time - now) / 160) / (len(takers) + 5)
            peers[peer] += share / (len(of_user[peer]) + 5) ** 0.5
            at = of_user[peer].index((time, seed))
            for place, (when, item) in enumerate(of_user[peer]):
                if 0 < abs(place - at) <= retrieval.STEPS:
                    sums["near_recent", item] += share
                    sums["after_recent", item] += (when > time) * share * weight / abs(place - at)
                    sums["after_last", item] += (when > time) * share * (weight == 1) / (place - at) ** 2
    for peer, likeness in peers.items():
        for when, item in of_user[peer]:
            sums["peers", item] += likeness * 2 ** ((when - now) / 160)
            sums["peers_lately", item] += likeness * 2 ** ((when - now) / 40)
    return sums


def test_the_signals_are_as_defined():
    events, user, now, items = some_events(300), 3, 210.0, np.arange(1, 45)
    distinct = set(zip(*(array.tolist() for array in events), strict=True))
    request = holding(events).retrieve(user, now, items)
    signals, paths = dict(zip(NAMES, request.signals.T, strict=True)), neighbours(distinct, user, now)
    for name in ("near_recent", "after_recent", "after_last", "peers", "peers_lately"):
        expected = np.array([paths[name, item] for item in items])
        np.testing.assert_allclose(signals[f"user,item.{name}"], expected, rtol=1e-4)
        np.testing.assert_allclose(
            signals[f"user,item.share_of_{name}"], expected / expected.max(), rtol=1e-4
        )
    for first, whose in ((retrieval.FADED, {user}), (retrieval.POPULARITY, set(events.users))):
        ages = [[now - time for time, who, what in distinct if what == x and who in whose] for x in items]
        expected = [[sum(2 ** (-age / span) for age in some) for span in HALF_LIVES] for some in ages]
        np.testing.assert_allclose(request.signals[:, first : first + 6], expected, rtol=1e-4)
    taken = sorted(((time, item) for time, who, item in distinct if who == user), reverse=True)
    assert request.history.tolist() == list(dict.fromkeys(item for _, item in taken))[:4]
    assert signals["user.count"][0] == len(taken)
    assert signals["user.since_last"][0] == now - taken[0][0]


def test_neither_order_nor_copies_nor_saving_change_the_candidates():
    events = some_events(2000, items=600)
    shuffled = [events.select(rows) for rows in np.split(np.random.default_rng(1).permutation(2000), 50)]
    expected = holding(events).retrieve(3, 210, NO_KEYS, quota=10)
    for catalogue in (holding(*shuffled, *shuffled[:5]), Catalogue(SPEC, 1e6, holding(events).arrays())):
        request = catalogue.retrieve(3, 210, NO_KEYS, quota=10)
        assert request.items.tolist() == expected.items.tolist()
        np.testing.assert_allclose(request.signals, expected.signals, rtol=1e-5)


def test_a_new_user_gets_the_most_popular_at_each_half_life():
    events = some_events(3000, users=1000, items=900)
    events = events._replace(times=events.times + np.random.default_rng(2).random(3000))
    counts = [np.bincount(events.items, 2 ** (events.times / span)) for span in HALF_LIVES]
    expected = {item for faded in counts for item in np.argsort(-faded)[:5]}
    assert set(holding(events).retrieve(-1, 210, NO_KEYS, quota=5).items) == expected


def test_a_full_catalogue_keeps_its_newest_events_within_its_memory():
    events = some_events(20_000, users=300)._replace(times=np.arange(20_000.0))
    catalogue = holding(*map(events.select, np.split(np.arange(20_000), 40)), most_bytes=200_000)
    kept = np.sort(catalogue.events().times)
    assert len(kept) > 2000 and kept.tolist() == events.times[-len(kept) :].tolist()
    assert catalogue.nbytes < 200_000


def test_repeats_are_counted_only_across_moments_and_for_known_users():
    events = Positives(np.array([1.0, 1, 2, 2, 3, 4]), np.array([1, 1, 1, 2, 0, 0]), np.full(6, 7))
    assert events.repeated_share() == pytest.approx(1 / 3)
