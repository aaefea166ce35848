"""The products on Intel's matrix units, against float64."""

import numba
import numpy as np
import pytest
from support import clicks, quick

from lowcross.jit import tile
from lowcross.jit.amx import amx_outer, amx_product, may_use_amx

pytestmark = pytest.mark.skipif(not may_use_amx(), reason="the processor has no AMX")


def paired(low, high):
    """Two matrices of small whole numbers, which bfloat16 holds exactly, as one of pairs."""
    low, high = (np.ascontiguousarray(half, np.float32).view(np.uint32) for half in (low, high))
    return (low >> 16 | high).view(np.int32)


def panels(matrix):
    return np.vstack(np.hsplit(matrix, matrix.shape[1] // 32)).ravel()


@numba.njit
def multiply(x, weight, out, add):
    amx_product(x, weight, 0, x.shape[1], out, out.shape[1], add)


@numba.njit
def add_outer(x, grad, sums):
    amx_outer(x, x.shape[1], grad, grad.shape[1], sums, 0, np.empty(32 * 32, np.int32))


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 32), (96, 32), (64, 160)])
def test_products_of_whole_numbers_are_exact(inputs, outputs):
    random = np.random.default_rng(inputs)
    x, weight, grad = (
        random.integers(-99, 99, shape).astype(np.float64)
        for shape in ((64, inputs), (inputs, outputs), (64, outputs))
    )
    for add in (0, 1):
        out = grad.astype(np.float32)
        multiply(paired(x[:, ::2], x[:, 1::2]), panels(paired(weight[::2], weight[1::2])), out, add)
        np.testing.assert_array_equal(out, x @ weight + add * grad)
    sums = panels(weight).astype(np.float32)
    add_outer(paired(x[::2], x[1::2]), paired(grad[::2], grad[1::2]), sums)
    np.testing.assert_array_equal(sums, panels(weight + x.T @ grad))


@pytest.mark.parametrize(("granted", "precision"), [(True, "bf16"), (False, "fp32")])
def test_the_default_takes_bf16_only_if_the_system_grants_the_registers(granted, precision, monkeypatch):
    monkeypatch.setattr(tile, "may_use_amx", lambda: granted)
    assert quick(clicks(), precision="auto").settings["precision"] == precision
