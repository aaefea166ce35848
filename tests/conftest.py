import json
from typing import NamedTuple

import pytest
from hypothesis import settings
from support import LIVE, news, quick, rich_clicks

from lowcross import errors
from lowcross.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def flags(request, monkeypatch):
    """Tests match messages as they are written. Those of notebooks see them as Python's callers do."""
    if not request.module.__name__.endswith("notebook"):
        monkeypatch.setattr(errors, "in_keywords", str)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model():
    return quick(rich_clicks(1500), share="history=item", epochs=4)


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="session")
def live_folder(tmp_path_factory):
    """A model of the first 5,000 rows of `news()`, with every kind of added column. Copy it to change it."""
    events, tables = news()
    place = tmp_path_factory.mktemp("live") / "model"
    quick(events[:5000], join=tables, history=3, attend="recent_items=item_id", epochs=6, **LIVE).save(place)
    return place
