"""Opening a run's journals."""

import resource

from covey.store.archive import Archive
from covey.store.rundir import RunDir


def open_archive(run: RunDir) -> Archive:
    # Readers keep each node's journal open, and the usual soft limit is 1,024 files.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return Archive(run)
