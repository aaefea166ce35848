"""A GPU: the time and peak memory of the step and of the layer, beside a peer's.

The peer is TorchRec where it is installed for this device, and otherwise plain PyTorch.
"""

import gc
import io
import sys
from contextlib import redirect_stdout
from functools import partial

import layer
import torch
from harness import alternate, arguments, heading, in_scratch, ratio, row, spread
from logs import BATCH, CRITEO_SHAPE, write_criteo
from peer_steps import has_torchrec, rows_per_second

import lowcross
from lowcross.cli import main as command


def main(folder):
    options = arguments(__doc__, device="cuda", rounds=3, rows=1_000_000, steps=300)
    device = options.device
    log = write_criteo(folder / "log.parquet", options.rows, every_id=options.rows >= 500_000)
    valid = write_criteo(folder / "valid.parquet", 5000)

    def ours(precision):
        words = ["train", log, "--valid", valid, "--label", "label", "--out", folder / "model", "--overwrite"]
        words += [*CRITEO_SHAPE, "--epochs", 1, "--min-count", 1, "--cache", folder / "cache", "--quiet"]
        with redirect_stdout(io.StringIO()):
            if status := command([*map(str, words), "--device", device, "--precision", precision]):
                sys.exit(status)
        return lowcross.load(folder / "model").report["rows_per_second"]

    def measured(train):
        """A step's milliseconds, and the run's peak megabytes on the device."""
        gc.collect()
        if device == "cpu":
            return 1e3 * BATCH / train(), float("nan")
        torch.cuda.reset_peak_memory_stats(device)
        return 1e3 * BATCH / train(), torch.cuda.max_memory_allocated(device) / 1e6

    peer = "torchrec" if has_torchrec(device) else "plain"
    contenders = {}
    for precision in layer.precisions(device):
        theirs = partial(rows_per_second, peer, precision, torch.device(device), options.steps)
        contenders[f"lowcross, {precision}"] = partial(measured, partial(ours, precision))
        contenders[f"{peer}, {precision}"] = partial(measured, theirs)
    results = alternate(contenders, options.rounds)
    times = {name: [time for time, _ in rounds] for name, rounds in results.items()}
    best = min((values for name, values in times.items() if name.startswith(peer)), key=min)
    heading("a step on the Criteo shape", "ms", "as fast as the peer's best", "peak MB")
    for name, rounds in results.items():
        row(name, spread(times[name], ".2f"), ratio(best, times[name]), f"{rounds[-1][1]:,.0f}")
    layer.table(options)


if __name__ == "__main__":
    in_scratch(main)
