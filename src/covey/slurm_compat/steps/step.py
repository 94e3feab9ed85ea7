"""One job step as the server keeps it: its tasks, the stepds that run them, and how they have ended.

A step lasts as long as the connection to its srun. When that goes, or the job does, the step's stepds are told to kill
their tasks. The step's input travels from srun through the server to every stepd; its output does not.
"""

import asyncio
import os
import signal
import time
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode, SlurmScriptStarter
from covey.sites.spec_parsing.host_lists import compress
from covey.slurm_compat.request import Request, encode_env
from covey.slurm_compat.shim.client import shell_status
from covey.slurm_compat.shim.messages import StepdSettings, TaskFile, TaskLaunch
from covey.slurm_compat.steps.placement import StepShare

# The time from SIGTERM to SIGKILL is a little shorter than a job's, so that a step ends before its job is killed.
_KILL_WAIT_SECONDS = SlurmScriptStarter.grace - 0.5


class StepTask(NamedTuple):
    """One process of a step."""

    rank: int
    node: JobNode
    argv: list[str]
    env: dict[str, str]  # laid over the step's
    cpus: tuple[int, ...]
    files: tuple[bytes | None, ...] = ()  # for its input, output and errors; None where it shares srun's stream


class StepPlan(NamedTuple):
    """What a step runs, and when its tasks are ended early."""

    tasks: list[StepTask]
    stepd_settings: StepdSettings
    append: bool  # Output files are not truncated.
    kill_on_bad_exit: bool
    wait_seconds: int  # for which the other tasks may go on once one has ended; 0 is for ever
    time_limit: int  # in seconds; 0 is none


class Step:
    """A step that holds resources. `srun` is the request that has created it."""

    _plan: StepPlan  # set by `start`

    def __init__(self, step_id: int, srun: Request, name: str, shares: list[list[StepShare]]) -> None:
        """`shares` has a list for each of the step's components."""
        self.id = step_id
        self.srun = srun
        self.name = name
        self.shares_by_component = shares
        self.shares = [share for component in shares for share in component]
        self.start_time = time.time()
        self._unclaimed: dict[int, StepTask] = {}  # the tasks that no stepd has taken yet, by rank
        self._opened_files: set[bytes] = set()
        self._stepds: set[Request] = set()
        self._wanting_input: set[Request] = set()
        self._statuses: dict[int, int] = {}  # of the tasks that have ended, by rank
        self._is_ending = False
        self._has_srun = True

    @property
    def node_list(self) -> str:
        return compress(dict.fromkeys(share.node.name for share in self.shares))

    @property
    def is_ending(self) -> bool:
        """Whether its tasks have been sent SIGTERM or SIGKILL. If so, no more may start."""
        return self._is_ending

    @property
    def is_over(self) -> bool:
        """Whether its srun and all its stepds have gone, so that its resources are free."""
        return not self._has_srun and not self._stepds

    # What srun and the job do.

    def start(self, plan: StepPlan) -> None:
        """Offer these tasks to the stepds that srun is about to start."""
        self._plan = plan
        self._unclaimed = {task.rank: task for task in plan.tasks}
        if plan.time_limit:
            asyncio.get_running_loop().call_later(plan.time_limit, self.terminate)

    def send_input(self, data: bytes) -> None:
        for stepd in self._stepds:
            stepd.send("input", data)

    def signal(self, number: int) -> None:
        """Send a signal to all its tasks."""
        if number in (signal.SIGTERM, signal.SIGKILL):
            self._is_ending = True
        for stepd in self._stepds:
            stepd.send("signal", int(number))

    def terminate(self) -> None:
        """Send its tasks SIGTERM, and SIGKILL a few seconds later."""
        self.signal(signal.SIGTERM)
        asyncio.get_running_loop().call_later(_KILL_WAIT_SECONDS, self.signal, signal.SIGKILL)

    def exit_status(self, launcher_status: int) -> int:
        """Return srun's exit status: the highest of the tasks', or else that of a launcher which has failed them."""
        if status := max(self._statuses.values(), default=0) or launcher_status:
            return status
        return 0 if len(self._statuses) >= len(self._plan.tasks) else 1

    def on_srun_gone(self) -> None:
        self._has_srun = False
        self._unclaimed.clear()
        self.signal(signal.SIGKILL)

    # What the stepds do.

    def unclaimed_tasks(self, host: str) -> list[StepTask]:
        """Return the tasks on this host that no stepd has taken yet."""
        return [task for task in self._unclaimed.values() if task.node.member.host == host]

    def claim(self, task: StepTask) -> None:
        del self._unclaimed[task.rank]

    def add_stepd(self, stepd: Request, tasks: list[StepTask], is_mpi_rank: bool) -> None:
        """Tell a stepd to start these tasks, which it has claimed."""
        settings = self._plan.stepd_settings.copy()
        if is_mpi_rank:  # The task stays in the process group to which its MPI launcher sends signals.
            settings["own_process_group"] = False
        stepd.continue_in("stepd", settings, [self._launch_of(task) for task in tasks])
        self._stepds.add(stepd)

    def remove_stepd(self, stepd: Request) -> None:
        self._stepds.remove(stepd)
        self._request_input()

    def on_input_wanted(self, stepd: Request) -> None:
        self._wanting_input.add(stepd)
        self._request_input()

    def on_task_ended(self, task: StepTask, returncode: int) -> None:
        if not self._statuses and self._plan.wait_seconds:
            asyncio.get_running_loop().call_later(self._plan.wait_seconds, self.signal, signal.SIGKILL)
        self._statuses[task.rank] = shell_status(returncode)
        if not returncode:
            return
        how = f"Exited with exit code {returncode}" if returncode > 0 else signal.strsignal(-returncode)
        self.srun.report(f"error: {task.node.name}: task {task.rank}: {how}")
        if self._plan.kill_on_bad_exit and not self._is_ending:
            self.terminate()

    def _request_input(self) -> None:
        """Ask srun for more input, once every task has started and every stepd can take more."""
        if not self._unclaimed and self._stepds and self._stepds <= self._wanting_input:
            self._wanting_input.clear()
            self.srun.send("more")

    def _launch_of(self, task: StepTask) -> TaskLaunch:
        return TaskLaunch(
            rank=task.rank,
            argv=[os.fsencode(argument) for argument in task.argv],
            env=encode_env(task.env),
            cpus=task.cpus,
            files=[self._task_file(path) if path else None for path in task.files],
        )

    def _task_file(self, path: bytes) -> TaskFile:
        """Return how a task is to open a file. Of the tasks that share one, only the first truncates it."""
        truncate = not self._plan.append and path not in self._opened_files
        self._opened_files.add(path)
        return TaskFile(path=path, truncate=truncate)
