"""LightGBM and CatBoost on the encoded rows, for `compare`. They get ids and numbers, and no counters."""

import time
from importlib.util import find_spec
from typing import Any

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.dataset.store import Store
from lowcross.features.encoder import Encoder

LIBRARIES = ("lightgbm", "catboost")
_LIST_SLOTS = 3  # a list's last values, each as a categorical column
_PATIENCE = 100  # rounds


def installed() -> list[str]:
    """The libraries that can take part."""
    return [name for name in LIBRARIES if find_spec(name)]


def _table(encoder: Encoder, store: Store, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes and numbers. Scaling keeps a number's order, which is all that a tree reads."""
    codes = store.take("codes", rows)
    layout = encoder.layout
    numbers = store.take("values", rows)[:, layout.scaled_columns].copy()
    slots: list[int] = []
    for item in encoder.fields:
        if not item.knots:
            slots += layout.slots(item)[:_LIST_SLOTS]
        elif item.slots:
            numbers[encoder.is_blank(codes, item), layout.value_columns(item)[0]] = np.nan
    return codes[:, slots] + 1, numbers


def run(name: str, dataset: Dataset, store: Store, rows: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Train with the library's defaults and early stopping. Returns the rows' logits, and the seconds."""
    parts = [
        (dataset.train, np.arange(len(dataset.train))),
        (dataset.valid, np.arange(len(dataset.valid))),
        (store, rows),
    ]
    tables = [
        (*_table(dataset.encoder, *part), *(part[0].take(n, part[1]) for n in ("labels", "weights")))
        for part in parts
    ]
    started = time.perf_counter()
    logits = (_lightgbm if name == "lightgbm" else _catboost)(tables, seed % 2**31)
    return np.asarray(logits, np.float32), time.perf_counter() - started


def _lightgbm(tables: list[Any], seed: int) -> Any:
    import lightgbm

    ids = list(range(tables[0][0].shape[1]))
    arrays = [np.hstack([codes, numbers]) for codes, numbers, _, _ in tables]
    train, valid = (
        lightgbm.Dataset(array, labels, weight=weights, categorical_feature=ids)
        for array, (_, _, labels, weights) in zip(arrays[:2], tables, strict=False)
    )
    options = {"objective": "binary", "learning_rate": 0.05, "seed": seed, "verbose": -1}
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(options, train, 5000, [valid], callbacks=[stop]).predict(arrays[2], raw_score=True)


def _catboost(tables: list[Any], seed: int) -> Any:
    import catboost
    import pandas  # which CatBoost itself requires

    ids = list(range(tables[0][0].shape[1]))
    train, valid, test = (
        catboost.Pool(
            pandas.concat([pandas.DataFrame(codes), pandas.DataFrame(numbers)], axis=1, ignore_index=True),
            labels,
            cat_features=ids,
            weight=weights,
        )
        for codes, numbers, labels, weights in tables
    )
    model = catboost.CatBoostClassifier(random_seed=seed, verbose=False, allow_writing_files=False)
    model.fit(train, eval_set=valid, early_stopping_rounds=_PATIENCE)
    return model.predict(test, prediction_type="RawFormulaVal")
