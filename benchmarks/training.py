"""Training speed on the Criteo shape: beside TorchRec, with AVX2 alone, by threads, and by table size."""

import statistics
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

from harness import alternate, arguments, ceiling, heading, in_scratch, lowcross, output, ratio, row, spread
from layer import precisions
from logs import CRITEO_SHAPE, LAYERS, RANK, TOWER, write_criteo
from peer_steps import WIDTH

from lowcross.cpus import allowed_cpus

# Two operations a weight and row going forward, and four going back.
OPERATIONS = 6 * (2 * WIDTH * RANK * LAYERS + sum(a * b for a, b in pairwise([WIDTH, *TOWER])))


# This holds Numba, PyTorch and its libraries to AVX2.
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= dict.fromkeys(["ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS"], "AVX2")


def ours(data, valid, *flags, **environment):
    """`rows_per_second` as the command reports it: loading and shuffling count."""
    once = ["--epochs", 1, "--min-count", 1, "--cache", data.with_suffix(".cache"), "--overwrite"]
    report = lowcross(
        "train",
        data,
        "--valid",
        valid,
        "--label",
        "label",
        "--out",
        data.parent / "model",
        *once,
        *flags,
        **environment,
    )
    return report["rows_per_second"]


def peer(*words, **environment):
    return float(output(sys.executable, Path(__file__).with_name("peer_steps.py"), *words, **environment))


def main(folder):
    options = arguments(__doc__, rounds=3)
    device = options.device
    top = max(ceiling(device, dtype) for dtype in precisions(device).values())
    valid = write_criteo(folder / "valid.parquet", 5000)
    train = partial(
        ours, write_criteo(folder / "log.parquet", 500_000, every_id=True), valid, "--device", device
    )
    contenders = {"lowcross": partial(train, *CRITEO_SHAPE)}
    contenders |= {
        f"TorchRec, {name}": partial(peer, "torchrec", name, device, 150) for name in precisions(device)
    }
    contenders["the recipe in plain PyTorch"] = partial(peer, "recipe", "fp32", device, 15)
    contenders["lowcross, default preset"] = train
    results = alternate(contenders, options.rounds)
    print(f"Ceiling: {top / 1e9:.0f} GFLOP/s.")
    heading("contender", "rows a second", "lowcross is", "of ceiling")
    for name, speeds in results.items():
        compared = ratio(results["lowcross"], speeds), f"{statistics.median(speeds) * OPERATIONS / top:.0%}"
        row(name, spread(speeds), *(("", "") if "default" in name else compared))

    if device == "cpu":
        contenders = {
            "lowcross": partial(train, *CRITEO_SHAPE, **AVX2),
            "TorchRec": partial(peer, "torchrec", "fp32", device, 150, **AVX2),
        }
        first, second = alternate(contenders, options.rounds).values()
        print(
            f"\nHeld to AVX2 and float32: {spread(first)}"
            f" against TorchRec's {spread(second)}, {ratio(first, second)}."
        )
        counts = [2**power for power in range(allowed_cpus().bit_length())]
        results = alternate(
            {count: partial(train, *CRITEO_SHAPE, "--threads", count) for count in counts}, options.rounds
        )
        heading("threads", "rows a second", "as fast as one")
        for count, speeds in results.items():
            row(count, spread(speeds), ratio(speeds, results[1]))

    contenders = {}
    for size in (10_000, 10_000_000):
        path = folder / f"{size}.parquet"
        write_criteo(path, 400_000, every_id=True, cardinalities=[size // 26] * 26)
        contenders[size] = partial(ours, path, valid, "--device", device, *CRITEO_SHAPE)
    small, large = alternate(contenders, options.rounds).values()
    print(
        f"\nRows a second with ten thousand embedding rows: {spread(small)}; with ten million:"
        f" {spread(large)}."
    )
    print(f"A step takes {ratio(small, large)} as long.")


if __name__ == "__main__":
    in_scratch(main)
