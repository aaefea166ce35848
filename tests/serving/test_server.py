import json
import re

import numpy as np
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from support import quick, rich_clicks

from lowcross.serving import answers, bodies
from lowcross.serving.docs_page import docs_page
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

FRAME = rich_clicks(20, seed=3)
ROWS = json.loads(FRAME.to_json(orient="records"))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "model"
    model.save(folder)
    with TestClient(create_app(Watcher(folder))) as client:
        yield client


def test_predict_and_rank_give_the_librarys_scores(client, model):
    answer = client.post("/predict", json={"rows": ROWS}).json()
    np.testing.assert_allclose(answer["probabilities"], model.predict(FRAME), atol=1e-6)
    assert answer["model"] == client.get("/health").json()["model"]
    body = {"context": ROWS[0], "candidates": [{"price": price} for price in FRAME["price"]]}
    ranking = client.post("/rank", json=body).json()["ranking"]
    expected = model.predict([ROWS[0] | candidate for candidate in body["candidates"]])
    assert [item["index"] for item in ranking] == np.argsort(-expected, kind="stable").tolist()
    assert client.post("/predict", json={"rows": []}).json()["probabilities"] == []
    assert 'lowcross_requests_total{route="/rank",status="200"} 1.0' in client.get("/metrics").text
    assert "城市" in client.get("/openapi.json").text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "not JSON"),
        ("[" * 100_000, 400, "not JSON"),
        ([], 422, '"rows"'),
        ({"rows": [ROWS[0], {}]}, 422, "rows[1]: column 'user_id'"),
        ({"rows": [ROWS[0], ROWS[1] | {"price": "cheap"}]}, 422, "rows[1], column 'price'"),
        ({"rows": [ROWS[0] | {"colour": {}}]}, 422, "rows[0], column 'colour'"),
        ({"rows": [{}] * (answers.MAX_ROWS + 1)}, 413, "limit"),
        (" " * (bodies.MAX_BODY_BYTES + 1), 413, "bytes"),
        ('{"rows": [' + "[]," * answers.MAX_BRACKETS + "[]]}", 413, "lists and objects"),
        ({"rows": [ROWS[0], 7]}, 422, "rows[1]: a row must be an object"),
    ],
    ids=range(10),
)
def test_a_bad_request_is_told_what_is_wrong(client, body, status, message):
    answer = client.post("/predict", content=body if isinstance(body, str) else json.dumps(body))
    assert answer.status_code == status and message in answer.json()["detail"]


@settings(max_examples=300)
@given(
    st.sampled_from(list(FRAME)), st.lists(SCALARS | st.lists(SCALARS, max_size=3), min_size=1, max_size=3)
)
def test_any_cells_get_a_4xx_or_the_scores_that_they_get_alone(client, column, cells):
    def post(cells):
        return client.post("/predict", content=json.dumps({"rows": [ROWS[0] | {column: c} for c in cells]}))

    answer = post(cells)
    assert answer.status_code in (200, 422)
    if answer.status_code == 200:
        alone = [post([cell]).json()["probabilities"][0] for cell in cells]
        assert answer.json()["probabilities"] == pytest.approx(alone, abs=1e-6)


def test_a_new_model_is_swapped_in_and_a_broken_one_is_refused(folder):
    watcher, newer = Watcher(folder), quick(rich_clicks(), seed=1)
    client, first = TestClient(create_app(watcher)), watcher.current.id
    (folder / "weights.safetensors").write_bytes(b"broken")
    watcher.check()
    assert client.post("/predict", json={"rows": ROWS}).json()["model"] == first
    assert "weights.safetensors" in client.get("/health").json()["refused"]
    newer.save(folder, overwrite=True)
    watcher.check()
    answer = client.post("/predict", json={"rows": ROWS}).json()
    assert answer["model"] != first and answer["probabilities"] == pytest.approx(
        newer.predict(FRAME), abs=1e-6
    )


def test_a_request_that_fails_in_the_server_is_counted(folder, monkeypatch):
    monkeypatch.setattr(answers, "predict", lambda *_: 1 / 0)
    with TestClient(create_app(Watcher(folder)), raise_server_exceptions=False) as client:
        assert client.post("/predict", json={"rows": ROWS}).status_code == 500
        assert 'lowcross_requests_total{route="/predict",status="500"} 1.0' in client.get("/metrics").text


