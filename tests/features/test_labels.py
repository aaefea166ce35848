from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from support import LIVE, QUICK, QUICK_FLAGS, news, quick, records

import lowcross
from lowcross import InputError
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher


def funnel(rows, seed=0):
    """Clicks, purchases after them, and an amount that is 99% zeros with a long tail.

    Also their true means.
    """
    random = np.random.default_rng(seed)
    shop, x, y = random.integers(20, size=rows), random.normal(size=rows), random.normal(size=rows)
    chance, later, size = expit(x + np.sin(shop) - 2.5), expit(y - x / 2 - 2.3), np.exp(3 + y / 2)
    click = random.random(rows) < chance
    buy = click & (random.random(rows) < later)
    amount = buy * size * random.lognormal(-0.5, 1, rows)
    frame = pd.DataFrame(
        {"shop_id": shop, "x": x, "y": y, "click": click * 1, "buy": buy * 1, "amount": amount.round(2)}
    )
    return frame, {"click": chance, "buy": chance * later, "amount": chance * later * size}


PAST, (NEW, TRUTH) = funnel(60_000)[0], funnel(30_000, seed=1)
LABELS = {"label": ["click", "buy", "amount"], "given": {"buy": "click", "amount": "buy"}}


@pytest.fixture(scope="module")
def shop():
    return quick(PAST, **LABELS, blend="click=1,amount=0.5", epochs=4)


def test_a_funnel_is_ordered_and_calibrated_and_its_amount_unbiased(shop):
    found = shop.outputs(NEW)
    assert list(found) == ["probability", "probability_click", "probability_buy", "value_amount", "score"]
    assert (
        shop.columns == ["shop_id", "x", "y"]
        and (found["probability_buy"] <= found["probability_click"]).all()
    )
    np.testing.assert_array_equal(shop.predict(NEW), found["probability_click"])
    np.testing.assert_allclose(found["score"], found["probability"] + found["value_amount"] / 2)
    for (name, truth), predicted in zip(TRUTH.items(), list(found.values())[1:], strict=False):
        assert predicted.mean() == pytest.approx(truth.mean(), rel=0.04 if name == "click" else 0.15)
        assert spearmanr(predicted, truth).statistic > 0.85


def test_a_lone_number_that_is_nearly_always_zero_gets_its_mean():
    model = lowcross.train(PAST.drop(columns=["click", "buy"]), value_label="amount", **QUICK | {"epochs": 4})
    (found,) = model.outputs(NEW).values()
    assert found.mean() == pytest.approx(TRUTH["amount"].mean(), rel=0.15)
    assert spearmanr(found, TRUTH["amount"]).statistic > 0.8


def test_a_number_may_be_negative_or_far_from_zero():
    frame = PAST[:4000].assign(heat=lambda rows: 10 * rows["x"] - 1000)[["x", "y", "heat"]]
    assert quick(frame, label="heat", value_label="heat", epochs=10).report["test"]["r2"] > 0.95


def test_each_label_is_measured_as_scikit_learn_measures_it(shop):
    rows = NEW.assign(buy=NEW["buy"].mask(NEW.index % 3 == 0))
    found, outputs, known = shop.evaluate(rows), shop.outputs(rows), rows["buy"].notna()
    assert (
        found["auc"]
        == found["labels"]["click"]["auc"]
        == pytest.approx(roc_auc_score(rows["click"], outputs["probability"]))
    )
    assert found["labels"]["buy"]["logloss"] == pytest.approx(
        log_loss(rows["buy"][known], outputs["probability_buy"][known]), rel=1e-5
    )
    amount = shop.evaluate(rows.assign(guess=0), label="amount", baseline="guess", by="shop_id")
    assert amount["mse"] == pytest.approx(
        mean_squared_error(rows["amount"], outputs["value_amount"]), rel=1e-5
    )
    assert amount["baseline"]["mse"] == pytest.approx((rows["amount"] ** 2).mean(), rel=1e-5)
    assert list(shop.evaluate(NEW.drop(columns="amount"))["labels"]) == ["click", "buy"]


