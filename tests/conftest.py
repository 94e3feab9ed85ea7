import compileall
import os
import signal
from pathlib import Path

import pytest
from support import signal_all

import covey


def pytest_sessionstart():
    # Every run starts several processes. Under PYTHONDONTWRITEBYTECODE each would compile covey anew.
    compileall.compile_dir(Path(covey.__file__).parent, quiet=2)
    # A background job starts with SIGINT ignored, and would pass that on to the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory. Processes that a failing test leaves behind are killed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_MARK", os.urandom(8).hex())
    yield tmp_path
    signal_all(signal.SIGKILL)


@pytest.fixture
def ens(workdir):
    with covey.Ensemble(2, dir="run") as ensemble:
        yield ensemble
        ensemble._submitter.session.stop()  # A test that has failed may have left tasks waiting.
