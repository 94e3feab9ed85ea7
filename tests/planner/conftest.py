"""The fixtures that the planner's tests share."""

import pytest
from flows import serving


@pytest.fixture(autouse=True)
def _in_workdir(workdir, monkeypatch):
    monkeypatch.setenv("COVEY_FILE_WAIT", "0")
    monkeypatch.delenv("COVEY_DIR", raising=False)


@pytest.fixture
def server():
    with serving() as server:
        yield server
