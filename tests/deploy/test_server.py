import json

import numpy as np
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from support import quick, rich_clicks

from lowcross.deploy import requests
from lowcross.deploy.server import create_app
from lowcross.deploy.watch import Watcher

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
        ({"rows": [ROWS[0], {}]}, 422, "row 2: column 'user_id'"),
        ({"rows": [ROWS[0], ROWS[1] | {"price": "cheap"}]}, 422, "row 2, column 'price'"),
        ({"rows": [ROWS[0] | {"colour": {}}]}, 422, "row 1, column 'colour'"),
        ({"rows": [{}] * (requests.MAX_ROWS + 1)}, 413, "limit"),
        (" " * (requests.MAX_BODY_BYTES + 1), 413, "bytes"),
    ],
    ids=range(8),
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


def test_candidates_without_any_of_the_models_columns_are_refused(client):
    answer = client.post("/rank", json={"context": ROWS[0], "candidates": [{"itme": 3}]})
    assert answer.status_code == 422 and "'item'" in answer.json()["detail"]
