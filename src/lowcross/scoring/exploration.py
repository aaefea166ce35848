"""Gives some places of a list to items of which little is known, so that good new ones are found.

A model of positives ranks by how often items were taken, which a new item cannot match while it is seldom
shown. So one that has proved better when shown also takes one of the last places, until it has caught up.
"""

from typing import NamedTuple

import numpy as np

from lowcross.pipeline.retrieval import FEW_EVENTS
from lowcross.scoring.recommend import Lists, Recommender
from lowcross.tables.chunk import Chunk

_POOL = 500  # of the newest listed items, and as many others
_KNOWN = 30  # An item is known once it was shown often enough for so many clicks.
_GREED = 4  # An item is drawn by this power of the upper bound of its click rate.
_PROMOTED_SHARE = 0.3  # of a list, at most


class Explored(NamedTuple):
    """One list. The arrays have an entry for each of its places."""

    lists: Lists
    places: np.ndarray  # among the candidates
    chances: np.ndarray  # that the item had of being shown
    is_explored: np.ndarray


class _Evidence(NamedTuple):
    """What came of showing some items. Their click rates have a Beta posterior around the usual one."""

    items: np.ndarray  # rising
    rates: np.ndarray
    errors: np.ndarray
    usual_rate: float
    counts: np.ndarray  # how often each was taken, whether shown or not
    is_known: np.ndarray

    @classmethod
    def of(cls, recommender: Recommender, items: np.ndarray) -> "_Evidence":
        state = recommender.live.state
        (shown, clicks), counts = state.item_outcomes(items), state.catalogue.counts(items)
        usual = float((clicks.sum() + 1) / (shown.sum() + 10))
        rates = (clicks + 1) / (shown + 1 / usual)
        errors = np.sqrt(rates * (1 - rates).clip(0) / (shown + 1 / usual + 1))
        is_known = (np.maximum(clicks, shown * usual) >= _KNOWN) | (counts - clicks >= FEW_EVENTS)
        return cls(items, rates, errors, usual, counts, is_known)

    def promising(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Some items of which little is known, and the chance of each in one draw."""
        weights = (self.rates + self.errors)[~self.is_known] ** _GREED
        shares, count = weights / weights.sum(), min(count, len(weights))
        places = random.choice(len(weights), count, replace=False, p=shares) if count else np.arange(0)
        return self.items[~self.is_known][places], shares[places]

    def proven(self, listed: np.ndarray) -> np.ndarray:
        """The items that do clearly better than usual, but were taken less than those listed. Best first."""
        lowest, usual_count = self.rates - self.errors, np.median(self.counts[np.isin(self.items, listed)])
        places = np.flatnonzero((lowest > self.usual_rate) & (self.counts < usual_count))
        return np.setdiff1d(self.items[places[np.argsort(-lowest[places])]], listed, assume_unique=True)


def explored_list(
    recommender: Recommender, context: Chunk, share: float, random: np.random.Generator
) -> Explored:
    """The list for one row, in which each place is explored with a chance of `share`."""
    retriever, top_k = recommender.retriever, recommender.retriever.wishes.top_k
    ((user, time),) = recommender.requests(context)
    lists = recommender.rank(context, [retriever.candidates(user, time)])
    best, is_explored = lists.chosen[0], random.random(top_k) < share
    if not share or not len(best):
        return Explored(lists, best, np.ones(len(best)), np.zeros(len(best), bool))

    size, listed = len(retriever.listed), lists.items[best]
    rows = np.append(np.arange(size - min(size, _POOL), size), random.choice(size, min(size, _POOL), False))
    pool = retriever.permitted_among(np.union1d(retriever.listed_items(rows, time), lists.items), user, time)
    evidence = _Evidence.of(recommender, pool)
    drawn, odds = evidence.promising(int(is_explored.sum()), random)
    proven = evidence.proven(listed)[: int(_PROMOTED_SHARE * top_k) * recommender.live.spec.positives]
    is_new = ~np.isin(drawn, [*listed, *proven])
    drawn, odds = drawn[is_new], odds[is_new]
    added = np.append(drawn, proven)
    if len(more := np.setdiff1d(added, lists.items)):
        items, repeats = np.append(lists.items, more), bool(retriever.wishes.repeats)
        lists = recommender.rank(context, [retriever.catalogue.retrieve(user, time, items, 0, repeats)])

    # The added items come first under any cap, and the best of the others fill the list.
    order = lists.order[np.argsort(~np.isin(lists.items[lists.order], added), kind="stable")]
    kept = lists.order[np.isin(lists.order, order[retriever.within_caps(lists.items[order], top_k, time)])]
    is_drawn, chances = np.isin(lists.items, drawn), np.full(len(lists.items), 1 - share)
    chances[(lists.items == drawn[:, None]).argmax(axis=1)] = 1 - (1 - share * odds) ** top_k
    tried, others = kept[is_drawn[kept]], kept[~is_drawn[kept]]
    slots = np.flatnonzero(is_explored)[: len(tried)] - np.arange(len(tried))
    best = np.insert(others, slots.clip(max=len(others)), tried)
    return Explored(lists, best, chances[best], is_drawn[best])
