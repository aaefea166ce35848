import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from fastapi.testclient import TestClient
from support import clicks, quick, rich_clicks

import lowcross
from lowcross import export
from lowcross.features.graph_text import WHITE_SPACE
from lowcross.schema.settings import MODELS
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher


def assert_matches(model, path, rows):
    frame = rich_clicks(rows, seed=9)
    frame.loc[::3, ["user_id", "colour", "history"]] = 999, "紫色", "7|999|"
    frame.loc[1::5, ["price", "colour", "shown"]] = None
    session = onnxruntime.InferenceSession(path)
    assert [item.name for item in session.get_inputs()] == model.columns
    assert [item.name for item in session.get_outputs()] == ["probability"]
    np.testing.assert_allclose(scores(session, frame), model.predict(frame), atol=1e-5)


def scores(session, frame):
    inputs = {
        item.name: frame[item.name].to_numpy(np.float32)
        if item.type == "tensor(float)"
        else frame[item.name].fillna("").astype(str).to_numpy(object)
        for item in session.get_inputs()
    }
    return session.run(None, inputs)[0]


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    model.export(path)
    return path


@pytest.fixture(scope="module")
def session(exported):
    return onnxruntime.InferenceSession(exported)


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
    monkeypatch.undo()
    model.export(tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_file_avoids_what_older_runtimes_cannot_load_or_run(exported):
    def every(graph):
        for node in graph.node:
            yield node
            if node.op_type == "Loop":
                yield from every(node.attribute[0].g)

    nodes = list(every(onnx.load(exported).graph))
    assert len({node.name for node in nodes} - {""}) == len(nodes)
    loops = [node for node in nodes if node.op_type == "Loop"]
    assert loops and all(len(loop.output) == len(loop.input) - 2 for loop in loops)  # None has a scan output.


def test_an_export_that_differs_from_the_library_leaves_no_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "expectations", lambda labels, logits, **_: logits)
    with pytest.raises(Exception, match="differs"):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_file_is_valid_and_loads_and_runs_in_silence(exported, capfd):
    onnx.checker.check_model(exported, full_check=True)
    scores(onnxruntime.InferenceSession(exported), rich_clicks(3))
    assert capfd.readouterr().err == ""


def test_one_long_list_does_not_widen_the_other_rows(model, exported, tmp_path):
    frame = rich_clicks(300, seed=4)
    frame.loc[7, "history"] = "|".join(str(index % 37) for index in range(10_000)) + "| |na" * 100
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(exported, options)
    np.testing.assert_allclose(scores(session, frame), model.predict(frame), atol=1e-5)
    events = json.loads(Path(session.end_profiling()).read_bytes())
    outputs = [item for event in events for item in event["args"].get("output_type_shape", ())]
    assert 10_000 < max(np.prod(item["string"]) for item in outputs if "string" in item) < 50_000


def test_every_unicode_space_is_trimmed_as_in_the_library(model, session):
    characters = pa.array([chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000])
    spaces = characters.filter(pc.equal(pc.utf8_trim_whitespace(characters), "")).to_pylist()
    assert "".join(spaces) == WHITE_SPACE
    forms = [
        {"colour": "_red", "城市": "_São Paulo_ _", "history": "_3|4__|_|_5 _|6_7,8_;_9"},
        {"colour": "_", "城市": "_NA_", "history": "_|_null_,_;"},
        {"colour": "r_ed", "城市": "São_Paulo_", "history": "['_3_'|\"4\"_]|_'5'"},
    ]
    changes = [{k: v.replace("_", s) for k, v in form.items()} for s in [*spaces, "\u200b"] for form in forms]
    frame = rich_clicks(len(changes)).assign(**{name: [row[name] for row in changes] for name in forms[0]})
    np.testing.assert_allclose(scores(session, frame), model.predict(frame), atol=1e-5)


def test_a_column_may_have_any_name(tmp_path):
    names = ["probability", "probability_", "lowcross::0", "lowcross::5", "rows", "a/b c:0", ""]
    frame = rich_clicks(300)
    frame = frame.rename(columns=dict(zip(frame.columns.drop("click"), names, strict=False)))
    model = quick(frame)
    assert set(names) <= set(model.columns)
    assert "_" in model.export(tmp_path / "model.onnx")["inputs"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_outputs()[0].name == "probability__"
    found = scores(session, frame.rename(columns={"": "_"}))
    np.testing.assert_allclose(found, model.predict(frame), atol=1e-5)


def random_rows(random, count):
    """Rows with known and unknown ids, blanks, stray white space, and lists of very different lengths."""

    def cell(*choices):
        before, after = random.choice(["", "", "", " ", "\t\xa0", "\u3000"], 2)
        return f"{before}{random.choice([*map(str, choices), '', 'NA', '未见'])}{after}"

    frame = rich_clicks(count, seed=int(random.integers(1000))).drop(columns="click")
    lengths = random.choice([0, 1, 2, 5, 49, 63, 64, 65, 66, 200], count)
    return frame.assign(
        user_id=[cell(*range(0, 40, 3)) for _ in lengths],
        colour=[cell("red", "green", "blue") for _ in lengths],
        history=[
            random.choice(list("|||,;")).join(cell(*range(0, 50, 4)) for _ in range(length))
            for length in lengths
        ],
        price=np.where(random.random(count) < 0.2, np.nan, random.standard_cauchy(count).round(2)),
        shown=frame["shown"].where(random.random(count) < 0.8),
    )


@pytest.mark.parametrize("seed", range(2))
def test_library_server_and_file_give_a_row_one_score_in_any_batch(model, session, folder, seed):
    random = np.random.default_rng(seed)
    frame, client = random_rows(random, 140), TestClient(create_app(Watcher(folder)))

    def served(rows):
        body = {"rows": json.loads(rows.to_json(orient="records"))}
        return client.post("/predict", json=body).json()["probabilities"]

    expected = model.predict(pa.Table.from_pandas(frame))
    assert expected.std() > 0.001
    for size in (1, 1, 2, 17, 140, 300):
        chosen = random.integers(len(frame), size=size)
        for score in (model.predict, served, lambda rows: scores(session, rows)):
            np.testing.assert_allclose(score(frame.iloc[chosen]), expected[chosen], atol=2e-6)


def test_an_id_that_pandas_wrote_as_a_float_is_the_same_id(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session, rows = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        rich_clicks(20).assign(history="3|12"),
    )
    inputs = model.onnx_inputs(rows)
    inputs |= {"user_id": inputs["user_id"] + ".0 ", "history": np.full(20, "3.0,12.0", object)}
    np.testing.assert_allclose(session.run(None, inputs)[0], model.predict(rows), atol=1e-5)
