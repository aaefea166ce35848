import shutil

import pytest
from serving.clients import Redis, needs_redis


@pytest.fixture
def place(live_folder, tmp_path):
    """A copy of the live model, for a server to run on."""
    return shutil.copytree(live_folder, tmp_path / "model")


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=needs_redis)])
def events(request, tmp_path):
    """The place of each kind of event log."""
    if request.param == "sqlite":
        yield str(tmp_path / "model.events.sqlite")
    else:
        with Redis(tmp_path / "redis") as server:
            yield server.url
