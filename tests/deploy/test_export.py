import numpy as np
import onnx
import onnxruntime
import pytest
from support import clicks, quick, rich_clicks

import lowcross
from lowcross.deploy import export
from lowcross.schema.settings import MODELS


def assert_matches(model, path, rows):
    frame = rich_clicks(rows, seed=9)
    frame.loc[::3, ["user_id", "colour", "history"]] = 999, "紫色", "7|999|"
    frame.loc[1::5, ["price", "colour", "shown"]] = None
    session = onnxruntime.InferenceSession(path)
    inputs = {
        item.name: frame[item.name].to_numpy(np.float32)
        if item.type == "tensor(float)"
        else frame[item.name].fillna("").astype(str).to_numpy(object)
        for item in session.get_inputs()
    }
    assert list(inputs) == model.columns
    np.testing.assert_allclose(session.run(["probability"], inputs)[0], model.predict(frame), atol=1e-5)


def test_raw_strings_and_blanks_score_as_in_the_library(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    for rows in (1, 2, 1000):
        assert_matches(model, tmp_path / "model.onnx", rows)
    saved = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in saved.graph.node} <= {"", "ai.onnx.ml"}
    assert any("NaN for a blank" in entry.value for entry in saved.metadata_props)


@pytest.mark.parametrize(
    "options",
    [
        *({"model": name} for name in MODELS if name != "lowrank"),
        {"preset": "dcn42-prose", "tower_norm": True, "negative_rate": 0.1},
        {"norm": "batch", "batch_norm_after": True, "arrangement": "tower-first"},
        {"whiten": 0.01, "curve_scale": 0.3, "time": "shown"},
    ],
    ids=str,
)
def test_every_kind_of_model(options, tmp_path):
    model = quick(rich_clicks(), **options)
    model.export(tmp_path / "model.onnx")
    assert_matches(model, tmp_path / "model.onnx", 100)


def test_batch_norm_is_folded_into_the_weights_and_adds_no_operator(tmp_path):
    operators = []
    for options in ({}, {"norm": "batch", "tower_norm": True}):
        quick(rich_clicks(), **options).export(tmp_path / "model.onnx")
        operators.append([node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node])
    assert operators[0] == operators[1]


@pytest.mark.parametrize(
    "options", [{"drop": "user_id,colour", "numbers": "scaled"}, {"drop": "price"}], ids=str
)
def test_a_model_of_only_numbers_or_only_ids(options, tmp_path):
    assert quick(clicks(), **options).export(tmp_path / "model.onnx")["largest_difference"] < 1e-5


def test_large_weights_go_beside_the_file_and_large_vocabularies_are_refused(tmp_path, monkeypatch):
    model = quick(rich_clicks(), embedding_size=256, tower=(256,))
    monkeypatch.setattr(export, "MOST_BYTES", 1 << 20)
    assert len(model.export(tmp_path / "model.onnx")["files"]) == 2
    assert_matches(model, tmp_path / "model.onnx", 10)
    monkeypatch.setattr(export, "MOST_BYTES", 10)
    with pytest.raises(lowcross.InputError, match="vocabularies"):
        model.export(tmp_path / "other.onnx")
    assert len(list(tmp_path.iterdir())) == 2


def test_an_export_that_differs_from_the_library_leaves_no_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "sigmoid", lambda logits: logits)
    with pytest.raises(Exception, match="differs"):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
