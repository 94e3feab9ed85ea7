"""The `local` kind of pilot, whose nodes are launchers on this machine.

Those that a run starts with need no job. One that is added to a live run is a detached job.
"""

import os
from collections.abc import Mapping

from covey.model import limits
from covey.model.pilots import Options
from covey.sites.batch_support.detached_jobs import DetachedJobs, start_detached
from covey.sites.batch_support.protocol import JobRequest
from covey.sites.spec_parsing.keys import SIZE_KEYS, count_between


class Local(DetachedJobs):
    """This machine, which may pretend to have more than it does."""

    keys = SIZE_KEYS | {"nodes": count_between(1, limits.LOCAL_NODES)}

    def submit(self, job: JobRequest) -> str:
        return start_detached(job, job.argv, os.environ)

    def read_allocation(self, env: Mapping[str, str], options: Options) -> None:
        """Return no allocation: the pilot divides this machine between its launchers, as a run does."""


SYSTEM = Local
