import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import quick

from lowcross.scoring import rates

USERS = 400


def experiment(by_user):
    """Users differ much in how often they come and click. The new arm is clicked more, and sells the same."""
    random = np.random.default_rng(0)
    user = np.arange(USERS).repeat(random.geometric(0.08, USERS))
    new = user % 3 > 0 if by_user else random.random(len(user)) < 0.6
    click = random.random(len(user)) < expit(1.5 * random.normal(size=USERS)[user] + new - 1)
    spent = np.where(random.random(len(user)) < 0.1, np.nan, random.exponential(5, len(user)))
    arm = np.where(new, "new", "control")
    return pd.DataFrame({"visitor_id": user, "arm": arm, "click": click.astype(int), "spent": spent})


def bootstrap(frame, label):
    sums = frame.pivot_table(label, "visitor_id", "arm", ["sum", "count"], fill_value=0)
    totals = sums.to_numpy()[np.random.default_rng(1).integers(USERS, size=(2000, USERS))].sum(axis=1)
    return np.quantile(totals[:, 1] / totals[:, 3] - totals[:, 0] / totals[:, 2], [0.025, 0.975])


@pytest.fixture(scope="module")
def model():
    return quick(experiment(True)[:500].assign(x=np.arange(500) % 7), label="click,spent", features="x")


@pytest.mark.parametrize("by_user", [True, False])
def test_the_difference_between_arms_has_the_interval_of_a_bootstrap_over_users(model, by_user):
    frame = experiment(by_user).assign(x=1)
    figures = model.evaluate(frame, by="arm")
    assert (figures["reference_slice"], figures["rate_unit"]) == ("control", "visitor_id")
    arms = {part["value"]: part["rates"] for part in figures["slices"]}
    for label in ("click", "spent"):
        means, expected = frame.groupby("arm")[label].mean(), bootstrap(frame, label)
        assert {arm: arms[arm][label]["rate"] for arm in arms} == pytest.approx(means.to_dict())
        assert arms["new"][label]["difference"] == pytest.approx(means["new"] - means["control"], abs=1e-6)
        assert arms["new"][label]["difference_interval"] == pytest.approx(
            expected, abs=0.06 * np.ptp(expected)
        )


def test_the_command_names_the_arm_that_won(model, run):
    model.save("model")
    experiment(True).rename(columns={"visitor_id": "home"}).assign(x=1).to_csv("test.csv", index=False)
    out = run("evaluate", "model", "test.csv", "--by", "arm", "--group", "home").out
    assert "click is higher in 'new' than in 'control'" in out and "spent is" not in out
    assert "take each home as independent" in out


def test_users_past_the_limit_share_buckets_which_keeps_the_rates_and_the_interval(monkeypatch):
    random = np.random.default_rng(0)
    user = random.integers(20_000, size=100_000)
    labels = (random.random(100_000) < random.random(20_000)[user])[:, None].astype(float)
    columns = (user % 2, random.integers(2**62, size=20_000)[user], labels, np.ones(100_000))

    def compared():
        sums = rates.SliceRates()
        for piece in zip(*(np.split(column, 10) for column in columns), strict=True):
            sums.add(*piece)
        return sums.result([1], 0, ["click"])[0]["click"]

    exact = compared()
    monkeypatch.setattr(rates, "MOST_CELLS", 6000)
    bounded = compared()
    assert bounded["difference"] == pytest.approx(exact["difference"])
    widths = [np.ptp(result["difference_interval"]) for result in (exact, bounded)]
    assert widths[0] != widths[1] == pytest.approx(widths[0], rel=0.06)
