import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from live_twin import live_features, showing_features
from sklearn.metrics import ndcg_score, roc_auc_score
from support import LIVE, QUICK, news, quick

import lowcross
from lowcross import InputError
from lowcross.features.index import text_keys
from lowcross.live import timeline
from lowcross.live.records import Records
from lowcross.live.state import LiveState
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import Progress
from lowcross.tables import source

EVENTS, TABLES = news()
PAST, LATER = EVENTS[:5000], EVENTS[5000:].reset_index(drop=True)
MINUTE = pd.Timedelta(seconds=60)


@pytest.fixture
def live(live_folder):
    return lowcross.load(live_folder)


def with_tables(frame):
    return frame.merge(TABLES[0], how="left").merge(TABLES[1], how="left")


def test_a_replay_gives_the_features_of_the_plain_twin(live):
    spec, inputs = live._live.spec, live.onnx_inputs(LATER, replay=True)
    assert (
        spec.keys[:3] == [["user_id"], ["item_id"], ["user_id", "item_id"]]
        and ["user_id", "topic"] in spec.keys
    )
    for name, expected in live_features(spec, with_tables(EVENTS), with_tables(LATER)[::7]).items():
        np.testing.assert_allclose(inputs[name][::7], expected, rtol=1e-5, atol=1e-6)
    last = LATER.iloc[-1]
    known = EVENTS[EVENTS["time"] <= last["time"] - MINUTE]
    clicked = known[(known["user_id"] == last["user_id"]) & (known["click"] == 1)]
    newest = pd.DataFrame({"time": clicked["time"], "key": text_keys(pa.array(map(str, clicked["item_id"])))})
    assert (
        inputs["recent_items"][-1].tolist() == newest.sort_values(["time", "key"])["key"][::-1][:3].tolist()
    )


def test_showings_count_at_once_whether_or_not_they_have_a_label(live):
    spec = replace(live._live.spec, showing_half_lives=[60.0, 300.0, 1800.0])
    (batch,) = Pipeline().read(source.Source(with_tables(EVENTS)), spec.needs)
    walk, clicks = timeline.Timeline(spec), EVENTS[["click"]].to_numpy(float)
    walk.add(spec.values(batch.chunk), clicks, np.arange(len(EVENTS)) % 2 == 0)
    walk.walk(LiveState(spec), Progress())
    seen = walk.readings(np.arange(5000, len(EVENTS), 7)).showings
    expected = showing_features(spec, EVENTS, LATER[::7])
    assert list(expected) == ["shown(user_id)", "shown(item_id)", "shown(user_id,item_id)"]
    np.testing.assert_allclose(seen, np.stack(list(expected.values()), axis=1), rtol=1e-5, atol=1e-6)


def test_flipped_labels_change_no_score_until_the_delay_has_passed(live):
    scores, moment = live.predict(LATER, replay=True), LATER["time"][500]
    flipped = LATER.assign(click=LATER["click"] ^ (LATER["time"] >= moment))
    changed = live.predict(flipped, replay=True) != scores
    assert not changed[LATER["time"] < moment + MINUTE].any()
    assert changed[LATER["time"] >= moment + MINUTE].mean() > 0.8


def test_a_row_sees_an_event_exactly_the_delay_later_and_never_one_of_its_own_moment():
    model = quick(PAST, delay="0s", **LIVE)
    start = LATER["time"][0]
    rows = pd.DataFrame(
        {"time": [start, start, start + MINUTE / 60], "user_id": [1, 2, 3], "item_id": 999, "click": 1}
    )
    assert model.onnx_inputs(rows, replay=True)["live(item_id)"][:, 4].round().tolist() == [0, 0, 2]
    rows["time"] = [start, start + MINUTE * 59 / 60, start + MINUTE]
    assert quick(PAST, **LIVE).onnx_inputs(rows, replay=True)["live(item_id)"][:, 4].round().tolist() == [
        0,
        0,
        1,
    ]


def test_neither_the_order_of_a_log_nor_its_size_beside_memory_changes_a_score(live, monkeypatch):
    scores, order = live.predict(LATER, replay=True), np.random.default_rng(0).permutation(len(LATER))
    for name, small in (("RUN_ROWS", 50), ("WINDOW_RECORDS", 1), ("_IN_MEMORY", 1)):
        monkeypatch.setattr(timeline, name, small)
    monkeypatch.setattr(source, "chunk_rows", lambda columns: 60)
    shuffled = pa.Table.from_pandas(LATER.iloc[order], preserve_index=False)
    pieces = pa.Table.from_batches(shuffled.to_batches(30))
    np.testing.assert_allclose(live.predict(pieces, replay=True), scores[order], atol=1e-6)


