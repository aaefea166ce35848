"""What cells mean, and what columns are taken for."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import clicks, quick, rich_clicks, roles

import lowcross
from lowcross import InputError
from lowcross.features.roles import infer_role
from lowcross.features.sample import ColumnSample
from lowcross.schema.settings import Settings
from lowcross.tables.chunk import Chunk


def vocabulary(model, column):
    encoder = model._trained.scorer.encoder
    return set(encoder.vocabulary(encoder.features[column].fields[0]).values.to_pylist())


def test_an_unseen_id_scores_between_the_known_ones_through_a_trained_row():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"ad": random.choice(list("abc"), 1500)})
    frame["click"] = random.random(1500) < frame["ad"].map({"a": 0.1, "b": 0.4, "c": 0.7})
    model = quick(frame, epochs=15, counters=False, learning_rate=0.01, id_dropout=20)
    low, unseen, high = model.predict({"ad": ["a", "z", "c"]})
    assert low + 0.1 < unseen < high - 0.1
    untrained = quick(frame, epochs=15, counters=False, learning_rate=0.01, id_dropout=0, embedding_decay=0)
    rows = [
        torch.tensor(other._trained.scorer.weights["embeddings.table"][0]) for other in (model, untrained)
    ]
    assert torch.cosine_similarity(*rows, dim=0) < 0.99  # it has turned, and not merely decayed


def test_an_id_is_the_same_as_integer_float_and_text(tmp_path):
    frame = clicks()
    frame[:200].to_parquet(tmp_path / "a.parquet")
    frame[200:400].astype({"user_id": float}).to_csv(tmp_path / "b.csv", index=False)
    frame[400:].astype({"user_id": str}).to_parquet(tmp_path / "c.parquet")
    model = quick(tmp_path)
    assert vocabulary(model, "user_id") == set(map(str, range(30)))
    scores = [
        model.predict([{"user_id": id, "colour": "red", "price": 1}])[0] for id in (7, 7.0, "7", " 7.0", 8)
    ]
    assert len(set(scores[:4])) == 1 and scores[4] != scores[0]


def test_leading_zeros_and_huge_neighbours_stay_apart(tmp_path):
    zips, huge = ["007", "7"], [2**53, 2**53 + 1]
    clicks().assign(area=zips * 300, token=huge * 300).to_csv(tmp_path / "log.csv", index=False)
    model = quick(tmp_path / "log.csv")
    assert vocabulary(model, "area") == set(zips)
    assert vocabulary(model, "token") == set(map(str, huge))


def test_names_tell_integer_ids_from_quantities():
    ids, quantities = (
        ["user_id", "item", "C14", "movieId", "adid", "user_id:token", "categorical_2", "cms_segid", "os"],
        ["age", "price", "I5", "item_count", "paid", "bid", "item:float", "is_valid"],
    )
    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.integers(50, size=400) for name in ids + quantities}).assign(
        click=[0, 1] * 200
    )
    assert roles(frame) == dict.fromkeys(ids, "categorical") | dict.fromkeys(quantities, "numeric") | {
        "click": "label"
    }


def test_flags_take_globs_and_a_name_beats_a_glob():
    frame = clicks().assign(n1=[1, 2, 3] * 200, n2=[4, 5] * 300, n3=[1, 5, 9] * 200)
    found = roles(frame, categorical="n*", drop="n3", numeric=["user_id"])
    assert [found[name] for name in ("n1", "n2", "n3", "user_id")] == [
        "categorical",
        "categorical",
        "dropped",
        "numeric",
    ]


def test_blanks_need_no_fill_value():
    frame = clicks().assign(mostly=np.where(np.arange(600) % 10 < 7, np.nan, np.arange(600) % 7))
    model = quick(frame)
    assert "mostly" in model.columns and roles(frame, preset="dcn42")["mostly"] == "dropped"
    scores = model.predict(frame.assign(price=None, colour=None))
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.parametrize("preset", ["default", "dcn42"])
def test_wild_constant_and_empty_numbers_keep_the_loss_finite(preset):
    frame = clicks().assign(wild=[np.nan, np.inf, -3, 1e30, -np.inf, 1e300] * 100, same=5.0, none=np.nan)
    model = quick(frame, preset=preset)
    assert np.isfinite([record["train_logloss"] for record in model.report["history"]]).all()
    assert np.isfinite(model.predict(frame)).all()
    assert set(model.columns) == {"user_id", "colour", "price", "wild"}


@pytest.mark.parametrize(("no", "yes"), [(-1, 1), (False, True), ("No", "YES"), ("否", "是"), (0.0, 1.0)])
def test_usual_labels_need_no_flag(no, yes):
    frame = clicks()
    renamed = frame.assign(click=frame["click"].map({0: no, 1: yes}))
    assert np.array_equal(quick(renamed).predict(frame), quick(frame).predict(frame))


def test_other_labels_need_positive():
    frame = clicks()
    renamed = frame.assign(click=frame["click"].map({0: "stay", 1: "leave"}))
    with pytest.raises(InputError, match=r"'leave', 'stay'.*--positive"):
        quick(renamed)
    assert np.array_equal(quick(renamed, positive="leave").predict(frame), quick(frame).predict(frame))


@pytest.mark.parametrize(("labels", "listed"), [([0, 1, 2], "'0', '1', '2'"), ([1, 1, 1], "only '1'")])
def test_one_or_three_labels_are_listed(labels, listed):
    with pytest.raises(InputError, match=listed):
        quick(clicks().assign(click=labels * 200))


def test_rows_without_a_label_are_counted(caplog):
    frame = clicks().astype({"click": float})
    frame.loc[:16, "click"] = np.nan
    report = quick(frame).report
    assert "17 rows have a blank label" in caplog.text
    assert report["training_rows"] + report["valid"]["rows"] + report["test"]["rows"] == 583


def test_odd_list_cells(model):
    row = rich_clicks(1).iloc[0].to_dict()

    def score(cell):
        return model.predict([row | {"history": cell}])[0]

    assert score("") == score("|") == score(None) == score([])
    assert score("zz|yy") == pytest.approx(score("xx")) and score("xx") != score("")
    assert score("|".join(["9"] * 4950 + ["1"] * 25 + ["2"] * 25)) == pytest.approx(score("1|2"), abs=1e-6)
    assert (
        score("1|2|3|4")
        == score([1, 2, 3, 4])
        == score("[1, 2, 3, 4]")
        == score("1,2,3,4")
        == score("1; 2; 3; 4")
    )
    assert score("1|2|3|4") != score("1|2|3|5")


def test_a_shared_list_uses_its_owners_rows(model):
    encoder = model._trained.scorer.encoder
    assert encoder.vocabulary(encoder.features["history"].fields[0]) is encoder.vocabulary(
        encoder.features["item"].fields[0]
    )


@pytest.mark.parametrize("ids", [np.arange(600) + 10_000_000, [f"row-{number:x}" for number in range(600)]])
@pytest.mark.parametrize("name", ["id", "serial"])
def test_a_unique_row_id_is_dropped_with_a_reason(name, ids):
    column = lowcross.plan(clicks().assign(**{name: ids}), label="click")["columns"][-1]
    assert column["role"] == "dropped" and "row" in column["reason"]


def test_column_order_and_spare_columns_do_not_matter_but_a_missing_one_is_named(model):
    frame = rich_clicks(50)
    assert np.array_equal(model.predict(frame[frame.columns[::-1]].assign(spare=1)), model.predict(frame))
    with pytest.raises(InputError, match="no column 'price'"):
        model.predict(frame.drop(columns="price"))


def test_every_kind_of_table_gives_the_same_model(tmp_path):
    frame = rich_clicks(300)
    typed = frame.assign(shown=pd.to_datetime(frame["shown"]), colour=frame["colour"].astype("category"))
    table = pa.Table.from_pandas(typed, preserve_index=False)
    pq.write_table(table, tmp_path / "log.parquet")
    frame.to_csv(tmp_path / "log.tsv.gz", sep="\t", index=False)
    expected = quick(frame).predict(frame)
    for data in (typed, table, pl.from_arrow(table), tmp_path / "log.parquet", str(tmp_path / "*.gz")):
        assert np.array_equal(quick(data).predict(data), expected)


@settings(max_examples=200)
@given(
    st.sampled_from(["user_id", "colour", "price", "history", "shown"]),
    st.lists(
        st.sampled_from(
            [None, np.nan, 7, 7.0, "7", " 7.0", "NA", "", "red", " red", "x1", 1e300, "2024-03-01"]
        ),
        min_size=1,
        max_size=6,
    ),
)
def test_a_few_plain_rows_score_as_a_table_of_them_does(model, column, cells):
    frame = rich_clicks(len(cells)).assign(**{column: pd.Series(cells, dtype=object)})
    tables = frame, frame.to_dict("records")
    try:
        expected = model.predict(frame.to_dict("list"))  # a dict of columns takes no short cut
    except InputError as error:
        for table in tables:
            with pytest.raises(InputError, match=re.escape(str(error))):
                model.predict(table)
    else:
        np.testing.assert_allclose([model.predict(table) for table in tables], [expected] * 2, atol=1e-6)


def test_only_training_rows_are_fitted():
    model = quick(clicks(), valid=clicks(100).assign(colour="mauve", price=1e6))
    assert "mauve" not in vocabulary(model, "colour")
    assert max(model._trained.scorer.encoder.layout.scaled[0].knots) < 10


def test_a_typo_in_a_number_names_its_cell(model):
    frame = rich_clicks(5).astype({"price": str})
    frame.loc[3, "price"] = "1.2.3"
    with pytest.raises(InputError, match=r"row 4, column 'price': '1\.2\.3' is not a number"):
        model.predict(frame)


def test_thousands_are_never_read_as_units(model, tmp_path):
    frame = rich_clicks(3).assign(history=["3,17", "1,2,3", "4"], price=[250, "2,000", 7], visits=1)
    frame.to_csv(tmp_path / "log.csv", index=False)
    for data in (frame, tmp_path / "log.csv"):
        with pytest.raises(InputError, match="'2,000' is not a number"):
            model.predict(data)


@pytest.mark.parametrize("form", ["\u2212{}", "{}-", "({})", "${}"])
def test_dressed_numbers_are_not_taken_for_ids(form):
    frame = clicks()
    frame["price"] = [form.format(-price) if price < 0 else str(price) for price in frame["price"]]
    with pytest.raises(InputError, match="Save them plainly"):
        roles(frame)


def test_a_flag_that_is_set_or_blank_counts_as_a_scaled_number():
    frame = clicks(1000)
    frame["paid"] = frame["click"].where(frame["click"] == 1) * 2.5
    assert (
        quick(frame, trust="paid", numbers="scaled", epochs=8, learning_rate=0.02).report["test"]["auc"]
        > 0.99
    )


def test_true_and_false_may_come_back_as_one_and_zero():
    frame = clicks().assign(new=clicks()["price"] > 0)
    model = quick(frame)
    assert np.array_equal(model.predict(frame), model.predict(frame.astype({"new": int})))


def test_vectors_are_no_ids_and_chinese_commas_part_lists():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(600, 3)).tolist()
    tags = ["、".join(random.choice(list("美食书车游影"), size)) for size in random.integers(1, 5, 600)]
    found = roles(clicks().assign(real=vectors, printed=list(map(str, vectors)), 兴趣=tags))
    assert [found[name] for name in ("real", "printed", "兴趣")] == ["vector", "vector", "multi"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row, "one row"),
        (lambda row: [row | {"history": {"a": 1}}], "row 1, column 'history'"),
        (lambda row: [row | {"history": ["New York, NY"]}, row], "mixes lists and text"),
    ],
)
def test_rows_of_an_odd_shape_are_refused(model, change, message):
    with pytest.raises(InputError, match=message):
        model.predict(change(rich_clicks(1).to_dict("records")[0]))


def test_a_list_longer_than_any_in_training_keeps_its_early_values(model, folder):
    row = rich_clicks(1).iloc[0].to_dict()
    rows = [row | {"history": [first] * 20 + [3] * 20} for first in (1, 2)] + [row | {"history": [1, 3]}]
    for scorer in (model, lowcross.load(folder)):
        ones, twos, short = scorer.predict(rows)
        assert ones != twos and ones == pytest.approx(short, abs=1e-6)


@pytest.mark.parametrize("mark", ",;")
@pytest.mark.parametrize("name", ["interest", "item"])
def test_a_few_lists_among_single_ids_make_a_list_and_decimal_commas_do_not(name, mark, tmp_path):
    random = np.random.default_rng(0)
    first, second, few = (
        random.integers(1, 90, 600),
        random.integers(100, size=600),
        random.random(600) < 0.12,
    )
    lists = np.where(few, [f"{a}{mark}{b}" for a, b in zip(first, first[::-1], strict=True)], first)
    amounts = np.where(few, [f"{a},{b:02d}" for a, b in zip(first, second, strict=True)], first)
    frame = clicks().drop(columns="price").assign(**{name: lists})
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.assign(cost=amounts).to_csv(tmp_path / "log.txt", index=False, sep=";")
    assert roles(frame)[name] == roles(tmp_path / "log.csv")[name] == "multi"
    assert roles(tmp_path / "log.txt")["cost"] == "numeric"


def test_large_numbers_that_differ_little_stay_apart(tmp_path):
    random = np.random.default_rng(0)
    above = random.uniform(0, 20, 1500).round(2)
    frame = pd.DataFrame({"balance": 1e9 + above, "click": random.random(1500) < above / 20})
    model = quick(frame, epochs=5, learning_rate=0.02)
    assert model.report["test"]["auc"] > 0.75
    assert model.export(tmp_path / "model.onnx")["inputs"] == {"balance": "float64"}


def test_only_the_ratios_of_row_weights_matter():
    frame = clicks().assign(w=[1.0, 1.0, 2.0] * 200)
    one, tiny, huge = (quick(frame.assign(w=frame["w"] * unit), weight="w") for unit in (1, 2**-12, 2**20))
    assert np.array_equal(one.predict(frame), tiny.predict(frame))
    assert np.array_equal(one.predict(frame), huge.predict(frame))
    assert np.array_equal(
        quick(frame.assign(w=1 / 3000), weight="w").predict(frame), quick(clicks()).predict(frame)
    )


def test_unordered_codes_that_pass_for_numbers_are_learned_and_explained_one_by_one():
    random = np.random.default_rng(0)
    tab, colour = random.integers(12, size=4000), random.integers(2, size=4000)
    rates = np.where((tab % 2 == 0) | (colour == 0), 0.09, 0.5)
    frame = pd.DataFrame(
        {"tab": tab, "colour": np.array(["red", "blue"])[colour], "click": random.random(4000) < rates}
    )
    model = quick(frame, epochs=6, learning_rate=0.01)
    assert np.abs(model.predict(frame) - rates).mean() < 0.04
    cross = model.explain(frame)["crosses"][0]
    assert {cell["values"][1] for cell in cross["raise"] + cross["lower"]} <= set(map(str, range(12)))


def separators(frame, **options):
    """The separator of each column that is taken for lists."""
    chunk = Chunk({name: pa.array(frame[name]) for name in frame}, "log", np.arange(len(frame)))
    settings = Settings(**options)
    samples = [ColumnSample(name, chunk, settings) for name in frame]
    columns = [infer_role(sample, "multi" if sample.name in settings.multi else None) for sample in samples]
    return {column.name: column.separator for column in columns if column.role == "multi"}


@pytest.mark.parametrize("mark", ",; ")
@pytest.mark.parametrize("share", [0.1, 0.25, 0.7])
def test_tags_are_a_list_although_the_commonest_second_tags_never_stand_alone(mark, share):
    random = np.random.default_rng(0)
    first, second = random.integers(1, 40, (2, 2000))
    second = np.where(random.random(2000) < 0.8, random.choice([43, 62, 68], 2000), second)
    tags = np.where(
        random.random(2000) < share, [f"{a}{mark}{b}" for a, b in zip(first, second, strict=True)], first
    )
    assert separators(pd.DataFrame({"tag": tags})) == {"tag": mark}


def test_each_list_column_has_its_own_separator_whatever_the_setting_says():
    random = np.random.default_rng(0)

    def joined(mark, values, least=1, most=4):
        return [mark.join(random.choice(values, size)) for size in random.integers(least, most + 1, 600)]

    words = [f"w{number}" for number in range(12)]
    frame = pd.DataFrame(
        {
            "topics": joined(",", words),
            "shelves": joined("|", ["Food, Drink", "Toys", "Home, Garden", "Books"]),
            "path": joined("/", words, 2, 2),
            "place": random.choice(
                [f"{word}, {word.upper()}" for word in words] + ["a, b", "c, b", "d, b"], 600
            ),
        }
    )
    usual = {"topics": ",", "shelves": "|"}
    assert separators(frame) == separators(frame, separator=",") == usual
    assert separators(frame, separator=",", multi=("shelves", "topics")) == usual
    assert separators(frame, separator="/") == usual | {"path": "/"}
