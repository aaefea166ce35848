"""What each released format stored must open whole, in every later version."""

import json
import shutil
import tomllib
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from formats.servers import ZONE, post, redis_server, served_outputs, serving
from support import records, rich_clicks

import lowcross

HERE = Path(__file__).parent
MACHINE = {"device": "cpu", "precision": "fp32"}
REPEATED_ROWS = "counters start again"  # from the warning that --init gives


def samples(*patterns):
    """Parametrises a test with the path of each sample that matches, relative to this folder."""
    paths = [str(path.relative_to(HERE)) for pattern in patterns for path in sorted(HERE.glob(pattern))]
    assert paths
    return pytest.mark.parametrize("sample", paths)


every_model = samples("*/model", "*/models/*/", "*/*/model")
every_event_log = samples("*/*/model.events.*")


@pytest.fixture
def stored(sample, tmp_path, monkeypatch):
    """A copy of the sample, among copies of its neighbours. The test runs in the folder that holds it."""
    release, *parts = Path(sample).parts
    path = shutil.copytree(HERE / release, tmp_path / release).joinpath(*parts)
    monkeypatch.chdir(path.parent)
    return path


def read_json(path):
    return json.loads(Path(path).read_text())


class Scores(NamedTuple):
    """What a release gave for the rows of a file."""

    rows: Path
    outputs: dict
    replay: bool = False

    def assert_given_by(self, model):
        assert_close(model.outputs(self.rows, replay=self.replay), self.outputs)


def assert_close(outputs, expected):
    """Every output is within 1e-5, which for a value above 1 is a share of that value."""
    assert list(outputs) == list(expected)
    for name, scores in expected.items():
        scale = np.maximum(np.abs(scores), 1)
        np.testing.assert_allclose(outputs[name] / scale, scores / scale, rtol=0, atol=1e-5, err_msg=name)


def scores_of(model_folder):
    """The scores that are stored with a model."""
    folder = model_folder.parent
    if folder.name == "models":
        return Scores(folder.parent / "log.csv", {"probability": read_json(f"{model_folder}.json")})
    if (folder / "later.csv").exists():
        return Scores(folder / "later.csv", read_json(folder / "outputs.json")["replayed"], replay=True)
    (log,) = folder.glob("log.*")
    return Scores(log, {"probability": read_json(folder / "predictions.json")})


def assert_trains_on(model_folder, rows):
    """`init` takes the model, and what it trains from that can be stored."""
    earlier = lowcross.load(model_folder)
    successor = lowcross.train(rows, init=model_folder, epochs=1, out="successor", **MACHINE)
    assert successor.columns == earlier.columns
    assert_close(lowcross.load("successor").outputs(rows), successor.outputs(rows))


@every_model
def test_a_model_gives_its_scores_also_when_it_is_saved_again(stored):
    model, scores = lowcross.load(stored), scores_of(stored)
    scores.assert_given_by(model)
    model.save("again")
    again = lowcross.load("again")
    scores.assert_given_by(again)
    assert again.settings == model.settings and again.history["epoch"] == model.history["epoch"] != []


@every_model
def test_a_model_exports_and_trains_on(stored):
    assert lowcross.load(stored).export("model.onnx")["largest_difference"] < 1e-4
    assert_trains_on(stored, scores_of(stored).rows)


@samples("*/model", "*/*/model")
def test_init_knows_the_labels_of_a_model_and_measures_it_on_the_new_rows(stored):
    rows = scores_of(stored).rows
    previous = lowcross.train(rows, init=stored, epochs=1).report["previous"]
    assert previous is not None
    assert previous["logloss"] == pytest.approx(lowcross.load(stored).evaluate(rows)["logloss"], rel=1e-4)


@samples("*/model", "*/models/*/", "*/typed/model")
def test_a_model_without_live_features_is_served(sample, stored):
    scores = scores_of(stored)
    if scores.rows.suffix == ".csv":
        frame = pd.read_csv(scores.rows)
    else:  # Format 1 reads a duration as a count of its column's unit, and the later ones as seconds.
        frame = pd.read_parquet(scores.rows)
        frame["waited"] /= pd.Timedelta(1, "ms" if sample.startswith("1/") else "s")
    with serving(stored) as client:
        assert_close(served_outputs(client, records(frame.drop(columns="click"))), scores.outputs)


