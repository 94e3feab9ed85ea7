"""Opening a run's journals."""

from covey.report.timeline import allow_many_files
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader


def open_archive(run: RunDir) -> RunReader:
    allow_many_files()
    return RunReader(run, proving=False)
