"""LightGBM and CatBoost on the encoded rows, for `compare`. They get ids and numbers, and no counters."""

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.dataset.store import Store
from lowcross.errors import InputError
from lowcross.features.encoder import Encoder
from lowcross.files import drafts
from lowcross.schema.layout import EMPTY
from lowcross.threads import thread_count

LIBRARIES = ("lightgbm", "catboost")
_LIST_SLOTS = 3  # a list's last values, each as a categorical column
_PATIENCE = 100  # rounds
# On macOS, LightGBM and PyTorch each bring an OpenMP runtime, and a process that starts both is aborted.
_LIGHTGBM_APART = sys.platform == "darwin"


def installed() -> list[str]:
    """The libraries that can take part."""
    return [name for name in LIBRARIES if find_spec(name)]


def _table(encoder: Encoder, store: Store, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes and numbers. Scaling keeps a number's order, which is all that a tree reads."""
    codes = store.take("codes", rows)
    layout = encoder.layout
    numbers = store.take("values", rows)[:, layout.scaled_columns].copy()
    ids = [codes[:, :0]]
    for item in encoder.fields:
        if not item.knots and item.new_share < 0.2:  # Trees overfit the ids that soon give way to new ones.
            ids.append(_newest(codes[:, layout.slots(item)]))
        elif item.knots and item.slots:
            numbers[encoder.is_blank(codes, item), layout.value_columns(item)[0]] = np.nan
    return np.hstack(ids) + 1, numbers


def _newest(codes: np.ndarray) -> np.ndarray:
    """Each row's last few codes, the newest first, so that a column means the same for any length of list."""
    backwards = codes[:, ::-1]
    order = np.argsort(backwards == EMPTY, axis=1, kind="stable")
    return np.take_along_axis(backwards, order[:, :_LIST_SLOTS], axis=1)


def run(
    name: str,
    dataset: Dataset,
    store: Store,
    rows: np.ndarray,
    seed: int,
    label: int = 0,
    negative_rate: float = 1.0,
) -> tuple[np.ndarray, float]:
    """Train with the library's defaults and early stopping. Returns the rows' logits, and the seconds."""
    parts = [
        (dataset.train, np.arange(len(dataset.train))),
        (dataset.valid, np.arange(len(dataset.valid))),
        (store, rows),
    ]
    tables = []
    for part, chosen in parts:
        codes, numbers = _table(dataset.encoder, part, chosen)
        if dataset.labels.positions:  # The networks are measured with it too.
            numbers = np.column_stack([numbers, part.take("positions", chosen)])
        shares, masses = dataset.labels.targets(part.take("labels", chosen), negative_rate)
        tables.append((codes, numbers, shares[:, label], masses[:, label] * part.take("weights", chosen)))
    started = time.perf_counter()
    grow = _catboost if name == "catboost" else _lightgbm_apart if _LIGHTGBM_APART else _lightgbm
    logits = grow(tables, seed % 2**31, thread_count())
    return np.asarray(logits, np.float32), time.perf_counter() - started


def _lightgbm(tables: list[Any], seed: int, threads: int) -> Any:
    import lightgbm

    ids = list(range(tables[0][0].shape[1]))
    arrays = [np.hstack([codes, numbers]) for codes, numbers, _, _ in tables]
    train, valid = (
        lightgbm.Dataset(array, labels, weight=weights, categorical_feature=ids)
        for array, (_, _, labels, weights) in zip(arrays[:2], tables, strict=False)
    )
    options = {
        "objective": "cross_entropy" if (tables[0][2] % 1).any() else "binary",
        "learning_rate": 0.05,
        "seed": seed,
        "num_threads": threads,
        "verbose": -1,
    }
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    model = lightgbm.train(options, train, 5000, [valid], callbacks=[stop])
    return model.predict(arrays[2], raw_score=True, num_threads=threads)


def _lightgbm_apart(tables: list[Any], seed: int, threads: int) -> Any:
    """Run this file as a program, which never loads PyTorch."""
    with drafts(Path(gettempdir()), 0o700) as folder:
        for index, table in enumerate(tables):
            np.savez(folder / f"{index}.npz", *table)
        command = [sys.executable, "-P", "-m", __name__, str(folder), str(seed), str(threads)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise InputError(f"LightGBM failed: {done.stderr[-300:]}")
        return np.load(folder / "logits.npy")


def _catboost(tables: list[Any], seed: int, threads: int) -> Any:
    import catboost
    import pandas  # which CatBoost itself requires

    ids = list(range(tables[0][0].shape[1]))
    train, valid, test = (
        catboost.Pool(
            pandas.concat([pandas.DataFrame(codes), pandas.DataFrame(numbers)], axis=1, ignore_index=True),
            labels,
            cat_features=ids,
            weight=weights,
            thread_count=threads,
        )
        for codes, numbers, labels, weights in tables
    )
    model = catboost.CatBoostClassifier(
        loss_function="CrossEntropy" if (tables[0][2] % 1).any() else "Logloss",
        random_seed=seed,
        thread_count=threads,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(train, eval_set=valid, early_stopping_rounds=_PATIENCE)
    return model.predict(test, prediction_type="RawFormulaVal", thread_count=threads)


if __name__ == "__main__":
    _folder = Path(sys.argv[1])
    _tables = [list(np.load(path).values()) for path in sorted(_folder.glob("*.npz"))]
    np.save(_folder / "logits.npy", _lightgbm(_tables, *map(int, sys.argv[2:])))
