"""Kernels that keep a graph of who took what, and retrieve from it. Their plain twin is in the tests.

Events, users and items are numbered from 1, and 0 stands for none. Each event links to the next older one
of its user and of its item. Ties in time go by hash, so the links do not depend on the order of arrival.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from lowcross.jit.compiler import in_place, inner, serial
from lowcross.jit.live import NEVER

USER, ITEM, OLDER, NEWER, OLDER_OF_ITEM = range(5)  # of an event. OLDER and NEWER are its user's.
NEWEST, COUNT, OLDEST, SLOT = range(4)  # of a user or an item. SLOT is 0 except during a retrieval.
HALF_LIVES = 6

# The signals of a candidate. First come those of the pair: the user's own history, then the neighbours.
TIMES, FADED = 0, 1
BY_VISIT = FADED + HALF_LIVES
VISIT_DECAYS = (0.5, 0.85, 0.97)
AFTER_LAST = BY_VISIT + len(VISIT_DECAYS)
AFTER_RECENT, NEAR_RECENT, PEERS, PEERS_LATELY = range(AFTER_LAST + 1, AFTER_LAST + 5)
SUMS = PEERS_LATELY + 1
VISITS_AGO, PAIR_LAST, PAIR_FIRST, SHARES = range(SUMS, SUMS + 4)
SOURCES = (TIMES, FADED + 3, FADED + 5, BY_VISIT + 1, *range(AFTER_LAST, SUMS))
# Then the item's: its faded counts, and each as a share of the best item's.
POPULARITY = SHARES + len(SOURCES)
ITEM_COUNT, ITEM_LAST, ITEM_FIRST = range(POPULARITY + 2 * HALF_LIVES, POPULARITY + 2 * HALF_LIVES + 3)
# Then the user's.
USER_COUNT, VISITS, VARIETY, USER_LAST, USER_FIRST, USUAL_COUNT, USUAL_AGE, SIGNALS = range(
    ITEM_FIRST + 1, ITEM_FIRST + 9
)

# How far a retrieval looks, which bounds its time.
HISTORY_EVENTS = 2000  # of the user
SEEDS, SEED_EVENTS, STEPS = 24, 2000, 4  # the user's last items, those items' events, and the steps from each
MOST_PEERS, PEER_EVENTS = 60, 150
_MOST_TOUCHED = HISTORY_EVENTS + 2 * STEPS * SEED_EVENTS + MOST_PEERS * PEER_EVENTS


class Graph(NamedTuple):
    """The arrays of a catalogue."""

    links: ndarray  # (events, 5)
    times: ndarray
    users: ndarray  # (users, 4)
    user_keys: ndarray
    items: ndarray  # (items, 4)
    item_keys: ndarray
    levels: ndarray  # (items, half-lives): log2 of the faded count, as it would be at time 0
    leaders: ndarray  # (half-lives, few): the items with the highest levels, best first
    rates: ndarray  # the inverse half-lives


@in_place
def add_events(graph: Graph, used: int, times: ndarray, users: ndarray, items: ndarray) -> int:
    """Link more events into a graph that has room for them, unless it holds them. Returns its new size."""
    links = graph.links
    for index in range(len(times)):
        time, user, item = times[index], users[index], items[index]
        newer, older = 0, graph.users[user, NEWEST]
        while older and _is_after(
            graph.times[older], graph.item_keys[links[older, ITEM]], time, graph.item_keys[item]
        ):
            newer, older = older, links[older, OLDER]
        if older and graph.times[older] == time and links[older, ITEM] == item:
            continue
        used += 1
        graph.times[used], links[used, USER], links[used, ITEM] = time, user, item
        links[used, OLDER], links[used, NEWER], links[older, NEWER] = older, newer, used
        _link(links, OLDER, graph.users[user], used, newer)
        newer, older = 0, graph.items[item, NEWEST]
        while older and _is_after(
            graph.times[older], graph.user_keys[links[older, USER]], time, graph.user_keys[user]
        ):
            newer, older = older, links[older, OLDER_OF_ITEM]
        links[used, OLDER_OF_ITEM] = older
        _link(links, OLDER_OF_ITEM, graph.items[item], used, newer)
        for h in range(HALF_LIVES):
            old, new = graph.levels[item, h], time * graph.rates[h]
            graph.levels[item, h] = max(old, new) + np.log2(1 + np.exp2(-abs(old - new)))
            _promote(graph.leaders[h], graph.levels[:, h], graph.item_keys, item)
    return used


@inner
def _is_after(value: float, key: int, other_value: float, other_key: int) -> bool:
    return value > other_value or (value == other_value and key > other_key)


@inner
def _link(links: ndarray, column: int, owner: ndarray, event: int, newer: int) -> None:
    owner[COUNT] += 1
    if newer:
        links[newer, column] = event
    else:
        owner[NEWEST] = event
    if not links[event, column]:
        owner[OLDEST] = event


@inner
def _promote(leaders: ndarray, levels: ndarray, keys: ndarray, item: int) -> None:
    """A level only ever rises, so the leaders stay exact without a look at any other item."""
    if _is_after(levels[leaders[-1]], keys[leaders[-1]], levels[item], keys[item]):
        return
    at = 0
    while at < len(leaders) - 1 and leaders[at] != item:
        at += 1
    while at and _is_after(levels[item], keys[item], levels[leaders[at - 1]], keys[leaders[at - 1]]):
        leaders[at], at = leaders[at - 1], at - 1
    leaders[at] = item


@inner
def _slot(owners: ndarray, owner: int, touched: ndarray, sums: ndarray) -> np.int64:
    """The row of `sums` for an item or a user. `touched` lists those that have one, after their number."""
    if not owners[owner, SLOT]:
        touched[0] += 1
        owners[owner, SLOT], touched[touched[0]] = touched[0], owner
        for column in range(sums.shape[1]):
            sums[touched[0], column] = 0
    return np.int64(owners[owner, SLOT])


@inner
def _best(values: ndarray, count: int, is_open: ndarray, best: ndarray) -> int:
    """Fill `best` with the open rows, from 1 to `count`, of the highest positive values. Returns how many."""
    size, least = 0, 0.0
    for row in range(1, count + 1):
        if values[row] > least and is_open[row]:
            size = min(size + 1, len(best))
            at = size - 1
            while at and values[row] > values[best[at - 1]]:
                best[at], at = best[at - 1], at - 1
            best[at] = row
            least = values[best[-1]] if size == len(best) else 0.0
    return size


@inner
def _read_history(graph: Graph, user: int, now: float, touched: ndarray, sums: ndarray, out: ndarray) -> None:
    """Sum up what the user took, newest first. A visit is their events of one moment."""
    event, visits, moment = graph.users[user, NEWEST], 0, np.inf
    for read in range(graph.users[user, COUNT]):
        item, time = graph.links[event, ITEM], graph.times[event]
        row = sums[_slot(graph.items, item, touched, sums)]
        visits, moment = visits + (time != moment), time
        if not row[TIMES]:
            row[VISITS_AGO], row[PAIR_LAST] = visits, now - time
        row[TIMES], row[PAIR_FIRST] = row[TIMES] + 1, now - time
        for h in range(HALF_LIVES if read < HISTORY_EVENTS else 0):
            row[FADED + h] += np.exp2((time - now) * graph.rates[h])
        for k in range(len(VISIT_DECAYS) if read < HISTORY_EVENTS else 0):
            row[BY_VISIT + k] += VISIT_DECAYS[k] ** (visits - 1)
        if read < SEEDS:
            share = 1 / min(SEEDS, graph.users[user, COUNT])
            out[USUAL_COUNT] += share * (graph.levels[item, -1] - now * graph.rates[-1])
            out[USUAL_AGE] += share * np.log1p(time - graph.times[graph.items[item, OLDEST]])
        event = graph.links[event, OLDER]
    for slot in range(1, touched[0] + 1):
        for k in range(len(VISIT_DECAYS)):
            sums[slot, BY_VISIT + k] *= (1 - VISIT_DECAYS[k]) / (1 - VISIT_DECAYS[k] ** visits)
    out[USER_COUNT], out[VISITS] = graph.users[user, COUNT], visits
    out[VARIETY] = touched[0] / max(out[USER_COUNT], 1)
    out[USER_LAST] = now - graph.times[graph.users[user, NEWEST]] if visits else NEVER
    out[USER_FIRST] = now - moment if visits else NEVER


@inner
def _follow_seeds(
    graph: Graph, user: int, now: float, touched: ndarray, sums: ndarray, peers: ndarray, likeness: ndarray
) -> None:
    """From each of the user's last items to others who took it lately, and to what they took around it."""
    links, items, times, seeds = graph.links, graph.items, graph.times, min(touched[0], SEEDS)
    for slot in range(1, seeds + 1):
        seed, is_last = touched[slot], sums[slot, VISITS_AGO] == 1
        looks = min(SEED_EVENTS // max(seeds, 8), graph.items[seed, COUNT])
        weight, event = 0.85 ** (sums[slot, VISITS_AGO] - 1), graph.items[seed, NEWEST]
        for _ in range(looks):
            peer, time = links[event, USER], graph.times[event]
            if peer != user:
                share = weight * np.exp2((time - now) * graph.rates[-1]) / (looks + 5)
                likeness[_slot(graph.users, peer, peers, likeness), 0] += share / np.sqrt(
                    graph.users[peer, COUNT] + 5
                )
                for direction in (OLDER, NEWER):
                    near = links[event, direction]
                    for step in range(STEPS):
                        if not near:
                            break
                        item = links[near, ITEM]
                        row = items[item, SLOT] or _slot(items, item, touched, sums)
                        sums[row, NEAR_RECENT] += share
                        if times[near] > time:
                            sums[row, AFTER_RECENT] += share * weight / (1 + step)
                            sums[row, AFTER_LAST] += share * is_last / (1 + step) ** 2
                        near = links[near, direction]
            event = links[event, OLDER_OF_ITEM]


@inner
def _follow_peer(graph: Graph, peer: int, weight: float, now: float, touched: ndarray, sums: ndarray) -> None:
    event, moment, slowly, quickly = graph.users[peer, NEWEST], np.inf, 0.0, 0.0
    for _ in range(min(graph.users[peer, COUNT], PEER_EVENTS)):
        if graph.times[event] != moment:
            moment = graph.times[event]
            slowly = weight * np.exp2((moment - now) * graph.rates[-1])
            quickly = weight * np.exp2((moment - now) * graph.rates[-3])
        item = graph.links[event, ITEM]
        row = graph.items[item, SLOT] or _slot(graph.items, item, touched, sums)
        sums[row, PEERS] += slowly
        sums[row, PEERS_LATELY] += quickly
        event = graph.links[event, OLDER]


@inner
def _describe(graph: Graph, item: int, now: float, sums: ndarray, highest: ndarray, out: ndarray) -> None:
    for column in range(SHARES):
        out[column] = sums[column]
    if not sums[TIMES]:
        out[VISITS_AGO], out[PAIR_LAST], out[PAIR_FIRST] = NEVER, NEVER, NEVER
    for source in range(len(SOURCES)):
        out[SHARES + source] = sums[SOURCES[source]] / highest[source] if highest[source] else 0
    count = graph.items[item, COUNT]
    for h in range(HALF_LIVES if count else 0):
        level = graph.levels[item, h]
        out[POPULARITY + h] = np.exp2(level - now * graph.rates[h])
        out[POPULARITY + HALF_LIVES + h] = np.exp2(level - graph.levels[graph.leaders[h, 0], h])
    out[ITEM_COUNT] = count
    out[ITEM_LAST] = now - graph.times[graph.items[item, NEWEST]] if count else NEVER
    out[ITEM_FIRST] = now - graph.times[graph.items[item, OLDEST]] if count else NEVER


@serial
def retrieve(
    graph: Graph, user: int, now: float, given: ndarray, quota: int, repeats: bool, history: ndarray
) -> tuple[ndarray, ndarray]:
    """The `given` items and then the best `quota` of each source, with the signals of each.

    Without `repeats`, no source gives what the user took. `history` is filled with their latest items' keys.
    """
    room = 1 + _MOST_TOUCHED + graph.users[user, COUNT] + len(given) + graph.leaders.size
    touched, sums = np.zeros(room, np.int32), np.empty((room, SHARES), np.float32)
    peers, likeness = np.zeros(1 + SEED_EVENTS, np.int32), np.empty((1 + SEED_EVENTS, 1), np.float32)
    of_user, is_open, best = np.zeros(SIGNALS, np.float32), np.ones(room, np.bool_), np.zeros(room, np.int32)
    _read_history(graph, user, now, touched, sums, of_user)
    taken = touched[0]
    for slot in range(1, min(taken, len(history)) + 1):
        history[slot - 1] = graph.item_keys[touched[slot]]
    _follow_seeds(graph, user, now, touched, sums, peers, likeness)
    for rank in range(_best(likeness[:, 0], peers[0], is_open, best[:MOST_PEERS])):
        _follow_peer(graph, peers[best[rank]], likeness[best[rank], 0], now, touched, sums)

    highest, is_chosen = np.zeros(len(SOURCES), np.float32), np.zeros(room, np.bool_)
    for slot in range(1, taken + 1):
        is_open[slot] = repeats
    for source in range(len(SOURCES)):
        values = sums[:, SOURCES[source]]
        for rank in range(_best(values, touched[0], is_open, best[: max(quota, 1)])):
            highest[source] = max(highest[source], values[best[rank]])
            is_chosen[best[rank]] = quota > 0
    for h in range(HALF_LIVES):
        wanted = quota
        for item in graph.leaders[h]:
            if not item or not wanted:
                break
            slot = _slot(graph.items, item, touched, sums)
            if is_open[slot]:
                is_chosen[slot], wanted = True, wanted - 1

    chosen, count = np.empty(room, np.int32), len(given)
    for index in range(count):
        chosen[index], is_chosen[_slot(graph.items, given[index], touched, sums)] = given[index], False
    for slot in range(1, touched[0] + 1):
        if is_chosen[slot]:
            chosen[count], count = touched[slot], count + 1
    signals = np.empty((count, SIGNALS), np.float32)
    for index in range(count):
        for column in range(SIGNALS):
            signals[index, column] = of_user[column]
        _describe(graph, chosen[index], now, sums[graph.items[chosen[index], SLOT]], highest, signals[index])
    for slot in range(1, touched[0] + 1):
        graph.items[touched[slot], SLOT] = 0
    for slot in range(1, peers[0] + 1):
        graph.users[peers[slot], SLOT] = 0
    return chosen[:count], signals
