"""The GPU's engine, on a CPU that stands in for the streams and the graph."""

from contextlib import nullcontext

import pytest
import torch
from support import rich_clicks, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lowcross.kernels import use_kernels
from lowcross.training import cuda
from lowcross.training.autograd import AutogradEngine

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

    def __init__(self, _device):
        self.replays = []

    def upload(self, arrays):
        return [torch.tensor(array) for array in arrays]

    def capture(self, work, _generator):
        def replay():
            with Recording() as recording:
                work()
            self.replays.append(recording.calls)

        return replay


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "Streams", FakeStreams)
    with use_kernels(False):
        yield


def trained(engine, folder, **options):
    run = trainer(rich_clicks(300), folder, engine, batch_size=32, tower=(8, 4), epochs=1, **options)
    list(run.run())
    return run.engine


@pytest.mark.parametrize("options", [{}, {"norm": "both", "precision": "fp16", "optimiser": "dense"}])
def test_every_replay_is_the_same_work_and_none_asks_the_device_for_a_value(options, tmp_path):
    first, *later = trained(cuda.CudaEngine, tmp_path, **options)._streams.replays
    assert len(later) == 5 and all(calls == first for calls in later)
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
