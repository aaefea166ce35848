"""Sums over the training rows' labels, which give each label's base rate and its share of the loss."""

import numpy as np

from lowcross.errors import InputError
from lowcross.features.label import Labels


class LabelTotals:
    """Takes the training rows, a chunk at a time."""

    def __init__(self, labels: Labels, negative_rate: float) -> None:
        self.labels, self.negative_rate = labels, negative_rate
        self._sums = np.zeros((2, len(labels)))  # of the weights of non-clicks and of clicks
        self._products = np.zeros((2, 2, len(labels)))
        self._classes = np.zeros((2, 2))  # the weight of each class of the first label, and its weighted rows

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Take more rows."""
        shares, masses = self.labels.targets(values, self.negative_rate)
        sides = np.stack([masses * (1 - shares), masses * shares]).astype(np.float64)
        self._sums += weights @ sides
        self._products += weights @ (sides[:, None] * sides)
        self._classes += [np.bincount(values[:, 0] > 0, amounts, 2) for amounts in (weights, weights > 0)]

    def require_both_classes(self) -> None:
        """Refuse a label from which a new model could learn nothing."""
        for label, (others, clicks) in zip(self.labels.items, self._sums.T, strict=True):
            if not (others and clicks):
                raise InputError(
                    f"the training rows have no {'clicks' if others else 'non-clicks'} with any weight"
                    f" in {label.column!r}{f', where {label.given!r} happened' * bool(label.given)}."
                    " Give more rows, or check --split and --weight."
                )

    def base_rates(self) -> list[float]:
        """Each label's share of clicks. A class that is absent counts as one row."""
        sums = np.where(self._sums > 0, self._sums, self.usual_weight())
        return list((sums[1] / sums.sum(axis=0)).tolist())

    def balance(self) -> list[float]:
        """Factors under which every label's gradient starts as large as the first one's."""
        rates = np.array(self.base_rates())
        signs = np.stack([rates, rates - 1])
        sizes = np.sqrt(
            np.einsum("al,abl,bl->l", signs, self._products, signs).clip(min=self.usual_weight() / 4)
        )
        return list((sizes[0] / sizes).clip(0.01, 100).tolist())

    def usual_weight(self) -> float:
        """The mean weight of a row in the lighter class."""
        weights, rows = self._classes[:, self._classes[1] > 0]
        return float((weights / rows).min())
