import numpy as np
import pandas as pd
import pytest
from support import clicks, quick, rich_clicks

import lowcross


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
