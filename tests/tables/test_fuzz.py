"""Damaged text either reads or gives an InputError."""

import gzip
import random

import pytest
from support import cells_of

from lowcross import InputError

SEEDS = [
    'click,title,price\n1,"a, b",0.5\n0,"say ""hi""",7\n1,c,\n',
    "Report\n\nclick;price;tags\r\n1;0,5;a|b\r\n0;7;c\r\n",
    '1\t"5\\""\t\\N\n0\tb\t2\n',
    '{"click": 1, "user": {"age": 3}, "tags": [1]}\n{"click": 0, "user": null, "tags": ["a"]}\n',
    "1 3:1 7:0.5\n0 2:1\n",
]
PIECES = [
    *',;|\t\x01"\\\n\r {}[]:0-.é\0\x1a\ufeff\x85',
    '""',
    '\\"',
    "::",
    "click",
    "null",
    "1e999",
    '"\\ud800"',
]


def damaged(chance):
    text = chance.choice(SEEDS)
    for _ in range(chance.randrange(6)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.choice([0, 0, 1, 3, 20])
        piece = chance.choice([chance.choice(PIECES), text[start:end], ""])
        text = text[:start] + piece * chance.choice([1, 1, 1, 2, 250]) + text[end:]
    content = text.encode(chance.choice(["utf-8"] * 9 + ["utf-16"]))
    content = gzip.compress(content) if chance.random() < 0.1 else content
    return content[: chance.randrange(len(content) + 1)] if chance.random() < 0.1 else content


def outcome(seed, path):
    chance = random.Random(seed)
    path.write_bytes(damaged(chance))
    options = {"expected": [chance.choice(["click", "column0"])], "skip_bad": chance.random() < 0.3}
    try:
        found = cells_of(path, encoding=chance.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), **options)
    except InputError:
        return "refused"
    assert len(set(map(len, found.values()))) == 1
    return "read"


@pytest.mark.filterwarnings("error")
def test_only_an_input_error_comes_of_damaged_text(tmp_path):
    assert {outcome(seed, tmp_path / "log") for seed in range(400)} == {"read", "refused"}
