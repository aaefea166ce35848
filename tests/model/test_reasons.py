import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from support import clicks, news, quick, records, rich_clicks

import lowcross
from lowcross.model.shapley import Walks
from lowcross.pipeline.pipeline import Pipeline
from lowcross.schema.settings import MODELS
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher


def logit(probabilities):
    return np.log(probabilities / (1 - probabilities))


def total(contributions):
    return sum(contributions.values())


def planted(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"price": random.normal(size=rows), "noise": random.normal(size=rows)})
    for name, values in (
        ("city", ["Oslo", "Cairo"]),
        ("ad", ["skis", "sandals"]),
        ("browser", list("abcde")),
    ):
        frame[name] = random.choice(values, rows)
    cross = np.where((frame["city"] == "Oslo") == (frame["ad"] == "skis"), 1.5, -1.5)
    return frame.assign(click=random.logistic(size=rows) < cross - frame["price"]), cross


@pytest.fixture(scope="module")
def crossed():
    return lowcross.train(planted(12_000, 0)[0], label="click")


@pytest.mark.parametrize(
    "options", [*({"model": name} for name in MODELS), {"preset": "dcn42", "negative_rate": 0.2}], ids=str
)
def test_contributions_add_up_to_the_logit(options):
    frame = rich_clicks(300)
    model = quick(frame, epochs=1, **options)
    found = model.contributions(frame[:5])
    assert list(found) == [*model.columns, "base"]
    np.testing.assert_allclose(total(found), logit(model.predict(frame[:5])), atol=1e-4)


def test_one_row_alone_and_a_saved_model_give_the_same(model, folder):
    rows = rich_clicks(4, seed=3)
    together, alone = model.contributions(rows), lowcross.load(folder).contributions(records(rows[2:3]))
    assert all(alone[name] == pytest.approx(own[2:3], abs=1e-5) for name, own in together.items())


def test_they_go_to_the_planted_columns_with_the_right_sign(crossed):
    frame, cross = planted(200, 1)
    found = crossed.contributions(frame)
    for name, truth in (("price", -frame["price"]), ("city", cross / 2), ("ad", cross / 2)):
        assert np.abs(found[name] - truth).mean() < 0.15
    assert np.abs(found["noise"]).mean() < 0.06 and np.abs(found["browser"]).mean() < 0.06


def exact_shapley(model, rows, background, names):
    """By enumerating every coalition, in float64, with nothing of the model but `predict`."""
    own = rows.loc[rows.index.repeat(len(background))].reset_index(drop=True)
    others = pd.concat([background] * len(rows), ignore_index=True)
    worths = {}
    for present in (set(x) for size in range(len(names) + 1) for x in combinations(names, size)):
        mixed = others.assign(**{name: own[name] for name in present})
        worths[frozenset(present)] = logit(model.predict(mixed)).reshape(len(rows), -1).mean(axis=1)
    shares = [1 / (len(names) * math.comb(len(names) - 1, size)) for size in range(len(names))]
    values = {
        name: sum((worths[x | {name}] - worths[x]) * shares[len(x)] for x in worths if name not in x)
        for name in names
    }
    return pd.DataFrame(values), worths[frozenset()]


def tangled(rows, seed):
    """Correlated numbers, a threshold, a list, and crosses of two and of three columns."""
    random = np.random.default_rng(seed)
    x, (a, b) = random.normal(size=rows), random.integers(6, size=(2, rows))
    y, tags = x + random.normal(size=rows), random.integers(6, size=(rows, 2))
    logits = 2 * (a == b) + x * y * (a % 2 - 0.5) + 1.5 * (y > 1) + (tags == b[:, None]).any(axis=1) - 1
    columns = {"x": x, "y": y, "a": [f"a{i}" for i in a], "b": [f"b{i}" for i in b]}
    columns["tags"] = [f"b{i}|b{j}" for i, j in tags]
    return pd.DataFrame(columns).assign(click=random.logistic(size=rows) < 2 * logits)


@pytest.mark.parametrize(
    "options",
    [{}, {"whiten": 0.005, "attend": "tags=b"}, {"model": "deepfm", "counters": False}, {"model": "full"}],
    ids=str,
)
def test_they_agree_with_exact_shapley_values(options):
    background, rows = tangled(200, 1), tangled(20, 2)
    model = quick(tangled(4000, 0), valid=background, epochs=8, **options)
    exact, base = exact_shapley(model, rows, background, ["x", "y", "a", "b", "tags"])
    found = pd.DataFrame(model.contributions(rows))
    assert (found[list(exact)] - exact).abs().sum(axis=None) < 0.07 * exact.abs().sum(axis=None)
    np.testing.assert_allclose(found["base"], base, atol=0.01)


