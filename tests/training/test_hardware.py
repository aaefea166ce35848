import pytest
import torch

from lowcross import InputError
from lowcross.training.hardware import choose_device


def test_a_gpu_that_pytorch_cannot_run_on_is_passed_over_or_refused(monkeypatch, caplog):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert choose_device("auto") == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(InputError, match=r"no kernel image.*--device cpu"):
        choose_device("cuda:0")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    assert choose_device("auto") == "cuda"
