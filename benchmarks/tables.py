"""Generated tables of the kinds that small data comes in. Each function returns a frame with `label`."""

import numpy as np
import pandas as pd
from logs import zipf


def _labelled(columns, logits, random):
    return pd.DataFrame(columns).assign(label=(random.logistic(size=len(logits)) < logits).astype(int))


def _words(prefix, codes):
    return np.char.add(prefix, codes.astype(str))


def census(rows, random):
    """Correlated traits, money that is mostly zero, thresholds, and a column of pure noise."""
    age, school = random.gamma(4, 5.5, rows).astype(int) + 17, random.binomial(15, 0.62, rows) + 1
    job = (school + zipf(random, 14, rows)) % 14
    married = random.random(rows) < np.minimum((age - 16) / 30, 0.62)
    hours = np.where(random.random(rows) < 0.47, 40, random.normal(41, 15, rows).clip(1, 99).astype(int))
    gain = (random.random(rows) < 0.09) * random.choice(random.lognormal(8.6, 1, 90).astype(int), rows)
    land, sex = zipf(random, 40, rows), random.random(rows) < 0.4 + 0.45 * married
    logits = -3.1 + 2.1 * married + 0.3 * (school - 10) + 0.6 * random.normal(size=14)[job]
    logits += 1.2 - 0.0016 * (age.clip(max=70) - 50) ** 2 + 0.035 * (hours.clip(max=55) - 40)
    logits += 4 * (gain > 7000) - 1.5 * ((gain > 0) & (gain < 3000)) + 0.3 * random.normal(size=40)[land]
    columns = {"age": age, "school": school, "hours": hours, "gain": gain, "land": _words("land", land)}
    columns |= {"job": np.where(random.random(rows) < 0.06, None, _words("job", job))}
    columns |= {"married": np.where(married, "yes", "no"), "sex": np.where(sex, "m", "f")}
    columns["sampling"] = random.lognormal(12, 0.6, rows).astype(int)
    return _labelled(columns, logits + 0.9 * (sex & ~married), random)


def survey(rows, random):
    """Answers from 1 to 5 that follow three hidden traits, some unanswered, and a few categories."""
    traits = random.normal(size=(rows, 3))
    answers = (traits @ random.normal(0, 0.6, (3, 18)) + random.normal(3, 0.8, (rows, 18))).round().clip(1, 5)
    groups = {name: zipf(random, size, rows) for name, size in (("region", 25), ("trade", 12), ("plan", 3))}
    logits = -0.7 + traits[:, 0] + 0.6 * traits[:, 1] * (groups["plan"] - 0.7) + 0.8 * (answers[:, 0] == 5)
    logits += sum(0.4 * random.normal(size=25)[codes] for codes in groups.values())
    answers[random.random(answers.shape) < 0.08] = np.nan
    columns = {f"q{index}": answer for index, answer in enumerate(answers.T)}
    return _labelled(columns | {name: _words(name, codes) for name, codes in groups.items()}, logits, random)


def measurements(rows, random):
    """Skewed, correlated numbers with a ratio, a product, a bump and a step among their effects."""
    z = random.normal(size=(rows, 16)) @ (np.eye(16) + random.normal(0, 0.15, (16, 16)))
    logits = 1.2 * (z[:, 0] - z[:, 1]) + 0.8 * z[:, 2] * z[:, 3] + 2 * np.exp(-(z[:, 4] ** 2))
    logits += 1.5 * (z[:, 5] > 0.7) + 0.5 * z[:, 9] - 1.5
    columns = {f"m{i}": (np.exp(c) if i < 8 else 50 + 10 * c).round(4) for i, c in enumerate(z.T)}
    return _labelled(columns | {"batch": _words("b", zipf(random, 4, rows))}, logits, random)


def integer_ids(rows, random):
    """Nothing but integers, whose order means nothing and whose names give no hint."""
    sizes = (3000, 1500, 400, 120, 300, 60, 12)
    codes = [zipf(random, size, rows) for size in sizes]
    codes[3] = codes[2] % sizes[3]
    logits = 1 + sum(0.55 * random.normal(size=size)[c] for size, c in zip(sizes, codes, strict=True))
    logits += 0.7 * random.normal(size=sizes[-2:])[codes[-2], codes[-1]]
    names = [random.choice(120_000, size, replace=False) for size in sizes]
    return _labelled({f"f{i}": names[i][c] for i, c in enumerate(codes)}, logits, random)


