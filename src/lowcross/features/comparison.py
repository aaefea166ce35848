"""Sets each row's numbers beside those of the other rows of its request.

For each number, the network gets the row's rank in the request, from -1 to 1, and its distance from the
request's mean. It also gets the request's size. For a row that stands alone, all of these are 0.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowcross.jit.requests import compare_rows

ALONE = 0  # the request of a row that was not shown together with any other

# Tells, for the rows of some numbers, how good each is when it is scored alone.
Merit = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Comparison:
    """The network knows only requests like its log's. In a larger one, a row's rivals are the best few."""

    fields: list[str]  # the scaled numbers that vary within requests
    usual_size: int  # how many rivals a row has in a request that is too large
    largest_size: int  # of a request whose rows are all compared with each other

    @property
    def width(self) -> int:
        """How many inputs the network gets."""
        return 2 * len(self.fields) + 1

    def inputs(self, values: np.ndarray, requests: np.ndarray, merit: Merit | None) -> np.ndarray:
        """The network's inputs for whole requests, from the `values` of their fields.

        Training has no `merit` yet, and there the rivals in a large request are a random sample of it.
        """
        order = np.flatnonzero(requests != ALONE)
        order = order[np.argsort(requests[order], kind="stable")]
        keys = requests[order]
        bounds = np.append(np.flatnonzero(np.diff(keys, prepend=~keys[:1])), len(order))
        sizes = np.diff(bounds)
        too_large = sizes > self.largest_size
        if too_large.any():
            crowded = too_large.repeat(sizes)
            rows = order[crowded]
            merits = merit(rows) if merit else np.random.default_rng(0).random(len(rows))
            order[crowded] = rows[np.lexsort((-merits, requests[rows]))]
        rivals = np.where(too_large, self.usual_size, sizes)
        inputs = np.zeros((len(values), self.width), np.float32)
        compare_rows(np.ascontiguousarray(values), order, bounds, rivals, np.empty(len(self.fields)), inputs)
        return inputs
