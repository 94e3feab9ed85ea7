"""What a running job of the Slurm emulation is told about itself, so that its shims can tell the server."""

from covey.model.base_struct import Data
from covey.model.pilots import Allocation
from covey.model.task_spec import GangMember

JOB_VARIABLE = "COVEY_JOB"
"""The environment variable that holds a job's `RunningJob`, as JSON."""


class RunningJob(Data):
    """What a running job knows of itself, and the journals do not."""

    id: int
    attempt: int
    member: GangMember | None  # Its share of its one node. A job that is a gang has None.
    allocation: Allocation | None  # This lists only the job's own hosts.
