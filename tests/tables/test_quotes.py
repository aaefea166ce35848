"""Quotes and long cells in delimited text: every row is read, or the error names the line."""

import csv
import random

import pytest
from support import cells_of

from lowcross import InputError


def write(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    ("first", "last", "column", "closing"),
    [
        (5, 2505, 1, '5"'),
        (700, 701, 1, '5"'),
        (700, 900, 1, '5" screen'),
        (700, 900, 2, '5"'),
        (700, 0, 1, ""),
    ],
)
def test_a_stray_quote_is_named_with_its_line(first, last, column, closing, separator, skip_bad, tmp_path):
    rows = [["click", "title", "shop"], *([index % 2, f"title {index}", "north"] for index in range(3000))]
    rows[first][1] = '"Big sale'
    if last:
        rows[last][column] = closing
    with pytest.raises(InputError, match=f"line {first + 1}: a quote is never closed"):
        cells_of(write(tmp_path / "log.txt", rows, separator), ["click"], skip_bad=skip_bad)


def test_cells_that_truly_span_lines_are_kept(tmp_path):
    notes = ["Main St, 4\nParis, France", 'hi, "you"', "a\n\nb\nc", "C:\\logs\\", 'say \\"x\\"', '5"']
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["click", "note", "shop"], *([1, note, "north"] for note in notes)])
    assert cells_of(path)["note"] == notes


@pytest.mark.parametrize("before", [0, 30_000])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_sparks_escaped_quotes_are_read_however_late_they_come(before, separator, tmp_path):
    written = [r'"say \"hi\", ok"', r'"5\""', r'"C:\\a,b\\"', r"\N", r"C:\logs", '"two\n\\"lines\\""']
    rows = [["click", "note"], *([1, note] for note in ["plain"] * before + written)]
    found = cells_of(write(tmp_path / "log.csv", rows, separator))["note"]
    assert found[before:] == ['say "hi", ok', '5"', "C:\\a,b\\", r"\N", r"C:\logs", 'two\n"lines"']


@pytest.mark.parametrize("cell", ["x" * 200_000, "长" * 1_000_000], ids=["ascii", "chinese"])
def test_a_long_first_cell_is_read_and_a_later_fault_gets_its_own_line(cell, tmp_path):
    limit, rows = csv.field_size_limit(), [["click", "note"], [1, cell], *[[0, '"a" b']] * 300]
    assert cells_of(write(tmp_path / "log.csv", rows))["note"] == [cell, *["a b"] * 300]
    with pytest.raises(InputError, match="line 303: 3 cells where 2"):
        cells_of(write(tmp_path / "log.csv", [*rows, [1, 2, 3]]))
    assert csv.field_size_limit() == limit


def test_rows_after_many_blank_lines_are_read(tmp_path):
    (tmp_path / "log.csv").write_text("click,a\n" + "\n" * 500 + "1,x\n")
    assert cells_of(tmp_path / "log.csv") == {"click": ["1"], "a": ["x"]}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rows_are_whole_wherever_a_block_ends(ending, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("lowcross.tables.delimited.BLOCK_BYTES", 1)
    chance = random.Random(0)
    words = ["é", "a, b", 'say "hi"', '"', f"two{ending}lines", f'{ending}"{ending}', "plain"]
    texts = ["x" + "".join(chance.choices(words, k=3)) + "x" for _ in range(4000)]
    with (tmp_path / "log.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [("click", "text"), *enumerate(texts)]
        )
    read = cells_of(tmp_path / "log.csv", encoding=encoding, expected=["click"])
    assert read == {"click": list(map(str, range(4000))), "text": texts}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
def test_a_byte_order_mark_takes_nothing_from_the_first_row(encoding, tmp_path):
    (path := tmp_path / "log.csv").write_bytes("\ufeffuser,click\n12345,1\n2,0\n".encode(encoding))
    assert cells_of(path, encoding=encoding) == {"user": ["12345", "2"], "click": ["1", "0"]}


def test_a_cell_is_the_same_at_the_start_of_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("lowcross.tables.delimited.BLOCK_BYTES", 1)
    path = write(tmp_path / "log.csv", [["user", "click"], *[["\ufeffann", 1]] * 1000])
    assert cells_of(path, expected=["click"])["user"] == ["\ufeffann"] * 1000
