"""What each part of the default adds: the change in validation AUC when it is taken away."""

from pathlib import Path

import numpy as np
from harness import arguments, data_sets, heading, in_scratch, parts, row

import lowcross

CHANGES = {
    "no cross stack": {"model": "mlp"},
    "no tower": {"arrangement": "cross-only"},
    "no counters": {"counters": False},
    "no counters, no cross stack": {"counters": False, "model": "mlp"},
    "no counters of pairs": {"pairs": 0},
    "numbers only scaled": {"numbers": "scaled"},
    "no id dropout": {"id_dropout": 0},
    "no embedding decay": {"embedding_decay": 0},
    "no weight averaging": {"average": 0},
    "no whitening": {"whiten": 0, "curve_scale": 1},
    "LayerNorm in the cross stack": {"norm": "layer"},
    "rank 64": {"rank": 64},
}


def main(folder):
    options = arguments(__doc__, sets=Path, only=[""])

    def train(place, **changes):
        data, valid, _ = parts(place)
        settings = {"label": "label", "device": options.device, "precision": "fp32"} | changes
        return lowcross.train(data, valid=valid, cache=folder, **settings)

    def auc(place, **changes):
        return train(place, **changes).report["valid"]["auc"]

    places = data_sets(options.sets, options.only)
    defaults = [train(place) for place in places]
    seeds = [
        [default.report["valid"]["auc"], auc(place, seed=1), auc(place, seed=2)]
        for place, default in zip(places, defaults, strict=True)
    ]
    heading("", *(place.name for place in places))
    row("the default, mean of 3 seeds", *(f"{np.mean(aucs):.4f}" for aucs in seeds))
    row("their spread", *(f"{np.ptp(aucs):.4f}" for aucs in seeds))
    for name, changes in CHANGES.items():
        cells = []
        for place, default, aucs in zip(places, defaults, seeds, strict=True):
            same = changes.items() <= default.settings.items()
            cells.append("-" if same else f"{auc(place, **changes) - np.mean(aucs):+.4f}")
        row(name, *cells)


if __name__ == "__main__":
    in_scratch(main)
