"""The recipe's claims under `--preset dcn42`, with equal epochs: on a real set and on wide generated ones."""

from pathlib import Path

import numpy as np
import tables
from harness import arguments, heading, in_scratch, lowcross, mean, parts, row
from peer_trees import categorical, read_set

from lowcross import train

# Each claim's number, and the changes to the recipe that test it.
CHANGES = [("all", {})]
CHANGES += [(1, {"model": name}) for name in ("lr", "fm", "deepfm", "full")]
CHANGES += [(4, {"cross_layers": count}) for count in (1, 2, 4, 6)] + [
    (4, {"cross_layers": 6, "norm": "both"})
]
CHANGES += [(5, {"learning_rate": rate}) for rate in (1e-4, 1e-3)]
CHANGES += [(5, {"input_norm": True, "learning_rate": rate}) for rate in (1e-4, 3e-4, 1e-3)]
CHANGES += [(6, {"batch_norm_after": True}), (7, {"embedding_size": 32}), (8, {"cross_dropout": 0.3})]
CHANGES += [(9, {"arrangement": "tower-first"}), (10, {"batch_size": 256, "accumulate": 4})]
CHANGES += [(10, {"precision": "bf16"})] + [(11, {"rank": rank}) for rank in (2, "sqrt", 64)]


def flags(changes):
    """Settings as one would type them."""
    words = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in changes.items())
    return " ".join(words)


def real(options, folder):
    data, valid, test = parts(options.set)
    fixed = {
        "preset": "dcn42",
        "epochs": options.epochs,
        "patience": options.epochs,
        "device": options.device,
    }
    fixed["categorical"] = categorical(read_set(options.set)[0])
    heading("claim", "change", "test AUC", "last training loss", "dense weights", "findings")
    for claim, changes in CHANGES:
        if any(options.only) and claim not in options.only:
            continue
        reports = [
            train(
                data, valid=valid, test=test, label="label", cache=folder, seed=seed, **fixed | changes
            ).report
            for seed in range(options.seeds)
        ]
        row(
            claim,
            f"`{flags(changes)}`" if changes else "the recipe",
            mean([report["test"]["auc"] for report in reports]),
            f"{np.mean([report['history'][-1]['train_logloss'] for report in reports]):.4f}",
            f"{reports[0]['parameters'] - reports[0]['embedding_parameters']:,}",
            ", ".join(sorted({item["check"] for report in reports for item in report["findings"]})),
        )


def wide(options, folder):
    heading("claim", "width", "change", "test AUC", "weights", "s an epoch", "peak MB")
    for claim, fields, changes in (
        *((2, 125, {"model": model}) for model in ("lowrank", "full")),
        (7, 125, {"embedding_size": 32}),
        (10, 125, {"precision": "bf16"}),
        *((3, 320, {"model": model}) for model in ("lowrank", "full")),
    ):
        data = folder / f"{fields}.parquet"
        tables.many_ids(12_800, fields, np.random.default_rng(0)).to_parquet(data)
        words = [
            "train",
            data,
            "--label",
            "label",
            "--preset",
            "dcn42",
            "--epochs",
            2,
            *flags(changes).split(),
        ]
        words += ["--device", options.device, "--out", folder / "model", "--overwrite"]
        runs = [lowcross(*words, "--seed", seed) for seed in range(options.seeds)]
        row(
            *(claim, f"{runs[0]['width']:,}", f"`{flags(changes)}`"),
            *(mean([run["test"]["auc"] for run in runs]), f"{runs[0]['parameters']:,}"),
            f"{np.median([run['training_rows'] / run['rows_per_second'] for run in runs]):.1f}",
            f"{np.median([run['resident'] for run in runs]) / 1e6:,.0f}",
        )


def main(folder):
    options = arguments(__doc__, set=Path, seeds=3, epochs=5, only=[0], tables=["real", "wide"])
    for name in options.tables:
        {"real": real, "wide": wide}[name](options, folder)


if __name__ == "__main__":
    in_scratch(main)
