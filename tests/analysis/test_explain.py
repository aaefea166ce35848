import numpy as np
import pandas as pd
import pytest
import torch
from support import clicks, quick

import lowcross
from lowcross.analysis.effects import rank_effects
from lowcross.analysis.weights import singular_values
from lowcross.analysis.wording import rank_advice
from lowcross.progress import Progress


def table(crossed):
    random = np.random.default_rng(0)
    a, b, noise = random.integers(2, size=(3, 5000))
    strong, weak = random.normal(size=(2, 5000))
    logits = 2 * strong + 0.7 * weak + 1.2 * ((2 * (a ^ b) - 1) if crossed else a - b)
    columns = {"a": np.array(["day", "夜"])[a], "b": np.array(["new", "old"])[b], "noise": noise}
    return pd.DataFrame(
        columns | {"strong": strong, "weak": weak, "click": random.logistic(size=5000) < logits}
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_planted_xor_ranks_first_and_is_told_in_the_users_values(order):
    frame = table(crossed=True).iloc[:, ::order]
    found = lowcross.train(frame, label="click").explain(frame)
    assert len({frozenset(cross["fields"]) for cross in found["crosses"]}) == len(found["crosses"]) == 10
    assert [cross["fields"] for cross in found["crosses"] if cross["strong"]] == [["a", "b"]]
    top = found["crosses"][0]
    assert top["fields"] == ["a", "b"] and top["score"] == pytest.approx(1.2, rel=0.25)
    assert {tuple(cell["values"]) for cell in top["raise"]} == {("day", "old"), ("夜", "new")}
    assert sum(cell["rows"] for cell in top["raise"] + top["lower"]) == len(frame)
    assert (found["fields"][0]["name"], found["fields"][-1]["name"]) == ("strong", "noise")


def test_with_additive_effects_no_pair_is_strong():
    frame = table(crossed=False)
    assert not any(
        cross["strong"] for cross in lowcross.train(frame, label="click").explain(frame)["crosses"]
    )


def test_a_linear_model_has_no_crosses_at_all():
    found = quick(clicks(), model="lr", counters=False).explain(clicks())
    assert max(cross["score"] for cross in found["crosses"]) < 1e-6


@pytest.mark.parametrize("kind", ["lowrank", "full"])
def test_the_weight_view_equals_blocks_of_the_whole_matrix(kind):
    model = quick(clicks(), model=kind, numbers="scaled", counters=False, norm="batch")
    found = {tuple(cross["fields"]): cross["weights"] for cross in model.explain()["crosses"]}
    user, colour = slice(1, 5), slice(5, 9)  # after the price
    for index in range(2):
        prefix, weights = f"branches.cross.layers.{index}.", model._trained.scorer.weights
        layer = {name.removeprefix(prefix): torch.tensor(array) for name, array in weights.items()}
        matrix = layer["down"] @ layer["up"] if kind == "lowrank" else layer["weight"]
        matrix = matrix * layer["batch_norm.weight"] / (layer["batch_norm.running_var"] + 1e-5).sqrt()
        expected = torch.cat([matrix[user, colour], matrix[colour, user]]).norm()
        assert found["colour", "user_id"][index] == pytest.approx(float(expected), rel=1e-4)


def test_singular_values_equal_those_of_the_product():
    down, up = torch.randn(30, 4, dtype=torch.float64), torch.randn(4, 30, dtype=torch.float64)
    np.testing.assert_allclose(singular_values(down.numpy(), up.numpy()), torch.linalg.svdvals(down @ up)[:4])


def cross_only(**options):
    """With `id_dropout` given, no probe chooses how the cross layer starts."""
    options |= {"arrangement": "cross-only", "cross_layers": 1, "counters": False, "id_dropout": 20}
    return lowcross.train(table(crossed=True), label="click", **options)


@pytest.mark.parametrize(("rank", "verdict"), [(1, "too small"), (64, "wasted")])
def test_the_rank_gets_a_verdict(rank, verdict):
    model = cross_only(rank=rank, learning_rate=0.01)
    assert [layer["verdict"] for layer in model.explain()["layers"]] == [verdict]


@pytest.mark.parametrize("rank", [1, 8])
def test_a_layer_that_has_hardly_left_its_random_start_gets_no_advice_on_its_rank(rank):
    layers = cross_only(rank=rank, identity_start=False, learning_rate=1e-6, epochs=1).explain()["layers"]
    assert [layer["verdict"] for layer in layers] == ["unclear"]
    assert "cannot be judged" in rank_advice(layers)


def test_a_matrix_too_wide_to_decompose_quickly_has_no_spectrum(monkeypatch):
    model = quick(clicks(), model="full")
    rank = model.explain()["layers"][0]["rank"]
    monkeypatch.setattr("lowcross.analysis.weights.MOST_RANK", rank - 1)
    assert model.explain()["layers"] == []


def test_of_thousands_of_columns_a_small_budget_finds_the_few_that_matter():
    class Sum:
        """The swaps of a model whose output is x7 * x1500 + x2999, and a little of every column."""

        columns = [f"x{number}" for number in range(3000)]  # noqa: RUF012
        players, scored = [(name,) for name in columns], 0

        def outputs(self, rows, donors, count, donors_of):
            numbers, mixes = np.divmod(np.arange(len(rows[1]) * count), count)
            chosen = donors_of(numbers, mixes)
            x = np.where(chosen < 0, rows[1][numbers], donors[1][chosen, np.arange(3000)])
            self.scored += len(x)
            return (x[:, 7] * x[:, 1500] + x[:, 2999] + 0.01 * x.sum(axis=1)).reshape(-1, count)

    values, swaps = np.random.default_rng(0).normal(size=(100, 3000)).astype(np.float32), Sum()
    columns, pairs = rank_effects(swaps, np.empty((100, 0)), values, 600, Progress())
    assert set(list(columns)[:3]) == {"x7", "x1500", "x2999"} and next(iter(pairs)) == ("x1500", "x7")
    assert swaps.scored < 5000
