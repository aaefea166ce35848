"""What bf16 and accumulation do to validation AUC, beside the spread between seeds."""

from pathlib import Path

import numpy as np
from harness import arguments, heading, parts, row

import lowcross


def main():
    options = arguments(__doc__, set=Path, seeds=3)
    data, valid, _ = parts(options.set)

    def aucs(**changes):
        settings = {"label": "label", "device": options.device, "precision": "fp32", "batch_size": 1024}
        runs = (lowcross.train(data, valid=valid, seed=s, **settings | changes) for s in range(options.seeds))
        return np.array([model.report["valid"]["auc"] for model in runs])

    base = aucs()
    print(f"{options.set.name} in fp32: AUC {base.mean():.4f}, with a spread of {np.ptp(base):.4f}.")
    heading("change", "mean change in AUC")
    row("`--batch-size 256 --accumulate 4`", f"{(aucs(batch_size=256, accumulate=4) - base).mean():+.4f}")
    row("`--precision bf16`", f"{(aucs(precision='bf16') - base).mean():+.4f}")


if __name__ == "__main__":
    main()
