"""One `forward` serves every backend, and it computes what the network that trained does."""

import numpy as np
import pytest
import torch
from support import python, rich_clicks, steps_of, trainer

import lowcross
from lowcross.network.cpu import CpuBackend
from lowcross.network.forward import forward
from lowcross.network.spec import NetworkSpec
from lowcross.nn.backend import TorchBackend
from lowcross.schema.settings import MODELS
from lowcross.training.autograd import AutogradEngine

NETWORKS = [
    *({"model": name} for name in MODELS),
    {"preset": "dcn42-prose", "tower_norm": True, "arrangement": "cross-first"},
    {"norm": "both", "batch_norm_after": True, "arrangement": "tower-first"},
    {"attend": "history=item", "embedding_init": 0.3},
    {"whiten": 0.01, "curve_scale": 0.3, "arrangement": "cross-only"},
]


@pytest.mark.parametrize("options", NETWORKS, ids=str)
def test_each_backend_equals_the_training_network_in_float64(options, tmp_path):
    run = trainer(rich_clicks(300), tmp_path, AutogradEngine, batch_size=300, **options)
    spec, network = NetworkSpec(run.settings, run.dataset.encoder.layout), run.engine.network.eval()
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 10
    weights = {name: tensor.detach().numpy().copy() for name, tensor in network.stored().items()}
    assert {name: array.shape for name, array in weights.items()} == spec.shapes()
    assert sum(parameter.numel() for parameter in network.parameters()) == spec.count_parameters()[0]
    ids, values, *_ = map(torch.from_numpy, steps_of(run)[0])
    expected = network.double()(network.embeddings(ids, values.double(), torch.float64)).detach()
    for backend in (CpuBackend(), TorchBackend("cpu")):
        logits = backend.run(forward(spec, weights, backend), ids.numpy(), values.numpy())
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_gpu_scores_as_the_cpu_does(model, folder):
    on_gpu = lowcross.load(folder, device="cuda")
    np.testing.assert_allclose(on_gpu.predict(rich_clicks()), model.predict(rich_clicks()), atol=1e-5)


def test_using_a_saved_model_never_imports_pytorch(folder, tmp_path):
    rich_clicks().to_csv(tmp_path / "log.csv", index=False)
    script = """if True:
        import sys, lowcross
        from fastapi.testclient import TestClient
        from lowcross.cli import main
        from lowcross.serving.server import create_app
        from lowcross.serving.watch import Watcher
        from pathlib import Path

        model = lowcross.load("model")
        rows = [dict.fromkeys(model.columns)]
        with TestClient(create_app(Watcher(Path("model")))) as client:
            answer = client.post("/predict", json={"rows": rows}).json()
        assert answer["probabilities"] == list(model.predict(rows))
        for command in ("predict --out scores.csv", "evaluate --report report.html", "explain"):
            assert main([*command.split(), "model", "log.csv"]) == 0
        model.export("model.onnx")
        print("torch" in sys.modules)
    """
    assert python("-c", script, cwd=tmp_path).endswith("False\n")


def test_the_command_scores_in_a_process_of_its_own(model, folder, tmp_path):
    rich_clicks().to_parquet(tmp_path / "log.parquet")
    python("-m", "lowcross", "predict", folder, "log.parquet", "--out", "scores.csv", cwd=tmp_path)
    assert np.array_equal(np.loadtxt(tmp_path / "scores.csv", skiprows=1), model.predict(rich_clicks()))