def test_observing_and_then_predicting_agrees_with_a_replay(live):
    scores, seen = live.predict(LATER, replay=True), 0
    for start in range(50, len(LATER), 150):
        known = int((LATER["time"] <= LATER["time"][start] - MINUTE).sum())
        live.observe(LATER[seen:known].sample(frac=1, random_state=0))
        request, seen = LATER[start : start + 5].drop(columns="click"), known
        np.testing.assert_allclose(live.predict(request), scores[start : start + 5], atol=1e-5)


def test_a_model_saved_after_training_holds_what_it_has_observed_since(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lowcross.training.workspace.clear", lambda _: None)  # The run's own file stays.
    monkeypatch.setattr("lowcross.live.state._LEAST_THREADED", 0)
    model = quick(PAST, join=TABLES, out="model", **LIVE)
    assert Path("model/live.safetensors").samefile("model.partial/measured/rows/live.safetensors")
    before = model.predict(LATER[500:])
    model.observe(LATER[:500])
    model.save("later")
    assert not np.array_equal(model.predict(LATER[500:]), before)
    np.testing.assert_array_equal(lowcross.load("model").predict(LATER[500:]), before)
    np.testing.assert_array_equal(lowcross.load("later").predict(LATER[500:]), model.predict(LATER[500:]))
    assert len(model._live.state.catalogue) == len(lowcross.load("later")._live.state.catalogue) > 0


def test_live_features_help_and_without_events_the_model_warns_and_holds_up(caplog):
    events, tables = news(4000)
    past, later = events[:17000], events[17000:]  # The last day is held out.
    options = {"join": tables, "epochs": 8, "time": "time", "categorical": "user_id,item_id"}
    live, plain = quick(past, **options | LIVE), quick(past, **options)
    without = plain.evaluate(later)
    assert live.evaluate(later)["auc"] > without["auc"] + 0.05
    caplog.clear()
    assert roc_auc_score(later["click"], live.predict(later)) > without["auc"] - 0.005
    assert "out of date" in caplog.text


def test_shuffled_labels_leave_nothing_to_learn():
    shuffled = EVENTS.assign(click=np.random.default_rng(0).permutation(EVENTS["click"]))
    low, high = quick(shuffled, split="6:1:3", epochs=5, **LIVE).report["test"]["auc_interval"]
    assert low < 0.5 < high


def test_evaluate_replays_and_ranks_and_refuses_the_training_rows(live, caplog):
    found, scores = live.evaluate(LATER, group="request_id"), live.predict(LATER, replay=True)
    assert found["auc"] == pytest.approx(roc_auc_score(LATER["click"], scores), abs=1e-6)
    clicks, scores = LATER["click"].to_numpy().reshape(-1, 5), scores.reshape(-1, 5)
    clicks, scores = clicks[clicks.any(axis=1)], scores[clicks.any(axis=1)]
    assert found["ndcg"] == pytest.approx(ndcg_score(clicks, scores))
    first = np.take_along_axis(clicks, np.argsort(-scores), axis=1).argmax(axis=1)
    assert found["mrr"] == pytest.approx(np.mean(1 / (first + 1)))
    with pytest.raises(InputError, match="flatter"):
        live.evaluate(PAST)
    live.predict(PAST)
    assert "see their future" in caplog.text


def test_training_reports_what_a_replay_of_its_test_rows_gives():
    model = quick(PAST[:4000], valid=PAST[4000:], test=LATER, join=TABLES, **LIVE)
    for part, rows in (("valid", PAST[4000:]), ("test", LATER)):
        assert model.evaluate(rows)["logloss"] == pytest.approx(model.report[part]["logloss"], abs=1e-6)


def test_the_command_observes_once_and_a_bad_log_changes_nothing(run, live_folder, live):
    shutil.copytree(live_folder, "model")
    LATER[:500].to_csv("first.csv", index=False)
    LATER[:500].assign(time=[*LATER["time"][:499], pd.Timestamp("2200-01-01", tz="UTC")]).to_csv("bad.csv")
    assert "row 500" in run("observe", "model", "bad.csv").err
    assert run("observe", "model", "first.csv", "--json").json["rows"] == 500
    assert run("observe", "model", "first.csv", "--json").json["new"] == 0
    live.observe(LATER[:500])
    LATER[500:].to_csv("rest.csv", index=False)
    assert run("predict", "model", "rest.csv", "--replay", "--out", "scores.csv").status == 0
    np.testing.assert_allclose(
        pd.read_csv("scores.csv")["probability"], live.predict(LATER[500:], replay=True)
    )


def test_onnx_takes_the_live_features_as_inputs(live, tmp_path):
    assert "live(item_id)" in live.export(tmp_path / "model.onnx")["inputs"]
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, live.onnx_inputs(LATER, replay=True)
    )
    np.testing.assert_allclose(scores, live.predict(LATER, replay=True), atol=1e-5)


