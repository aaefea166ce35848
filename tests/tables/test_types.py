"""Every type that pandas, Polars, Spark and Python hand over."""

import datetime as dt
import itertools
import json
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import cells_of, clicks, quick, rich_clicks

import lowcross
from lowcross.features.label import Label
from lowcross.tables import cells, times
from lowcross.tables.records import small_chunk
from lowcross.tables.source import Source

KEY = "00000000-0000-0000-0000-000000000009"
# Each column holds one value and then a blank, and comes with that value's meaning.
COLUMNS = {
    "views": (pl.Series([["a", "b"], None]), ["a", "b"]),
    "categories": (pl.Series([["a", "b"], None], dtype=pl.List(pl.Categorical)), ["a", "b"]),
    "array": (pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)), ["1", "2"]),
    "list view": (pa.array([[1], None], pa.large_list_view(pa.int64())), ["1"]),
    "enum": (pl.Series(["a", None], dtype=pl.Enum(["a"])), "a"),
    "wide": (pl.Series([2**100, None], dtype=pl.Int128), str(2**100)),
    "object": (pl.Series([UUID(KEY), None], dtype=pl.Object), KEY),
    "bytes": (pl.Series([b"7", None]), "7"),
    "hash": (pa.array([b"\xff\x01", None], pa.binary(2)), "0xff01"),
    "packed integer": (pa.array([b"\0\t", None]), "0x0009"),
    "uuid": (pa.array([UUID(KEY).bytes, None], pa.uuid()), KEY),
    "uuid bytes": (pa.array([UUID(KEY).bytes, None]), KEY),
    "zero": (pa.array([0, None], pa.decimal128(38, 9)), "0"),
    "seven": (pa.array([7, None], pa.decimal256(40, 9)), "7"),
    "spark's zero": (["0E-10", None], "0"),
    "spark's float": (["1.2345678E7", None], "12345678"),
    "accent apart": (["Sa\u0303o", None], "São"),
    "half": (pa.array(np.array([2, np.nan], np.float16), from_pandas=True), "2"),
    "cut": (pd.cut(pd.Series([1, None]), [0, 2, 9]), "(0, 2]"),
    "interval": (pd.Series([pd.Interval(0.5, 2.0, "left"), None], dtype="interval"), "[0.5, 2.0)"),
    "period": (pd.Series(["2024-03", None], dtype="period[M]"), "2024-03"),
    "time": (pl.Series([dt.time(9, 30), None]), "09:30:00"),
    "duration": (pl.Series([dt.timedelta(milliseconds=1500), None]), "1.5"),
    "runs": (pa.RunEndEncodedArray.from_arrays([1, 2], ["a", None]), "a"),
    "sparse": (pd.Series(pd.arrays.SparseArray([1.5, np.nan])), "1.5"),
    "null": (pa.nulls(2), None),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_cell_of_any_type_has_its_plain_meaning(name, model, tmp_path):
    column, meaning = COLUMNS[name]
    assert cells_of({"x": column}, read=cells.canonical) == {"x": [meaning, None]}
    if isinstance(column, pd.Series) and (chunk := small_chunk(column.to_frame("x"), ["x"])):
        assert cells.canonical(chunk["x"]).to_pylist() == [meaning, None]
    rows = rich_clicks(2).assign(click=[1, 0]).to_dict("list") | {"x": column}
    for out in ("out.parquet", "out.jsonl"):
        model.predict_to(rows, tmp_path / out, keep="x")
        assert cells_of(tmp_path / out, ["x"], read=cells.canonical) == {"x": [meaning, None]}
    if not isinstance(meaning, list):
        model.predict_to(rows, tmp_path / "out.csv", keep="x")
        assert cells_of(tmp_path / "out.csv", ["x"], read=cells.canonical) == {"x": [meaning, None]}
        assert (meaning or "(blank)") in str(model.evaluate(rows, by="x", group="x"))


def test_kept_ids_keep_their_type_in_parquet(model, tmp_path):
    kept = {name: COLUMNS[name][0] for name in ("uuid", "packed integer", "zero")}
    model.predict_to(rich_clicks(2).to_dict("list") | kept, tmp_path / "out.parquet", keep=list(kept))
    assert (
        parquet.read_table(tmp_path / "out.parquet", columns=list(kept)).to_pydict()
        == pa.table(kept).to_pydict()
    )