def test_a_row_gets_the_same_to_the_last_bit_in_any_batch(crossed):
    frame = planted(300, 3)[0]
    together = pd.DataFrame(crossed.contributions(frame))
    for rows in ([299], [7, 260, 3]):
        assert pd.DataFrame(crossed.contributions(frame.iloc[rows]), index=rows).equals(together.loc[rows])


def test_a_walk_that_is_cut_into_tiles_gives_the_same(crossed, monkeypatch):
    frame = planted(5, 3)[0]
    whole = pd.DataFrame(crossed.contributions(frame))
    monkeypatch.setattr("lowcross.model.game._TILE_BYTES", 0)
    monkeypatch.setattr("lowcross.model.game._LEAST_TILE", 3)
    np.testing.assert_allclose(pd.DataFrame(crossed.contributions(frame)), whole, atol=1e-5)


def test_many_rows_walk_a_few_at_a_time(crossed, monkeypatch):
    rows = planted(20, 1)[0]
    expected, walk, sizes = crossed.contributions(rows), Walks._walk, []
    monkeypatch.setattr("lowcross.model.shapley._MOST_GAINS", 1)
    monkeypatch.setattr(Walks, "_walk", lambda *given: sizes.append(len(given[2])) or walk(*given))
    np.testing.assert_equal(dict(crossed.contributions(rows)), dict(expected))
    assert sizes.count(1) == 20


def test_predict_writes_the_planted_cross_as_the_first_reason(crossed, run):
    frame, cross = planted(40, 2)
    frame.assign(price=0.0).to_csv("rows.csv", index=False)
    crossed.save("model")
    assert run("predict", "model", "rows.csv", "--out", "why.csv", "--reasons", 30).status == 0
    found = pd.read_csv("why.csv")
    assert list(found)[:4] == ["probability", "reason_1", "reason_1_effect", "reason_2"]
    assert set(found["reason_1"]) == {"city × ad"} and found["reason_30"].isna().all()
    np.testing.assert_allclose(found["reason_1_effect"], cross, atol=0.6)


def test_a_column_named_like_a_formula_or_like_the_base_stays_apart(tmp_path):
    frame = clicks().rename(columns={"price": "=cmd", "colour": "base"})
    model = quick(frame)
    assert list(model.contributions(frame[:1])) == ["user_id", "base_", "=cmd", "base"]
    model.predict_to(frame[:3], tmp_path / "why.csv", reasons=6)
    assert "'=cmd" in (text := (tmp_path / "why.csv").read_text()) and '"=cmd' not in text


def test_live_features_are_credited_to_the_columns_that_they_come_from(live_folder):
    model, rows = lowcross.load(live_folder), news()[0][5000:5010]
    found = model.contributions(rows)
    assert {"user_id", "item_id", "topic"} <= found.keys() and not any(
        "live" in name or "recent" in name for name in found
    )
    np.testing.assert_allclose(total(found), logit(model.predict(rows)), atol=1e-4)


def test_the_live_features_of_a_pair_are_named_once_as_its_cross(live_folder, tmp_path):
    model, rows = lowcross.load(live_folder), news()[0][5000:5020]
    model.predict_to(rows, tmp_path / "why.csv", reasons=100)
    found = pd.read_csv(tmp_path / "why.csv").dropna(axis=1, how="all")
    names, effects = found.filter(regex=r"reason_\d+$"), found.filter(like="effect")
    # Requests differ in how many reasons they have, since each crosses its own context with its candidates.
    assert names.nunique(axis=1).equals(names.count(axis=1))
    assert np.array_equal(effects.notna(), names.notna())
    assert names.eq("user_id × topic").any(axis=1).all()


def test_each_label_has_reasons_of_its_own():
    frame = rich_clicks(400).assign(buy=lambda rows: rows["click"] * (rows["price"] > 0))
    model = quick(frame, label="visits,click,buy", given="buy=click", blend="click=1,buy=5")
    outputs = model.outputs(frame[:3])
    for label, expected in (
        (None, logit(outputs["probability"])),
        ("buy", logit(outputs["probability_buy"])),
        ("visits", np.log(outputs["value_visits"])),
        ("score", outputs["score"]),
    ):
        np.testing.assert_allclose(total(model.contributions(frame[:3], label=label)), expected, atol=1e-4)


