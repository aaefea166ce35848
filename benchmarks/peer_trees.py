"""CatBoost as its users run it: on raw columns, told which are categorical, with early stopping."""

import time

import pandas as pd
from catboost import CatBoostClassifier, Pool
from harness import parts
from sklearn.metrics import log_loss, roc_auc_score


def categorical(frame):
    """Text and columns named as ids. In a table of nothing but integers, every column."""
    features = frame.drop(columns="label", errors="ignore")
    if all(dtype.kind == "i" for dtype in features.dtypes) and features.min().min() >= 0:
        return list(features)
    return [name for name in features if features[name].dtype.kind not in "if" or name.endswith("_id")]


def with_text(frame, names):
    return frame.assign(**{name: frame[name].fillna("").astype(str) for name in names})


def read_set(place):
    """The train, valid and test frames."""
    return [pd.read_csv(path, low_memory=False) for path in parts(place)]


def fit_catboost(train, valid, device="cpu", names=None, **options):
    """The model, and the seconds that fitting alone took. `names` are the categorical columns."""
    names = categorical(train) if names is None else names
    pools = [
        Pool(with_text(part, names).drop(columns="label"), part["label"], names) for part in (train, valid)
    ]
    task = "CPU" if device == "cpu" else "GPU"
    model = CatBoostClassifier(verbose=False, allow_writing_files=False, task_type=task, **options)
    started = time.perf_counter()
    model.fit(pools[0], eval_set=pools[1], early_stopping_rounds=100)
    return model, time.perf_counter() - started


def tree_metrics(model, frame):
    """AUC and log loss."""
    names = [model.feature_names_[index] for index in model.get_cat_feature_indices()]
    scores = model.predict_proba(with_text(frame, names)[model.feature_names_])[:, 1]
    return roc_auc_score(frame["label"], scores), log_loss(frame["label"], scores)
