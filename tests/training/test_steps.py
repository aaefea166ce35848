import copy
import math

import numpy as np
import pytest
import torch
from backends import use_kernels
from sklearn.metrics import log_loss
from support import clicks, quick, rich_clicks, steps_of, trainer

import lowcross
from lowcross.training.autograd import AutogradEngine
from lowcross.training.batches import Minibatch
from lowcross.training.fused import FusedEngine

PLAIN = {"dropout": 0, "id_dropout": 0, "counters": False}


def first_batch(run):
    return steps_of(run)[0]


def state(run):
    return {name: torch.tensor(array) for name, array in run.engine.state().items()}


def dense_gradients(network, batch):
    """Autograd's gradients of the mean loss, by way of an ordinary table."""
    network, batch = copy.deepcopy(network).double(), Minibatch(*map(torch.from_numpy, batch))
    table = network.embeddings.table
    x0 = torch.cat([batch.values.double(), table[batch.ids.long()].flatten(1)], dim=1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(network(x0), batch.labels.double())
    named = {name: p for name, p in network.stored().items() if p.requires_grad and p.numel()}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("norm", ["none", "batch", "layer", "both"])
def test_a_last_batch_of_one_row(norm, accumulate):
    frame = clicks(257)
    options = {"norm": norm, "accumulate": accumulate, "input_norm": True, "tower_norm": True}
    model = quick(frame, valid=frame, batch_size=256, **options)
    assert np.isfinite(model.predict(frame)).all()
    assert not any(finding["check"] == "non-finite" for finding in model.report["findings"])


def test_fewer_rows_than_a_batch_still_change_the_weights(tmp_path):
    run = trainer(clicks(50), tmp_path, batch_size=4096, epochs=1)
    before = state(run)
    list(run.run())
    assert all(not torch.equal(before[name], state(run)[name]) for name in ("weights", "table"))


def test_the_recipes_optimiser_equals_pytorchs_adam(tmp_path):
    run = trainer(clicks(), tmp_path, preset="dcn42", norm="none", batch_size=64, weight_decay=0.01, **PLAIN)
    twin = copy.deepcopy(run.engine.network).double()
    adam = torch.optim.Adam(twin.parameters(), 3e-4, weight_decay=0.01)
    for batch in steps_of(run):
        for name, gradient in dense_gradients(twin, batch).items():
            twin.stored()[name].grad = gradient
        adam.step()
        run.step(batch)
    torch.testing.assert_close(run.engine.network.state_dict(), twin.float().state_dict(), atol=2e-6, rtol=0)


@pytest.mark.parametrize("kernels", [True, False])
def test_lazy_decay_and_averaging_equal_doing_them_to_every_row(kernels, tmp_path):
    options = {
        "numbers": "scaled",
        "batch_size": 8,
        "embedding_decay": 9,
        "warmup": 0,
        "clip": 0,
        "average": 0.2,
    }
    run = trainer(clicks(320), tmp_path, AutogradEngine, **options, **PLAIN)
    embeddings = run.engine.network.embeddings
    table = embeddings.table.detach().double()
    average, energy = table.clone(), torch.zeros(len(table), dtype=torch.float64)
    for step, batch in enumerate(steps_of(run), 1):
        twin = copy.deepcopy(run.engine.network)
        twin.embeddings.table.data = table
        gradient, rows = dense_gradients(twin, batch)["embeddings.table"], np.unique(batch.ids)
        energy[rows] = 0.999 * energy[rows] + gradient[rows].square().mean(dim=1)
        table = table * math.exp(-9 / 40) - 0.03 * gradient / (energy.sqrt()[:, None] + 1e-8)
        average.lerp_(table, max(1 / 8, 4 / (step + 4)))
        with use_kernels(kernels):
            run.step(batch)
    torch.testing.assert_close(
        torch.tensor(run.engine.averaged()["embeddings.table"]), average.float(), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(embeddings.table, table.float(), atol=1e-4, rtol=0)


def test_a_step_leaves_the_rows_outside_its_batch_unwritten(tmp_path):
    """So its cost cannot follow the table. `benchmarks/training.py` times that."""
    run = trainer(clicks(), tmp_path, batch_size=4, embedding_decay=3, clip=1e-3)
    batch, before = first_batch(run), state(run)
    run.step(batch)
    for name in ("table", "energy"):
        changed = (state(run)[name] != before[name]).reshape(len(before[name]), -1).any(dim=1)
        assert changed.nonzero().flatten().tolist() == np.unique(batch.ids).tolist()
    assert run.engine.schedule.scale < 1


@pytest.mark.parametrize("engine", [FusedEngine, AutogradEngine])
def test_accumulation_equals_one_large_batch(engine, tmp_path):
    runs = [
        trainer(clicks(), tmp_path, engine, batch_size=96 // parts, accumulate=parts, **PLAIN)
        for parts in (1, 3)
    ]
    for run in runs:
        for batch in steps_of(run):
            run.step(batch)
    torch.testing.assert_close(*map(state, runs), atol=1e-5, rtol=1e-3)


def test_weight_two_equals_a_repeated_row(tmp_path):
    weighted, repeated = (trainer(clicks(), tmp_path, batch_size=64, **PLAIN) for _ in range(2))
    batch = first_batch(weighted).rows(0, 20)
    weights = np.float32(1) + (np.arange(20) < 5)
    weighted.step(batch._replace(weights=weights, label_weights=weights[:, None]))
    repeated.step(Minibatch(*(np.concatenate([array, array[:5]]) for array in batch)))
    torch.testing.assert_close(state(weighted), state(repeated), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("options", [{}, {"engine": AutogradEngine}, {"optimiser": "dense"}])
def test_a_non_finite_step_changes_nothing(options, kernels, tmp_path):
    run = trainer(clicks(), tmp_path, **options)
    batch, before = first_batch(run), state(run)
    batch.values[0, 0] = math.nan
    with use_kernels(kernels):
        run.step(batch)
    run.engine.take_totals()
    torch.testing.assert_close(state(run), before | {"skipped": torch.tensor(1.0)}, atol=0, rtol=0)


def test_loss_scaling_covers_the_table_and_backs_off(tmp_path):
    half, single = (trainer(clicks(), tmp_path, precision=name, **PLAIN) for name in ("fp16", "fp32"))
    for run in (half, single):
        run.step(first_batch(run))
    torch.testing.assert_close(state(half)["energy"], state(single)["energy"], atol=1e-9, rtol=0.1)
    half.engine.loss_scale.fill_(2.0**24)
    before = state(half)
    half.step(first_batch(half).rows(0, 2))
    assert half.engine.loss_scale == 2**23 and torch.equal(state(half)["table"], before["table"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("rows", [4000, 80_000])
def test_a_gpu_learns_what_the_cpu_does_on_its_fast_paths(rows, precision, caplog):
    frame, epochs = rich_clicks(rows), 8 if rows < 10_000 else 2
    cpu, gpu = (
        lowcross.train(frame, label="click", epochs=epochs, **options)
        for options in ({"device": "cpu"}, {"device": "cuda", "precision": precision})
    )
    assert "slower" not in caplog.text
    assert gpu.report["valid"]["auc"] == pytest.approx(cpu.report["valid"]["auc"], abs=0.02)


@pytest.mark.parametrize("preset", ["default", "dcn42"])
def test_a_huge_learning_rate_ends_in_a_message_and_no_model(preset, tmp_path):
    with pytest.raises(lowcross.InputError, match=r"diverged.*--learning-rate"):
        quick(clicks(), learning_rate=1e12, preset=preset, batch_size=64, out=tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("patience", [2, 100])
def test_the_best_weights_are_the_ones_kept(patience):
    frame, valid = (
        clicks(800).assign(noise_id=np.arange(800) // 2),
        clicks(400, 1).assign(noise_id=range(400)),
    )
    options = {"epochs": 10, "patience": patience, "learning_rate": 0.03, "embedding_rate": 0.3, "average": 0}
    model = quick(frame, valid=valid, embedding_decay=0, batch_size=32, **options, **PLAIN)
    losses = [record["logloss"] for record in model.report["history"]]
    assert losses[-1] > min(losses) and (len(losses) == 10) == (patience == 100)
    assert log_loss(valid["click"], model.predict(valid)) == pytest.approx(min(losses), abs=1e-5)


def test_whitening_decorrelates_a_table_of_measurements(tmp_path):
    random = np.random.default_rng(0)
    size = random.normal(size=1000)
    table = {name: size + random.normal(size=1000) / 2 for name in ("length", "width", "mass")}
    run = trainer(
        table | {"click": table["length"] > table["width"]}, tmp_path, AutogradEngine, batch_size=1000
    )
    x0 = run.engine.network.embeddings(*map(torch.from_numpy, first_batch(run)[:2]), torch.float32)
    np.testing.assert_allclose(np.cov(x0[:, :3].T), np.eye(3), atol=0.05)


def test_the_cross_stack_starts_by_adding_nothing(tmp_path):
    for identity_start in (True, False):
        network = trainer(clicks(), tmp_path, AutogradEngine, identity_start=identity_start).engine.network
        x0 = torch.randn(5, network.embeddings.width)
        assert torch.equal(network.steps[1](x0), x0) == identity_start


def test_without_counters_a_clean_log_gets_looser_embeddings_than_a_noisy_one():
    random = np.random.default_rng(0)
    user, item = random.integers(60, size=(2, 8000))
    liking = np.einsum("ij,ij->i", random.normal(size=(60, 3))[user], random.normal(size=(60, 3))[item])
    clean = {"user_id": user, "item_id": item, "click": liking > 0}
    noisy = {
        "user_id": random.integers(2000, size=8000),
        "item_id": item,
        "click": random.random(8000) < 0.2 + item / 200,
    }
    learned, guarded = (
        lowcross.train(log, label="click", counters=False, epochs=18) for log in (clean, noisy)
    )
    assert learned.settings["id_dropout"] == 0 < guarded.settings["id_dropout"]
    assert learned.report["test"]["auc"] > 0.97
