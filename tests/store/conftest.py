import pytest

from covey.store.journal import JournalWriter
from covey.store.run_directory import RunConfig, RunDir


@pytest.fixture
def run(tmp_path):
    return RunDir.create(tmp_path / "run", RunConfig())


@pytest.fixture
def journal(run):
    """Write each list of records to the named journal, in one flush."""
    writers = {}

    def write(name, *flushes):
        if name not in writers:
            writers[name] = JournalWriter(run / f"journal/{name}")
        for records in flushes:
            for record in records:
                writers[name].append(record)
            writers[name].flush()
        return writers[name].path

    return write
