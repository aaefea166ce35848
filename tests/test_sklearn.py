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


@pytest.mark.parametrize("chosen", [[1], np.array([-1]), 1, [False, True], np.arange(2) > 0, ["y"]], ids=str)
def test_columns_are_chosen_by_position_mask_or_name(chosen):
    frame = clicks(100)
    X = frame[["price"]].assign(y=frame["user_id"] % 4 / 2)
    X = X.to_numpy() if isinstance(chosen, np.ndarray) else X
    model = DCNClassifier(epochs=1, categorical=chosen).fit(X, frame["click"]).model_
    assert [column["role"] for column in model.report["columns"][:2]] == ["numeric", "categorical"]


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({"categorical": [3]}, None, "categorical holds 3"),
        ({"numeric": [True]}, None, "numeric is a mask of 1"),
        ({}, [1, 2], "sample_weight has the shape"),
        ({}, [1, -1] * 50, r"sample_weight\[1\] is -1"),
        ({}, [1e35] * 100, "sample_weight"),
    ],
)
def test_errors_speak_of_the_estimators_own_arguments(parameters, weights, message):
    X = clicks(100)
    y = X.pop("click")
    with pytest.raises(ValueError, match=message):
        DCNClassifier(epochs=1, **parameters).fit(X, y, weights)
