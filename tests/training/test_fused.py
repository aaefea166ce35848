"""The kernel that takes whole steps, against autograd."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backends import use_kernels
from support import clicks, prepared, python, quick, rich_clicks, steps_of, trainer

from lowcross.jit import step, tile
from lowcross.network.program import DROPOUT_SALT
from lowcross.threads import limited
from lowcross.training import fused
from lowcross.training.autograd import AutogradEngine
from lowcross.training.defaults import resolve
from lowcross.training.fused import FusedEngine

SHAPES = [
    {"tower": (64, 32, 7), "rank": 5, "cross_layers": 3, "dropout": 0.3, "embedding_size": 11},
    {"label": "click,visits", "position": "colour", "norm": "layer", "clip": 0.1},
    {"arrangement": "cross-only", "rank": 70, "whiten": 0.01, "average": 0},
    {"arrangement": "cross-first", "model": "full", "accumulate": 2},
    {"arrangement": "tower-first", "tower": (40,)},
    {"model": "mlp", "tower": (200,), "numbers": "scaled"},
    {"model": "lr"},
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"][: 1 + tile.takes_bf16()])
@pytest.mark.parametrize("options", SHAPES, ids=lambda options: "-".join(options))
def test_the_kernel_takes_the_steps_that_autograd_takes(options, precision, tmp_path, monkeypatch):
    frame, options = (
        rich_clicks(400),
        {"batch_size": 150, "embedding_init": 0.3, "identity_start": False} | options,
    )
    with limited(3):
        ours = trainer(frame, tmp_path, precision=precision, **options)
    theirs = trainer(frame, tmp_path, AutogradEngine, **options)
    assert isinstance(ours.engine, FusedEngine)
    for batch in steps_of(ours):  # A later step finds what an earlier one left in the scratch.
        seeds = count(theirs.engine._seed() % 2**32, DROPOUT_SALT)
        monkeypatch.setattr(torch, "randint", lambda *_, seeds=seeds, **__: next(seeds))
        ours.step(batch)
        with use_kernels(True):
            theirs.step(batch)
    actual, expected = ours.engine.state(), theirs.engine.state()
    assert actual.keys() == expected.keys() and step.train.signatures == [step.signature()]
    for state in (actual, expected):  # Adam's running mean holds each weight's gradients.
        state |= ours.engine.by_name(state["mean"])
    for name, array in expected.items():
        error = np.linalg.norm(actual[name] - array)
        assert error <= (2e-4 if precision == "fp32" else 0.15) * (np.linalg.norm(array) + 1e-3), name


@pytest.mark.parametrize(
    ("options", "fusable"),
    [
        ({"norm": "layer", "position": "colour"}, True),
        ({"model": "mlp", "norm": "batch"}, True),  # It has no cross layer for that norm.
        ({"norm": "batch"}, False),
        ({"cross_dropout": 0.1}, False),
        ({"model": "deepfm"}, False),
        ({"attend": "history=item"}, False),
    ],
    ids=str,
)
def test_the_kernel_declines_the_same_networks_before_and_after_the_data_is_read(options, fusable, tmp_path):
    dataset, settings = prepared(rich_clicks(100), tmp_path, tower="auto", rank="auto", **options)
    resolved = resolve(settings, dataset.encoder, len(dataset.train))
    spec = dataset.labels.network(resolved, dataset.encoder.layout)
    assert fused.suits_kernel(settings) == fused.is_fusable(spec, resolved) == fusable


def test_many_steps_in_one_call_give_the_bits_of_one_at_a_time(tmp_path):
    options = {"batch_size": 70, "tower": (16, 8), "embedding_decay": 20}  # The decay must be applied twice.
    together, apart = (trainer(rich_clicks(), tmp_path, **options) for _ in range(2))
    ((block, _),) = together.batches.epoch(0)
    together.step(block)
    for batch in steps_of(apart):
        apart.step(batch)
    np.testing.assert_equal(together.engine.state(), apart.engine.state())


@pytest.mark.parametrize("engines", [(FusedEngine, AutogradEngine), (AutogradEngine, FusedEngine)])
def test_either_engine_goes_on_from_the_others_state(engines, tmp_path):
    first, second = (trainer(rich_clicks(), tmp_path, engine, whiten=0.1) for engine in engines)
    *earlier, last = steps_of(first)
    for batch in earlier:
        first.step(batch)
    second.engine.restore(first.engine.state().__getitem__)
    second.engine.schedule.restore(**first.engine.schedule.scalars())
    for run in (first, second):
        run.step(last)
    torch.testing.assert_close(first.engine.averaged(), second.engine.averaged(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("failing_worker", [0, 1])
def test_a_worker_that_fails_does_not_leave_the_others_waiting(failing_worker, monkeypatch):
    train = step.train

    def failing(worker, *arguments):
        if worker == failing_worker:
            raise KeyboardInterrupt
        train(worker, *arguments)

    monkeypatch.setattr(fused, "kernel", SimpleNamespace(**vars(step) | {"train": failing}))
    with pytest.raises(KeyboardInterrupt):
        quick(clicks(), threads=2)


def test_the_default_trains_without_loading_pytorch(tmp_path):
    rich_clicks().to_csv(tmp_path / "log.csv", index=False)
    script = """if True:
        import sys, lowcross
        lowcross.train("log.csv", label="click", out="model", epochs=1, device="cpu")
        print("torch" in sys.modules)
    """
    assert python("-c", script, cwd=tmp_path) == "False\n"
