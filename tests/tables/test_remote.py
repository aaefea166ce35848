"""Tables in buckets are read as the same files on a disk are. Every URL here leads to a port on loopback."""

import gc
import gzip
import shutil
import tempfile
import tomllib

import numpy as np
import pandas as pd
import pytest
from support import QUICK_FLAGS, cells_of, clicks, quick
from tables.buckets import KEY, SECRET, free_ports, google, s3_options, seaweed

import lowcross
from lowcross import InputError

ROWS = clicks(600).assign(shown_id=range(600))
LOGIN = f"{KEY}:{SECRET}@"


def as_csv(frame):
    return frame.to_csv(index=False).encode()


OBJECTS = {
    "log.csv": as_csv(ROWS),
    "shown.parquet": ROWS.drop(columns="click").to_parquet(),
    "clicked.csv": as_csv(ROWS.query("click == 1")[["shown_id"]]),
    "users.csv": as_csv(pd.DataFrame({"user_id": range(30), "age": range(20, 50)})),
    "days/dt=2024-03-01/part-0.parquet": ROWS[:20].to_parquet(),
    "days/dt=2024-03-01/part-1.parquet": b"",
    "days/dt=2024-03-02/a b@c.csv.gz": gzip.compress(as_csv(ROWS[20:40])),
    "days/dt=2024-03-02/.a.crc": b"x",
    "days/dt=a%2Fb/x[1].jsonl": ROWS[40:60].to_json(orient="records", lines=True).encode(),
    "days/_SUCCESS": b"",
    "days/_temporary/part-9.csv": as_csv(ROWS[:5]),
    "days/.staging/part-9.csv": as_csv(ROWS[:5]),
    "days/notes.xlsx": b"x",
    "delta/_delta_log/0.json": b"{}",
    "delta/dt=1/part-0.csv": as_csv(ROWS[:5]),
    "iceberg/metadata/v1.metadata.json": b"{}",
    "iceberg/data/part-0.csv": as_csv(ROWS[:5]),
    "ragged.csv": as_csv(ROWS) + b"1,2,3,4,5,6,7\n" + as_csv(ROWS[:5]).partition(b"\n")[2],
    "empty.csv": b"",
}


