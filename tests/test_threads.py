import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pyarrow as pa
import pytest
import torch
from support import clicks, quick, rich_clicks
from threadpoolctl import threadpool_info

import lowcross
from lowcross import threads
from lowcross.kernels import cpu
from lowcross.model.scorer import Scorer
from lowcross.schema.settings import MODELS
from lowcross.training.loop import Trainer

DROPPING = {"tower": (128, 8), "cross_dropout": 0.2, "epochs": 1, "batch_size": 100}


def counts():
    blas = max(library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"])
    return threads.thread_count(), pa.cpu_count(), blas, torch.get_num_threads()


def host_state():
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    return counts(), numba.get_num_threads(), pickle.dumps(generators)


def watching(monkeypatch, owner, method, look):
    """What `look` returns at each call of a method."""
    seen, original = set(), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: seen.add(look()) or original(*arguments))
    return seen


def test_two_threads_that_take_turns_each_get_the_model_they_would_get_alone(monkeypatch):
    frame = clicks(300)
    alone, before, turns = (
        quick(frame, threads=1, **DROPPING).predict(frame),
        host_state(),
        threading.Barrier(2),
    )
    watching(monkeypatch, torch.nn.Module, "_call_impl", lambda: turns.wait(60))
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: quick(frame, threads=1, **DROPPING), range(2)))
    assert all(np.array_equal(model.predict(frame), alone) for model in models)
    with ThreadPoolExecutor(1) as pool:
        assert host_state() == before and pool.submit(torch.get_num_threads).result() == before[0][-1]


@pytest.mark.parametrize("name", MODELS[:3])
def test_training_keeps_to_its_threads_and_leaves_the_host_as_it_was(name, monkeypatch):
    before, seen = host_state(), watching(monkeypatch, Trainer, "step", counts)
    assert quick(clicks(200), model=name, threads=1, **DROPPING).settings["threads"] == 1
    assert seen == {(1, 1, 1, 1)} and host_state() == before


def test_numpys_blas_has_no_second_thread_to_spin_while_we_train(monkeypatch):
    before, seen = host_state(), watching(monkeypatch, Trainer, "step", lambda: counts()[:3])
    quick(clicks(200), threads=2, epochs=1)
    assert seen == {(2, 2, 1)} and host_state() == before


def test_starting_the_kernels_threads_leaves_the_start_method_open(monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    monkeypatch.setattr(numba.np.ufunc.parallel, "_backend_init_process_lock", None)
    cpu._start_pool.cache_clear()
    cpu.activate(torch.ones(4, 4), torch.zeros(4), 0.0)
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_the_default_follows_the_allowed_cpus_and_never_raises_the_hosts_count(monkeypatch):
    for host, allowed, asked, expected in [(64, 2, None, 2), (1, 2, None, 1), (1, 2, 5, 5)]:
        monkeypatch.setattr(threads, "allowed_cpus", lambda allowed=allowed: allowed)
        written = [host]
        with threads.LibraryThreads(lambda written=written: written[-1], written.append).limited(asked):
            assert written[-1] == expected
        assert written[-1] == host


def test_scoring_keeps_to_its_threads(run, folder, monkeypatch):
    rich_clicks(20).to_csv("rows.csv", index=False)
    seen = watching(monkeypatch, Scorer, "sampled_logits", lambda: (threads.thread_count(), pa.cpu_count()))
    lowcross.load(folder, threads=3).predict("rows.csv")
    for command in ("predict rows.csv --out scores.csv", "evaluate rows.csv", "export --out model.onnx"):
        name, *rest = command.split()
        assert run(name, folder, *rest, "--threads", 3).status == 0
    assert seen == {(3, 3)}
    assert "--threads takes" in run("serve", folder, "--threads", 0).err


def test_a_thread_that_a_call_starts_follows_its_limit():
    with threads.limited(7), ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads.thread_count).result() == 7


def test_the_threads_belong_to_the_machine(tmp_path):
    first = quick(clicks(200), out=tmp_path / "model", threads=3)
    assert "threads" not in (tmp_path / "model/config.toml").read_text()
    assert quick(clicks(200), out=tmp_path / "model", threads=1, resume=True).settings == first.settings
    assert lowcross.train(clicks(200, seed=1), init=first).settings["threads"] == threads.allowed_cpus()
