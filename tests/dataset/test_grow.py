from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import clicks, quick, rich_clicks

import lowcross
from lowcross.dataset.click_log import read_log
from lowcross.dataset.grow import grow_pipeline, grow_weights
from lowcross.dataset.log_files import open_log
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress


def counted_rows(model):
    counters = model._trained.scorer.encoder.counters
    return counters.counts[1 : 1 + counters.sizes[0]].sum()


@pytest.mark.parametrize("new", [0, 1, 2])
def test_growing_changes_no_old_score_and_keeps_new_unknown_and_blank_apart(new, model):
    old, today = model._trained, rich_clicks(400, seed=5)
    for index in range(new):
        today.loc[index::4, ["城市", "item"]] = f"new {index}", 100 + index
    log = read_log(open_log(today, None, None, old.settings), Progress())
    pipeline = grow_pipeline(log, old.pipeline, old.labels, None).pipeline
    encoder = pipeline.encoder
    weights = grow_weights(old.scorer.weights, old.pipeline.encoder, encoder)
    scorer = Scorer(old.settings, old.labels, encoder, weights)
    grown = lowcross.Model(replace(old, pipeline=pipeline, scorer=scorer))
    np.testing.assert_allclose(grown.predict(today), model.predict(today), atol=1e-6)
    cities = ["never seen", None, "北京", *(f"new {index}" for index in range(new))]
    chunk = next(grown._source(today[: len(cities)].assign(城市=cities), "utf-8").chunks(encoder.inputs))
    assert len(
        set(
            encoder.ids(encoder.encode(chunk)[0])[
                :, encoder.layout.slots(encoder.features["城市"].fields[0])[0]
            ]
        )
    ) == len(cities)


@pytest.mark.parametrize("counters", [True, False])
def test_new_ids_learn_and_absent_ones_remember(counters):
    def day(rates, seed):
        random = np.random.default_rng(seed)
        ads = pd.Series(random.choice(list(rates), 3000))
        return pd.DataFrame({"ad": ads, "click": random.random(3000) < ads.map(rates)})

    first = quick(day({"a": 0.1, "b": 0.9, "c": 0.5}, 0), epochs=8, counters=counters, learning_rate=0.01)
    second = lowcross.train(day({"c": 0.5, "d": 0.15, "e": 0.85}, 1), init=first)
    a, b, d, e = second.predict({"ad": list("abde")})
    assert max(a, d) < 0.3 and min(b, e) > 0.7


@pytest.mark.parametrize(
    ("start", "stop", "overlaps"), [(0, 600, True), (0, 700, True), (400, 1000, True), (600, 1200, False)]
)
def test_rows_that_were_counted_are_not_counted_twice(start, stop, overlaps, caplog, tmp_path):
    frame = clicks(1200)
    frame[:600].to_csv(tmp_path / "yesterday.csv", index=False)
    first = quick(tmp_path / "yesterday.csv")
    second = lowcross.train(frame[start:stop], init=first)
    assert ("already counted" in caplog.text) == overlaps
    assert counted_rows(second) == second.report["training_rows"] + (
        0 if overlaps else first.report["training_rows"]
    )


def test_a_late_event_keeps_the_counts_and_a_new_column_is_pointed_out(caplog):
    first = quick(clicks().assign(day=np.arange(600) // 60), time="day")
    second = lowcross.train(clicks(seed=1).assign(day=[0, *range(20, 619)], extra=1), init=first)
    assert counted_rows(second) == first.report["training_rows"] + second.report["training_rows"]
    assert "no place for 'extra'" in caplog.text


def test_the_shape_cannot_change(model):
    with pytest.raises(lowcross.InputError, match="--rank 4"):
        lowcross.train(rich_clicks(), init=model, rank=9)


@pytest.mark.parametrize(
    ("change", "afresh"), [({"positive": 0}, True), ({"label": "bought"}, True), ({"label": "CLICK"}, False)]
)
def test_another_label_is_never_mixed_into_the_counters(change, afresh, caplog):
    first, today = quick(clicks()), clicks(seed=1).assign(bought=[0, 0, 1] * 200)
    today["click"] = today["click"].astype(bool if "label" in change else int)
    second = lowcross.train(today, init=first, **change)
    assert ("counters start again" in caplog.text) == afresh
    assert counted_rows(second) == second.report["training_rows"] + first.report["training_rows"] * (
        not afresh
    )


def test_a_feature_cannot_become_the_label():
    frame = clicks().assign(saved=[0, 1] * 300)
    with pytest.raises(lowcross.InputError, match="reads 'saved'"):
        lowcross.train(frame, init=quick(frame), label="saved")
