"""Training speed on the Criteo shape, and what the size of the table costs."""

import statistics
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from harness import alternate, arguments, ceiling, heading, in_scratch, lowcross, output, ratio, row, spread
from logs import CRITEO_SHAPE, LAYERS, RANK, TOWER, write_criteo
from peer_steps import WIDTH

from lowcross.training.hardware import has_bf16

# Two operations a weight and row going forward, and four going back.
OPERATIONS = 6 * (2 * WIDTH * RANK * LAYERS + sum(a * b for a, b in pairwise([WIDTH, *TOWER])))


def ours(data, valid, *flags):
    """`rows_per_second` as the command reports it: loading and shuffling count."""
    once = ["--epochs", 1, "--min-count", 1, "--cache", data.with_suffix(".cache"), "--overwrite"]
    report = lowcross(
        "train", data, "--valid", valid, "--label", "label", "--out", data.parent / "model", *once, *flags
    )
    return report["rows_per_second"]


def peer(*words):
    return float(output(sys.executable, Path(__file__).with_name("peer_steps.py"), *words))


def main(folder):
    options = arguments(__doc__, rounds=5)
    device = options.device
    precisions = {"fp32": torch.float32} | (
        {"bf16": torch.bfloat16} if has_bf16(torch.device(device)) else {}
    )
    top = max(ceiling(device, dtype) for dtype in precisions.values())
    valid = write_criteo(folder / "valid.parquet", 5000)
    train = partial(
        ours, write_criteo(folder / "log.parquet", 500_000, every_id=True), valid, "--device", device
    )
    contenders = {"lowcross": partial(train, *CRITEO_SHAPE)}
    contenders |= {f"TorchRec, {name}": partial(peer, "torchrec", name, device, 250) for name in precisions}
    contenders["the recipe in plain PyTorch"] = partial(peer, "recipe", "fp32", device, 30)
    contenders["lowcross, default preset"] = train
    results = alternate(contenders, options.rounds)
    print(f"Ceiling: {top / 1e9:.0f} GFLOP/s.")
    heading("contender", "rows a second", "lowcross is", "of ceiling")
    for name, speeds in results.items():
        compared = ratio(results["lowcross"], speeds), f"{statistics.median(speeds) * OPERATIONS / top:.0%}"
        row(name, spread(speeds), *(("", "") if "default" in name else compared))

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
