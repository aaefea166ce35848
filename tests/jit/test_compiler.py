import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

import lowcross


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(
        Path(lowcross.__file__).parent, tmp_path / "lowcross", ignore=shutil.ignore_patterns("__pycache__")
    )


@pytest.mark.parametrize("home_is_writable", [False, True])
def test_kernels_in_a_folder_that_cannot_be_written_are_read(package, tmp_path, home_is_writable):
    command = [sys.executable, "-c"]
    if os.geteuid() == 0:  # Root gives up its right to write anywhere.
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, or a user other than root")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]
    (home := tmp_path / "home").mkdir()
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
    source = package / "jit/sample.py"
    source.write_text("from lowcross.jit.compiler import serial\n@serial\ndef twice(x):\n    return 2 * x\n")

    def start(value):
        """Whether the kernel awaited caching, its result, and whether it was read from a cache."""
        script = "from lowcross.jit import compiler; from lowcross.jit.sample import twice as f;"
        script += f"print(compiler.awaits_caching(f), f({value}), bool(f.stats.cache_hits))"
        return subprocess.check_output([*command, script], cwd=tmp_path, env=environment, text=True).strip()

    assert start(1) == "True 2 False"
    os.utime(source, (1e9, 1e9))  # An image keeps only whole seconds.
    for folder in [source.parent / "__pycache__", *[home] * (not home_is_writable)]:
        folder.chmod(0o555)
    assert start(1) == "False 2 True"
    assert start(1.5) == "False 3.0 False"  # What the image lacks is kept wherever it can be.
    assert start(1.5) == f"False 3.0 {home_is_writable}"


def test_a_cached_kernel_is_rebuilt_when_a_file_that_it_calls_changes(package, tmp_path):
    header = "from lowcross.jit.compiler import serial\n"
    caller = "from lowcross.jit.callee import inner\n@serial\ndef outer():\n    return inner()\n"
    (package / "jit/caller.py").write_text(header + caller)
    script = "from lowcross.jit.caller import outer; print(outer(), sum(outer.stats.cache_hits.values()))"
    for value, expected in ((1, "1 0"), (1, "1 1"), (22, "22 0")):
        (package / "jit/callee.py").write_text(f"{header}@serial\ndef inner():\n    return {value}\n")
        assert python("-c", script, cwd=tmp_path).strip() == expected


def test_a_cached_kernel_is_rebuilt_when_a_constant_from_another_package_changes(package, tmp_path):
    header = "from lowcross.jit.compiler import serial\nfrom lowcross.sample import (\n    EPSILON,\n)\n"
    (package / "jit/sample.py").write_text(f"{header}@serial\ndef get():\n    return EPSILON\n")
    script = "from lowcross.jit.sample import get; print(get(), sum(get.stats.cache_hits.values()))"
    for value, expected in (("0.5", "0.5 0"), ("1 / 2", "0.5 1"), ("0.25", "0.25 0")):
        (package / "sample.py").write_text(f"EPSILON = {value}\n")
        assert python("-c", script, cwd=tmp_path).strip() == expected


def test_kernels_keep_to_the_processor_that_numba_is_told_of():
    script = """
import numpy as np
from lowcross.jit import compiler, linear
x, weight = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((9, 5), (5, 20)))
product = linear.Linear(weight, np.zeros(20, "f"))(x)
print(len(compiler.CPU_FEATURES), np.allclose(product, x @ weight, atol=1e-5))
"""
    others = {name: value for name, value in os.environ.items() if name != "NUMBA_CPU_FEATURES"}
    assert python("-c", script, env=others | {"NUMBA_CPU_NAME": "generic"}).split() == ["0", "True"]
