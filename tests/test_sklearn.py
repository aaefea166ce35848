import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import clicks

import lowcross
from lowcross.sklearn import DCNClassifier

SMALL = {"epochs": 8, "tower": (16,), "learning_rate": 0.02, "batch_size": 64, "device": "cpu"}
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": "repeating rows changes the split and the batches",
}


@parametrize_with_checks([DCNClassifier(**SMALL)], expected_failed_checks=lambda _: CANNOT_APPLY)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_raw_frames_in_a_pipeline_a_search_and_cross_validation():
    frame = clicks(1500).assign(noise=np.arange(1500) % 2)
    X, y = frame.drop(columns="click"), frame["click"].map({0: "left", 1: "stayed"})
    pipeline = make_pipeline(FunctionTransformer(), DCNClassifier(**SMALL))
    assert cross_val_score(pipeline, X, y, cv=2, scoring="roc_auc").min() > 0.7
    search = GridSearchCV(DCNClassifier(**SMALL), {"rank": [2, 4]}, cv=2, error_score="raise").fit(X, y)
    best = search.best_estimator_
    assert set(best.predict(X)) == {"left", "stayed"} and best.model_.settings["rank"] == best.rank
    assert best.feature_importances_.sum() == pytest.approx(1) and best.feature_importances_.argmin() == 3


def test_weights_move_the_scores():
    frame = clicks(1500)
    X, y = frame.drop(columns="click"), frame["click"]
    plain, heavy = (
        DCNClassifier(**SMALL).fit(X, y, weights).predict_proba(X) for weights in (None, 1 + 9 * y)
    )
    assert heavy[:, 1].mean() > plain[:, 1].mean() + 0.2


def test_sampling_is_undone_for_the_class_that_is_named_positive():
    X = clicks()
    y = X.pop("click")

    def scores(labels, **options):
        estimator = lowcross.sklearn.DCNClassifier(epochs=2, options={"negative_rate": 0.3} | options)
        return estimator.fit(X, labels).predict_proba(X)

    assert (scores(y.map({1: "click", 0: "no"}), positive="click")[:, 0] == scores(y)[:, 1]).all()