def counts(model, rows):
    return model.onnx_inputs(rows)["live(user_id)"][:, 4]


def test_init_and_refit_count_every_row_once(live):
    probe = pd.DataFrame({"time": EVENTS["time"].max() + MINUTE, "user_id": range(48), "item_id": 0})
    expected = EVENTS["user_id"].value_counts().sort_index()
    for model in (
        lowcross.train(LATER, init=live),
        lowcross.train(EVENTS, init=live, epochs=1),
        lowcross.train(EVENTS[4500:], init=live, refit=True),
        quick(EVENTS, refit=True, **LIVE),
    ):
        np.testing.assert_allclose(counts(model, probe), expected, atol=0.02)


def test_a_stray_date_does_not_move_the_clock_and_a_baseline_gets_the_same_events(live, live_folder):
    stray = PAST.assign(time=PAST["time"].mask(PAST.index == 9, PAST["time"][9] + pd.Timedelta(days=200)))
    assert quick(stray, refit=True, **LIVE).evaluate(LATER)["rows"] == len(LATER)
    live.observe(LATER[:500])
    assert live.evaluate(LATER[500:], baseline=live_folder)["baseline"]["logloss_difference"] == 0


def test_a_model_of_sampled_non_clicks_is_calibrated_on_a_whole_log():
    events, _ = news(4000)
    past = events[:16000]
    kept = past[(past["click"] == 1) | (np.random.default_rng(0).random(len(past)) < 0.3)]
    found = quick(kept, negative_rate=0.3, epochs=8, **LIVE).evaluate(events[16000:], negative_rate=1)
    assert found["calibration"] == pytest.approx(1, abs=0.12) and found["auc"] > 0.63


def test_a_full_state_forgets_its_faintest_keys_and_keeps_the_busy_ones(live):
    spec = replace(
        live._live.spec, keys=[["user_id"]], item=None, history=0, showing_half_lives=[], memory=1e6
    )
    state, users = LiveState(spec), np.arange(1, 200_001)
    users[::10] = 7
    state.observe(Records.of(spec, {"time": np.arange(200_000.0), "user_id": users}, np.ones((200_000, 1))))
    assert state.nbytes <= 1.1e6
    seen = state.read({"time": np.full(3, 2e5), "user_id": np.array([7, 2, 200_000])})
    assert seen.statistics[:, 0, 4].round().tolist() == [20_001, 0, 1]
    everyone = state.read({"time": np.full(200_000, 2e5), "user_id": np.arange(1, 200_001)})
    assert (everyone.statistics[:, 0, 4] > 0).sum() == len(state)  # Every key that is kept is still found.


def test_plan_explain_and_compare_know_the_new_columns(live):
    plan = lowcross.plan(PAST, label="click", join=TABLES, **LIVE)
    roles = {column["name"]: column["role"] for column in plan["columns"]}
    assert (roles["topic"], roles["live(item_id)"], roles["request_id"]) == ("categorical", "live", "dropped")
    assert live.explain(LATER)["fields"][0]["name"] == "item_id"
    found = lowcross.compare(news(4000)[0], label="click", models="lightgbm", seeds=1, **QUICK | LIVE)
    assert found["models"][0]["auc"] > 0.62


@pytest.mark.parametrize("only", ["user", "item"])
def test_the_user_or_the_item_is_enough(only):
    model = quick(PAST, time="time", **{only: f"{only}_id"})
    assert f"live({only}_id)" in model.onnx_inputs(LATER, replay=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "user_id", "time": False}, "need --time"),
        (LIVE | {"item": "user_id"}, "different columns"),
        (LIVE | {"delay": "30d"}, "shorter --delay"),
        (LIVE | {"attend": "user_id=item_id"}, "needs a list"),
    ],
)
def test_a_mistake_in_the_flags_is_named(options, message):
    with pytest.raises(InputError, match=message):
        quick(PAST, **options)


def test_attention_finds_the_candidate_in_a_list_where_the_mean_cannot():
    random = np.random.default_rng(0)
    history = random.integers(60, size=(6000, 10))
    item = np.where(random.random(6000) < 0.5, history[:, 0], random.integers(60, size=6000))
    click = (history == item[:, None]).any(axis=1) ^ (random.random(6000) < 0.1)
    frame = pd.DataFrame({"history": list(random.permuted(history, axis=1)), "item_id": item, "click": click})
    aucs = [
        quick(frame, epochs=6, embedding_size=8, **options).report["test"]["auc"]
        for options in ({"attend": "history=item_id"}, {"share": "history=item_id"})
    ]
    assert aucs[0] > 0.8 > aucs[1] + 0.1