def test_each_type_is_used_or_dropped_with_a_true_note(tmp_path):
    frame = clicks(200)
    ids = frame["user_id"].tolist()
    columns = {
        "click": pa.array(frame["click"].tolist(), pa.decimal128(38, 10)),
        "band": pd.cut(frame["price"], 4),
        "key": [UUID(int=index) for index in ids],
        "tags": pl.Series([[f"t{index}", "u"] for index in ids], dtype=pl.List(pl.Categorical)),
        "user": pl.Series([{"age": index / 7, "home": {"city": f"c{index}"}} for index in ids]),
        "spare": [{"a": index, "b": index} for index in ids],
        "scores": pa.array([[("a", index)] for index in ids], pa.map_(pa.string_view(), pa.int64())),
        "events": pl.Series([[{"name": "x"}]] * 200),
    }
    plan = lowcross.plan(columns, label="click", group="key", drop="spare")
    found = {
        c["name"]: c["reason"].split(";")[0] if c["role"] == "dropped" else c["role"] for c in plan["columns"]
    }
    assert found == {
        "click": "label",
        "band": "categorical",
        "key": "categorical",
        "tags": "multi",
        "user.age": "numeric",
        "user.home.city": "categorical",
        "spare.a": "--drop",
        "spare.b": "--drop",
        "scores": "maps or other nested values",
        "events": "lists of lists, structs or maps",
    }


def test_a_structs_members_are_columns_in_every_route(tmp_path):
    rows = [
        {"user": {"age": 3, "home": {"city": "Oslo"}}},
        {"user": None},
        {"user": {"age": 4, "home": None}},
    ]
    expected = {"user.age": ["3", None, "4"], "user.home.city": ["Oslo", None, None]}
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "log.parquet")
    frames = pd.DataFrame(rows), table.to_pandas(types_mapper=pd.ArrowDtype), pl.DataFrame(rows)
    for data in (rows, table, tmp_path / "log.parquet", *frames):
        assert cells_of(data) == expected
    for index, row in enumerate(rows):
        assert cells_of([row], list(expected)) == {name: [found[index]] for name, found in expected.items()}


def test_a_column_of_dicts_and_other_cells_loses_neither(tmp_path):
    rows = [{"user": {"age": 3}}, {"user": 5}]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for data in (rows, tmp_path / "log.jsonl"):
        assert cells_of(data) == {"user": [None, "5"], "user.age": ["3", None]}


def test_parts_may_type_a_list_each_in_their_own_way(tmp_path):
    frame = clicks(120)
    for index, tags in enumerate([[None] * 40, [[1, 2], [3]] * 20, ["[1, 3]", "[2]"] * 20]):
        frame[index::3].assign(tags=tags).to_parquet(tmp_path / f"{index}.parquet", index=False)
    assert lowcross.plan(tmp_path, label="click")["columns"][-1]["role"] == "multi"


IDS = [
    7,
    7.0,
    1e16,
    2**70,
    "7",
    b"7",
    b"\xff",
    True,
    np.float32(0.1),
    Decimal("1.5"),
    Decimal("0.25"),
    UUID(KEY),
]
TIMES = [
    dt.date(2024, 3, 1),
    dt.datetime(2024, 3, 1, 15),
    dt.datetime(2024, 3, 1, 15, tzinfo=dt.timezone(dt.timedelta(hours=2))),
    np.datetime64("2024-03-02"),
    np.datetime64("2024-03-02T07:00:00"),
    pd.Timestamp("2024-03-03 08:00"),
    "2024-03-04 09:00",
]
NUMBERS = [
    2,
    0.5,
    "3",
    Decimal("0E-10"),
    dt.timedelta(seconds=3),
    np.timedelta64(2, "m"),
    pd.Timedelta(5, "ms"),
]
LISTS = [[1, 2], (1, "a"), {3, 1, 2}, np.array([4, 5]), [7.0, None, b"8"], [], "", "1|2", 5]


