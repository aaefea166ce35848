"""What works without the extra `torch`, and what names it."""

import sys

import numpy as np
import pytest
from support import QUICK_FLAGS, clicks, python, quick

import lowcross
from lowcross.training import fused, hardware, memory

REMEDY = "pip install 'lowcross[torch]'"
IMPORTING_PYTORCH = (
    "nn",
    "kernels",
    *(f"training.{name}" for name in ("devices", "distributed", "autograd")),
)


@pytest.fixture(autouse=True)
def no_pytorch(monkeypatch, tmp_path):
    """PyTorch cannot be imported, nor what an earlier test loaded with it. The folder has a log."""
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in IMPORTING_PYTORCH:
        for loaded in [loaded for loaded in sys.modules if loaded.startswith(f"lowcross.{name}")]:
            monkeypatch.delitem(sys.modules, loaded)
        monkeypatch.delitem(vars(lowcross.training if "." in name else lowcross), name.split(".")[-1], False)
    clicks(300).to_csv(tmp_path / "log.csv", index=False)


def test_a_new_process_trains_and_scores(tmp_path):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        from lowcross import *
        train("log.csv", label="click", epochs=1, precision="fp32", out="model")
        print(len(load("model", device="auto").predict("log.csv")))
    """
    assert python("-c", code, cwd=tmp_path).strip() == "300"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --out model --model deepfm", "training with --model deepfm needs"),
        ("train --out model --preset dcn42", "training with --preset dcn42 needs"),
        ("train --out model --cross-dropout 0.1", "--cross-dropout"),
        ("train --out model --device cuda", "--device cuda needs"),
        ("plan --precision fp16", "--precision fp16"),
        ("compare --models lr,fm", "--model fm"),
    ],
)
def test_what_needs_pytorch_says_so_before_the_log_is_read(run, tmp_path, monkeypatch, command, cause):
    monkeypatch.setattr("lowcross.tables.source.Source.chunks", None)
    name, *flags = command.split()
    ran = run(name, "log.csv", "--label", "click", *flags)
    assert ran.status == 2 and cause in ran.err and REMEDY in ran.err and ran.err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_several_processes_and_the_layer_name_the_extra(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    ran = run("train", "log.csv", "--label", "click", "--out", "model")
    assert ran.status == 2 and REMEDY in ran.err
    with pytest.raises(ImportError, match=r"lowcross.nn needs torch.*lowcross\[torch\]"):
        lowcross.nn.CrossNet(8)


def test_a_machine_with_a_gpu_trains_on_its_cpu_and_says_why(run, monkeypatch):
    monkeypatch.setattr(hardware, "_GPU_FILES", ["log.csv"])
    ran = run("train", "log.csv", "--label", "click", "--out", "model", "--epochs", 1)
    assert ran.status == 0 and ran.err.count(REMEDY) == 1
    assert lowcross.load("model").settings["device"] == "cpu"


def test_compare_leaves_out_the_networks_that_need_pytorch(run, monkeypatch):
    monkeypatch.setattr("lowcross.experiments.trees.installed", list)
    ran = run("compare", "log.csv", "--label", "click", "--seeds", 1, "--json", *QUICK_FLAGS)
    assert {model["name"] for model in ran.json["models"]} == {"lowrank", "full", "lr", "mlp"}
    assert "'vector', 'fm', 'deepfm'" in ran.err and REMEDY in ran.err and not ran.json["failed"]


def test_the_kernel_takes_a_network_of_any_size(monkeypatch):
    expected = quick(clicks(300)).predict(clicks(20))
    monkeypatch.setattr(fused, "MOST_WEIGHTS", 1)
    assert np.array_equal(quick(clicks(300)).predict(clicks(20)), expected)


def test_too_little_memory_is_not_blamed_on_pytorch(monkeypatch):
    for module in (fused, memory):
        monkeypatch.setattr(module, "takes_bf16", lambda: False)
    with pytest.raises(lowcross.InputError, match="even at its leanest"):
        quick(clicks(300), memory="100MB")
