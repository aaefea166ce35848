"""The library, /predict, /rank and a replay all take rows through one pipeline."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from hypothesis import example, given
from hypothesis import strategies as st
from support import LIVE, news, prepared, quick

import lowcross
from lowcross.features.index import text_keys
from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher
from lowcross.tables import memo, spool
from lowcross.tables.delimited import DelimitedFile

LATER = "2024-03-09T17:00:00Z"
USERS = st.sampled_from([1, 2, "3", 4.0, "new", None])
ITEMS = st.sampled_from([200, 201, "202", 203.0, "new", None])
ATTRIBUTES = {
    "topic": st.sampled_from(["travel", "sport", "unheard of", None]),
    "words": st.sampled_from([100, 1500.5, "700", None]),
    "age": st.sampled_from([20, 61, None]),
}


@pytest.fixture(scope="module")
def served(live_folder):
    with TestClient(create_app(Watcher(live_folder, events=str(live_folder.with_name("unused"))))) as client:
        yield lowcross.load(live_folder), client


@given(
    st.fixed_dictionaries({"user_id": USERS}, optional=ATTRIBUTES),
    st.lists(st.fixed_dictionaries({"item_id": ITEMS}, optional=ATTRIBUTES | {"user_id": USERS}), min_size=1),
)
@example({"user_id": 1, "topic": "travel"}, [{"item_id": 200}, {"item_id": 201}, {"item_id": "new"}])
def test_every_way_to_score_a_request_gives_one_answer(served, context, candidates):
    (model, client), context = served, context | {"time": LATER, "request_id": 7}
    rows = [context | candidate for candidate in candidates]
    expected = model.predict(rows)
    ranking = client.post("/rank", json={"context": context, "candidates": candidates}).json()["ranking"]
    for scores in (
        [entry["probability"] for entry in sorted(ranking, key=lambda entry: entry["index"])],
        client.post("/predict", json={"rows": rows}).json()["probabilities"],
        model.predict(pd.DataFrame(rows, dtype=object)),
        model.predict([row | {"click": index % 2} for index, row in enumerate(rows)], replay=True),
    ):
        np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize("most_bytes", [memo.MOST_BYTES, 100])
def test_a_tables_rows_score_as_their_cells_do_however_often_they_were_met(most_bytes, monkeypatch):
    monkeypatch.setattr(memo, "MOST_BYTES", most_bytes)
    (events, (users, items)), random = news(5000), np.random.default_rng(0)
    items = items.assign(tags=["|".join(random.choice(list("abcdefgh"), 3)) for _ in range(len(items))])
    model, later = quick(events[:4000], join=[users, items], multi="tags", **LIVE), events[4000:]
    whole = later.merge(users, how="left").merge(items, how="left")
    pieces = [np.sort(random.choice(len(later), size)) for size in (1, 30, 300, 30, 1000, 2)]
    with ThreadPoolExecutor(3) as pool:
        by_keys = list(pool.map(lambda rows: model.predict(later.iloc[rows]), pieces))
    for rows, scores in zip(pieces, by_keys, strict=True):
        np.testing.assert_array_equal(scores, model.predict(whole.iloc[rows]))


@pytest.mark.parametrize("options", [{}, LIVE | {"refit": True}], ids=["plain", "live"])
def test_training_and_a_replay_parse_each_file_once(options, tmp_path, monkeypatch):
    (events, tables), parsed, batches = news(20_000), [], DelimitedFile.batches

    def counting(self, names):
        for batch in batches(self, names):
            parsed.append(len(batch))
            yield batch

    events.to_csv(tmp_path / "log.csv", index=False)
    expected = quick(events, join=tables, **options | {"epochs": 1}).predict(events, replay=True)
    monkeypatch.setattr(DelimitedFile, "batches", counting)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    monkeypatch.setattr("lowcross.tables.source.chunk_rows", lambda _: 1000)
    model = quick(tmp_path / "log.csv", join=tables, **options | {"epochs": 1})
    assert sum(parsed) <= len(events) + 2 * parsed[0]  # The first block is looked at beforehand.
    parsed.clear()
    np.testing.assert_allclose(model.predict(tmp_path / "log.csv", replay=True), expected, atol=1e-5)
    assert sum(parsed) <= len(events) + parsed[0]


@pytest.mark.parametrize("how", ["at random", "with --valid", "by time"])
def test_a_request_lies_in_one_part_and_one_fold(how, tmp_path):
    random = np.random.default_rng(0)
    request = np.arange(4000) // 8
    seconds = 1_700_000_000 + 1000 * request + random.integers(1900, size=4000)  # Requests overlap in time.
    log = pd.DataFrame({"request_id": request, "at": seconds, "ad": random.choice(list("abcdef"), 4000)})
    log = log.assign(click=random.random(4000) < 0.3, number=1 + request).sample(frac=1, random_state=0)
    options = {"time": "at", "period": "1h"} if how == "by time" else {"time": False}
    valid = log if how == "with --valid" else None
    dataset, _ = prepared(log, tmp_path, valid, weight="number", **options)
    requests, rows = np.unique(dataset.train["weights"], return_counts=True)  # A weight names a request.
    assert dataset.pipeline.request == ("request_id",) and set(rows) == {8}
    assert len(set(zip(dataset.train["weights"], dataset.train["periods"], strict=True))) == len(requests)
    assert len(set(dataset.train["periods"])) >= 20


def test_the_hashes_that_models_store_never_change():
    assert text_keys(pa.array(["7", "user 12345678", "北京", None])).tolist() == [
        -196670081634953916,
        -4507988903495915501,
        -8592356194034041492,
        0,
    ]