@pytest.fixture(scope="module", autouse=True)
def environment():
    """No client looks for credentials or a region anywhere else."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed")
    with seaweed(tmp_path_factory.mktemp("s3"), OBJECTS) as port:
        yield port


@pytest.fixture(scope="module", params=["s3", "gs"])
def url(request):
    """Gives the URL of a path in either store."""
    if request.param == "s3":
        options = s3_options(request.getfixturevalue("port"))
        yield lambda path: f"s3://{LOGIN}{path}{options}"
    else:
        with google(OBJECTS) as port:
            yield lambda path: f"gs://anonymous@{path}?endpoint_override=127.0.0.1:{port}&scheme=http"


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    top = tmp_path_factory.mktemp("disk") / "logs"
    for key, content in OBJECTS.items():
        (top / key).parent.mkdir(parents=True, exist_ok=True)
        (top / key).write_bytes(content)
    return top


@pytest.mark.parametrize(
    ("path", "rows"),
    [
        ("log.csv", 600),
        ("days", 60),
        ("days/", 60),
        ("days/dt=2024-03-0?", 40),
        ("days/*/*", 60),
        ("d*s/dt=2024-03-0[2-9]/*.gz", 20),
        ("days/**/*.parquet", 20),
        ("days/dt=2024-03-02/a b@c.csv.gz", 20),
        ("days/dt=a%2Fb/x[1].jsonl", 20),
    ],
)
def test_objects_folders_and_globs_give_the_rows_that_they_give_on_a_disk(url, disk, path, rows, caplog):
    caplog.set_level("WARNING")
    expected = cells_of(f"{disk}/{path}")
    warnings = [message.partition(": ")[2] for message in caplog.messages]
    caplog.clear()
    assert cells_of(url(f"logs/{path}")) == expected and len(expected["click"]) == rows
    assert [message.partition(": ")[2] for message in caplog.messages] == warnings


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("logs/nothing.csv", "://logs/nothing.csv does not exist"),
        ("logs/days/*.csv", r"://logs/days/\*.csv does not exist"),
        ("other/log.csv", "the bucket ..://other does not exist"),
        ("logs/empty.csv", "://logs/empty.csv is empty"),
        ("logs/ragged.csv", "://logs/ragged.csv, line 602: 7 cells"),
        ("logs/delta", "://logs/delta is a Delta table"),
        ("logs/delta/dt=1", "://logs/delta is a Delta table"),
        ("logs/iceberg/data/*.csv", "://logs/iceberg is an Iceberg table"),
        ("", "begins with the name of a bucket"),
    ],
)
def test_an_error_names_the_object_by_its_url(url, path, message):
    with pytest.raises(InputError, match=message):
        cells_of(url(path))


def test_every_table_of_a_run_may_be_a_url_and_no_credential_is_kept(run, port, disk, tmp_path):
    def train(out, place):
        tables = ["--outcomes", place("clicked.csv"), "--join", place("users.csv") + ":user_id"]
        tables += ["--valid", place("shown.parquet"), "--test", place("shown.parquet")]
        return run("train", place("shown.parquet"), *tables, "--label", "click", "--out", out, *QUICK_FLAGS)

    ran = train("model", lambda key: f"s3://{LOGIN}logs/{key}{s3_options(port)}")
    assert ran.status == train("local", lambda key: f"{disk}/{key}").status == 0, ran.err
    model = lowcross.load("model")
    assert np.array_equal(model.predict(ROWS), lowcross.load("local").predict(ROWS))
    said = ran.out + ran.err + "".join(file.read_text("latin-1") for file in (tmp_path / "model").iterdir())
    assert "s3://logs/users.csv" in said and "dummy" not in said

    # The config still leads to the tables, with the credentials of the environment.
    config = tomllib.loads((tmp_path / "model/config.toml").read_text())
    assert config["join"] == [f"s3://logs/users.csv{s3_options(port)}:user_id"]
    assert config["outcomes"] == [f"s3://logs/clicked.csv{s3_options(port)}"]
    shown = disk / "shown.parquet"
    again = quick(shown, valid=shown, test=shown, config="model/config.toml")
    assert np.array_equal(again.predict(ROWS), model.predict(ROWS))


def test_the_environment_may_name_the_server(port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")
    assert len(cells_of("s3://logs/log.csv?region=us-east-1")["click"]) == 600


def test_the_copies_are_deleted(url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cells_of(url("logs/days"))
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("login", [f"{KEY}:dummy-wrong@", f"dummy-stranger:{SECRET}@"])
def test_a_refused_key_is_told_but_not_shown(run, port, login):
    ran = run("plan", f"s3://{login}logs/log.csv{s3_options(port)}", "--label", "click")
    assert ran.status == 2 and "Access was refused" in ran.err and "dummy" not in ran.err


@pytest.mark.parametrize(
    "written",
    [
        f"s3://{LOGIN}logs/log.csv{s3_options('PORT')}",
        "gs://anonymous@logs/log.csv?endpoint_override=127.0.0.1:PORT&scheme=http&retry_limit_seconds=0.1",
    ],
)
def test_an_unreachable_server_is_told(run, written):
    ran = run("plan", written.replace("PORT", str(*free_ports(1))), "--label", "click")
    assert ran.status == 2 and "cannot be reached" in ran.err and "dummy" not in ran.err


@pytest.mark.parametrize(
    "command",
    [
        "train LOG --label click --out URL",
        "train LOG --label click --out model --config URL",
        "predict URL LOG --out scores.csv",
        "serve URL",
        "events URL --out events.csv",
        "swap model other URL",
        "plan URL&typo=1 --label click",
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_its_credentials(run, disk, tmp_path, command):
    written = f"s3://{LOGIN}logs/model{s3_options(*free_ports(1))}"
    ran = run(*command.replace("LOG", str(disk / "log.csv")).replace("URL", written).split())
    assert ran.status == 2 and "dummy" not in ran.err and "@" not in ran.err
    assert not list(tmp_path.iterdir())
