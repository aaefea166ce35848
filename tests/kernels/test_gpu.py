"""The Triton kernels, as far as they can be tested without a GPU, and on one if there is one."""

import inspect
import os

import pytest
import torch
from support import python

from lowcross.kernels import checked, reference

triton = pytest.importorskip("triton")
from lowcross.kernels import gpu  # noqa: E402

NAMES = list(checked.examples(torch.float32))


def test_each_kernel_equals_its_twin_in_the_interpreter():
    script = """if True:
        import torch
        from lowcross.kernels import checked, gpu, reference
        def check(name, arguments, dtype=torch.float32):
            checked.check(getattr(gpu, name), getattr(reference, name), arguments, "cpu", dtype)
            print(name)
        for dtype, rows, size in ((torch.float32, 70, 5), (torch.float32, 1, 16), (torch.float16, 33, 1)):
            for name, arguments in (examples := checked.examples(dtype, rows, size)).items():
                check(name, arguments, dtype)
        check("gate_backward", (*examples["gate_backward"][:-1], False), dtype)
        (table, lag, squares), rows, grads, scale, step = examples["update_rows"]
        check("update_rows", ((table, lag[:, :0], squares), rows, grads, scale, step))
        check("update_rows", ((table, lag, squares), rows, grads + torch.inf, 0 * scale, step))
    """
    assert len(python("-c", script, env=os.environ | {"TRITON_INTERPRET": "1"}).split()) == 3 * len(NAMES) + 3


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", NAMES)
def test_each_kernel_compiles_for_ampere_and_hopper(name, capability, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    def compile_only(kernel, _grid, *arguments, **sizes):
        kinds = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32", torch.int64: "*i64"}
        types = [kinds[value.dtype] if torch.is_tensor(value) else "i32" for value in arguments]
        signature = dict(
            zip(inspect.signature(kernel.fn).parameters, types + ["constexpr"] * len(sizes), strict=True)
        )
        source = triton.compiler.ASTSource(kernel, signature, sizes)
        built.append(triton.compile(source, GPUTarget("cuda", capability, 32)).asm)

    built = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "_launch", compile_only)
    getattr(gpu, name)(*checked.examples(torch.bfloat16)[name])
    assert built[0]["cubin"] and f"sm_{capability}" in built[0]["ptx"]


def test_a_kernel_that_is_wrong_or_fails_gives_way_to_its_twin_with_a_warning(monkeypatch, caplog):
    for name in NAMES:
        monkeypatch.setattr(gpu, name, lambda *arguments, name=name: getattr(reference, name)(*arguments))
    monkeypatch.setattr(gpu, "update_rows", lambda *_: None)
    monkeypatch.setattr(gpu, "gate", lambda *_: 1 / 0)
    backend = checked.working_kernels(torch.device("cpu"), torch.float32)
    assert [name for name in NAMES if getattr(backend, name) is getattr(reference, name)] == [
        "gate",
        "update_rows",
    ]
    assert len(caplog.records) == 2 and "gate failed its check (division by zero)" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_kernel_passes_its_check_on_the_device(dtype):
    backend = checked.checked_backend(torch.device("cuda"), dtype)
    assert all(getattr(backend, name) is getattr(gpu, name) for name in NAMES)
