"""Gives some places of a list to items of which little is known, so that good new ones are found."""

from typing import NamedTuple

import numpy as np

from lowcross.live.catalogue import Retrieved
from lowcross.scoring.recommend import Lists, Recommender
from lowcross.tables.chunk import Chunk

_POOL = 500  # of the newest listed items, and as many others


class Explored(NamedTuple):
    """One list. The arrays have an entry for each of its places."""

    lists: Lists
    places: np.ndarray  # among the candidates
    chances: np.ndarray  # that the item had of being shown
    is_explored: np.ndarray


def explored_list(
    recommender: Recommender, context: Chunk, share: float, random: np.random.Generator
) -> Explored:
    """The list for one row, in which each place is explored with a chance of `share`."""
    retriever, top_k = recommender.retriever, recommender.retriever.wishes.top_k
    ((user, time),) = recommender.requests(context)
    request, is_explored = retriever.candidates(user, time), random.random(top_k) < share
    drawn, odds = _draw(recommender, request, user, time, int(is_explored.sum()), random)
    if len(more := np.setdiff1d(drawn, request.items)):
        items = np.append(request.items, more)
        request = retriever.catalogue.retrieve(user, time, items, 0, bool(retriever.wishes.repeats))
    lists = recommender.rank(context, [request])
    best = lists.chosen[0]
    chances = np.full(len(lists.items), 1 - share)
    tried = (lists.items == drawn[:, None]).argmax(axis=1) if len(drawn) else best[:0]
    if len(tried := np.setdiff1d(tried, best)):
        # The explored items come first under any cap, and the best of the others fill the list.
        order = np.append(tried, lists.order[~np.isin(lists.order, tried)])
        kept = order[retriever.within_caps(lists.items[order], top_k, time)]
        tried, best = kept[np.isin(kept, tried)], kept[~np.isin(kept, tried)]
        slots = np.flatnonzero(is_explored)[: len(tried)] - np.arange(len(tried))
        best = np.insert(best, slots.clip(max=len(best)), tried)
        chances[tried] = [1 - (1 - share * odds[item]) ** top_k for item in lists.items[tried].tolist()]
    return Explored(lists, best, chances[best], np.isin(best, tried))


def _draw(
    recommender: Recommender,
    request: Retrieved,
    user: int,
    time: float,
    count: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, dict[int, float]]:
    """Some permitted items, each with its chance in one draw. That follows the variance of its click rate."""
    retriever, size = recommender.retriever, len(recommender.retriever.listed)
    if not count:
        return request.items[:0], {}
    rows = np.append(np.arange(size)[-_POOL:], random.choice(size, min(size, _POOL), replace=False))
    pool = retriever.permitted_among(
        np.union1d(retriever.listed_items(rows, time), request.items), user, time
    )
    if not len(pool):
        return pool, {}
    variances = (retriever.catalogue.counts(pool) + 1) / (recommender.live.state.item_counts(pool) + 1.0) ** 2
    shares = variances / variances.sum()
    places = random.choice(len(pool), min(count, len(pool)), replace=False, p=shares)
    return pool[places], dict(zip(pool[places].tolist(), shares[places].tolist(), strict=True))
