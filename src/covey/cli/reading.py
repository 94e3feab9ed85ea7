"""Opening a run's journals."""

from covey.report.chronicle import allow_many_files
from covey.store.archive import Archive
from covey.store.rundir import RunDir


def open_archive(run: RunDir) -> Archive:
    allow_many_files()
    return Archive(run, proving=False)