def test_a_blank_label_teaches_nothing_and_one_left_blank_without_a_click_is_no():
    hidden = PAST.assign(click=PAST["click"].mask(PAST.index % 2 == 0)).drop(columns="amount")
    assert quick(hidden, label="click,buy").predict(NEW).mean() == pytest.approx(
        TRUTH["click"].mean(), rel=0.06
    )
    sparse = PAST.assign(buy=PAST["buy"].where(PAST["click"] == 1)).drop(columns="amount")
    buy = quick(sparse, label="click,buy", given="buy=click").report["labels"]["buy"]
    assert buy["rows"] > 5900 and buy["calibration"] == pytest.approx(1, abs=0.3)


def test_sampled_non_clicks_bias_no_label():
    frame = PAST.assign(warm=(PAST["x"] + np.random.default_rng(0).normal(size=len(PAST)) > 1) * 1).drop(
        columns="amount"
    )
    kept = frame[(frame["click"] == 1) | (frame.index % 4 == 0)]
    found = quick(kept, label="click,buy,warm", given="buy=click", negative_rate=0.25).outputs(frame)
    for name in ("click", "buy", "warm"):
        assert found[f"probability_{name}"].mean() == pytest.approx(frame[name].mean(), rel=0.12)


def test_the_command_the_server_and_onnx_give_the_librarys_outputs(shop, run):
    shop.save("model")
    rows, blend = NEW[:50], "buy=5,click=-1"
    rows.to_csv("rows.csv", index=False)
    expected = shop.outputs(rows, blend=blend)
    assert run("predict", "model", "rows.csv", "--out", "out.csv", "--blend", blend).status == 0
    assert run("export", "model", "--out", "model.onnx", "--blend", blend).status == 0
    with TestClient(create_app(Watcher(Path("model"), blend=blend))) as client:
        served = client.post("/predict", json={"rows": records(rows)}).json()["outputs"]
        ranking = client.post("/rank", json={"candidates": records(rows)}).json()["ranking"]
    assert [item["index"] for item in ranking] == np.argsort(-expected["score"]).tolist()
    exported = onnxruntime.InferenceSession("model.onnx").run(list(expected), shop.onnx_inputs(rows))
    for found in (
        pd.read_csv("out.csv"),
        served,
        dict(zip(expected, exported, strict=True)),
        pd.DataFrame(ranking).sort_values("index"),
    ):
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("first", ["click,amount", "amount,click"])
def test_every_command_takes_several_labels(run, first):
    PAST[:6000].to_csv("log.csv", index=False)
    flags = ["log.csv", "--label", first, "--drop", "buy", *QUICK_FLAGS]
    for command in (
        ["train", *flags, "--refit", "--out", "model"],
        ["train", "log.csv", "--init", "model", "--out", "next"],
        ["evaluate", "next", "log.csv", "--baseline", "model", "--by", "shop_id", "--report", "page.html"],
        ["explain", "model", "log.csv", "--label", "amount", "--report", "page.html"],
        ["compare", *flags, "--models", "fm,lightgbm", "--seeds", "1", "--focus", "amount"],
        ["tune", *flags, "--minutes", "0.001", "--out", "tuned"],
    ):
        ran = run(*command)
        assert ran.status == 0, ran.err
    assert (
        "Train afresh" in run("train", "log.csv", "--init", "model", "--label", "click", "--out", "other").err
    )


def test_a_day_without_the_rare_label_can_be_learned(shop):
    quiet = NEW[NEW["buy"] == 0][:1500]
    after = lowcross.train(quiet, init=shop, refit=True).outputs(NEW)["probability_buy"].mean()
    assert after == pytest.approx(shop.outputs(NEW)["probability_buy"].mean(), rel=0.1)


def test_a_ruined_second_label_fails_the_gate(shop):
    ruined = PAST.assign(buy=PAST["click"] - PAST["buy"]).drop(columns="amount")
    found = quick(ruined, label="click,buy", given="buy=click", epochs=4).evaluate(NEW, baseline=shop)
    assert found["verdict"] == "worse" and "buy" in found["worse_labels"]


def test_explain_speaks_of_the_named_label(shop):
    strongest = {
        label: shop.explain(NEW[:2000], label=label)["fields"][0]["name"] for label in (None, "amount")
    }
    assert strongest == {None: "x", "amount": "y"}


