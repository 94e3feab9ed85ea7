"""Builds the parts of the server that the commands use, and connects them to each other."""

from typing import NamedTuple

from covey.client.connection import Connection
from covey.report.timeline import Timeline
from covey.slurm_compat.deadlocks import DeadlockBreaker
from covey.slurm_compat.front_end import FrontEnd
from covey.slurm_compat.install import ShimFolder
from covey.slurm_compat.jobs.root_client import RootClient
from covey.slurm_compat.jobs.submit import JobSubmitter
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.server_journal import ServerJournal
from covey.slurm_compat.steps.allocations import Allocations
from covey.store.run_directory import RunDir


class Services(NamedTuple):
    """What a command is given beside its request. Each part uses only parts that are listed before it."""

    folder: ShimFolder
    journal: ServerJournal
    front_end: FrontEnd
    jobs: JobTable
    root: RootClient
    submitter: JobSubmitter
    allocations: Allocations
    deadlocks: DeadlockBreaker


def build_services(run: RunDir, connection: Connection, follows_fault: bool) -> Services:
    folder = ShimFolder(run)
    journal = ServerJournal(folder / "state", follows_fault)
    front_end = FrontEnd(run)
    config = run.config()
    jobs = JobTable(Timeline(run), config.pilots, journal)
    root = RootClient(connection, jobs)
    submitter = JobSubmitter(config, folder, front_end, jobs, root)
    allocations = Allocations(jobs, journal)
    deadlocks = DeadlockBreaker(front_end, jobs, root, allocations)
    return Services(folder, journal, front_end, jobs, root, submitter, allocations, deadlocks)