def rare_ids(rows, random):
    """Requests by staff for resources, all as integers. Most values are rare, and one in 15 is refused."""
    staff = rows // 3
    team = random.integers(staff // 2, size=staff)
    unit, role = zipf(random, 400, staff // 2)[team], zipf(random, 300, staff)
    who = random.integers(staff, size=rows)
    resource = np.where(
        random.random(rows) < 0.5, zipf(random, 3000, rows), 3000 + 12 * unit[who] + zipf(random, 12, rows)
    )
    codes = [
        resource,
        team[who],
        unit[who],
        unit[who] % 90,
        role[who],
        role[who] % 60,
        (role * 7 + team % 5)[who],
    ]
    logits = 4.2 + 1.2 * random.normal(size=staff)[who]
    logits += sum(0.7 * random.normal(size=c.max() + 1)[c] for c in codes[:3])
    logits += 0.9 * random.normal(size=(400, 300))[codes[2], codes[4]]
    return _labelled({f"f{i}": random.permutation(120_000)[c] for i, c in enumerate(codes)}, logits, random)


def panel(rows, random):
    """Twenty small categories that interact: 14 describe one of 600 people, and six an offer."""
    people = [zipf(random, size, 600) for size in (2, 8, 5, 2, 6, 25, 9, 5, 5, 5, 5, 5, 4, 3)]
    who, offer = random.integers(600, size=rows), [random.integers(n, size=rows) for n in (5, 3, 4, 5, 2, 3)]
    logits = 0.9 * random.normal(size=600)[who] + 0.7 * random.normal(size=(600, 5))[who, offer[0]]
    for column in (*offer[1:], *(trait[who] for trait in people[7:11])):
        logits += 0.4 * random.normal(size=(5, 5))[offer[0], column]
    columns = [trait[who] for trait in people] + offer
    return _labelled(
        {f"q{index}": _words("a", column) for index, column in enumerate(columns)}, logits, random
    )


PLANTED = {("cat0", "cat1"), ("cat2", "num0"), ("num1", "num2")}


def planted(rows, random, crossed=True):
    """Ten categories and ten numbers. Two count strongly alone, and the `PLANTED` pairs only together."""
    cats = [random.integers(size, size=rows) for size in (6, 8, 5, 10, 4, 20, 50, 3, 12, 100)]
    nums = random.normal(size=(10, rows))
    logits = -0.8 + 1.1 * random.permutation(np.linspace(-1.5, 1.5, 10))[cats[3]] + 1.1 * nums[3]
    table, slopes = random.normal(size=(6, 8)), np.linspace(-1, 1, 5)
    if crossed:
        logits += 0.8 * table[cats[0], cats[1]] + slopes[cats[2]] * nums[0] + 0.7 * nums[1] * nums[2]
    else:
        logits += 0.6 * (table[cats[0], 0] + table[0, cats[1]] + slopes[cats[2]] + nums[:3].sum(axis=0))
    columns = {f"cat{index}": _words("v", codes) for index, codes in enumerate(cats)}
    return _labelled(columns | {f"num{index}": x.round(3) for index, x in enumerate(nums)}, logits, random)


def many_ids(rows, fields, random):
    """Categories of four values. A tenth of them count alone, and as many again in pairs."""
    codes, tenth = random.integers(4, size=(fields, rows)), fields // 10
    logits = sum(random.normal(size=4)[column] for column in codes[:tenth])
    logits += sum(
        random.normal(size=(4, 4))[a, b] for a, b in zip(codes[:tenth], codes[tenth:], strict=False)
    )
    columns = {f"f{index}": _words("v", column) for index, column in enumerate(codes)}
    return _labelled(columns, 3 * (logits - logits.mean()) / logits.std(), random)


def rules(rows, random):
    """Thirty checks of two or three values, and a label that three deep trees nearly decide."""
    kinds, fields = rows // 4, 30
    failing, importance = random.beta(0.7, 2.5, fields).clip(0.03, 0.5), random.dirichlet([0.6] * fields)

    def draw(count):
        unsure = (np.arange(fields) % 4 == 0) & (random.random((count, fields)) < 0.3)
        return np.where(random.random((count, fields)) < failing, -1, 1 - unsure)

    checks = draw(300)[(300 * random.random(kinds) ** 2).astype(int)]
    checks, scores = np.where(random.random(checks.shape) < 0.25, draw(kinds), checks), np.zeros(kinds)

    def grow(members, depth):
        if depth < 14 and len(members) >= 12:
            above = checks[members, random.choice(fields, p=importance)] >= random.integers(2)
            for side in (members[above], members[~above]):
                scores[side] += random.normal() * 0.85**depth
                grow(side, depth + 1)

    for _ in range(3):
        grow(np.arange(kinds), 0)
    chosen = random.integers(kinds, size=rows)
    columns = {f"check{index}": column for index, column in enumerate(checks[chosen].T)}
    return _labelled(columns, 25 * (scores - np.median(scores))[chosen] / scores.std(), random)