def test_candidates_without_any_of_the_models_columns_are_refused(client):
    answer = client.post("/rank", json={"context": ROWS[0], "candidates": [{"itme": 3}]})
    assert answer.status_code == 422 and "'item'" in answer.json()["detail"]


def ranked(client, context, candidates):
    """The probabilities from /rank, in the candidates' order."""
    answer = client.post("/rank", json={"context": context, "candidates": candidates})
    assert answer.status_code == 200, answer.text
    return [item["probability"] for item in sorted(answer.json()["ranking"], key=lambda item: item["index"])]


@pytest.mark.parametrize("seed", range(5))
def test_any_split_between_context_and_candidates_scores_as_whole_rows(client, model, seed, monkeypatch):
    monkeypatch.setattr(answers, "BATCH_BYTES", 3000)
    random = np.random.default_rng(seed)
    always = set(random.choice(model.columns, seed))
    context = {name: cell for name, cell in ROWS[seed].items() if name not in always}
    candidates = [
        {name: row[name] for name in model.columns if name in always or random.random() < 0.3} for row in ROWS
    ]
    expected = model.predict([context | candidate for candidate in candidates])
    np.testing.assert_allclose(ranked(client, context, candidates), expected, atol=1e-6)
    assert ranked(client, context, []) == []


def test_a_long_list_in_the_context_is_shared_up_to_a_limit(client, model):
    context = ROWS[0] | {"history": [index % 40 for index in range(1000)]}
    candidates = [{"item": index % 40} for index in range(999)] + [{"history": [3]}]
    expected = model.predict([context | candidates[0], context | candidates[-1]])
    assert ranked(client, context, candidates)[::999] == pytest.approx(expected, abs=1e-6)
    body = {"context": context | {"colour": "red" * 100_000}, "candidates": candidates}
    assert client.post("/rank", json=body).status_code == 413


def test_names_match_in_any_letter_case_and_the_candidate_wins(client, model):
    expected = model.predict([ROWS[0] | {"price": price} for price in (3, -2, 1)])
    candidates = [{"Price": 3}, {" PRICE": -2, "colour": ROWS[0]["colour"]}, {"price": 1, "Price": 9}]
    shouted = {name.upper(): cell for name, cell in ROWS[0].items()}
    for context in (ROWS[0], shouted):
        assert ranked(client, context, candidates) == pytest.approx(expected, abs=1e-6)
    answer = client.post("/predict", json={"rows": [shouted | {"PRICE": 3}]}).json()
    assert answer["probabilities"] == pytest.approx(expected[:1], abs=1e-6)


@pytest.mark.parametrize(
    ("context", "second", "start"),
    [
        ({"price": "cheap"}, {}, "context, column 'price'"),
        ({"shown": "soon"}, {}, "context, column 'shown'"),
        ({"history": [[1]]}, {}, "context, column 'history'"),
        ({}, {"price": "cheap"}, "candidates[1], column 'price'"),
        ({}, {"colour": [1]}, "candidates[1], column 'colour'"),
        ({}, {"Price": 1, "PRICE": 2}, "candidates[1]: letter case"),
    ],
)
def test_a_fault_is_blamed_on_the_context_or_on_the_candidates_index(
    client, context, second, start, monkeypatch
):
    monkeypatch.setattr(answers, "BATCH_BYTES", 1)
    answer = client.post("/rank", json={"context": ROWS[0] | context, "candidates": [{"item": 1}, second]})
    assert answer.status_code == 422 and answer.json()["detail"].startswith(start)


def test_the_docs_page_loads_nothing_and_shows_column_names_as_text(client):
    page = client.get("/docs").text
    assert "城市" in page and "POST /rank" in page and not re.search(r"//|<script|<link|src=", page)
    marked_up = docs_page(json.loads(client.get("/openapi.json").text.replace("城市", "<b>&")))
    assert "&lt;b&gt;&amp;" in marked_up and "<b>" not in marked_up
