"""Each kernel against its plain twin."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowcross.features.index import KeyCounts, KeyIndex, text_keys
from lowcross.jit import linear, lookup
from lowcross.kernels import cpu, reference
from lowcross.schema.layout import KNOTS

ROWS, SIZE, PLAIN = 70, 5, 3
STARTS, OFFSETS = torch.tensor([0, 1, 1, 4]), torch.tensor([PLAIN, PLAIN + SIZE])
WIDTH = PLAIN + 3 * SIZE


def wide(dtype):
    return torch.randn(ROWS, WIDTH).to(dtype)


def ids():
    return torch.randint(-1, 9, (ROWS, 4), dtype=torch.int32)


def gate(backend, dtype):
    return backend.gate(wide(dtype), wide(dtype), torch.randn(WIDTH), wide(dtype), wide(dtype))


def gate_backward(backend, dtype):
    grad, x0, term, grad_x0, other = (wide(dtype) for _ in range(5))
    backend.gate_backward(grad, x0, term.clone(), torch.randn(WIDTH), other, add=False)
    return (
        backend.gate_backward(grad, x0, term, torch.randn(WIDTH), grad_x0, add=True) / 10,
        term,
        grad_x0,
        other,
    )


def activate(backend, dtype):
    y = backend.activate(wide(dtype), torch.randn(WIDTH), 0.0)
    grad, grad_bias = backend.activate_backward(wide(dtype), wide(dtype).relu(), 0.25)
    return y, grad, grad_bias / 10


def dots(backend, dtype):
    x, weight, logits = wide(dtype), torch.randn(2, WIDTH) / 5, torch.randn(ROWS, 2)
    backend.add_dots(x, weight, logits)
    grad_x, grad_weight = backend.dots_backward(torch.randn(ROWS, 2), x, weight)
    return logits, grad_x, grad_weight / 10


def adam(backend, _dtype):
    state = [torch.rand(50) for _ in range(5)]
    for scale in (0.5, 0.0):
        backend.adam(
            state[:4],
            state[4],
            torch.tensor(scale),
            reference.AdamStep(0.1, 0.9, 0.99, 1e-8, 0.01, 0.98, 0.2),
        )
    return state


def gather(backend, _dtype):
    x0 = torch.randn(ROWS, WIDTH)
    repeating = ids()[torch.arange(ROWS) // 3]  # as the rows of a request do, but for one slot of a few
    repeating[::4, 3] = 8
    backend.gather(torch.randn(9, SIZE), 0.7, repeating, STARTS, torch.randn(ROWS, PLAIN + 2), PLAIN, x0)
    backend.add_curves(torch.randn(2, 4, SIZE), (torch.rand(ROWS, 2) * 3.3).clamp(max=3), OFFSETS, x0)
    return x0


def embedding_gradients(backend, _dtype):
    grad, knots = torch.randn(ROWS, WIDTH), torch.zeros(2, 4, SIZE)
    backend.curves_backward(grad, (torch.rand(ROWS, 2) * 3.3).clamp(max=3), OFFSETS, knots)
    return knots, backend.spread(grad, ids(), STARTS, SIZE)


def update_rows(backend, _dtype):
    state = torch.randn(12, SIZE), torch.randn(12, SIZE), torch.rand(12)
    merged = backend.merge_repeats(ids().flatten(), torch.randn(4 * ROWS, SIZE))
    for scale in (0.5, 0.0):
        backend.update_rows(state, *merged, torch.tensor(scale), reference.RowStep(0.1, 0.9, 1e-8, 0.3))
    return state


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize(
    "operation", [gate, gate_backward, activate, dots, adam, gather, embedding_gradients, update_rows]
)
def test_kernel_equals_its_twin(operation, dtype, tolerance):
    results = []
    for backend in (cpu, reference):
        torch.manual_seed(0)
        results.append(operation(backend, dtype))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_dropout_keeps_the_mean_and_draws_a_new_mask_without_patterns():
    torch.manual_seed(0)
    first, second = (cpu.activate(torch.ones(512, 256), torch.zeros(256), 0.3) for _ in range(2))
    assert float((first == 0).float().mean()) == pytest.approx(0.3, abs=0.005)
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert abs(np.corrcoef(first.flatten(), other.flatten())[0, 1]) < 0.01


@given(st.lists(st.text(min_size=1, max_size=20), unique=True), st.lists(st.text(max_size=20)))
def test_the_index_finds_what_a_dict_finds(known, asked):
    codes = {text: code for code, text in enumerate(known, 1)}
    index = KeyIndex(text_keys(pa.array(known, pa.string())), np.arange(1, len(known) + 1))
    result = index.find(text_keys(pa.array(["sliced off", *asked, *known])[1:]))
    assert result.tolist() == [codes.get(text, 0) for text in asked + known]


def test_interpolation_equals_numpy():
    knots, levels = (
        np.pad(np.float32([row]), [(0, 0), (0, KNOTS - 3)], "edge") for row in ([-1, 0, 5], [2, 3, 7])
    )
    numbers = np.array([[-np.inf, -1, -0.5, 0, 4, 5, 1e30, np.nan]], np.float32)
    result, first = np.empty((8, 1), np.float32), np.zeros(1, np.int64)
    lookup.interpolate(numbers, first, knots, levels, np.array([9], np.float32), first, result)
    np.testing.assert_allclose(
        result[:, 0], [*np.interp(numbers[0, :-1], knots[0, :3], levels[0, :3]), 9], rtol=1e-6
    )


@given(st.integers(0, 20), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_the_linear_kernel_equals_the_product_in_float64(rows, inputs, outputs, relu):
    random = np.random.default_rng(rows)
    x, weight, bias = (
        random.normal(size=size).astype(np.float32) for size in ((rows, inputs), (inputs, outputs), outputs)
    )
    layer, expected = linear.Linear(weight, bias, relu), x.astype(np.float64) @ weight + bias
    np.testing.assert_allclose(layer(x), expected.clip(min=0) if relu else expected, atol=1e-4)
    gate, residual = random.normal(size=(2, rows, outputs)).astype(np.float32)
    np.testing.assert_allclose(layer.gated(gate, x, residual), gate * expected + residual, atol=1e-4)


@given(st.lists(st.lists(st.integers(-3, 3000), max_size=1500), max_size=4))
def test_keys_are_counted_as_a_counter_counts_them(pieces):
    ours, theirs = KeyCounts(), Counter()
    for piece in [*pieces, list(range(0, 4000, 2))]:
        assert [piece[place] for place in ours.add(np.array(piece, np.int64))] == [
            key for key in dict.fromkeys(piece) if key not in theirs
        ]
        theirs.update(piece)
    assert dict(zip(*ours.items(), strict=True)) == theirs


def test_columns_that_all_rows_share_change_no_bit_of_a_score():
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=size).astype(np.float32) for size in ((21, 300), (300, 40)))
    x[:, :70], x[:, 190:] = x[0, :70], x[0, 190:]
    layer = linear.Linear(weight, weight[0])
    assert np.array_equal(layer(x), np.vstack([layer(row[None]) for row in x]))
    np.testing.assert_allclose(layer(x), x.astype(np.float64) @ weight + weight[0], atol=1e-4)