def test_a_model_of_format_1_is_explained_against_a_blank_row():
    stored = Path(__file__).parents[1] / "formats/1"
    model, rows = lowcross.load(stored / "models/default"), pd.read_csv(stored / "log.csv")[:3]
    np.testing.assert_allclose(total(model.contributions(rows)), logit(model.predict(rows)), atol=1e-4)


def test_the_rows_of_a_request_are_set_against_one_another_wherever_they_lie(tmp_path, monkeypatch):
    frame = planted(3000, 0)[0].assign(request_id=np.arange(3000) // 6)
    frame[["city", "browser"]] = frame.groupby("request_id")[["city", "browser"]].transform("first")
    model, rows = quick(frame, epochs=3), frame[:12].drop(columns="click")
    model.predict_to(rows, tmp_path / "why.csv", reasons=20)
    found = pd.read_csv(tmp_path / "why.csv")
    names, effects = found.filter(regex=r"reason_\d+$"), found.filter(like="effect").to_numpy()
    assert not names.isin(["city", "browser", "city × browser"]).any(axis=None)
    logits = logit(found["probability"].to_numpy()).reshape(2, 6)
    totals = np.where(names.isin(["price", "noise", "ad"]), effects, 0).sum(axis=1).reshape(2, 6)
    np.testing.assert_allclose(totals, logits - logits.mean(axis=1, keepdims=True), atol=1e-4)

    whole = Pipeline.batches
    monkeypatch.setattr(Pipeline, "batches", lambda *given: (x for b in whole(*given) for x in b.pieces(4)))
    model.predict_to(rows, tmp_path / "cut.csv", reasons=20)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "cut.csv"), found)

    shuffled = rows.sample(frac=1, random_state=0)
    model.predict_to(shuffled, tmp_path / "shuffled.csv", reasons=20)
    again = pd.read_csv(tmp_path / "shuffled.csv").set_index(shuffled.index).sort_index()
    pd.testing.assert_frame_equal(again, found, atol=1e-5, check_index_type=False)


def test_the_server_sets_a_candidate_against_the_others_and_a_row_against_the_background(crossed, tmp_path):
    crossed.save(tmp_path / "model")
    context, ads = (
        {"price": -3.0, "noise": 0, "city": "Oslo", "browser": "a"},
        [{"ad": "sandals"}, {"ad": "skis"}],
    )
    with TestClient(create_app(Watcher(tmp_path / "model"))) as client:
        asked = {"context": context, "candidates": ads * 60, "reasons": 2}
        (best,) = client.post("/rank", json=asked | {"top_k": 1}).json()["ranking"]
        alone = client.post("/predict", json={"rows": [context | ads[1]], "reasons": 2}).json()
        assert [own["reason"] for own in alone["reasons"][0]] == ["price", "city × ad"]
        assert alone["reasons"][0][0]["effect"] == crossed.contributions([context | ads[1]])["price"][0]
        sandals, skis = logit(crossed.predict([context | ad for ad in ads]))
        assert {own["reason"]: own["effect"] for own in best["reasons"]} == {
            "ad": pytest.approx((skis - sandals) / 2, abs=1e-4),
            "city × ad": pytest.approx(1.5, abs=0.6),
        }
        (only,) = client.post("/rank", json=asked | {"candidates": ads[1:]}).json()["ranking"]
        assert [only["reasons"]] == alone["reasons"]
        assert client.post("/rank", json=asked).status_code == 413
        assert client.post("/rank", json=asked | {"reasons": True}).status_code == 422
        assert client.post("/predict", json={"rows": [], "reasons": 1}).json()["reasons"] == []


def test_the_combinations_alone_are_looked_up_as_in_a_whole_row():
    trained = quick(tangled(600, 0), epochs=1, pairs=3)._trained
    (codes, values), counters = trained.background, trained.scorer.encoder.counters
    combined, stop = counters.combined(codes[:, counters.combined_slots]), trained.scorer.spec.layout.dense
    assert combined.std() > 0
    np.testing.assert_array_equal(combined, values[:, stop - combined.shape[1] : stop])