@pytest.mark.parametrize(
    ("values", "meaning"),
    [
        (IDS, lambda chunk: cells.canonical(chunk.stacked_text(["x"]))[0].as_py()),
        (TIMES, lambda chunk: times.seconds(chunk["x"], "ymd")[0][0]),
        (NUMBERS, lambda chunk: chunk.stacked_numbers({"x": []})[0, 0]),
        (
            LISTS,
            lambda chunk: [
                v.as_py() for v, row, _ in zip(*cells.tokens(chunk["x"], "|", 9), strict=True) if not row
            ],
        ),
    ],
    ids=["ids", "times", "numbers", "lists"],
)
def test_a_cell_means_the_same_beside_any_other(values, meaning):
    for cell, other in itertools.product(values, [*values, None, np.nan, pd.NA, pd.NaT]):
        alone, rows = meaning(small_chunk([{"x": cell}], ["x"])), [{"x": cell}, {"x": other}]
        assert meaning(small_chunk(rows, ["x"])) == alone, rows
        reversed_chunk = next(Source(rows[::-1]).chunks(["x"]))
        assert meaning(reversed_chunk.select(np.array([False, True]))) == alone, rows


def test_a_duration_is_its_seconds_in_any_unit(model):
    frame = rich_clicks(40)
    spans, expected = pd.to_timedelta(frame["visits"], unit="s"), model.predict(frame)
    for unit in ("s", "ms", "us", "ns"):
        timed = frame.assign(visits=spans.dt.as_unit(unit))
        for data in (timed, pa.table(timed), timed.to_dict("records")):
            assert np.array_equal(model.predict(data), expected)


def test_a_format_1_model_still_reads_a_duration_in_its_own_unit(tmp_path):
    released = Path(__file__).parents[1] / "formats/1"
    model, frame = lowcross.load(released / "model"), pd.read_csv(released / "log.csv")[:40]
    name = next(column["name"] for column in model.report["columns"] if column["role"] == "numeric")
    counted = frame.assign(**{name: np.arange(40)})
    timed = frame.assign(**{name: np.arange(40).astype("timedelta64[ms]")})
    model.save(tmp_path / "again")
    for old in (model, lowcross.load(tmp_path / "again")):
        assert np.array_equal(old.predict(pa.table(timed)), model.predict(counted))


def test_a_label_may_be_sparks_decimal_zero():
    chunk = next(Source({"click": ["0E-10", "1.0000000000", "0"]}).chunks(["click"]))
    for negative in ("0", "0e-10"):
        assert Label("click", "1", negative).read(chunk).tolist() == [0, 1, 0]


@pytest.mark.parametrize("rows", [3, 100])
def test_a_small_frame_spells_its_ids_as_a_large_one_does(rows):
    ids = pd.Categorical([2**53 + 1, None, 7] * 100)
    frame = pd.DataFrame({"a_id": np.float32([0.1, 0.2, 0.7] * 100), "b_id": ids, "click": [1, 0, 0] * 100})
    model = quick(frame, categorical="a_id,b_id")
    np.testing.assert_array_equal(model.predict(frame[:rows]), model.predict(pa.table(frame))[:rows])


@pytest.mark.parametrize("key", ["topic", "Topic", " topic "])
def test_rows_that_bring_an_excepted_column_are_left_to_a_source(key):
    rows = [{"item": 1, key: "sport"}]
    for data in (rows, pd.DataFrame(rows)):
        assert small_chunk(data, ["item"], unless=["topic"]) is None


@pytest.mark.parametrize("index", [["row"], ["shown"], ["row", "colour"]])
def test_a_named_index_is_a_column_in_a_frame_and_in_its_parquet_file(index, tmp_path):
    frame = pd.DataFrame(
        {"row": range(3), "shown": pd.date_range("2024-03-01", periods=3), "colour": list("aab")}
    )
    indexed = frame.assign(click=1).set_index(index)
    indexed.to_parquet(tmp_path / "log.parquet")
    expected = cells_of(indexed.reset_index())
    for data in (indexed, tmp_path / "log.parquet"):
        assert list(cells_of(data).items()) == list(expected.items())
        assert cells_of(data, index[:1]) == {index[0]: expected[index[0]]}
    assert list(cells_of(frame.set_index(index, drop=False))) == list(frame)


def test_evenly_spaced_keys_that_pandas_only_describes_are_a_column(tmp_path):
    pd.DataFrame({"click": 1}, pd.RangeIndex(5, 200_005, 2, name="item")).to_parquet(
        tmp_path / "items.parquet"
    )
    assert cells_of(tmp_path / "items.parquet", ["item"])["item"] == list(map(str, range(5, 200_005, 2)))


@pytest.mark.parametrize("separator", [",", "|", " "])
def test_a_list_of_single_digits_as_numpy_prints_it(separator):
    assert cells.tokens(pa.array(["[1 2 3 44 5]"]), separator, 9)[0].to_pylist() == ["1", "2", "3", "44", "5"]
