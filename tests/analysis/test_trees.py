import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import clicks, prepared

from lowcross.experiments import trees
from lowcross.threads import limited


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


def test_the_trees_get_a_lists_newest_values_newest_first(tmp_path):
    frame = clicks(400)[["click"]].assign(history=["a|b|c|d|e", "d|e", "e|d|c", "b"] * 100)
    dataset, _ = prepared(frame, tmp_path, valid=frame, multi="history")
    codes, _ = trees._table(dataset.encoder, dataset.valid, np.arange(4))
    names = ["", "?", *dataset.encoder.vocabularies[0].values.to_pylist()]
    assert ["".join(names[code] for code in row) for row in codes] == ["edc", "ed", "cde", "b"]


def test_lightgbm_gives_the_same_logits_in_a_process_of_its_own(tmp_path, monkeypatch):
    pytest.importorskip("lightgbm")
    dataset, _ = prepared(clicks(300), tmp_path)
    logits = []
    for apart in (trees._LIGHTGBM_APART, True):
        monkeypatch.setattr(trees, "_LIGHTGBM_APART", apart)
        with limited(1):
            logits.append(trees.run("lightgbm", dataset, dataset.test, np.arange(20), seed=0)[0])
    assert np.array_equal(*logits) and np.ptp(logits[0]) > 0
