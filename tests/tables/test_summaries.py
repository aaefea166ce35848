"""Totals, footers and rules are no rows of a log, and a row that only holds such a word is one."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import cells_of, clicks, quick

from lowcross import InputError
from lowcross.tables.summaries import summary_rows

LOG = clicks(300).assign(campaign=["Spring", "Autumn", "Brand"] * 100)
LOG = LOG[["campaign", "colour", "user_id", "price", "click"]].assign(price=LOG["price"].abs())
HEADER, *ROWS = LOG.to_csv(index=False).splitlines()


def saved(folder, lines, name="log.csv"):
    (folder / name).write_text("\n".join([HEADER, *lines, ""]), encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    "line",
    [
        *(
            "Total: Account, --, --,251.3,120",
            "Total: Search,--,--,0.5,1",
            "Total,,,,1",
            "TOTAL,red,9999,251,120",
        ),
        *(
            'Grand Total,,,"1,251.30",120',
            "Spring Total,,,80.1,40",
            "Spring,Subtotal,,80.1,40",
            ",,Sum,251,120",
        ),
        *(
            "Gesamt: Konto,,,251,120",
            "合计,,,251,120",
            "Итого,,,251,120",
            "総計,,,251,120",
            "Total général,,,9,4",
        ),
        *("---,---,---,---,---", "=========", "-----+-----", HEADER, "Total,120", "(300 rows affected)"),
        *(
            "300 rows selected.",
            "(300 行记录)",
            "Report generated on March 3, 2024",
            "©2024 Example Inc.,,,,",
        ),
    ],
)
@pytest.mark.parametrize("place", [100, 300])
def test_a_summary_is_left_out_and_named(line, place, tmp_path, caplog):
    path, expected = (
        saved(tmp_path, [*ROWS[:place], line, *ROWS[place:]]),
        cells_of(saved(tmp_path, ROWS, "clean.csv")),
    )
    assert cells_of(path) == expected
    assert "1 line is a total, footer or rule, and is left out" in caplog.text
    assert cells_of(path, ["click"])["click"] == expected["click"]


def test_many_subtotals_and_a_footer_in_any_language_are_left_out(tmp_path):
    groups = [[*ROWS[start : start + 10], "Subtotal,,,8.5,4"] for start in range(0, 300, 10)]
    lines = [*np.concatenate(groups), "Total,,,251,120", "", "Raportti luotu maanantaina"]
    assert cells_of(saved(tmp_path, lines)) == cells_of(saved(tmp_path, ROWS, "clean.csv"))


@pytest.mark.parametrize(
    "line",
    [
        *("Total,red,3,0.5,1", "Total: War,red,3,0.5,0", "Total Recall,,,,1", "Spring,total,3,,1"),
        *("Nike Total,blue,7,1.2,0", "Source: mail,,3,0.5,1", "---,red,3,0.5,1", "campaign,red,3,0.5,1"),
    ],
)
@pytest.mark.parametrize("count", [1, 40])
def test_an_honest_row_with_such_a_word_is_kept(line, count, tmp_path, caplog):
    assert len(cells_of(saved(tmp_path, [line] * count + ROWS + [line]))["click"]) == 301 + count
    assert not caplog.text


def test_a_brand_named_total_is_kept_whatever_its_numbers_and_the_total_is_not(tmp_path):
    brand = ["Total,red,900,0.5,1", "Total,,3,0.5,0"] * 20
    assert len(cells_of(saved(tmp_path, [*brand, *ROWS, "Total,,,251,120"]))["click"]) == 340


def test_a_last_row_that_was_cut_off_is_still_refused(tmp_path):
    with pytest.raises(InputError, match="line 302"):
        cells_of(saved(tmp_path, [*ROWS, "Spring sale,red"]))


def test_an_export_trains_as_its_rows_do_and_only_a_frame_keeps_a_score_for_its_total(tmp_path):
    path = saved(tmp_path, [*ROWS, "Total: Account,,,251.3,120"])
    frame = pd.read_csv(path)
    frame.to_parquet(tmp_path / "log.parquet")
    assert cells_of(frame) == cells_of(tmp_path / "log.parquet") == cells_of(LOG)
    model = quick(path)
    assert np.array_equal(model.predict(path), quick(LOG).predict(LOG))
    assert len(model.predict(frame)) == len(model.predict(frame.to_dict("list"))) == 301


def test_the_row_before_a_last_line_without_an_ending_is_not_taken_for_the_last(tmp_path):
    rows = [f"{number % 2},brand {number},{number}" for number in range(50)]
    (path := tmp_path / "log.csv").write_text("\n".join(["click,brand,price", *rows, "1,Total,7", rows[0]]))
    assert cells_of(path, expected=["click"])["brand"][-2:] == ["Total", "brand 0"]


@pytest.mark.parametrize(
    ("after", "expected"), [(["7", "8"], []), (["Total"], [(51, "Total"), (52, "Total")])]
)
def test_the_end_of_a_batch_is_not_the_end_of_the_file(after, expected):
    batches = [
        pa.record_batch({"click": [str(n % 2) for n in range(len(ids))], "item": ids})
        for ids in ([*map(str, range(50)), "Total"], after)
    ]
    assert list(summary_rows(batches)) == expected
