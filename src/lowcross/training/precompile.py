"""On a first run, compiles the training kernel in a second process while this one reads the data."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from lowcross.jit import lookup, step
from lowcross.jit.compiler import awaits_caching
from lowcross.jit.linear import Linear
from lowcross.jit.product import LANES
from lowcross.progress import Progress, logger
from lowcross.threads import thread_count

_SCRIPT = """
import sys
sys.path[:] = sys.argv[1:]
from lowcross.jit import step
step.train.compile(step.signature())
"""


@dataclass(frozen=True)
class Compiler:
    """The second process, if there is one."""

    process: subprocess.Popen | None = None
    progress: Progress = field(default_factory=Progress)

    def wait(self) -> None:
        """Return once it has finished."""
        if self.process and self.process.poll() is None:
            self.progress.start("Compiling kernels")
            # Batches and validation will need these kernels, so they compile meanwhile.
            slots, chances = np.zeros(1, np.int32), np.zeros(1, np.float32)
            lookup.hide_ids(lookup.table_rows(slots[None], slots, slots), chances, chances, slots, 0)
            for outputs in (1, LANES):
                Linear(np.zeros((1, outputs)), np.zeros(outputs))(np.zeros((1, 1), np.float32))
            self.process.wait()


@contextmanager
def compiling_ahead(needed: bool, progress: Progress) -> Iterator[Compiler]:
    """Fill Numba's cache meanwhile. Should that fail, the first step compiles the kernel as usual."""
    process = None
    if needed and awaits_caching(step.train):
        logger.info("Compiling kernels for this processor. Only the first run after installing does this.")
        if thread_count() > 1:
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                process = subprocess.Popen(
                    [sys.executable, "-c", _SCRIPT, *sys.path], stdin=quiet, stdout=quiet, stderr=quiet
                )
    try:
        yield Compiler(process, progress)
    finally:
        if process:
            process.kill()
            process.wait()
