"""The split, the batches and the counters."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support import clicks, prepared, quick

import lowcross
from lowcross import InputError
from lowcross.dataset.counting import _fair_share
from lowcross.dataset.value_counts import ValueCounts
from lowcross.training import batches
from lowcross.training.batches import Batches
from lowcross.training.defaults import resolve


def numbered(rows, **columns):
    """A log whose weight column numbers its rows."""
    return clicks(rows).assign(number=np.arange(rows), **columns)


def numbers(weights, highest):
    """The rows' numbers in order, from their weights, which training has rescaled."""
    return sorted(np.rint(np.array(weights) / np.max(weights) * highest))


def counter_features(dataset, store):
    return store["values"][:, dataset.encoder.layout.counter_columns].reshape(len(store), -1, 3)


def test_the_split_is_stratified_even_when_the_log_is_sorted(tmp_path):
    frame = numbered(2000).sort_values("click")
    dataset, _ = prepared(frame, tmp_path, weight="number")
    parts = (dataset.train, dataset.valid, dataset.test)
    assert [len(part) for part in parts] == pytest.approx([1600, 200, 200], abs=5)
    assert [part["labels"].mean() for part in parts] == pytest.approx([frame["click"].mean()] * 3, abs=0.01)
    assert numbers(np.concatenate([part["weights"] for part in parts]), 1999) == list(range(2000))


@pytest.mark.parametrize("split", [None, "2024-01-09,2024-01-10"])
def test_a_split_by_time_puts_the_newest_rows_last(split, tmp_path):
    frame = numbered(1000, day=[f"2024-01-{1 + row // 100:02d}" for row in range(1000)]).sample(
        frac=1, random_state=0
    )
    dataset, _ = prepared(frame, tmp_path, weight="number", time="day", split=split)
    assert numbers(dataset.valid["weights"], 899) == list(range(800, 900))
    assert numbers(dataset.test["weights"], 999) == list(range(900, 1000))


@pytest.mark.parametrize("split", ["1", "8:0:2", "soon"])
def test_a_bad_split_is_explained(split):
    with pytest.raises(InputError, match="--split"):
        quick(clicks(), split=split)


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_row_of_uneven_files_trains_once_an_epoch(ranks, tmp_path, monkeypatch):
    for name in ("WINDOW_BYTES", "PREFETCH_BYTES", "RUN_BYTES"):
        monkeypatch.setattr(batches, name, getattr(batches, name) // 500)
    frame, paths = numbered(441), [tmp_path / f"{name}.csv" for name in "abc"]
    for path, (start, stop) in zip(paths, [(0, 101), (101, 108), (108, 441)], strict=True):
        frame[start:stop].to_csv(path, index=False)
    dataset, settings = prepared(paths, tmp_path, valid=frame, weight="number", batch_size=64)
    loaders = [
        Batches(dataset, resolve(settings, dataset.encoder, 441), rank, ranks) for rank in range(ranks)
    ]
    orders = [
        [float(row) for loader in loaders for batch, _ in loader.epoch(epoch) for row in batch.weights]
        for epoch in (0, 1)
    ]
    assert numbers(orders[0], 440) == numbers(orders[1], 440) == list(range(441)) and orders[0] != orders[1]
    model = quick(paths, drop="number")
    np.testing.assert_allclose(model.predict(paths), model.predict(frame), rtol=1e-5)


def test_a_log_sorted_by_label_is_mixed_although_it_is_shuffled_in_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_BYTES", 100_000)
    monkeypatch.setattr(batches, "RUN_BYTES", 500)
    monkeypatch.setattr(batches, "PREFETCH_BYTES", 1)
    dataset, settings = prepared(clicks(20_000).sort_values("click"), tmp_path, batch_size=1000)
    loader = Batches(dataset, resolve(settings, dataset.encoder, 16_000))
    assert all(0.25 < batch.labels.mean() < 0.6 for batch, _ in list(loader.epoch(0))[:-1])


@pytest.mark.parametrize("by_time", [False, True])
def test_a_training_row_sees_the_weighted_counts_of_other_folds_or_of_the_past(by_time, tmp_path):
    frame = clicks(400).assign(w=[1, 2.5] * 200, day=np.arange(400) // 40)
    options = {"time": "day"} if by_time else {}
    dataset, _ = prepared(frame, tmp_path, weight="w", drop="price,day", pairs=1, **options)
    train, counters = dataset.train, dataset.encoder.counters
    codes, labels, weights, periods = (
        np.array(train[name]).squeeze() for name in ("codes", "labels", "weights", "periods")
    )

    def expected(row_codes, allowed):
        same = codes == row_codes
        matches = [same[:, 0], same[:, 1], same.all(axis=1)]
        counts = np.array(
            [[weights[allowed & m & (labels == side)].sum() for side in (1, 0)] for m in matches], float
        )
        shares = np.array([counters.base_rates[0], 1 - counters.base_rates[0]])
        odds = np.log1p(counts / (shares / shares.min())) @ [1, -1]
        return np.column_stack([odds, np.log1p(counts) / 8 - 0.7 / (1 + counts)])

    for row, found in enumerate(counter_features(dataset, train)):
        allowed = periods < periods[row] if by_time else periods != periods[row]
        np.testing.assert_allclose(found, expected(codes[row], allowed), atol=1e-5)
    for row_codes, found in zip(
        dataset.valid["codes"], counter_features(dataset, dataset.valid), strict=True
    ):
        np.testing.assert_allclose(found, expected(row_codes, np.ones(len(codes), bool)), atol=1e-5)


def test_with_shuffled_labels_neither_counters_nor_model_predict_anything(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            f"{name}_id": random.integers(size, size=12_000)
            for name, size in (("a", 4000), ("b", 50), ("c", 3))
        }
    )
    frame["click"] = random.random(12_000) < 0.3
    dataset, _ = prepared(frame, tmp_path)
    odds = counter_features(dataset, dataset.train)[:, :, 0]
    assert max(roc_auc_score(dataset.train["labels"], column) for column in odds.T) < 0.52
    low, high = quick(frame, split="6:1:3", epochs=4).report["test"]["auc_interval"]
    assert low < 0.5 < high


@pytest.mark.parametrize("fields", [10, 14])
def test_only_the_pair_that_interacts_gets_a_counter(fields, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"q{index:02d}": random.choice(list("abcd"), 6000) for index in range(fields)})
    logits = (
        2.0 * (frame["q03"] == frame["q09"]) + 1.5 * (frame["q00"] == "a") + 1.5 * (frame["q01"] == "b") - 1
    )
    dataset, _ = prepared(frame.assign(click=random.logistic(size=6000) < logits), tmp_path)
    assert dataset.encoder.counters.combinations.tolist() == [[3, 9]]