def test_live_features_count_each_label():
    events, _ = news(outcomes=True)
    model = quick(events[:5000], label="click,like,seconds", given="like=click", position="position", **LIVE)
    rows = pd.DataFrame(
        {
            "time": events["time"][5000],
            "user_id": 1,
            "item_id": ["a", "b"] * 20,
            "click": 1,
            "like": [1, 0] * 20,
        }
    )
    model.observe(rows)
    statistics = model.onnx_inputs(rows[:2])["live(item_id)"]
    liked, ignored = (dict(zip(model._live.spec.statistics, row, strict=True)) for row in statistics)
    assert liked["lift_ever"] == ignored["lift_ever"] and liked["lift2_ever"] > 0 > ignored["lift2_ever"]
    assert liked["lift3_ever"] == 0


def test_position_frees_the_order_of_items_from_the_old_ranker(tmp_path):
    random, items, slate = np.random.default_rng(0), 60, 8
    relevance, old_score = expit(random.normal(-1.2, 0.6, items)), random.normal(size=items)
    shown = np.argsort(random.random((6000, items)), axis=1)[:, :slate]
    shown = np.take_along_axis(
        shown, np.argsort(-old_score[shown] - 0.5 * random.normal(size=shown.shape)), axis=1
    )
    looks = 1 / np.arange(1, slate + 1)
    click = random.random(shown.shape) < relevance[shown] * looks
    log = pd.DataFrame(
        {"item_id": shown.ravel(), "place": np.tile(np.arange(1, slate + 1), 6000), "click": click.ravel()}
    )
    freed, naive = (
        quick(log, position="place", epochs=10, out=tmp_path / "model"),
        quick(log, drop="place", epochs=10),
    )
    every = pd.DataFrame({"item_id": range(items)})
    ours, theirs = (spearmanr(model.predict(every), relevance).statistic for model in (freed, naive))
    assert ours > 0.9 and ours > theirs + 0.15
    np.testing.assert_array_equal(freed.predict(every.assign(place=5)), freed.predict(every))
    top, position = log[log["place"] == 1], freed.report["position"]
    assert position["reference"] == 1 and freed.predict(top).mean() == pytest.approx(
        top["click"].mean(), rel=0.06
    )
    assert [point["odds"] for point in position["curve"]] == pytest.approx(
        looks * (1 - 0.25) / (1 - 0.25 * looks), rel=0.3
    )
    assert freed.evaluate(log)["with_position"]["calibration"] == pytest.approx(1, abs=0.05)
    assert freed.evaluate(log.assign(flat=log["click"].mean()), baseline="flat")["verdict"] == "unclear"
    assert "Scores are for place 1" in (tmp_path / "model/report.html").read_text()


def test_a_column_whose_name_holds_a_comma_wins():
    frame = PAST[:500].assign(**{"click,buy": PAST["x"] > 0, "a,b": PAST["y"] > 0})
    assert list(quick(frame, label="click,buy").outputs(frame)) == ["probability"]
    assert list(quick(frame, label="a,b,click").outputs(frame))[1:] == [
        "probability_a,b",
        "probability_click",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "click,byu"}, "Did you mean 'buy'"),
        ({"label": "click,click"}, "different columns"),
        ({"label": "amount"}, "--value-label amount"),
        (LABELS | {"given": "buy=click,click=buy"}, "circular"),
        (LABELS | {"given": "buy=buy"}, "circular"),
        (LABELS | {"given": "buy=clik"}, "Did you mean 'click'"),
        (LABELS | {"given": "click=buy"}, r"row \d+, column 'click': '1' contradicts --given"),
        (LABELS | {"given": "buy=amount"}, "two values on its right"),
        (LABELS | {"blend": "sale=2"}, "no column 'sale' for --blend"),
        (LABELS | {"blend": "buy=lots"}, "click=1,buy=5"),
        (LABELS | {"position": "buy"}, "cannot also be --position"),
    ],
)
def test_a_mistake_in_the_labels_is_named(options, message):
    with pytest.raises(InputError, match=message):
        quick(PAST[:3000], **options)
