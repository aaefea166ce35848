from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import LIVE, QUICK_FLAGS, joined_rows, news, quick

import lowcross
from lowcross import InputError
from lowcross.pipeline.joins import check_cells
from lowcross.tables.records import small_chunk

EVENTS, (USERS, ITEMS) = news(300)
WHOLE = EVENTS.merge(USERS, how="left").merge(ITEMS, how="left")


@pytest.fixture(scope="module")
def joined():
    return quick(EVENTS, join=[USERS, ITEMS])


def test_a_join_gives_the_model_of_the_merged_table_and_rows_need_only_their_keys(joined):
    assert joined.columns == ["time", "user_id", "item_id"]
    np.testing.assert_allclose(joined.predict(EVENTS), quick(WHOLE).predict(WHOLE), atol=1e-6)


def test_a_table_may_hold_text_with_the_decimal_commas_of_its_log(tmp_path):
    events = EVENTS.assign(dwell=np.arange(len(EVENTS)) / 8)
    events.to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    written = quick(tmp_path / "log.csv", join=ITEMS.assign(words=ITEMS["words"].astype(str) + ",5"))
    typed = quick(tmp_path / "log.csv", join=ITEMS.assign(words=ITEMS["words"] + 0.5))
    np.testing.assert_array_equal(written.predict(events), typed.predict(events))


def test_an_unknown_key_gives_blanks_and_is_counted(joined, tmp_path):
    rows = EVENTS[:10].assign(item_id="new")
    np.testing.assert_allclose(joined.predict(rows), joined.predict(rows.assign(item_id=None)))
    assert [join["unknown"] for join in joined.predict_to(rows, tmp_path / "out.csv")["joins"]] == [0, 10]


def test_a_row_that_brings_its_attributes_leaves_the_others_theirs(joined):
    old = {"time": EVENTS["time"][0], "user_id": 1, "item_id": 2}
    new = old | {"item_id": "new", "topic": "food", "words": 500}
    alone = [joined.predict([row])[0] for row in (old, new, old | {"item_id": "new"})]
    assert joined.predict([old, new]) == pytest.approx(alone[:2]) and alone[1] != alone[2]


def test_the_command_joins_on_a_named_key_and_replaces_a_table_without_training(run):
    EVENTS.to_csv("events.csv", index=False)
    items = ITEMS.rename(columns={"item_id": "id"})
    items.astype({"id": float}).to_csv("items.csv", index=False)
    items.assign(topic="food").to_parquet("newer.parquet")
    flags = ["--label", "click", "--out", "model", *QUICK_FLAGS]
    assert run("train", "events.csv", "--join", "items.csv:item_id=id", *flags).status == 0
    assert 'join = ["items.csv:item_id=id"]' in Path("model/config.toml").read_text()
    stored = lowcross.load("model")
    replaced = lowcross.load("model", join="newer.parquet:item_id=id").predict(EVENTS)
    np.testing.assert_allclose(replaced, stored.predict(EVENTS.assign(topic="food")))
    assert np.abs(replaced - stored.predict(EVENTS)).max() > 1e-3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            ITEMS.iloc[[0, 1, 0]].assign(words=[5, 6, 7]),
            "row 3, column 'words': '7' contradicts '5' in row 1",
        ),
        ((ITEMS.assign(click=1), "item_id"), "has 'click', and so has"),
        (ITEMS.assign(item_id="item" + ITEMS["item_id"].astype(str)), "lacks, such as"),
        (ITEMS.rename(columns={"item_id": "id"}), "no column in common"),
        (ITEMS.assign(user_id=1), "the key is unclear"),
        (ITEMS[["item_id"]], "no columns besides its key"),
    ],
    ids=range(6),
)
def test_a_table_that_cannot_be_joined_is_refused_with_the_cause(table, message):
    with pytest.raises(InputError, match=message):
        quick(EVENTS, join=[table])