@samples("*/model", "*/models/default")
def test_init_notices_the_rows_that_a_model_has_counted(stored, caplog):
    lowcross.load(stored).save("again")
    lowcross.train(rich_clicks(150, seed=7), init=stored, epochs=1, out="successor")
    assert REPEATED_ROWS not in caplog.text
    for folder in (stored, "again", "successor"):
        caplog.clear()
        lowcross.train(scores_of(stored).rows, init=folder, epochs=1)
        assert REPEATED_ROWS in caplog.text, folder


@samples("*/models/default")
def test_init_keeps_the_rank_that_auto_chose_when_a_large_log_would_get_another(stored):
    successor = lowcross.train(rich_clicks(70_000), init=stored, epochs=1, batch_size=4096)
    assert successor.settings["rank"] == 16


@contextmanager
def event_log(path):
    """What `--events` takes for a stored log, and the scores that its server gave."""
    expected = read_json(path.with_name("outputs.json"))
    if path.suffix == ".sqlite":
        yield None, expected["ids"], expected["served"]  # The server finds this one beside the model.
    elif shutil.which("redis-server"):
        with redis_server(read_json(path)) as url:
            yield url, expected["ids"], expected["served_from_redis"]
    else:
        pytest.skip("needs redis-server")


@every_event_log
def test_a_server_goes_on_from_an_event_log_and_adds_to_it(sample, stored):
    folder, zone = stored.with_name("model"), ZONE if sample.startswith("2/") else None  # It stored none.
    with event_log(stored) as (events, rows, expected):
        batch = {"id": "new", "rows": [row | {"click": 1} for row in rows]}
        with serving(folder, events, zone) as client:
            assert_close(served_outputs(client, rows), expected)
            assert post(client, "/events", batch | {"id": "first"})["duplicate"]
            assert_close(served_outputs(client, rows), expected)
            assert post(client, "/events", batch)["rows"] == len(rows)
            moved = served_outputs(client, rows)
        with serving(folder, events, zone) as restarted:
            assert_close(served_outputs(restarted, rows), moved)
    assert np.abs(np.subtract(moved["probability"], expected["probability"])).max() > 1e-4


@samples("*/recorded/model.events.*")
def test_recorded_requests_keep_their_rows_and_train_a_successor(run, stored):
    with event_log(stored) as (events, _, _):
        log, expected = (events, "served_from_redis.csv") if events else (stored.name, "served.csv")
        assert run("events", log, "--out", "rows.csv").status == 0
        pd.testing.assert_frame_equal(pd.read_csv("rows.csv"), pd.read_csv(expected))
        successor = lowcross.train(log, init="model", epochs=1, **MACHINE)
    assert successor.report["training_rows"] == len(pd.read_csv(expected))


@samples("*/shop/recommender")
def test_a_model_of_purchases_gives_its_lists_and_trains_on(stored):
    expected = read_json("lists.json")
    lowcross.load(stored).save("again")
    for folder in (stored, "again"):
        lists = lowcross.load(folder).recommend("later.csv", replay=True, top_k=3)
        assert list(lists["item_id"]) == expected["item_id"]
        np.testing.assert_allclose(lists["score"], expected["score"], atol=1e-5)
    assert len(lowcross.train("later.csv", init=stored, epochs=1, **MACHINE).recommend(top_k=1)["score"])


@samples("*/ranker/model.events.sqlite")
def test_a_model_that_is_saved_again_replays_the_event_log(stored):
    lowcross.load("model").save("model", overwrite=True)
    with event_log(stored) as (events, rows, expected), serving(stored.with_name("model"), events) as client:
        assert_close(served_outputs(client, rows), expected)


@samples("*/stopped.partial", "*/checkpoints/*/stopped.partial")
def test_a_checkpoint_resumes_to_the_model_of_an_unbroken_run(stored, caplog):
    if Path("outputs.json").exists():
        run = read_json("outputs.json")
        data, step, scores = run["data"], run["step"], Scores(run["scored"], run["finished"], run["replay"])
    else:
        data, step, scores = {}, "", scores_of(stored.with_name("model"))
    with caplog.at_level("INFO", "lowcross"):
        model = lowcross.train("log.csv", config="config.toml", out="stopped", resume=True, **data, **MACHINE)
    assert f"Resuming after step {step}" in caplog.text
    scores.assert_given_by(model)
    scores.assert_given_by(lowcross.load("stopped"))
    assert_trains_on("stopped", scores.rows)


@samples("*/config.toml", "*/checkpoints/*/config.toml")
def test_a_config_gives_its_settings(stored):
    written = tomllib.loads(stored.read_text())
    written.pop("join", None)  # The side tables are data, and are not among the settings.
    settings = lowcross.plan("log.csv", config=stored)["settings"]
    assert written.items() <= json.loads(json.dumps(settings)).items()
