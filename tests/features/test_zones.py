"""Every spelling of an instant is one time, and a time without a zone is in the model's."""

import datetime as dt
import time
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import cells_of, clicks, quick

import lowcross
from lowcross import InputError
from lowcross.features.kinds.time import TimeFeature, time_form
from lowcross.features.sample import ColumnSample
from lowcross.schema.config import parse_options
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source

ZONE = "America/Los_Angeles"
INSTANTS = pd.Series(
    pd.date_range("2024-03-01", periods=600, freq="47min", tz="UTC")
)  # over a change of clocks
WALLS = INSTANTS.dt.tz_convert(ZONE).dt.tz_localize(None)
NOON = dt.datetime(2024, 3, 1, 12, tzinfo=dt.UTC).timestamp()


def chunk_of(values):
    return Chunk({"shown": pa.array(list(values))}, "log", np.arange(len(values)))


@pytest.mark.parametrize(
    "written",
    [
        *(
            "2024-03-01 12:00:00 +0000 UTC",
            "2024-03-01 13:00:00 +0100 CET m=+0.000123",
            "2024-03-01 12:00 UTC",
        ),
        *("2024-03-01 16:00:00 +0400 +04", "2024-03-01T13:00+01:00[Europe/Paris]", "2024-03-01T12:00Z[UTC]"),
        *("2024-03-01T13:00:00[Europe/Paris]", "2024-03-01T13:00+01:00[!Europe/Paris][u-ca=gregory]"),
        *("2024-03-01 04:00:00.000 America/Los_Angeles", "2024-03-01 4:00 AM America/Los_Angeles"),
        *("2024-03-01 04:00:00 Etc/GMT+8", "2024-03-01 20:00 GMT+8", "2024-03-01 17:30 UTC+5:30"),
        *("Fri Mar 01 2024 13:00:00 GMT+0100 (Central European Standard Time)", "Mar 1, 2024 7:00 AM ET"),
        *("Fri Mar 01 04:00:00 PST 2024", "Fri, 01 Mar 2024 07:00:00 EST", "2024-03-01T07:00:00\u221205:00"),
        *("2024-03-01 20:00:00", "2024-03-01 20:00:00 CST", "2024-03-01 13:00:00 (Europe/Paris)"),
    ],
)
def test_a_cells_zone_is_honoured_and_any_other_time_is_in_the_models(written):
    form = time_form(ColumnSample("shown", chunk_of([written]), Settings(timezone="Asia/Shanghai")))
    assert times.seconds(pa.array([written, None]), form, "Asia/Shanghai")[0][0] == NOON


def test_an_unknown_or_ambiguous_zone_is_not_guessed():
    assert times.seconds(pa.array(["2024-03-01 12:00 Mars/Olympus"]), "ymd")[1].tolist() == [0]
    with pytest.raises(InputError, match=r"CST.*--timezone"):
        times.seconds(pa.array(["2024-03-01 06:00 CST"]), "ymd")
    assert times.seconds(pa.array(["2024-03-01 06:00 CST"]), "ymd", "America/Chicago")[0] == NOON


@pytest.mark.parametrize("zone", [ZONE, "Europe/Dublin", "Australia/Lord_Howe", "Africa/Casablanca"])
def test_wall_times_are_placed_as_python_places_them_even_if_skipped_or_repeated(zone):
    walls = pd.date_range("2024-01-01", "2025-01-01", freq="30min")
    expected = [wall.replace(tzinfo=ZoneInfo(zone)).timestamp() for wall in walls.to_pydatetime()]
    assert np.array_equal(times.seconds(pa.array(walls), "ymd", zone)[0], expected)