LOGGED = EVENTS.merge(ITEMS[["item_id", "words"]], how="left").assign(tab=np.arange(len(EVENTS)) // 5 % 3)
TOPICS = ITEMS.drop(columns="words")


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    """The folder of a model whose log, and not its table of items, held each item's `words`."""
    place = tmp_path_factory.mktemp("remembering") / "model"
    quick(LOGGED[:1000], join=TOPICS, **LIVE).save(place)
    return place


@pytest.mark.parametrize("join", [None, TOPICS[::-1], ITEMS], ids=["stored", "replaced", "with the column"])
def test_a_column_of_the_log_that_is_fixed_for_each_item_need_not_be_sent(remembering, join):
    model = lowcross.load(remembering, join=join)
    rows = LOGGED[:1000].assign(time=LOGGED["time"].max())
    assert sorted(model.columns) == ["item_id", "tab", "time", "user_id"]
    np.testing.assert_array_equal(model.predict(rows.drop(columns="words")), model.predict(rows))
    assert np.abs(model.predict(rows.assign(words=100)) - model.predict(rows)).max() > 1e-4


def test_retraining_adds_the_new_items_to_such_a_column_and_keeps_the_old(remembering):
    model = lowcross.train(LOGGED[1000:].assign(tab=0), init=remembering)
    rows = LOGGED.assign(time=LOGGED["time"].max())
    assert model.columns == lowcross.load(remembering).columns
    np.testing.assert_array_equal(model.predict(rows.drop(columns="words")), model.predict(rows))


def test_a_column_that_changes_for_one_item_must_be_sent():
    changed = LOGGED.assign(words=LOGGED["words"] + (LOGGED.index == 700))
    assert "words" in quick(changed, join=TOPICS, **LIVE).columns


@pytest.mark.parametrize("key", ["", ":item_id"])
def test_a_log_and_a_table_may_both_lie_in_folders_of_dates(key, joined, tmp_path):
    for name, frame in {"log": EVENTS, "users": USERS, "items": ITEMS}.items():
        (folder := tmp_path / name / "dt=2024-03-10").mkdir(parents=True)
        frame.to_parquet(folder / "part.parquet")
    model = quick(tmp_path / "log", join=[tmp_path / "users", f"{tmp_path / 'items'}{key}"])
    np.testing.assert_allclose(model.predict(EVENTS), joined.predict(EVENTS), atol=1e-6)


PLAIN = EVENTS.merge(ITEMS, how="left")
PICTURED = ITEMS.assign(brand="acme", size="large", picture="front")


@pytest.mark.parametrize(
    "table",
    [
        pd.concat([ITEMS, ITEMS[:9]]),
        pd.concat([ITEMS[["item_id"]][:9], ITEMS]),
        pd.concat([PICTURED, ITEMS[["item_id"]].assign(picture="back")]).sort_index(kind="stable"),
        pd.concat([ITEMS.assign(dt="2024-06-01"), ITEMS.assign(dt="2024-06-02")]),
    ],
    ids=["identical", "only the key", "further pictures", "unchanged snapshots"],
)
def test_rows_that_repeat_a_key_without_contradiction_are_one_row(table):
    rows = joined_rows(EVENTS, table)
    assert rows[["topic", "words"]].values.tolist() == PLAIN[["topic", "words"]].values.tolist()


@pytest.mark.parametrize("key", [None, "shop,item_id", ["item_id", "shop"], "shop=store,item_id"], ids=str)
def test_a_key_may_have_two_columns(key):
    log = EVENTS.assign(shop=np.arange(len(EVENTS)) % 3)
    prices = log[["shop", "item_id"]].drop_duplicates()[5:]
    prices["price"] = np.arange(len(prices))
    table = prices.rename(columns={"shop": "store"}) if "store" in str(key) else prices
    rows = joined_rows(log, (table, key) if key else table)
    np.testing.assert_array_equal(rows["price"], log.merge(prices, how="left")["price"])


def test_a_model_keeps_a_key_of_two_columns_and_takes_a_newer_table_for_it(tmp_path):
    log = EVENTS.assign(shop=np.arange(len(EVENTS)) % 3)
    prices = log[["shop", "item_id"]].drop_duplicates().eval("price = shop + item_id % 7")
    quick(log, join=prices).save(tmp_path / "model")
    model = lowcross.load(tmp_path / "model")
    np.testing.assert_array_equal(model.predict(log), model.predict(log.merge(prices, how="left")))
    cheap = lowcross.load(tmp_path / "model", join=prices.assign(price=1))
    np.testing.assert_array_equal(cheap.predict(log), model.predict(log.assign(price=1)))


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_bad_cell_is_blamed_on_its_table_and_row(separator, tmp_path):
    row = int(EVENTS["item_id"][40])
    prices = [f"{number}{',' if separator == ';' else '.'}5" for number in range(len(ITEMS))]
    prices[row] = "call us"
    table = ITEMS.assign(price=prices)
    pd.concat([table[:1], table]).to_csv(tmp_path / "items.csv", sep=separator, index=False)
    with pytest.raises(
        InputError, match=f"items.csv, row {row + 2}, column 'price': 'call us' is not a number"
    ):
        quick(EVENTS, join=tmp_path / "items.csv", numeric="price")


def test_observe_saves_a_table_without_events_and_only_if_the_model_can_read_it(joined, run):
    joined.save("model")
    ITEMS.assign(words=[*ITEMS["words"][:-1], "many"]).to_csv("bad.csv", index=False)
    ITEMS.assign(item_id="x" + ITEMS["item_id"].astype(str)).to_csv("other.csv", index=False)
    ITEMS.assign(topic="food").to_csv("good.csv", index=False)
    refused = run("observe", "model", "--join", "bad.csv")
    assert refused.status == 2 and f"bad.csv, row {len(ITEMS)}, column 'words': 'many'" in refused.err
    assert run("observe", "model", "--join", "other.csv").status == 2
    np.testing.assert_array_equal(lowcross.load("model").predict(EVENTS), joined.predict(EVENTS))
    assert run("observe", "model", "--join", "good.csv").status == 0
    expected = joined.predict(EVENTS.assign(topic="food"))
    np.testing.assert_array_equal(lowcross.load("model").predict(EVENTS), expected)


def test_upserted_rows_are_added_or_replace_those_with_their_keys(remembering):
    pipeline = lowcross.load(remembering)._trained.pipeline
    (table,), shown = pipeline.tables, int(LOGGED["item_id"][0])
    sent = [{"item_id": key, "topic": topic} for key, topic in [("new", "a"), (shown, "b"), ("new", "c")]]
    new = table.upserted(small_chunk(sent, ["item_id", "topic"]), now=0)
    topics, words = table.columns["topic"].to_pylist(), table.columns["words"].to_pylist()
    assert new.ids.to_pylist() == [*table.ids.to_pylist(), "new"]
    assert new.columns["topic"].to_pylist() == [*topics[:shown], "b", *topics[shown + 1 :], "c"]
    assert new.columns["words"].to_pylist() == [*words, None]
    with pytest.raises(InputError, match="row 1, column 'words': 'many'"):
        check_cells(pipeline, small_chunk([{"words": "many"}], ["words"]))


def test_a_named_index_is_a_column_also_in_a_small_frame(joined):
    rows = EVENTS[:20].assign(topic="food")
    indexed = lowcross.Model(joined._trained.joining(ITEMS.set_index("item_id")))
    for index in (["time"], ["user_id", "item_id"], ["topic"]):
        np.testing.assert_array_equal(indexed.predict(rows.set_index(index)), joined.predict(rows))


def test_one_new_user_is_no_sign_of_keys_that_are_written_otherwise(live_folder, caplog):
    model, items = lowcross.load(live_folder), range(200, 260)
    model.predict([{"time": None, "user_id": "new", "item_id": item} for item in items])
    assert "lacks" not in caplog.text
    model.predict([{"time": None, "user_id": f"new {item}", "item_id": item} for item in items])
    assert "60 of 60 rows have a 'user_id' that" in caplog.text
