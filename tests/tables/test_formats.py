"""JSON Lines, packings, folders and the formats that are refused."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from support import cells_of, rich_clicks, roles

from lowcross import InputError
from lowcross.tables.source import Source

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def every_form(frame, folder):
    """The same rows in the same order, as each kind of file and frame."""
    lists = frame.assign(
        history=[[int(item) for item in cell.split("|") if item] for cell in frame["history"]]
    )
    texts = {
        "log.csv": frame.to_csv(index=False),
        "log.tsv": frame.to_csv(index=False, sep="\t"),
        "000000_0": frame.to_csv(index=False, sep="\x01", na_rep="\\N"),
        "log.jsonl": lists.to_json(orient="records", lines=True),
        "log.ndjson": "\n".join(map(json.dumps, frame.to_dict("records"))),
    }
    for name, text in texts.items():
        for suffix, pack in PACKERS.items():
            (folder / f"{name}{suffix}").write_bytes(pack(text.encode()))
            yield folder / f"{name}{suffix}"
    lists.to_parquet(folder / "log.parquet")
    parquet.write_to_dataset(pa.table(lists), folder / "hive", partition_cols=["colour"])
    yield from (folder / "log.parquet", folder / "hive", str(folder / "hive/*/*.parquet"))
    yield sorted((folder / "hive").rglob("*.parquet"))
    yield from (lists, pa.table(lists), pl.DataFrame(lists), lists.to_dict("records"), lists.to_dict("list"))
    yield frame.astype("category")
    yield frame.convert_dtypes(dtype_backend="pyarrow")


@pytest.mark.parametrize(("seed", "rows"), [(0, 1), (1, 37), (2, 1100)])
def test_a_random_table_scores_the_same_in_every_form(model, seed, rows, tmp_path):
    frame = rich_clicks(rows, seed).sort_values("colour", ignore_index=True)
    expected = model.predict(frame)
    for form in every_form(frame, tmp_path):
        assert np.array_equal(model.predict(form), expected), str(form)[:200]


def test_json_keys_may_come_late_and_change_type(tmp_path):
    rows = [{"id": index, "day": "2024-03-01", "user": None, "tags": []} for index in range(3100)]
    rows[1500] = {"id": "007", "day": "soon", "user": {"age": 3}, "tags": [1, "a"]}
    rows[2100]["id"], rows[2101]["id"] = 2**53 + 1, 0.5
    rows[-1] = {"late": True, "user": {"home": {"city": "Oslo"}}, "tags": [7]}
    found = cells_of(json_lines(tmp_path / "log.jsonl", rows))
    assert set(found) == {"id", "day", "tags", "late", "user.age", "user.home.city"}
    assert found["id"] == [str(row["id"]) for row in rows[:-1]] + [None]
    assert found["day"] == [row.get("day") for row in rows]
    assert found["tags"] == [list(map(str, row["tags"])) for row in rows]
    assert found["late"] == [None] * 3099 + ["true"] and found["user.home.city"] == [None] * 3099 + ["Oslo"]
    assert found["user.age"] == [None] * 1500 + ["3"] + [None] * 1599


def test_a_json_part_may_lack_a_key_that_another_has(tmp_path):
    json_lines(tmp_path / "part-0.json", [{"a": 1}])
    json_lines(tmp_path / "part-1.json", [{"b": 2}])
    assert cells_of(tmp_path) == {"a": ["1", None], "b": [None, "2"]}
    with pytest.raises(InputError, match="no column 'c'"):
        cells_of(tmp_path, ["c"])


@pytest.mark.parametrize("bad", ['{"a": 1', "7", "null", '{"a": 1}{"a": 2}'])
def test_a_bad_json_line_is_named_or_counted(bad, tmp_path, caplog):
    (path := tmp_path / "log.jsonl").write_text(f'{{"a": 1}}\n\n{bad}\n{{"a": 2}}\n')
    with pytest.raises(InputError, match="line 3 is not one JSON object"):
        cells_of(path)
    assert cells_of(path, skip_bad=True) == {"a": ["1", "2"]}
    assert "1 bad rows were skipped" in caplog.text


@pytest.mark.parametrize("suffix", [".bz2", ".zst"])
@pytest.mark.parametrize(("header", "row"), [("click,a\n", "1,{}\n"), ("", '{{"a": {}}}\n')])
def test_packed_data_that_is_cut_off_is_an_error_or_gives_its_whole_lines(
    header, row, suffix, tmp_path, caplog
):
    first, second = ("".join(map(row.format, range(start, start + 9000))) for start in (0, 9000))
    packed = PACKERS[suffix]((header + first).encode()) + PACKERS[suffix](second.encode())
    (path := tmp_path / f"log{suffix}").write_bytes(packed)
    assert len(cells_of(path)["a"]) == 18_000
    path.write_bytes(packed[:-300])
    with pytest.raises(InputError, match="data is cut off"):
        cells_of(path)
    found = cells_of(path, skip_bad=True)["a"]
    assert len(found) > 7000 and found == list(map(str, range(len(found))))
    assert "whatever followed the damage" in caplog.text


@pytest.mark.parametrize("pattern", ["", "/**"])
def test_every_file_of_a_folder_is_read_or_named(pattern, tmp_path, caplog):
    (folder := tmp_path / "log").mkdir()
    for place in (folder / "_temporary", tmp_path / "elsewhere"):
        place.mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    contents = {
        "a.csv": b"click\n1\n",
        "b.csv.bz2": bz2.compress(b"click\n2\n"),
        "c.csv.gz": gzip.compress(b""),
        "linked/d.jsonl": b'{"click": 3}\n',
        "_temporary/e.csv": b"click\n4\n",
        **dict.fromkeys(["_SUCCESS", ".a.csv.crc", "_committed_1"], b"marker"),
        **({} if pattern else {"f.xlsx": b"PK", "schema.json": b"{}"}),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    assert cells_of(f"{folder}{pattern}") == {"click": ["1", "2", "3"]}
    named = {name for name in contents if repr(name) in caplog.text}
    assert named == {"_temporary/e.csv", *([] if pattern else ["f.xlsx", "schema.json"])}


@pytest.mark.parametrize("given", ["", "/day=1", "/*/*.csv"])
@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_that_keeps_dead_files_is_refused(marker, kind, given, tmp_path):
    for name in (marker, "day=1/a.csv"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("click\n1\n")
    with pytest.raises(InputError, match=f"{kind} table.*Export"):
        Source(f"{tmp_path}{given}")


def test_folders_named_key_and_value_are_columns(tmp_path):
    for level in ("007", "S%C3%A3o%2FPaulo+1", "__HIVE_DEFAULT_PARTITION__"):
        (folder := tmp_path / "day=3" / f"the%20region={level}").mkdir(parents=True)
        (folder / "a.csv").write_text("click,a\n1,x\n")
    assert cells_of(tmp_path, ["day", "the region"]) == {
        "day": ["3"] * 3,
        "the region": ["007", "São/Paulo+1", None],
    }
    before = Source(tmp_path).digests()
    (tmp_path / "day=3").rename(tmp_path / "day=4")
    assert Source(tmp_path).digests() != before


def test_a_folders_key_may_be_a_feature_or_the_label(tmp_path):
    rich_clicks(200).to_parquet(tmp_path / "log", partition_cols=["click", "colour"])
    found = roles(tmp_path / "log")
    assert (found["click"], found["colour"]) == ("label", "categorical")


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "click,a\n1,2\n")
    return content.getvalue()


def feathered():
    feather.write_feather(pa.table({"click": [1]}), content := io.BytesIO())
    return content.getvalue()


FOREIGN = {
    "libsvm": b"1 3:0.5 7:1\n0 2:1\n",
    "libffm": gzip.compress(b"1 0:3:1 1:7:1\n0 0:2:1\n"),
    "separated by '::'": b"1::Toy Story, The::a|b\n2::Heat::c|d\n3::Up::e\n",
    "separated by spaces": b"click a\n1 2\n",
    "zip archive": zipped("log.csv"),
    "Excel": zipped("[Content_Types].xml"),
    "xz": lzma.compress(b"click,a\n1,2\n"),
    "Avro": b"Obj\x01\x04\x14avro.codec",
    "ORC": b"ORC\x11\0\0\n\x06",
    "Feather": feathered(),
    "JSON array": b'[{"click": 1}, {"click": 0}]',
    "JSON array or document": b'{\n "click": [1, 0]\n}',
}


@pytest.mark.parametrize("what", FOREIGN)
def test_another_format_is_refused_as_what_it_is(what, tmp_path):
    (tmp_path / "log").write_bytes(FOREIGN[what])
    with pytest.raises(InputError, match=f"log.* {what}"):
        cells_of(tmp_path / "log")


@pytest.mark.parametrize("packing", [None, "gz", "bz2", "zst"])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "psv", "jsonl"])
def test_an_output_is_what_its_name_says(model, suffix, packing, tmp_path):
    frame, out = rich_clicks(30), tmp_path / ".".join(filter(None, ["out", suffix, packing]))
    model.predict_to(frame, out, keep=["城市", "visits"])
    content = io.BytesIO(pa.input_stream(out, compression="detect").read())
    separator = {"tsv": "\t", "psv": "|"}.get(suffix, ",")
    found = pd.read_json(content, lines=True) if suffix == "jsonl" else pd.read_csv(content, sep=separator)
    expected = frame[["城市", "visits"]].assign(probability=model.predict(frame))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


@pytest.mark.parametrize("name", ["out.xlsx", "out.csv.xz", "out.parquet.gz", "out.json"])
def test_an_output_that_would_belie_its_name_is_refused(model, name, tmp_path):
    with pytest.raises(InputError, match="does not write"):
        model.predict_to(rich_clicks(3), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", [0, 1, 1024])
def test_a_json_line_of_null_is_no_row_wherever_it_stands(place, tmp_path):
    lines = ['{"click": 1}\n'] * 1100
    (tmp_path / "log.jsonl").write_text("".join([*lines[:place], "null\n", *lines[place:]]))
    with pytest.raises(InputError, match=f"line {place + 1} is not one JSON object"):
        cells_of(tmp_path / "log.jsonl")
    assert cells_of(tmp_path / "log.jsonl", skip_bad=True) == {"click": ["1"] * 1100}
