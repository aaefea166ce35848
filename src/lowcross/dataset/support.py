"""Asks the validation rows which groups of optional inputs earn their place.

Training a network with and without each group would take many times as long as the run itself. A ridge
logistic regression on the scaled numbers answers in a moment.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from lowcross.features.outputs import sigmoid
from lowcross.threads import parallel_map

_RIDGE, _NEWTON_STEPS = 30.0, 4
_BLOCK_ROWS = 4096  # that a thread takes at a time

Rows = tuple[np.ndarray, np.ndarray]  # inputs and labels


def supported(train: Rows, valid: Rows, groups: Mapping[str, np.ndarray]) -> list[str]:
    """The groups without which the loss on new rows is higher. Each marks its columns among the inputs.

    They are left out in turn, so of two groups that tell the same, one stays. The most useful come first.
    """
    centre = train[0].mean(axis=0)
    inputs, held_out = (
        np.column_stack([rows - centre, np.ones(len(rows), np.float32)]) for rows, _ in (train, valid)
    )
    weights, ridge = np.zeros(inputs.shape[1]), np.append(np.full(len(centre), _RIDGE), 1e-3)
    weights[-1] = np.log((train[1].sum() + 1) / ((1 - train[1]).sum() + 1))
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(inputs), _BLOCK_ROWS)]

    def derivatives(weights: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        scores = sigmoid(inputs[rows] @ weights)
        weighted = inputs[rows] * np.sqrt(scores * (1 - scores), dtype=np.float32)[:, None]
        return (train[1][rows] - scores).astype(np.float32) @ inputs[rows], weighted.T @ weighted

    for _ in range(_NEWTON_STEPS):
        sums = parallel_map(partial(derivatives, weights.astype(np.float32)), blocks)
        hessian = np.sum([curvature for _, curvature in sums], axis=0, dtype=np.float64) + np.diag(ridge)
        step = np.linalg.solve(hessian, np.sum([pull for pull, _ in sums], axis=0) - ridge * weights)
        weights += step / max(np.abs(inputs @ step.astype(np.float32)).mean(), 1)  # A long step overshoots.

    def loss(used: np.ndarray) -> float:
        """With only these columns. Their weights make up for the others', as far as the Hessian tells."""
        refitted = np.linalg.solve(hessian[np.ix_(used, used)], hessian[used] @ weights)
        spread = np.zeros(len(used), np.float32)
        spread[used] = refitted
        logits = held_out @ spread
        measured = (np.logaddexp(0, logits, dtype=np.float64) - valid[1] * logits).mean()
        # Validation rows are few, so Akaike's estimate from the training rows has an equal say.
        return float(measured + (used.sum() - refitted @ hessian[used] @ weights / 2) / len(inputs))

    used, kept = np.ones(len(weights), bool), dict[str, float]()
    best = loss(used)
    for name, columns in groups.items():
        without = used & ~np.append(columns, False)
        if (lower := loss(without)) <= best:
            used, best = without, lower
        else:
            kept[name] = lower - best
    return sorted(kept, key=kept.__getitem__, reverse=True)
