"""A row is set beside the others of its request, in training and in every way of scoring."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import rankdata
from serving.clients import Server
from sklearn.metrics import roc_auc_score
from support import LIVE, clicks, quick, records

import lowcross
from lowcross.features.comparison import ALONE, Comparison
from lowcross.pipeline import spanning
from lowcross.tables import source

SIZE, MINUTE = 6, pd.Timedelta(seconds=60)


def offers(requests, seed=0):
    """Users take the cheapest of six offers at any level of prices, unless they have just been shown it."""
    random = np.random.default_rng(seed)
    seconds, user = 10 * np.arange(requests), np.arange(requests) // 5 % 60
    item = np.argsort(random.random((requests, 20)), axis=1)[:, :SIZE]
    extra = random.normal(size=item.shape)
    again = (item[:, :, None] == np.roll(item, 1, axis=0)[:, None]).any(axis=2)
    appeal = -3 * extra - 4 * (again & (user == np.roll(user, 1))[:, None]) + random.gumbel(size=item.shape)
    return pd.DataFrame(
        {
            "time": pd.to_datetime(1_700_000_000 + seconds.repeat(SIZE), unit="s", utc=True),
            "request_id": np.arange(requests).repeat(SIZE),
            "user_id": user.repeat(SIZE),
            "item_id": item.ravel(),
            "price": (extra + random.uniform(10, 40, (requests, 1))).ravel().round(2),
            "click": (appeal == appeal.max(axis=1, keepdims=True)).ravel().astype(int),
        }
    )


LOG = offers(1700)
PAST, LATER = LOG[:9000], LOG[9000:].reset_index(drop=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    place = tmp_path_factory.mktemp("requests") / "model"
    quick(PAST, epochs=5, learning_rate=0.01, out=place, **LIVE)
    return place


@pytest.fixture
def ranker(saved):
    return lowcross.load(saved)


@given(
    arrays(np.float32, (12, 2), elements=st.integers(-2, 2)), arrays(np.int64, 12, elements=st.integers(0, 3))
)
def test_comparisons_are_ranks_and_distances_from_the_mean(values, requests):
    expected = np.zeros((12, 6))
    for request in set(requests) - {ALONE}:
        if 1 < (size := (rows := requests == request).sum()) <= 4:
            expected[rows, :2] = (2 * rankdata(values[rows], axis=0) - size - 1) / (size - 1)
            expected[rows, 2:4] = values[rows] - values[rows].mean(axis=0, dtype=float)
            expected[rows, 4:] = np.log(size / np.sqrt(2 * 4)) / 2, 1
    np.testing.assert_allclose(
        Comparison(["a", "b"], 2, 4, [0.0]).inputs(values, requests), expected, atol=1e-6
    )


def test_the_request_and_the_showings_are_used_where_they_tell(ranker):
    blind = quick(PAST, epochs=5, learning_rate=0.01, request_features=False, **LIVE)
    ours, theirs = (roc_auc_score(LATER["click"], m.predict(LATER, replay=True)) for m in (ranker, blind))
    assert ours > 0.85 and theirs < 0.65
    added = {"compared(request)", "shown(user_id,item_id)"}
    assert added <= set(ranker.onnx_inputs(LATER)) and not added & set(blind.onnx_inputs(LATER))


def test_requests_that_tell_nothing_cost_nothing():
    log = clicks(3000).assign(request_id=np.arange(3000) // 5)
    assert quick(log).report["width"] == quick(log, request_features=False).report["width"]


def test_no_order_of_rows_and_no_size_of_batch_changes_a_score(ranker, monkeypatch):
    expected, shuffled = ranker.predict(LATER, replay=True), LATER.sample(frac=1, random_state=0)
    monkeypatch.setattr(source, "chunk_rows", lambda _: 250)
    monkeypatch.setattr(spanning, "GROUP_ROWS", 400)
    for rows in (LATER, shuffled):
        np.testing.assert_allclose(ranker.predict(rows, replay=True), expected[rows.index], atol=1e-5)


def test_a_log_without_numbers_learns_from_the_size_of_requests_that_span_batches(monkeypatch):
    sizes = np.tile([2, 9], 400)
    requests = np.arange(len(sizes)).repeat(sizes)
    items, clicked = np.random.default_rng(0).integers(20, size=len(requests)), np.diff(requests, prepend=-1)
    log = pd.DataFrame({"request_id": requests, "item_id": items, "click": clicked})
    monkeypatch.setattr(source, "chunk_rows", lambda _: 250)
    model = quick(log, epochs=5, learning_rate=0.01)
    assert model._trained.pipeline.encoder.comparison.fields == []
    scores = model.predict(pa.table(log))
    assert scores[sizes[requests] == 2].min() > scores[sizes[requests] == 9].max()


def test_a_score_depends_on_its_own_request_and_on_no_other(ranker):
    expected = ranker.predict(LATER[:60])
    changed = ranker.predict(LATER[:60].assign(price=LATER["price"][:60] + 3 * (np.arange(60) == 8)))
    assert np.flatnonzero(np.abs(changed - expected) > 1e-6).tolist() == list(range(6, 12))
    np.testing.assert_allclose(ranker.predict(LATER[6:12]), expected[6:12], atol=1e-6)


def test_flipped_labels_change_no_score_until_the_delay_has_passed(ranker):
    moment = LATER["time"][600]
    flipped = LATER.assign(click=LATER["click"] ^ (LATER["time"] >= moment))
    changed = ranker.predict(flipped, replay=True) != ranker.predict(LATER, replay=True)
    assert changed.any() and not changed[LATER["time"] < moment + MINUTE].any()


def test_a_replay_observe_and_the_server_agree(ranker, tmp_path):
    replayed = ranker.predict(LATER, replay=True)
    ranker.save(tmp_path / "served")
    server = Server(tmp_path / "served")
    for start in (60, 312, 918):
        request, earlier = LATER[start : start + SIZE], LATER[:start]
        known = earlier[earlier["time"] <= LATER["time"][start] - MINUTE]
        for rows in (earlier.assign(click=None), known):
            ranker.observe(rows)
            server.send(rows)
        context, candidates = records(request[["time", "user_id"]])[0], records(request[["item_id", "price"]])
        ranking = server.post("/rank", context=context, candidates=candidates)["ranking"]
        served = [entry["probability"] for entry in sorted(ranking, key=lambda entry: entry["index"])]
        for scores in (served, ranker.predict(request)):
            np.testing.assert_allclose(scores, replayed[request.index], atol=1e-5)


def test_a_row_alone_is_calibrated_and_so_is_each_of_a_crowd(ranker):
    alone = ranker.predict(LATER.drop(columns="request_id"), replay=True)
    assert alone.mean() == pytest.approx(1 / SIZE, rel=0.1)
    crowd = LATER[:1].drop(columns="price").merge(pd.DataFrame({"price": np.linspace(20, 26, 5000)}), "cross")
    expected = ranker.predict(crowd.drop(columns="request_id"))
    np.testing.assert_allclose(ranker.predict(crowd), expected, atol=1e-6)


def test_onnx_and_reasons_give_the_same_scores(ranker, tmp_path):
    rows = LATER[:120]
    ranker.export(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, ranker.onnx_inputs(rows))[0]
    np.testing.assert_allclose(exported, ranker.predict(rows), atol=1e-5)
    parts = ranker.contributions(rows)
    assert set(parts) <= {"base", *LOG.columns} and np.abs(parts["price"]).mean() > 0.5
    np.testing.assert_allclose(1 / (1 + np.exp(-sum(parts.values()))), exported, atol=1e-4)


def test_several_labels_positions_and_a_warm_start_keep_the_comparison():
    log = LOG.assign(position=np.arange(len(LOG)) % SIZE, like=LOG["click"] * (LOG["item_id"] % 2))
    options = {"label": ["click", "like"], "position": "position", "learning_rate": 0.01, "epochs": 3}
    model = lowcross.train(log[6000:9000], init=quick(log[:6000], **options, **LIVE))
    assert model.evaluate(log[9000:])["auc"] > 0.8


def test_a_session_is_parted_by_its_date_and_its_hour_as_in_training():
    days = pd.to_datetime(1_700_000_000 + 1013 * LOG["request_id"], unit="s").dt.strftime
    log = LOG[["price", "click"]].assign(
        session_id=LOG["request_id"] // 3, date=days("%Y-%m-%d"), hour=days("%H:%M:%S")
    )
    model = quick(log[:9000], epochs=4, learning_rate=0.01)
    expected = model.predict(log[9000:].assign(session_id=LOG["request_id"]))
    np.testing.assert_allclose(model.predict(log[9000:]), expected, atol=1e-6)
    assert roc_auc_score(LATER["click"], expected) > 0.8


def noise(requests=1500):
    """Requests of six rows by users who come at random, with clicks that nothing can predict."""
    log, random = offers(requests), np.random.default_rng(1)
    users = random.integers(300, size=requests).repeat(SIZE)
    log = later(log, random.integers(1000, size=requests).repeat(SIZE))
    return log.assign(user_id=users, click=(random.random(len(log)) < 0.15).astype(int))


def later(log, seconds):
    return log.assign(time=log["time"] + pd.to_timedelta(seconds, unit="s"))


RESHAPED = {
    "every click is late": lambda log: later(log, log["click"] * (5 + log["item_id"])),
    "some clicks are late": lambda log: later(log, log["click"] * (log["item_id"] < 8) * log["item_id"]),
    "clicks come after the delay": lambda log: later(log, log["click"] * (70 + 7 * log["item_id"])),
    "there is no id": lambda log: RESHAPED["clicks come after the delay"](log).drop(columns="request_id"),
    "rows are milliseconds apart": lambda log: later(
        RESHAPED["clicks come after the delay"](log), log.index % 6 / 25
    ),
    "a click adds a row": lambda log: pd.concat([log.assign(click=0), log[log["click"] == 1]]).sort_index(),
}


@pytest.mark.parametrize("shape", RESHAPED)
def test_requests_that_their_clicks_reshaped_do_not_give_them_away(shape, tmp_path):
    log, options = RESHAPED[shape](noise()), LIVE | {"delay": "204s", "out": tmp_path / "model"}
    report = quick(log, epochs=4, learning_rate=0.01, **options).report
    assert report["test"]["auc"] < 0.58
    is_named = any("are not compared" in finding["evidence"] for finding in report["findings"])
    assert is_named == (shape != "rows are milliseconds apart")  # Those are never compared.


@pytest.mark.parametrize(
    "shape", ["clicks come after the delay", "there is no id", "rows are milliseconds apart"]
)
def test_live_features_need_a_delay_that_covers_late_clicks(shape, ranker):
    log = RESHAPED[shape](noise())
    log = log[log["time"] > log["time"].quantile(0.05)]  # It begins with clicks that lack their requests.
    with pytest.raises(lowcross.InputError, match=r"up to 203 s after their request.*delay.*204s"):
        lowcross.plan(log, label="click", **LIVE)
    with pytest.raises(lowcross.InputError, match="after their request"):
        lowcross.train(later(log, 20_000), init=ranker)
    assert lowcross.plan(log, label="click", trust="time", **LIVE)["training_rows"]


def test_a_model_that_compares_rows_does_not_learn_from_added_ones(ranker):
    log = later(RESHAPED["a click adds a row"](noise()), 20_000)
    report = lowcross.train(log, init=ranker, learning_rate=0.01).report
    assert report["test"]["auc"] < 0.58
    assert any("are not compared" in finding["evidence"] for finding in report["findings"])


@pytest.mark.parametrize("marked", ["by sessions", "by times"])
def test_lone_rows_that_were_all_clicked_are_not_taken_for_late_clicks(marked):
    log = offers(3000)
    log = log[(log["click"] == 1) | (log["request_id"] % 3 > 0)]
    ids = {"session_id": log["request_id"] // 5} if marked == "by sessions" else {}
    plan = lowcross.plan(log.drop(columns="request_id").assign(**ids), label="click", delay=0, **LIVE)
    assert not any("later times" in finding["evidence"] for finding in plan["findings"])


def test_rows_that_are_milliseconds_apart_are_measured_as_one_request():
    log = later(LOG, LOG.index % SIZE / 25).sample(frac=1, random_state=0).sort_values("request_id")
    model = quick(log[:6000], valid=log[6000:9000], test=log[9000:], epochs=2)
    clicked = log[9000:].assign(score=model.predict(log[9000:]))
    ranks = clicked.groupby("request_id")["score"].rank(ascending=False)[clicked["click"] == 1]
    for metrics in (model.report["test"], model.evaluate(log[9000:])):
        assert metrics["mrr"] == pytest.approx((1 / ranks).mean(), abs=0.01)
    assert not any(finding["check"] == "outcome" for finding in model.report["findings"])


def test_a_log_of_lists_is_compared_when_it_is_scored():
    log = LOG.assign(time=LOG["time"][0] + MINUTE * LOG["request_id"])
    lists = log.groupby(["time", "user_id"], as_index=False)[["item_id", "price"]].agg(list)
    taken = log.loc[log["click"] == 1, ["time", "user_id", "item_id"]]
    model = quick(lists[:1500], outcomes=taken, epochs=4, learning_rate=0.01, **LIVE)
    assert model.evaluate(lists[1500:], outcomes=taken)["auc"] > 0.8


def test_a_warm_start_on_a_few_requests_compares_them_and_rows_without_one_are_named(ranker, caplog):
    assert lowcross.train(LATER[:168], init=ranker).report["split"]["request"] == "request_id"
    ranker.predict(LATER.drop(columns="request_id"), replay=True)
    assert "lacks 'request_id', so each row is scored alone" in caplog.text
