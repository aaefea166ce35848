"""The products that skip zeros, against float64."""

import numba
import numpy as np
import pytest

from lowcross.jit.product import LANES
from lowcross.jit.sparse import DEPTH, sparse_outer, sparse_product


def panels(matrix):
    return np.vstack(np.hsplit(matrix, matrix.shape[1] // LANES)).ravel().astype(np.float32)


@numba.njit
def both(x, weight, out, add, grad, sums):
    spare = np.empty(2 * DEPTH, np.float32)
    sparse_product(x, weight, 0, x.shape[1], out, out.shape[1], add, spare)
    sparse_outer(x, x.shape[1], grad, grad.shape[1], sums, 0, spare)


@pytest.mark.parametrize("density", [0, 0.05, 0.4, 1])
def test_products_of_whole_numbers_are_exact(density):
    random = np.random.default_rng(0)
    for outputs in range(LANES, 10 * LANES, LANES):
        inputs, add = LANES * random.integers(1, 10), random.integers(2)
        shapes = (DEPTH, inputs), (inputs, outputs), (DEPTH, outputs)
        x, weight, grad = (random.integers(-99, 99, shape).astype(np.float64) for shape in shapes)
        x *= random.random(x.shape) < density
        out, sums = grad.astype(np.float32), panels(weight)
        both(x.astype(np.float32), panels(weight), out, add, grad.astype(np.float32), sums)
        np.testing.assert_array_equal(out, x @ weight + add * grad)
        np.testing.assert_array_equal(sums, panels(weight + x.T @ grad))
