import json

import numpy as np
import pandas as pd
import pytest
from support import joined_rows, quick

import lowcross
from lowcross import InputError
from lowcross.serving import answers
from lowcross.serving.monitor import Monitor
from lowcross.tables.records import small_chunk

RANDOM, START = np.random.default_rng(0), pd.Timestamp("2024-03-01")
LOG = pd.DataFrame(
    {
        "time": START + pd.to_timedelta(np.sort(RANDOM.integers(20 * 24, size=600)), "h"),
        "item_id": RANDOM.integers(12, size=600),
        "click": RANDOM.integers(2, size=600),
    }
)
PRICES = pd.DataFrame(
    [
        {"item_id": item, "valid_from": START + pd.Timedelta(days=day), "price": RANDOM.random()}
        for item in range(12)
        for day in np.sort(RANDOM.choice(20, 4, replace=False))
    ]
)
NEXT = PRICES.groupby("item_id")["valid_from"].shift(-1)
EXPECTED = pd.merge_asof(
    LOG.astype({"time": "M8[ns]"}),
    PRICES.astype({"valid_from": "M8[ns]"}).sort_values("valid_from"),
    left_on="time",
    right_on="valid_from",
    by="item_id",
).drop(columns="valid_from")
DAYS = PRICES["valid_from"].dt.strftime
TABLES = {
    "shuffled": PRICES.sample(frac=1, random_state=0),
    "repeated": pd.concat([PRICES, PRICES[:7]]),
    "ends": PRICES.assign(valid_to=NEXT, is_current=NEXT.isna()),
    "last days": PRICES.assign(valid_to=(NEXT - pd.Timedelta(days=1)).dt.strftime("%F").fillna("9999-12-31")),
    "infinity": PRICES.assign(valid_to=NEXT.dt.strftime("%F %T").fillna("infinity")),
    "german": PRICES.rename(columns={"valid_from": "gueltig_ab"}).assign(gueltig_bis=NEXT),
    "digits": PRICES.assign(valid_from=DAYS("%Y%m%d").astype(int)).rename(columns={"valid_from": "EffDate"}),
    "epoch": PRICES.assign(valid_from=(PRICES["valid_from"] - pd.Timestamp(0)).dt.total_seconds()),
    "updated": PRICES.rename(columns={"valid_from": "updated_at"}),
    "the log's name": PRICES.rename(columns={"valid_from": "time"}),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_joins_the_version_of_its_time_and_nothing_of_later_ones(name):
    rows = joined_rows(LOG, TABLES[name])
    assert list(rows) == list(EXPECTED) and EXPECTED["price"].isna().any()
    np.testing.assert_array_equal(rows["price"], EXPECTED["price"])


def test_a_version_that_has_ended_joins_no_row():
    ended = PRICES.assign(valid_to=NEXT.fillna(START + pd.Timedelta(days=19, hours=3)))
    expected = EXPECTED["price"].where(LOG["time"] < START + pd.Timedelta(days=19, hours=3))
    np.testing.assert_array_equal(joined_rows(LOG, ended)["price"], expected)


def test_dates_of_versions_are_in_the_models_zone():
    log = LOG.assign(time=LOG["time"].dt.tz_localize("Asia/Tokyo").dt.tz_convert("UTC"))
    np.testing.assert_array_equal(joined_rows(log, PRICES, timezone="Asia/Tokyo")["price"], EXPECTED["price"])


def test_times_may_be_plain_numbers():
    log = LOG.assign(time=(LOG["time"] - START).dt.days)
    table = PRICES.assign(valid_from=(PRICES["valid_from"] - START).dt.days)
    np.testing.assert_array_equal(joined_rows(log, table, time="time")["price"], EXPECTED["price"])


@pytest.mark.parametrize("log_in_folders", [False, True])
def test_snapshots_in_dated_folders_are_versions(log_in_folders, tmp_path):
    for name, frame, days in [("log", LOG, LOG["time"].dt.strftime("%F")), ("items", PRICES, DAYS("%F"))]:
        for day, rows in frame.drop(columns="valid_from", errors="ignore").groupby(days):
            (tmp_path / name / f"dt={day}").mkdir(parents=True)
            rows.to_csv(tmp_path / name / f"dt={day}" / "part.csv", index=False)
    rows = joined_rows(tmp_path / "log" if log_in_folders else LOG, tmp_path / "items")
    np.testing.assert_array_equal(rows["price"].astype(float), EXPECTED["price"])


@pytest.mark.parametrize(
    ("log", "table", "message"),
    [
        (LOG.drop(columns="time"), PRICES, "the log has no times"),
        (LOG, pd.concat([PRICES, PRICES[:1].assign(price=9)]), "row 49, column 'price': '9.0' contradicts"),
        (LOG, PRICES.assign(valid_from=["soon", *DAYS("%F")[1:]]), "row 1, column 'valid_from': 'soon'"),
    ],
    ids=range(3),
)
def test_versions_that_cannot_be_told_apart_are_refused(log, table, message):
    with pytest.raises(InputError, match=message):
        joined_rows(log, table)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions") / "model"
    quick(LOG, join=PRICES).save(folder)
    return folder


def test_training_and_scoring_give_the_model_of_the_merged_table(model):
    expected = quick(EXPECTED).predict(EXPECTED)
    np.testing.assert_allclose(lowcross.load(model).predict(LOG), expected, atol=1e-6)
    np.testing.assert_allclose(lowcross.load(model, join=TABLES["ends"]).predict(LOG), expected, atol=1e-6)


def test_the_server_joins_by_a_rows_time_and_takes_the_present_for_a_row_without_one(model):
    loaded = lowcross.load(model)
    served = answers.Served(loaded._trained, None, "", Monitor(loaded._trained.pipeline, None))
    newest = PRICES["price"][3]
    rows = [{"item_id": 0, "time": str(PRICES["valid_from"][1])}, {"item_id": 0, "time": None}]
    priced = [row | {"price": price} for row, price in zip(rows, [PRICES["price"][1], newest], strict=True)]
    answer = json.loads(answers.predict(served, json.dumps({"rows": rows}).encode()).text)["probabilities"]
    assert answer == pytest.approx(loaded.predict(priced))


def test_an_upserted_row_is_a_new_version_which_leaves_the_past_as_it_was(model):
    pipeline = lowcross.load(model)._trained.pipeline
    now = START + pd.Timedelta(days=19, hours=2)
    table = pipeline.tables[0]
    for price in (7.0, 5.0):
        table = table.upserted(
            small_chunk([{"item_id": 3, "price": price}], ["item_id", "price"]), now.timestamp()
        )
    batch = next(pipeline.batches([small_chunk(LOG.to_dict("records"), ["time", "item_id"])]))
    expected = EXPECTED["price"].mask((LOG["item_id"] == 3) & (LOG["time"] >= now), 5)
    np.testing.assert_array_equal(table.join(batch, ["price"], 0).chunk["price"], expected)
    assert len(table.ids) == len(PRICES) + 1
