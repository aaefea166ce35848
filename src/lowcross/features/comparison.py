"""Sets each row's numbers beside those of the other rows of its request.

For each number, the network gets the row's rank in the request, from -1 to 1, and its distance from the
request's mean. It also gets the logarithm of the request's size, beside a middling one, and last a 1. For a
row that stands alone, all of these are 0.
"""

from dataclasses import dataclass

import numpy as np

from lowcross.jit.requests import compare_rows

ALONE = 0  # the request of a row that was not shown together with any other


@dataclass(frozen=True)
class Comparison:
    """The network knows only requests like its log's, so in a far larger one every row stands alone."""

    fields: list[str]  # the scaled numbers that vary within requests
    smallest_size: int  # of a request whose rows are compared: 1 if the log has many of one row, or else 2
    largest_size: int
    alone_shifts: list[float]  # what calibrates each label's logit for a row that stands alone

    @property
    def width(self) -> int:
        """How many inputs the network gets."""
        return 2 * len(self.fields) + 2

    def inputs(self, values: np.ndarray, requests: np.ndarray) -> np.ndarray:
        """The network's inputs for whole requests, from the `values` of their fields."""
        order = np.flatnonzero(requests != ALONE)
        order = order[np.argsort(requests[order], kind="stable")]
        keys = requests[order]
        bounds = np.append(np.flatnonzero(np.diff(keys, prepend=~keys[:1])), len(order))
        inputs, sums = np.zeros((len(values), self.width), np.float32), np.empty(len(self.fields))
        sizes = self.smallest_size, self.largest_size
        compare_rows(np.ascontiguousarray(values), order, bounds, *sizes, sums, inputs)
        return inputs
