"""What each released format stored must open whole, in every later version."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from surface import public_surface

import lowcross
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/log.csv")))
def stored(request, tmp_path):
    return Path(shutil.copytree(HERE / request.param, tmp_path / "stored"))


def assert_predicts_as_stored(model, stored, tolerance):
    expected = json.loads((stored / "predictions.json").read_text())
    np.testing.assert_allclose(model.predict(stored / "log.csv"), expected, atol=tolerance)


def test_the_model_predicts_saves_exports_and_trains_on(stored):
    model = lowcross.load(stored / "model")
    assert_predicts_as_stored(model, stored, 1e-6)
    assert len(model.report["history"]) == 3 and model.settings["norm"] == "both"
    model.save(stored / "again")
    assert_predicts_as_stored(lowcross.load(stored / "again"), stored, 1e-6)
    assert model.export(stored / "model.onnx")["largest_difference"] < 1e-5
    assert lowcross.train(stored / "log.csv", init=model).columns == model.columns


def test_the_checkpoint_resumes_to_the_same_model(stored, caplog):
    with caplog.at_level("INFO", "lowcross"):
        model = lowcross.train(
            stored / "log.csv",
            config=stored / "config.toml",
            device="cpu",
            precision="fp32",
            out=stored / "stopped",
            resume=True,
        )
    assert "Resuming after step 8" in caplog.text
    assert_predicts_as_stored(model, stored, 1e-4)


def test_the_config_gives_its_settings(stored):
    written = tomllib.loads((stored / "config.toml").read_text())
    settings = lowcross.plan(stored / "log.csv", config=stored / "config.toml")["settings"]
    assert written.items() <= json.loads(json.dumps(settings)).items()


@pytest.mark.parametrize(
    "scores", sorted(HERE.glob("*/models/*.json")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_every_kind_of_stored_model_scores_exports_and_trains_on(scores, tmp_path):
    model, log = lowcross.load(scores.with_suffix("")), scores.parents[1] / "log.csv"
    np.testing.assert_allclose(model.predict(log), json.loads(scores.read_text()), atol=1e-5)
    assert model.export(tmp_path / "model.onnx")["largest_difference"] < 1e-5
    assert lowcross.train(log, init=model, epochs=1).columns == model.columns


@pytest.mark.parametrize("place", sorted(HERE.glob("*/ranker")), ids=lambda path: path.parent.name)
def test_the_stored_ranker_replays_serves_its_stored_events_and_trains_on(place, tmp_path):
    place = Path(shutil.copytree(place, tmp_path / "stored"))
    expected, model = json.loads((place / "outputs.json").read_text()), lowcross.load(place / "model")
    replayed = model.outputs(place / "later.csv", replay=True)
    with TestClient(create_app(Watcher(place / "model"), "token")) as client:
        served = client.post("/predict", json={"rows": expected["ids"]}).json()["outputs"]
        again = client.post(
            "/events", json={"id": "first", "rows": []}, headers={"Authorization": "Bearer token"}
        )
    for found, stored in ((replayed, expected["replayed"]), (served, expected["served"])):
        assert list(found) == list(stored)
        np.testing.assert_allclose(list(found.values()), list(stored.values()), rtol=1e-4)
    assert again.json()["duplicate"]
    assert model.export(place / "model.onnx")["largest_difference"] < 1e-4
    assert lowcross.train(place / "later.csv", init=model, epochs=1).columns == model.columns


def test_every_released_name_flag_key_and_route_is_still_there():
    files = list(HERE.glob("*/surface.txt"))
    released = {line for path in files for line in path.read_text(encoding="utf-8").splitlines()}
    assert files and released - public_surface() == set()