def test_an_id_that_is_taken_for_a_number_keeps_its_counter(tmp_path):
    ids = np.random.default_rng(0).integers(1500, size=2000)
    dataset, _ = prepared(clicks(2000).assign(unnamed=ids), tmp_path, valid=clicks(50).assign(unnamed=1))
    encoder = dataset.encoder
    assert encoder.columns["unnamed"].role == "numeric"
    assert len(encoder.vocabulary(encoder.features["unnamed"].fields[0]).values) == len(set(ids))


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6), st.integers(0, 200))
def test_pairs_share_their_budget_under_the_highest_cap_that_fits(sizes, budget):
    fitting = [cap for cap in range(max(sizes) + 1) if np.minimum(sizes, cap).sum() <= budget]
    assert _fair_share(sizes, budget) == max(fitting)


def test_a_full_tally_keeps_the_frequent_values():
    tally = ValueCounts(most=10)
    for piece in range(40):
        tally.add(
            np.float32([*range(100 + 5000 * piece, 5100 + 5000 * piece), 1, 2]), np.r_[[1] * 5000, 3, 2]
        )
    values, counts = tally.result()
    assert tally.capped and len(values) == 10
    assert (values[:2].to_pylist(), counts[:2].tolist()) == ([1, 2], [120, 80])


def test_the_spellings_of_one_id_are_counted_together():
    tally = ValueCounts(most=10)
    pieces = [["7", " 7", None, "a"], ["7.0", "NA", "", "TRUE"], ["null", "true", "7"]]
    assert [tally.add(pa.array(piece), np.ones(len(piece), int)) for piece in pieces] == [1, 2, 1]
    values, counts = tally.result()
    assert dict(zip(values.to_pylist(), counts, strict=True)) == {"7": 4, None: 4, "true": 2, "a": 1}


def test_small_fields_that_together_name_a_person_get_a_counter(tmp_path):
    random = np.random.default_rng(0)
    traits, who = random.integers(6, size=(7, 300)), random.integers(300, size=6000)
    frame = pd.DataFrame(
        {f"q{index}": np.char.add("a", trait[who].astype(str)) for index, trait in enumerate(traits)}
    )
    frame["click"] = random.logistic(size=6000) < 1.5 * random.normal(size=300)[who]
    grown, pairs_only = quick(frame, epochs=4), quick(frame, epochs=4, pairs=21)
    assert max(map(len, grown.report["counters"]["combinations"])) >= 4
    assert grown.report["test"]["auc"] > pairs_only.report["test"]["auc"] + 0.02
    assert grown.export(tmp_path / "model.onnx")["largest_difference"] < 1e-5
    more = (
        frame.assign(q0=frame["q0"].replace("a0", "new"))
        .sample(500, random_state=0)
        .assign(click=lambda rows: ~rows["click"])
    )
    later = lowcross.train(more, init=grown).predict(frame)
    assert np.corrcoef(later, grown.predict(frame))[0, 1] > 0.9


def messy_log(rows=3000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user_id": random.integers(300, size=rows),
            "item_id": random.choice(["7", "7.0", " 7", "NA", "", "a", "b", "TRUE", "true"], rows),
            "price": random.choice([*map(str, range(60)), "1e2", "", "unknown"], rows),
            "tags": random.choice(["a|b", "b|c|a", "c", "", "d|a", "e|b|a"], rows),
            "time": pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(rows) // 3 * 611, "s"),
            "click": random.integers(2, size=rows),
        }
    )
    users = {"user_id": np.arange(280), "age": np.arange(280) % 40, "likes": [["x", "y"], ["z"]] * 140}
    return frame, pd.DataFrame(users)


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_coding_repeated_cells_changes_no_score(name, tmp_path, monkeypatch):
    frame, users = messy_log()
    path = tmp_path / name
    frame.to_csv(path, index=False) if name.endswith("csv") else frame.to_parquet(path)
    monkeypatch.setattr("lowcross.tables.source.chunk_rows", lambda _: 1000)
    scores = []
    for least in (10**9, 10):
        monkeypatch.setattr("lowcross.features.index.LEAST_CODED", least)
        model = quick(path, join=[users], user="user_id", item="item_id")
        scores.append(model.predict(frame))
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize("column", ["price", "time"])
def test_a_bad_cell_of_a_coded_column_is_reported_with_its_row(column, monkeypatch):
    frame = messy_log()[0].astype(str).replace("unknown", "")
    frame.loc[2345, column] = "12 or so"
    monkeypatch.setattr("lowcross.features.index.LEAST_CODED", 10)
    with pytest.raises(InputError, match=f"row 2346, column '{column}'"):
        quick(frame, numeric="price", time=False)
