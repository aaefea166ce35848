import time

import numpy as np
import pandas as pd
import pytest
from support import checks, clicks, quick, trainer

import lowcross
from lowcross.training import health
from lowcross.training.batches import Batches
from lowcross.training.loop import Trainer

FRAME = clicks(3000)
NOISE = np.random.default_rng(1).integers(1000, size=(3, 3000))
UNGUARDED = {"id_dropout": 0, "embedding_decay": 0, "average": 0, "counters": False}
BROKEN = {
    "leak": (FRAME.assign(amount=FRAME["click"] * 2.5), {"epochs": 6}),
    "shared-rows": (pd.concat([FRAME[:1000]] * 3), {}),
    "base-rate": (FRAME.assign(click=NOISE[0] % 2), {}),
    "slow": (
        FRAME,
        {"learning_rate": 3e-4, "epochs": 4, "counters": False, "id_dropout": 20, "identity_start": False},
    ),
    "swings": (FRAME, {"model": "lr", "learning_rate": 1.5, "clip": 0, "epochs": 4}),
    "no-gradient": (FRAME, {"tower": (8,) * 16}),
    "overfitting": (
        FRAME.assign(a_id=NOISE[1], b_id=NOISE[2]),
        UNGUARDED | {"epochs": 10, "learning_rate": 0.02, "embedding_rate": 0.3},
    ),
}


def test_a_healthy_run_warns_of_nothing(caplog):
    assert not checks(lowcross.train(FRAME, label="click"))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("check", BROKEN)
def test_each_fault_is_found_and_comes_with_a_flag(check, caplog):
    frame, options = BROKEN[check]
    found = {finding["check"]: finding for finding in quick(frame, **options).report["findings"]}
    assert "--" in found[check]["advice"] and found[check]["evidence"] in caplog.text


def test_a_small_daily_retrain_is_doubted_only_when_its_labels_mean_nothing():
    def day(rows, seed):
        frame, random = clicks(rows, seed), np.random.default_rng(seed + 100)
        return frame.assign(click=random.logistic(size=rows) < 0.3 * frame["price"] - 2.5)

    model = quick(day(12_000, 0))
    retrained = [lowcross.train(day(3000, seed), init=model, epochs=1) for seed in range(1, 6)]
    assert max(daily.report["valid"]["normalised_entropy"] for daily in retrained) > 0.995
    assert not set().union(*map(checks, retrained))
    assert "base-rate" in checks(lowcross.train(FRAME.assign(click=NOISE[0] % 2), init=model, epochs=1))


def test_skipped_steps_are_reported(monkeypatch):
    original = Trainer.step

    def poisoned(self, batch):
        batch.values[0, 0] *= np.inf if self.steps == 0 else 1
        original(self, batch)

    monkeypatch.setattr(Trainer, "step", poisoned)
    assert "non-finite" in checks(quick(FRAME))


def test_a_slow_loader_is_named(monkeypatch):
    original = Batches._load
    monkeypatch.setattr(health, "LEAST_WAIT", 0.1)
    monkeypatch.setattr(Batches, "_load", lambda *arguments: time.sleep(0.4) or original(*arguments))
    assert "slow-loader" in checks(quick(clicks(), epochs=3))


def test_a_budget_is_met_by_accumulation_or_refused_with_advice():
    options = {
        "label": "click",
        "batch_size": 2048,
        "tower": (8192,),
        "norm": "batch",
        "precision": "fp32",
        "device": "cpu",
    }
    free = lowcross.plan(FRAME, **options)
    tight = lowcross.plan(FRAME, memory=free["peak_bytes"], **options)
    assert tight["peak_bytes"] < free["peak_bytes"] and "--accumulate" in tight["adjustment"]
    assert tight["settings"]["batch_size"] * tight["settings"]["accumulate"] == 2048
    with pytest.raises(lowcross.InputError, match="even at its leanest"):
        lowcross.train(FRAME, memory="100MB", **options)


def test_running_out_of_memory_ends_in_advice(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(lowcross.InputError, match=r"out of memory.*--memory"):
        quick(clicks())


def test_an_overflow_spoils_no_running_statistic(monkeypatch):
    original = Trainer.step

    def step(self, batch):
        original(self, batch._replace(values=batch.values * (np.float32(np.inf if self.steps == 3 else 1))))

    monkeypatch.setattr(Trainer, "step", step)
    assert quick(FRAME, norm="batch", input_norm=True, numbers="scaled").report["test"]["auc"] > 0.6


@pytest.mark.parametrize("options", [{}, {"model": "full"}, {"rank": "full"}], ids=str)
def test_the_stack_that_gets_no_gradient_is_the_one_named(options, tmp_path):
    run = trainer(clicks(100), tmp_path, **options)
    state = run.engine.state()
    run.engine.state = state.copy
    for starved, stack in (("branches.cross.", "cross stack"), ("branches.tower.", "tower")):
        for name, squares in run.engine.by_name(state["square"]).items():
            squares[:] = not name.startswith(starved)
        assert [found["evidence"].split("'")[0] for found in health.check_steps(run)] == [f"the {stack}"]
