"""The GPU's engine, on a CPU that stands in for the streams and the graph."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from backends import meta_as_gpu, use_kernels
from support import prepared, rich_clicks, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lowcross.kernels import reference
from lowcross.nn import network
from lowcross.schema.settings import MODELS
from lowcross.training import autograd, cuda, trial
from lowcross.training.autograd import AutogradEngine
from lowcross.training.batches import Batches
from lowcross.training.defaults import LARGE, resolve
from lowcross.training.group import ProcessGroup
from lowcross.training.initial import initial_weights

WAITING = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "equal",
    "lift_fresh",
}


class Recording(TorchDispatchMode):
    """Notes each operation with its arguments, of which a tensor counts only by its shape."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        shown = tree_map_only(torch.Tensor, lambda tensor: tensor.shape, arguments)
        self.calls.append((operation.overloadpacket.__name__, repr(shown)))
        return operation(*arguments, **keywords or {})


class FakeStreams:
    computing = nullcontext

    def __init__(self, device):
        self.device, self.replays = device, []

    def upload(self, arrays):
        return [torch.tensor(array, device=self.device) for array in arrays]

    def capture(self, work, _generator):
        def replay():
            with Recording() as recording:
                work()
            self.replays.append(recording.calls)

        return replay


@pytest.fixture(autouse=True)
def fake_streams(monkeypatch):
    monkeypatch.setattr(cuda, "Streams", FakeStreams)


def trained(engine, folder, **options):
    run = trainer(rich_clicks(300), folder, engine, batch_size=32, tower=(8, 4), epochs=1, **options)
    with use_kernels(False):
        list(run.run())
    return run.engine


@pytest.mark.parametrize(
    "options", [{}, {"norm": "both", "precision": "fp16", "optimiser": "dense", "attend": "history=item"}]
)
def test_every_replay_is_the_same_work_and_none_asks_the_device_for_a_value(options, tmp_path):
    first, *later = trained(cuda.CudaEngine, tmp_path, **options)._streams.replays
    assert len(later) == 6 and all(calls == first for calls in later)
    assert "index_add_" in dict(first) and not WAITING & dict(first).keys()


@pytest.mark.parametrize("capturable", [True, False])
def test_it_takes_the_steps_of_the_plain_engine(capturable, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    if not capturable:
        monkeypatch.setattr(FakeStreams, "capture", refuse)
    ours, theirs = (trained(engine, tmp_path).state() for engine in (cuda.CudaEngine, AutogradEngine))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert ("could not be made a CUDA graph" in caplog.text) != capturable


def broken(*_):
    raise ValueError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        ({}, None),
        ({"update_rows": broken}, "no kernel image"),
        ({"spread": lambda *arguments: -reference.spread(*arguments)}, "other gradients"),
    ],
)
@pytest.mark.parametrize(
    "options", [{"dropout": 0.3, "norm": "batch", "tower_norm": True}, {"precision": "bf16"}]
)
def test_a_first_step_that_fails_or_disagrees_leaves_no_trace_and_plain_pytorch_takes_over(
    kernels, reason, options, tmp_path, monkeypatch, caplog
):
    def without_trial(engine, *_):
        engine.network.use_fast_paths(not reason)

    with monkeypatch.context() as patch:
        patch.setattr(cuda.CudaEngine, "_try_fast_paths", without_trial)
        expected = trained(cuda.CudaEngine, tmp_path, **options).state()
    monkeypatch.setattr(network, "backend_for", lambda _: SimpleNamespace(**vars(reference) | kernels))
    torch.testing.assert_close(
        trained(cuda.CudaEngine, tmp_path, **options).state(), expected, rtol=0, atol=0
    )
    assert (reason in caplog.text) if reason else ("GPU" not in caplog.text)


def test_a_graph_that_does_other_work_is_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(FakeStreams, "capture", lambda *_: lambda: None)
    ours, theirs = (trained(engine, tmp_path).state() for engine in (cuda.CudaEngine, AutogradEngine))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert "could not be made a CUDA graph (it gave other gradients" in caplog.text


@pytest.fixture(scope="module")
def two_batches(tmp_path_factory):
    """Encoded rows, with settings whose sizes are left to the default."""
    sizes = dict.fromkeys(["tower", "embedding_size", "rank"], "auto")
    return prepared(rich_clicks(1500), tmp_path_factory.mktemp("rows"), share="history=item", **sizes)


@pytest.mark.parametrize(
    "options",
    [
        *({"model": name} for name in MODELS),
        {"norm": "both", "input_norm": True, "tower_norm": True, "optimiser": "dense"},
        {"attend": ("history=item",), "cross_dropout": 0.1, "whiten": 0.01, "accumulate": 2},
    ],
    ids=str,
)
def test_steps_of_the_defaults_real_size_never_leave_the_device(options, two_batches, monkeypatch, caplog):
    dataset, settings = two_batches
    settings = replace(resolve(replace(settings, **options), dataset.encoder, LARGE), device="meta")
    spec, batches = dataset.labels.network(settings, dataset.encoder.layout), Batches(dataset, settings, 0, 1)
    weights, generator = initial_weights(spec, settings, dataset), torch.Generator()
    # The meta device has neither generators nor autocast.
    stand_ins = {"Generator": lambda _: generator, "autocast": lambda *_, **__: nullcontext()}
    monkeypatch.setattr(autograd, "torch", SimpleNamespace(**vars(torch) | stand_ins))
    monkeypatch.setattr(trial, "agree", lambda *_: True)  # Meta tensors have no values.
    with meta_as_gpu() as launched:
        engine = cuda.CudaEngine(weights, spec, settings, batches, ProcessGroup(), True)
        for block, _ in batches.epoch(0):
            engine.train(block)
    assert settings.batch_size == 1024 and engine.schedule.steps == batches.steps
    assert {"gather_kernel", "spread_kernel"} <= launched and not caplog.text
