"""What each part of the default adds: the change in AUC when it is taken away.

The cross stack is judged on the test rows of every table and log, over several seeds. The other parts are
judged on the validation rows of a few tables, with one seed.
"""

import logging
from functools import cache
from pathlib import Path

import numpy as np
from harness import arguments, data_sets, heading, in_scratch, mean, parts, row, timed_logs

import lowcross

CHANGES = {
    "no tower": {"arrangement": "cross-only"},
    "no counters": {"counters": False},
    "no counters of pairs": {"pairs": 0},
    "numbers only scaled": {"numbers": "scaled"},
    "no id dropout": {"id_dropout": 0},
    "no embedding decay": {"embedding_decay": 0},
    "no weight averaging": {"average": 0},
    "random cross weights at the start": {"identity_start": False},
    "LayerNorm in the cross stack": {"norm": "layer"},
}


def main(folder):
    options = arguments(__doc__, sets=Path, seeds=3, only=[""], few=["bank", "criteo", "magic"])
    logging.getLogger("lowcross").setLevel(logging.ERROR)
    jobs = {place.name: (parts(place), {"label": "label"}) for place in data_sets(options.sets, options.only)}
    jobs |= {name: (files, own | keys) for name, files, own, keys in timed_logs(options.sets, options.only)}

    @cache
    def report(name, **changes):
        (data, valid, test), settings = jobs[name]
        return lowcross.train(
            data, valid=valid, test=test, cache=folder, device=options.device, **settings | changes
        ).report

    def aucs(name, part, **changes):
        return np.array([report(name, seed=seed, **changes)[part]["auc"] for seed in range(options.seeds)])

    heading("set", "test AUC", "without the cross stack", "the stack adds")
    for name in jobs:
        whole, plain = aucs(name, "test"), aucs(name, "test", model="mlp")
        row(name, mean(whole), mean(plain), f"{(whole - plain).mean():+.4f}")
    few = [name for name in options.few if name in jobs]
    heading("", *few)
    row("the default", *(mean(aucs(name, "valid")) for name in few))
    for change, own in CHANGES.items():
        row(
            change,
            *(
                f"{report(name, seed=0, **own)['valid']['auc'] - aucs(name, 'valid').mean():+.4f}"
                for name in few
            ),
        )


if __name__ == "__main__":
    in_scratch(main)
