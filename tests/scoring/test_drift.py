import numpy as np
import pandas as pd
import pytest
from support import clicks, quick, records, rich_clicks

import lowcross
from lowcross.pipeline.batch import Batch
from lowcross.scoring.drift import Drift
from lowcross.scoring.passes import score
from lowcross.tables.records import small_chunk


def drifted(model, rows, caplog):
    caplog.clear()
    model.predict(rows)
    return sorted(message.split("'")[1] for message in caplog.messages)


def shop(rows, seed):
    random = np.random.default_rng(seed + 100)
    start = pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(30, size=rows), "D")
    return clicks(rows, seed).assign(
        price=random.lognormal(3, 1, rows).round(2),
        spent=random.lognormal(3, 2, rows).round(2) * (random.random(rows) < 0.2),
        stars=random.integers(1, 6, rows),
        shown=start + pd.to_timedelta(random.normal(14, 2, rows), "h").round("s"),
    )


@pytest.fixture(scope="module")
def seller():
    return quick(shop(2000, 0), epochs=1)


def test_blank_and_unknown_values_are_reported_for_their_columns(model, caplog):
    frame = rich_clicks(300, seed=9)
    assert model.evaluate(frame)["findings"] == []
    assert drifted(model, frame.assign(user_id=frame["user_id"] + 1000, price=None), caplog) == [
        "price",
        "user_id",
    ]


@pytest.mark.parametrize("rows", [1, 30, 50, 400, 40_000])
def test_rows_like_those_of_training_raise_no_alarm(seller, rows, caplog):
    for seed in range(1, 6 if rows < 1000 else 2):
        assert drifted(seller, shop(rows, seed), caplog) == []


def test_one_users_candidates_and_one_hours_rows_raise_no_alarm(seller, caplog):
    frame = shop(500, 1)
    for row in range(10):
        repeated = {name: frame[name][row] for name in ("price", "spent", "stars", "shown")}
        assert drifted(seller, frame.assign(**repeated), caplog) == []


@pytest.mark.parametrize("rows", [400, 10_000])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("price", lambda cells: cells * 100),
        ("price", lambda cells: cells / 100),
        ("price", lambda cells: cells * 0 - 1),
        ("price", lambda cells: cells.where(cells.index % 2 == 0, 0)),
        ("spent", lambda cells: cells * 100),
        ("stars", lambda cells: cells * 2),
        ("shown", lambda cells: cells + pd.Timedelta(hours=8)),
        ("shown", lambda cells: cells.dt.floor("D")),
        ("shown", lambda cells: cells - pd.Timedelta(days=3650)),
    ],
)
def test_a_changed_number_or_time_is_named(seller, name, change, rows, caplog):
    frame = shop(rows, 1)
    assert drifted(seller, frame.assign(**{name: change(frame[name])}), caplog) == [name]


def test_too_few_rows_are_not_looked_at_but_count_once_there_are_enough(seller):
    trained, rows = seller._trained, records(shop(40, 1).assign(stars=None))
    drift = Drift(trained.pipeline)
    for number, row in enumerate(rows, 1):
        scored = score(trained, Batch.of(small_chunk([row], trained.pipeline.columns, [])), None)
        drift.add(scored.encoded, scored.batch.chunk)
        assert list(drift.columns()) == (["stars"] if number >= 30 else [])
        assert ("_expected" in vars(drift)) == (number >= 30)


def members(rows, seed):
    """A log in which the age, the income, the city and the tastes are the user's."""
    frame = shop(rows, seed)
    user = frame["user_id"]
    tastes = [f"a{number % 7}|b{number % 5}" for number in user]
    return frame.assign(
        age=20 + user, income=1000.5 * user + 99, city="c" + (user % 8).astype(str), tastes=tastes
    )


@pytest.mark.parametrize("drop", [[], ["user_id"]])
def test_the_candidates_of_odd_users_do_not_drift_in_those_users_columns(drop, caplog):
    model, frame = quick(members(2000, 0), epochs=1, drop=drop), members(500, 1)
    usual = {"user_id": 3, "age": 23, "income": 3100.5, "city": "c3", "tastes": "a3|b3"}
    oddities = [
        {"age": 104},
        {"income": None},
        {"city": "Oslo", "tastes": "x|y"},
        {"user_id": 999, "age": None},
    ]
    for odd in oddities:
        assert drifted(model, frame.assign(**usual | odd), caplog) == []
    assert drifted(model, frame.assign(**usual, price=frame["price"] * 100), caplog) == ["price"]
    assert drifted(model, frame.assign(income=None), caplog) == ["income"]
    if not drop:
        newcomers = [frame.assign(**dict.fromkeys(usual) | {"user_id": 900 + user}) for user in range(3)]
        assert drifted(model, pd.concat(newcomers), caplog) == []


def test_following_the_advice_ends_the_warning(seller):
    def changed(seed):
        frame = shop(1500, seed)
        later = frame["shown"] + pd.Timedelta(days=900, hours=8)
        return frame.assign(
            user_id=frame["user_id"] + 1000, stars=None, shown=later, price=frame["price"] * 100
        )

    def advice(model):
        return {
            item["evidence"].split("'")[1]: item["advice"] for item in model.evaluate(changed(2))["findings"]
        }

    before = advice(seller)
    assert all("with --init" in before[name] for name in ("user_id", "stars", "shown"))
    assert "without --init" in before["price"]
    assert list(advice(lowcross.train(changed(1), init=seller))) == ["price"]
    assert advice(quick(changed(1), epochs=1)) == {}
