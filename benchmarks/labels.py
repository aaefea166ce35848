"""Four labels in one model, beside a model for each, on KuaiRand.

SETS holds the folder kuairand. LightGBM predicts the seconds from the same encoded rows, counters included.
"""

import logging
import time
from contextlib import closing
from pathlib import Path

import lightgbm
import numpy as np
from harness import arguments, heading, in_scratch, mean, ratio, row, timed_logs

import lowcross
from lowcross.dataset.log_files import open_log
from lowcross.progress import Progress
from lowcross.schema.config import parse_options, with_preset
from lowcross.training.job import Job

LABELS = ["is_click", "long_view", "is_like", "watch_seconds"]


def chosen(labels):
    numeric = [name for name in labels if name == LABELS[-1]]
    return {
        "label": labels,
        "value_label": numeric,
        "drop": [n for n in LABELS if n not in labels],
        "time": "time",
    }


def trees_error(files, join, folder):
    """The test error of the better of two objectives, with or without ids, by the validation rows."""
    log = open_log(*files, with_preset(parse_options(chosen(LABELS[::-1]))), join)
    with closing(Job(log, folder, Progress())) as job:
        dataset, found = job.prepare(), []
        layout, stores = dataset.encoder.layout, (dataset.train, dataset.valid, dataset.test)
        singles = [layout.slots(item)[0] for item in layout.embedded if item.slots == 1 and not item.knots]
        for objective, slots in ((name, slots) for name in ("l2", "poisson") for slots in (singles, [])):
            train, valid, test = (
                (np.hstack([s["codes"][:, slots], s["values"]]), s["labels"][:, 0].copy()) for s in stores
            )
            sets = [
                lightgbm.Dataset(*part, categorical_feature=list(range(len(slots))))
                for part in (train, valid)
            ]
            options = {"objective": objective, "metric": "l2", "learning_rate": 0.05, "verbose": -1}
            model = lightgbm.train(
                options, sets[0], 3000, sets[1:], callbacks=[lightgbm.early_stopping(50, verbose=False)]
            )
            found.append([np.mean((model.predict(x) - y) ** 2) for x, y in (valid, test)])
    return min(found)[1]


def main(folder):
    options = arguments(__doc__, sets=Path, seeds=3)
    logging.getLogger("lowcross").setLevel(logging.ERROR)
    ((_, files, common, _),) = timed_logs(options.sets, ["kuairand"])

    def run(labels, seed):
        started = time.perf_counter()
        model = lowcross.train(
            files[0], valid=files[1], test=files[2], join=common["join"], seed=seed, **chosen(labels)
        )
        return model.report["test"] | {"seconds": time.perf_counter() - started}

    runs = [
        {"all": run(LABELS, seed)} | {name: run([name], seed) for name in LABELS}
        for seed in range(options.seeds)
    ]
    heading("label", "metric", "in one model", "in its own")
    for name, key, form in [
        *((name, "auc", ".4f") for name in LABELS[:3]),
        (LABELS[3], "mse", ".0f"),
        (LABELS[3], "calibration", ".3f"),
    ]:
        together, alone = [r["all"]["labels"][name][key] for r in runs], [r[name][key] for r in runs]
        row(name, key, mean(together, form), mean(alone, form))
    times = [r["all"]["seconds"] for r in runs], [r[LABELS[0]]["seconds"] for r in runs]
    print(f"\nFour labels take {ratio(*times)} the time of the first alone.")
    print(f"LightGBM's squared error on {LABELS[3]} is {trees_error(files, common['join'], folder):.0f}.")


if __name__ == "__main__":
    in_scratch(main)
