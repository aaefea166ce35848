"""The ways in which logs write times."""

import random

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import clicks, quick, rich_clicks, roles

from lowcross import InputError
from lowcross.features.kinds.time import time_form
from lowcross.features.sample import ColumnSample
from lowcross.schema.settings import Settings
from lowcross.tables import calendar, times
from lowcross.tables.chunk import Chunk

HOURS = pd.Series(pd.date_range("2014-10-21", periods=600, freq="5h"))
SECONDS = (HOURS - pd.Timestamp(0)).dt.total_seconds().astype(int)


def read(cells, name="hour"):
    """The seconds of a column, or None if it is not taken for times."""
    cells = pa.array(cells)
    form = time_form(ColumnSample(name, Chunk({name: cells}, "log", np.arange(len(cells))), Settings()))
    return form and times.seconds(cells, form)[0]


@pytest.mark.parametrize(
    "form",
    [
        *("%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%SZ", "%y-%m-%d %H:%M"),
        *("%d/%m/%y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%y %H:%M", "%d-%b-%y %H:%M", "%d %B %Y, %H:%M"),
        *("%B %d, %Y at %I:%M %p", "%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S +0000", "%Y-%b-%d %H:%M"),
        *("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S +0000 %Y", "%d%b%Y:%H:%M:%S"),
    ],
)
def test_written_times_are_read_as_pandas_wrote_them(form):
    written = HOURS.dt.strftime(form)
    assert np.array_equal(read(written), SECONDS)
    if written[0].isdigit():
        assert np.array_equal(read(written.astype(int)), SECONDS)


@pytest.mark.parametrize(
    ("cells", "nothing"),
    [
        (SECONDS, 0),
        (SECONDS * 1000, -1),
        (HOURS.astype(str), "0000-00-00"),
        (HOURS.astype(str), "0000-00-00 00:00:00"),
    ],
)
def test_a_zero_date_is_a_blank(cells, nothing):
    zero = np.arange(600) % 10 == 0
    assert np.array_equal(read(cells.mask(zero, nothing)), SECONDS.mask(zero), equal_nan=True)


@pytest.mark.parametrize(
    "cells", [["1.2.10", "1.12.11", "2.10.12"], ["may", "jun"], [0, 5, 23], [120000, 235959], ["3 mars bars"]]
)
def test_what_only_looks_like_a_time_is_none(cells):
    assert read(cells) is None


def test_an_ambiguous_date_asks_for_its_order():
    frame = clicks().assign(day=["01/02/2024", "03/04/2024"] * 300)
    with pytest.raises(InputError, match="--date-order"):
        roles(frame)
    assert roles(frame, date_order="dmy")["day"] == "time"


@given(
    st.datetimes(pd.Timestamp("1900-01-02").to_pydatetime(), pd.Timestamp("2200-01-01").to_pydatetime()),
    st.integers(-11, 11),
)
def test_calendar_parts_agree_with_pandas(moment, zone):
    written = f"{moment.isoformat()}{zone:+03d}:30"
    stamp, (seconds, _) = pd.Timestamp(written).tz_convert("UTC"), times.seconds(pa.array([written]), "ymd")
    minutes = int(seconds[0]) // 60 + calendar.EPOCH * 1440
    found = [calendar.part(minutes, name) for name in ("hour", "weekday", "month")]
    assert found == [stamp.hour, stamp.weekday(), stamp.month]


def test_a_time_scores_alike_in_every_unit_and_in_onnx(tmp_path):
    frame = clicks()[["click"]].assign(ts=SECONDS, hour=HOURS.dt.strftime("%y%m%d%H"))
    model = quick(frame)
    model.export(tmp_path / "model.onnx")
    session, expected = onnxruntime.InferenceSession(tmp_path / "model.onnx"), model.predict(frame)

    def exported(rows):
        return session.run(None, {name: rows[name].astype(str).to_numpy(object) for name in model.columns})[0]

    for cells in (SECONDS * 1000, SECONDS * 10**6, SECONDS * 10**9, HOURS):
        assert np.array_equal(model.predict(frame.assign(ts=cells)), expected)
        np.testing.assert_allclose(exported(frame.assign(ts=cells)), expected, atol=1e-5)
    blanks = frame.assign(ts=0, hour="0000-00-00")
    np.testing.assert_allclose(exported(blanks), model.predict(frame.assign(ts=None, hour=None)), atol=1e-5)
    for impossible in ("2024-02-31", "2023-02-29 10:00", "24023100"):
        assert np.isnan(exported(frame.assign(hour=impossible))).all()
        with pytest.raises(InputError, match="is not a time"):
            model.predict(frame.assign(hour=impossible))


def test_a_spreadsheets_day_numbers_are_wall_times(tmp_path):
    assert read([45352.5, 45352.583333], "time").tolist() == [1709294400, 1709301600]  # 2024-03-01, 12 and 14
    assert read([45352.5, 7200], "time") is None and read([45352.5, 45353], "price") is None
    days = ((HOURS - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).round(6)
    frame = clicks()[["click"]].assign(time=days)
    model, written = (quick(frame.assign(time=cells), timezone="Asia/Tokyo") for cells in (days, HOURS))
    for cells in (days, HOURS):
        assert np.array_equal(
            model.predict(frame.assign(time=cells)), written.predict(frame.assign(time=HOURS))
        )
    model.export(tmp_path / "model.onnx")
    cells = {"time": days.astype(str).to_numpy(object)}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, cells)
    np.testing.assert_allclose(exported, model.predict(frame), atol=1e-5)


def test_a_time_column_may_stand_beside_one_named_like_its_part():
    frame = rich_clicks().assign(**{"shown.hour": clicks()["colour"]})
    assert np.isfinite(quick(frame).predict(frame)).all()


def fuzz_dates(seed, rounds):
    """Columns of damaged dates are read, or refused with an `InputError`."""
    chance, read_as_times = random.Random(seed), 0
    forms = [
        "%y%m%d%H",
        "%Y-%m-%dT%H:%M+05:30",
        "%d/%m/%y",
        "%d %b %Y %I:%M %p",
        "%s",
        "%s000",
        "%c",
        "%Y%m%d%H%M%S",
    ]
    scraps = [
        "",
        "0",
        "9" * 25,
        "-",
        "/",
        ":",
        " ",
        "e400",
        "inf",
        "٣",
        "may",
        "T",
        "Z",
        "+99",
        ".",
        "\0",
        "年",
    ]
    for _ in range(rounds):
        cells = HOURS[:: chance.choice([20, 200])].dt.strftime(chance.choice(forms)).tolist()
        for place in chance.choices(range(len(cells)), k=chance.choice([0, 1, 30])):
            start = chance.randint(0, len(cells[place]))
            cells[place] = (
                cells[place][:start] + chance.choice(scraps) + cells[place][start + chance.randint(0, 3) :]
            )
        try:
            read_as_times += read(cells) is not None
        except InputError as error:
            assert "--date-order" in str(error)
    return read_as_times


def test_damaged_dates_are_read_or_refused():
    assert 30 < fuzz_dates(seed=0, rounds=150) < 150


def test_epoch_numbers_may_have_written_times_among_them():
    frame = clicks(300).assign(time=(1_700_000_000 + 997 * np.arange(300)).astype(str))
    mixed = frame.assign(time=[*frame["time"][:-1], "2023-11-18T09:01:43.000Z"])
    expected, found = (quick(rows, time="time").predict(frame) for rows in (frame, mixed))
    np.testing.assert_allclose(found, expected, atol=1e-6)