def test_the_setting_takes_names_and_offsets():
    for given, name in {"asia/shanghai": "Asia/Shanghai", "+0800": "+08:00", "UTC-3:30": "-03:30"}.items():
        assert parse_options({"timezone": given}) == {"timezone": name}
    assert times.seconds(pa.array(["2024-03-01 08:30"]), "ymd", "-03:30")[0] == NOON
    for unknown in ("Shanghai", "Asia", "+25:00", ""):
        with pytest.raises(InputError, match=r"--timezone takes.*Asia/Shanghai"):
            parse_options({"timezone": unknown})


@pytest.mark.parametrize(
    ("zone", "ending"),
    [("UTC", "12:00:00Z"), ("+08:00", "20:00:00+0800"), ("America/St_Johns", "08:30:00-0330")],
)
def test_a_zoned_timestamp_is_written_with_its_offset(zone, ending):
    stamps = pa.array([int(NOON), None], pa.timestamp("s", zone))
    assert cells.text(stamps).to_pylist() == [f"2024-03-01 {ending}", None]


def test_every_spelling_scores_alike_on_any_machine_and_in_onnx(tmp_path, monkeypatch):
    frame = clicks().assign(shown=WALLS)
    quick(frame, timezone=ZONE).save(tmp_path / "model")
    model = lowcross.load(tmp_path / "model")
    model.export(tmp_path / "model.onnx")
    session, expected = onnxruntime.InferenceSession(tmp_path / "model.onnx"), model.predict(frame)
    paris = INSTANTS.dt.tz_convert("Europe/Paris")
    forms = ["%Y-%m-%dT%H:%M%z[Europe/Paris]", "%Y-%m-%d %H:%M:%S %z %Z"]
    texts = [WALLS.astype(str), INSTANTS.dt.strftime("%Y-%m-%d %H:%M UTC"), *map(paris.dt.strftime, forms)]
    named = paris.dt.strftime("%Y-%m-%d %H:%M Europe/Paris")
    with monkeypatch.context() as machine:
        machine.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        for spelled in (*texts, named, paris, INSTANTS.map(pd.Timestamp.timestamp)):
            rows = frame.assign(shown=spelled)
            assert np.array_equal(model.predict(rows), expected)
            np.testing.assert_allclose(session.run(None, model.onnx_inputs(rows))[0], expected, atol=1e-5)
    time.tzset()
    for spelled in texts:
        inputs = model.onnx_inputs(frame) | {"shown": spelled.to_numpy(object)}
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("zoning", "trained"), [("naive", WALLS), ("", WALLS), ("offset", INSTANTS)])
def test_an_older_feature_keeps_its_fields_when_it_is_given_a_zone(zoning, trained):
    older = TimeFeature("shown", "", zoning=zoning, fields=[Field("hour", "shown", "hour")])
    for spelled in (WALLS, INSTANTS):
        hours = TimeFeature.read([older.in_zone(ZONE)], chunk_of(spelled))
        assert np.array_equal(hours, TimeFeature.read([older], chunk_of(trained)))
        assert np.array_equal(hours[0], trained.dt.hour)


def test_the_onnx_file_places_wall_times_in_a_zone_that_was_given_later(tmp_path):
    model = quick(clicks().assign(shown=INSTANTS))
    model._trained.scorer.encoder.features["shown"].zone = ZONE
    assert model.export(tmp_path / "model.onnx")["largest_difference"] < 1e-5


def test_sparks_timestamps_are_instants_however_far_off(tmp_path):
    stamps = [dt.datetime(2024, 3, 1, 12), dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]
    table = pa.table({"shown": stamps, "user": [{"since": stamp} for stamp in stamps]})
    parquet.write_table(
        table, tmp_path / "log.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    (chunk,) = Source(tmp_path / "log.parquet").chunks(["shown", "user.since"])
    expected = [stamp.replace(tzinfo=dt.UTC).timestamp() for stamp in stamps]
    for column in chunk.columns.values():
        assert times.seconds(column, "ymd", "Asia/Shanghai")[0].tolist() == expected
    assert cells_of(tmp_path / "log.parquet")["shown"][1] == "9999-12-31 00:00:00.000000Z"
