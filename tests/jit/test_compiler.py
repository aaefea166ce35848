import os
import shutil
from pathlib import Path

from support import python

import lowcross


def test_a_cached_kernel_is_rebuilt_when_a_file_that_it_calls_changes(tmp_path):
    package = shutil.copytree(
        Path(lowcross.__file__).parent, tmp_path / "lowcross", ignore=shutil.ignore_patterns("__pycache__")
    )
    header = "from lowcross.jit.compiler import serial\n"
    caller = "from lowcross.jit.callee import inner\n@serial\ndef outer():\n    return inner()\n"
    (package / "jit/caller.py").write_text(header + caller)
    script = "from lowcross.jit.caller import outer; print(outer(), sum(outer.stats.cache_hits.values()))"
    for value, expected in ((1, "1 0"), (1, "1 1"), (22, "22 0")):
        (package / "jit/callee.py").write_text(f"{header}@serial\ndef inner():\n    return {value}\n")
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
