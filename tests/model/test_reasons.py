import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from support import clicks, news, quick, records, rich_clicks

import lowcross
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


def test_they_agree_with_exact_shapley_values():
    frame = clicks(3000)
    model, names = quick(frame[:2500], valid=frame[2500:], epochs=10), ["user_id", "colour", "price"]
    rows, background = clicks(20, seed=1), frame[2500:]

    def worth(present):
        mixed = pd.concat([background.assign(**{name: rows[name][i] for name in present}) for i in range(20)])
        return logit(model.predict(mixed)).reshape(20, -1).mean(axis=1)

    worths = {frozenset(own): worth(own) for size in range(4) for own in combinations(names, size)}
    found = model.contributions(rows)
    for name in names:
        others = [own for own in worths if name not in own]
        exact = sum((worths[own | {name}] - worths[own]) / (3 * math.comb(2, len(own))) for own in others)
        assert np.abs(found[name] - exact).mean() < 0.01 + 0.03 * np.abs(exact).mean()
    np.testing.assert_allclose(found["base"], worths[frozenset()], atol=0.03)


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
    assert (names.nunique(axis=1) == names.shape[1]).all() and effects.notna().all(axis=None)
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


def test_the_server_gives_reasons_on_request(crossed, tmp_path):
    crossed.save(tmp_path / "model")
    context, ads = (
        {"price": -3.0, "noise": 0, "city": "Oslo", "browser": "a"},
        [{"ad": "sandals"}, {"ad": "skis"}],
    )
    with TestClient(create_app(Watcher(tmp_path / "model"))) as client:
        asked = {"context": context, "candidates": ads * 60, "reasons": 2}
        (best,) = client.post("/rank", json=asked | {"top_k": 1}).json()["ranking"]
        alone = client.post("/predict", json={"rows": [context | ads[1]], "reasons": 2}).json()
        assert [own["reason"] for own in best["reasons"]] == ["price", "city × ad"] and alone["reasons"] == [
            best["reasons"]
        ]
        assert best["reasons"][0]["effect"] == pytest.approx(
            crossed.contributions([context | ads[1]])["price"][0]
        )
        assert client.post("/rank", json=asked).status_code == 413
        assert client.post("/rank", json=asked | {"reasons": True}).status_code == 422
        assert client.post("/predict", json={"rows": [], "reasons": 1}).json()["reasons"] == []
