"""Files as people save them."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import clicks, quick, rich_clicks

from lowcross import InputError
from lowcross.tables.part import MAX_COLUMNS

FORMS = {
    "separator": st.sampled_from([",", ";", "\t"]),
    "ending": st.sampled_from(["\n", "\r\n"]),
    "blank": st.sampled_from(["", "NA", "null", "N/A", "\\N"]),
    "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    **{
        name: st.booleans()
        for name in ("bom", "title", "gaps", "spaces", "upper", "index", "reverse", "zipped")
    },
}


def save(frame, path, separator=",", ending="\n", blank="", quoting=csv.QUOTE_MINIMAL, **quirks):
    frame = frame[frame.columns[::-1]] if quirks.get("reverse") else frame
    frame = frame.rename(columns=str.upper) if quirks.get("upper") else frame
    decimal = "," if separator == ";" else "."
    options = {"na_rep": blank, "quoting": quoting, "decimal": decimal, "index": bool(quirks.get("index"))}
    text = frame.to_csv(sep=separator, lineterminator=ending, **options)
    if quirks.get("spaces"):
        text = text.replace(separator, f"{separator} ")
    if quirks.get("gaps"):
        text = text.replace(ending, ending * 2, 3) + ending
    if quirks.get("title"):
        text = f"Clicks of March{ending}{ending}{text}"
    content = text.encode("utf-8-sig" if quirks.get("bom") else "utf-8")
    path.write_bytes(gzip.compress(content) if quirks.get("zipped") else content)
    return path


@given(st.fixed_dictionaries(FORMS), st.integers(0, 99), st.integers(1, 60))
def test_any_form_of_any_table_scores_as_the_table_does(model, tmp_path_factory, form, seed, rows):
    frame = rich_clicks(rows, seed)
    path = save(frame, tmp_path_factory.mktemp("forms") / "log.csv", **form)
    assert np.array_equal(model.predict(path), model.predict(frame))


@pytest.mark.parametrize(
    "form",
    [
        {"separator": ";", "ending": "\r\n", "bom": True, "title": True, "blank": "NA"},
        {"spaces": True, "gaps": True, "upper": True, "index": True, "zipped": True},
    ],
)
def test_an_untidy_file_trains_the_same_model(form, tmp_path):
    frame = rich_clicks(300)
    assert np.array_equal(
        quick(save(frame, tmp_path / "log.csv", **form)).predict(frame), quick(frame).predict(frame)
    )


def test_quotes_newlines_and_hashes_are_data_however_late_they_come(model, tmp_path):
    frame = pd.concat([rich_clicks(500)] * 70, ignore_index=True)[
        ["colour", *rich_clicks(1).columns.drop("colour")]
    ]
    frame.loc[[34_000, 34_001], "colour"] = ['say "hi",\nthen go', "#1"]
    model.predict_to(save(frame, tmp_path / "log.csv"), tmp_path / "out.parquet", keep="colour")
    assert pd.read_parquet(tmp_path / "out.parquet")["colour"].tolist() == frame["colour"].tolist()


def test_a_file_without_a_header_scores_with_or_without_its_label(tmp_path):
    frame = clicks()[["click", "colour", "price"]]
    frame.to_csv(tmp_path / "log.tsv", sep="\t", header=False, index=False)
    frame[["colour", "price"]].to_csv(tmp_path / "new.tsv", sep="\t", header=False, index=False)
    model, expected = quick(tmp_path / "log.tsv", label="column0"), quick(frame).predict(frame)
    assert np.array_equal(model.predict(tmp_path / "log.tsv"), expected)
    assert np.array_equal(model.predict(tmp_path / "new.tsv"), expected)


def test_another_encoding_must_be_named(tmp_path):
    rich_clicks(300).drop(columns="城市").assign(城市=["北京", "上海"] * 150).to_csv(
        tmp_path / "log.csv", encoding="gbk"
    )
    with pytest.raises(InputError, match="--encoding gbk"):
        quick(tmp_path / "log.csv")
    assert "城市" in quick(tmp_path / "log.csv", encoding="gbk").columns


@pytest.mark.parametrize("line", [2, 300, 601])
def test_a_ragged_row_is_an_error_with_its_line_or_is_counted(line, tmp_path, caplog):
    lines = clicks().to_csv(index=False).splitlines()
    lines[line - 1] += ",extra"
    (path := tmp_path / "log.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"log\.csv, line {line}: 5 cells where 4"):
        quick(path)
    model = quick(path, skip_bad_rows=True)
    assert "1 bad rows were skipped" in caplog.text
    assert model.evaluate(path, skip_bad_rows=True)["rows"] == 599
    with pytest.raises(InputError, match=f"line {line}"):
        model.predict(path)


def test_a_cut_off_gzip_is_an_error_or_gives_its_whole_lines(tmp_path, caplog):
    packed = gzip.compress(clicks(5000).to_csv(index=False).encode())
    (path := tmp_path / "log.csv.gz").write_bytes(packed[: len(packed) // 2])
    with pytest.raises(InputError, match=r"log\.csv\.gz, line \d+: the gzip data is cut off"):
        quick(path)
    assert 1500 < quick(path, skip_bad_rows=True).report["training_rows"] < 2100
    assert "damage to its gzip data" in caplog.text


def test_an_open_quote_does_not_swallow_rows(tmp_path):
    text = clicks()[["click", "price", "colour"]].to_csv(index=False)
    (tmp_path / "log.csv").write_text(text.replace("red", '"red', 1))
    with pytest.raises(InputError, match="quote is never closed"):
        quick(tmp_path / "log.csv")


def test_duplicate_columns_are_named(tmp_path):
    (tmp_path / "log.csv").write_text("click,a,a\n1,2,3\n0,4,5\n")
    with pytest.raises(InputError, match="several columns named 'a'"):
        quick(tmp_path / "log.csv")


def test_names_and_paths_are_only_text(tmp_path):
    name, place = "x\"; DROP TABLE t; --'", tmp_path / "day=3" / "it's x[1].csv"
    place.parent.mkdir()
    clicks(50).to_csv(place.with_name("it's x1.csv"), index=False)
    clicks().rename(columns={"colour": name, "price": "day"}).to_csv(place, index=False)
    model = quick(place)
    assert model.columns == ["user_id", name, "day"] and len(model.predict(place)) == 600


def test_parts_may_order_their_columns_and_a_spare_one_is_reported(tmp_path, caplog):
    frame = clicks()
    frame[:300].to_csv(tmp_path / "a.csv", index=False)
    frame[300:][frame.columns[::-1]].assign(late=1).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert np.array_equal(quick(tmp_path).predict(frame), quick(frame).predict(frame))
    assert "'late'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "click," + ",".join(f"c{index}" for index in range(MAX_COLUMNS)) + "\n",
            "the limit is 20,000",
        ),
        ("click,a\n1," + "x" * 3_000_000 + "\n", "longer than the limit"),
        ("click,a\n" + "1,x\n0,y\n" * 200 + "1," + "x" * 3_000_000 + "\n", "line 402.*too long"),
        ("", "is empty"),
        ("click,a\n", "has no rows"),
    ],
    ids=["columns", "early-cell", "late-cell", "empty", "header-only"],
)
def test_input_past_a_limit_is_refused(content, message, tmp_path):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        quick(tmp_path / "log.csv")


def test_kept_cells_cannot_run_in_a_spreadsheet(model, tmp_path, caplog):
    notes = ["=1+1", "@SUM(A1)", "-3.5", "plain"]
    model.predict_to(rich_clicks(4).assign(note=notes), tmp_path / "out.csv", keep="note")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [row["note"] for row in rows] == ["'=1+1", "'@SUM(A1)", "-3.5", "plain"]
    assert "2 kept cells" in caplog.text


def test_a_glob_that_matches_a_folder_and_its_files_reads_each_once(model, tmp_path):
    (tmp_path / "logs/day").mkdir(parents=True)
    rich_clicks(7).to_csv(tmp_path / "logs/day/part.csv", index=False)
    assert len(model.predict(str(tmp_path / "logs/**"))) == 7
