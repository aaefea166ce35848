"""Measures lists from the whole catalogue against what people took, beside simple rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lowcross.features.index import id_keys
from lowcross.jit.retrieval import USER_COUNT
from lowcross.model.report import Metrics
from lowcross.pipeline.retrieval import FEW_EVENTS
from lowcross.scoring.metrics import interval_around
from lowcross.scoring.recommend import Replayed, by_signal
from lowcross.scoring.verdict import verdict_on

TOP_K, MODEL = 10, "model"
_GAINS = 1 / np.log2(2 + np.arange(TOP_K))
_EXAMPLES = 3


class ListMeasurement:
    """The figures of each request, for the model and for rules that each rank by one signal."""

    def __init__(self, replayed: Iterable[Replayed], rules: Mapping[str, int], user: str) -> None:
        self._rules, self._user = rules, user
        # For each request: a ranking's NDCG, its recall, and the new items that it hit.
        self._figures: dict[str, list[list[float]]] = defaultdict(list)
        # For each request: the user, whether they are new, and how many new items they took.
        self._requests: list[tuple[int, bool, int]] = []
        self._listed: dict[str, set[int]] = defaultdict(set)
        self._offered: set[int] = set()
        self.examples: list[dict[str, Any]] = []
        for batch in replayed:
            self._add(batch)

    def _add(self, batch: Replayed) -> None:
        lists, users = batch.lists, id_keys(batch.lists.contexts[self._user])
        for number, (request, taken) in enumerate(zip(lists.candidates, batch.taken, strict=True)):
            if not len(taken):
                continue
            new_items = set(taken[batch.counts[number] < FEW_EVENTS].tolist())
            is_new, wanted = not request.signals[:1, USER_COUNT].any(), set(taken.tolist())
            self._requests.append((users[number], is_new, len(new_items)))
            self._offered |= wanted
            rankings = {MODEL: lists.items[lists.chosen[number]]} | {
                name: request.items[np.lexsort((request.items, -by_signal(request.signals, column)))[:TOP_K]]
                for name, column in self._rules.items()
            }
            for name, items in rankings.items():
                hits = [item in wanted for item in items.tolist()]
                ndcg = _GAINS[: len(hits)] @ hits / _GAINS[: len(taken)].sum()
                self._figures[name].append([ndcg, sum(hits) / len(taken), len(new_items & {*items.tolist()})])
                self._listed[name].update(items.tolist())
            if len(self.examples) < _EXAMPLES and number == len(users) // 2:
                ids = lists.ids.take(lists.chosen[number]).to_pylist()
                hit = [item for item, key in zip(ids, rankings[MODEL].tolist(), strict=True) if key in wanted]
                user = str(lists.contexts[self._user][number])
                self.examples.append({"user": user, "items": ids, "taken": hit, "took": len(taken)})

    def ndcg(self, name: str = MODEL) -> np.ndarray:
        """For each request in which something was taken."""
        return np.array(self._figures[name]).reshape(-1, 3)[:, 0]

    def _summary(self, name: str, catalogue: int) -> Metrics:
        ndcg, recall, new_hits = np.array(self._figures[name]).T
        _, is_new, new_items = np.array(self._requests).T
        new = is_new > 0
        return {
            "ndcg": float(ndcg.mean()),
            "recall": float(recall.mean()),
            "coverage": len(self._listed[name]) / max(catalogue, len(self._listed[name] | self._offered)),
            "new_users": {
                "requests": int(new.sum()),
                "ndcg": float(ndcg[new].mean()) if new.any() else None,
                "recall": float(recall[new].mean()) if new.any() else None,
            },
            "new_items": {
                "taken": int(new_items.sum()),
                "recall": float(new_hits.sum() / new_items.sum()) if new_items.any() else None,
            },
        }

    @cached_property
    def _users(self) -> np.ndarray:
        """Each request's user, numbered from 0."""
        return np.unique([user for user, *_ in self._requests], return_inverse=True)[1]

    def _interval(self, values: np.ndarray) -> list[float]:
        """Where the mean lies with 95% confidence. One user's requests are not independent."""
        influence = np.bincount(self._users, values - values.mean()) / len(values)
        return interval_around(float(values.mean()), influence, len(influence))

    def against(self, other: "ListMeasurement", name: str, catalogue: int) -> Metrics:
        """The figures of another ranking of the same requests, and how the model's compare."""
        figures, differences = other._summary(name, catalogue), self.ndcg() - other.ndcg(name)
        interval = self._interval(differences)
        return figures | {
            "ndcg_difference": float(differences.mean()),
            "ndcg_difference_interval": interval,
            "verdict": verdict_on("ndcg", interval, figures["ndcg"], self._users.max() + 1),
        }

    def result(self, catalogue: int, rules: Mapping[str, str] | None = None) -> Metrics | None:
        """The metrics for a catalogue of this size. `rules` names those to report, if not all."""
        if not self._requests:
            return None
        rules = {name: name for name in self._rules} if rules is None else rules
        return {
            "requests": len(self._requests),
            "top_k": TOP_K,
            **self._summary(MODEL, catalogue),
            "ndcg_interval": self._interval(self.ndcg()),
            "baselines": {shown: self.against(self, name, catalogue) for shown, name in rules.items()},
            "examples": self.examples,
        }
