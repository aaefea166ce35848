import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import clicks, prepared

from lowcross.analysis import trees


def test_the_trees_get_each_id_apart_and_each_number_in_order_with_its_blanks(tmp_path):
    frame = clicks(400).assign(visits=[np.nan, 1, 5, 2] * 100)
    dataset, _ = prepared(frame, tmp_path, valid=frame)
    codes, numbers = trees._table(dataset.encoder, dataset.valid, np.arange(400))
    for column, name in zip(codes.T, ("user_id", "colour"), strict=True):
        assert len(set(zip(column, frame[name], strict=True))) == len(set(column)) == frame[name].nunique()
    assert (np.diff(numbers[frame["price"].argsort(), 0]) >= 0).all()
    assert np.array_equal(np.isnan(numbers[:, 1]), frame["visits"].isna())


@pytest.mark.parametrize("library", trees.LIBRARIES)
def test_the_trees_learn_and_give_logits(library, tmp_path):
    pytest.importorskip(library)
    dataset, _ = prepared(clicks(3000), tmp_path)
    logits, _ = trees.run(library, dataset, dataset.test, np.arange(len(dataset.test)), seed=0)
    assert roc_auc_score(dataset.test["labels"], logits) > 0.66 and logits.min() < 0
