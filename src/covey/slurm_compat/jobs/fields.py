"""The fields that squeue, scontrol and sacct can print for a job, each in the form that Slurm gives it."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import starmap

from covey.core.dependency_evaluator import Met
from covey.executors.command.slurm_script import JobNode, file_name, name_fields
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import GPU, Condition
from covey.sites.spec_parsing.host_lists import compress
from covey.slurm_compat.jobs.rows import JobRow
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.jobs.user import user_name
from covey.slurm_compat.parsing.values import show_duration, show_megabytes, show_timestamp

STATE_CODES = {
    "CANCELLED": "CA",
    "COMPLETED": "CD",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "DEADLINE": "DL",
    "FAILED": "F",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "PENDING": "PD",
    "PREEMPTED": "PR",
    "RUNNING": "R",
    "REQUEUED": "RQ",
    "RESIZING": "RS",
    "SUSPENDED": "S",
    "STOPPED": "ST",
    "TIMEOUT": "TO",
    "BOOT_FAIL": "BF",
    "SPECIAL_EXIT": "SE",
}
"""Slurm's job states and their short forms, in the order in which squeue sorts them."""

_NULL = "(null)"
_TOP_PRIORITY = 1 << 31
_MAX_LISTED_INDICES = 32  # More evenly spaced indices than this are written as FIRST-LAST:STEP.


class JobFields:
    """The fields of one row. The commands' tables of columns name these attributes.

    Most are worked out only when they are asked for, since a listing may have very many rows.
    """

    # These two fill the columns for which covey has no value.
    null = _NULL
    blank = ""

    def __init__(self, jobs: JobTable, row: JobRow) -> None:
        self._jobs = jobs
        self._job = row.submission.job
        self._component = self._job.parts[row.component]
        self._variables = dict(self._component.variables)
        self.row = row
        self.id = row.id
        self.array_id = row.submission.first
        self.state = row.state
        self.state_code = STATE_CODES[row.state]
        self.reason = row.reason
        self.restarts = row.attempt - 1
        self.batch_flag = int(row.is_batch)
        self.cpus_per_task = self._component.cpus_per_task
        self.nice = -int(row.template.priority)
        self.user = user_name()
        self.uid = os.getuid()

    # Which job it is.

    @property
    def label(self) -> str:
        """Its id as squeue prints it: `7`, `7+1`, `7_3` or `7_[4-9]`."""
        if self._stands_for_pending_elements:
            return f"{self.array_id}_[{self.array_index}]"
        if self._job.array:
            return f"{self.array_id}_{self.array_index}"
        if len(self._job.parts) > 1:
            return f"{self.id}+{self.row.component}"
        return str(self.id)

    @property
    def _stands_for_pending_elements(self) -> bool:
        return bool(self._job.array) and self.state == "PENDING" and not self.row.is_single_element

    @property
    def array_index(self) -> str:
        """Its index in its array. A row of pending elements has all their indices, and the array's throttle."""
        array = self._job.array
        if not array:
            return "N/A"
        runs = [self.row.submission.indices_in(span) for span in self.row.spans]
        if not self._stands_for_pending_elements:
            return str(runs[0][0])
        only_run = runs[0] if len(runs) == 1 else None
        if isinstance(only_run, range) and only_run.step == 1:
            text = _show_range(only_run[0], only_run[-1])
        elif isinstance(only_run, range) and len(only_run) > _MAX_LISTED_INDICES:
            text = f"{only_run[0]}-{only_run[-1]}:{only_run.step}"
        else:
            text = _show_indices(index for run in runs for index in run)
        return f"{text}%{array.throttle}" if array.throttle else text

    @property
    def array_or_hetjob_ids(self) -> str:
        """What scontrol prints after the JobId of an array's element or a hetjob's component."""
        if self._job.array:
            return f" ArrayJobId={self.array_id} ArrayTaskId={self.array_index}"
        if len(self._job.parts) > 1:
            return f" HetJobId={self.id} HetJobOffset={self.row.component}"
        return ""

    @property
    def name(self) -> str:
        submitted = os.fsdecode(self._variables.get(b"SLURM_JOB_NAME", self._job.name))
        return self._jobs.labels_of(self.id).get("name", submitted)

    @property
    def comment(self) -> str:
        return self._jobs.labels_of(self.id).get("comment", os.fsdecode(self._job.comment)) or _NULL

    @property
    def command(self) -> str:
        return os.fsdecode(self._job.command) or _NULL

    @property
    def partition(self) -> str:
        return self._variable(b"SLURM_JOB_PARTITION")

    @property
    def account(self) -> str:
        return self._variable(b"SLURM_JOB_ACCOUNT")

    @property
    def qos(self) -> str:
        return self._variable(b"SLURM_JOB_QOS")

    def _variable(self, name: bytes) -> str:
        return os.fsdecode(self._variables[name]) if name in self._variables else _NULL

    @property
    def priority(self) -> int:
        """A number that falls with the id, as it does under Slurm's first-in, first-out order. A held job has 0."""
        return 0 if self.row.when.held else max(1, _TOP_PRIORITY - self.id - self.nice)

    # What it has, or has asked for.

    @cached_property
    def nodes(self) -> list[JobNode]:
        """Its nodes, of which a pending job has none."""
        components = self._jobs.nodes_of(self.id) if self.state != "PENDING" else []
        return components[self.row.component] if components else []

    @property
    def node_list(self) -> str:
        return compress(node.name for node in self.nodes)

    @property
    def node_list_or_null(self) -> str:
        return self.node_list or _NULL

    @property
    def node_list_or_reason(self) -> str:
        return f"({self.reason})" if self.state in ("PENDING", "FAILED", "TIMEOUT", "DEADLINE") else self.node_list

    @property
    def batch_host(self) -> str:
        return self.nodes[0].name if self.nodes else "n/a"

    @property
    def node_count(self) -> int:
        return len(self.nodes) or self._component.nodes or 1

    @property
    def tasks(self) -> int:
        return self._component.tasks or self.node_count

    @property
    def cpus(self) -> int:
        return sum(node.member.cores for node in self.nodes) or self.tasks * self.cpus_per_task

    @property
    def memory(self) -> str:
        """Its memory for each CPU, if that is what it has asked for, and otherwise for each node."""
        return show_megabytes(int(self._variables.get(b"SLURM_MEM_PER_CPU", self._component.memory)))

    @property
    def gres(self) -> str:
        """The GPUs that it needs on its first node."""
        needs = self.row.template.needs
        if self._component.shares:
            gpus = self._component.shares[0].gpus
        elif needs.parts:
            gpus = needs.parts[0].gpus // GPU
        else:
            gpus = needs.gpus // GPU
        return f"gres:gpu:{gpus}" if gpus else "N/A"

    # What it waits for, and how it has ended.

    @property
    def dependency(self) -> str:
        """The dependencies of a pending job that are not met yet."""
        if self.state != "PENDING":
            return _NULL
        clauses = self._jobs.unmet_dependencies(self.row)
        return ",".join("?".join(starmap(self._show_condition, clause)) for clause in clauses) or _NULL

    def _show_condition(self, condition: Condition, met: Met) -> str:
        text: str = condition.kind
        awaited = self._jobs.submission_of(condition.first)
        if awaited and awaited.indices and condition.count == len(awaited.indices):
            text += f":{awaited.first}_*"
        elif awaited:
            text += f":{awaited.label(condition.first)}"
        if condition.delay:
            text += f"+{condition.delay / 60:g}"
        return text + ("(failed)" if met is Met.NEVER else "(unfulfilled)")

    @property
    def exit_code(self) -> str:
        return f"{self.row.status.code}:{self.row.status.signal}"

    @property
    def wait_status(self) -> int:
        """Its exit code and signal in one number, as wait(2) gives them."""
        return self.row.status.code << 8 | self.row.status.signal

    # Its times. squeue prints durations short and unknown times as N/A; scontrol and sacct pad them, and say Unknown.

    @property
    def elapsed_seconds(self) -> int:
        if not self.row.start:
            return 0
        return int((self.row.end or self._jobs.now) - self.row.start)

    @property
    def elapsed(self) -> str:
        return show_duration(self.elapsed_seconds)

    @property
    def elapsed_padded(self) -> str:
        return show_duration(self.elapsed_seconds, padded=True)

    @property
    def time_limit(self) -> str:
        limit = self.row.template.timeout
        return show_duration(limit) if limit else "UNLIMITED"

    @property
    def time_limit_padded(self) -> str:
        limit = self.row.template.timeout
        return show_duration(limit, padded=True) if limit else "UNLIMITED"

    @property
    def time_left(self) -> str:
        limit = self.row.template.timeout
        return show_duration(limit - self.elapsed_seconds) if limit else "UNLIMITED"

    @property
    def submit_time(self) -> str:
        return show_timestamp(self._jobs.submit_time(self.id), "N/A")

    @property
    def eligible_time(self) -> str:
        return show_timestamp(self.row.when.begin, self.submit_time)

    @property
    def deadline(self) -> str:
        return show_timestamp(self.row.when.deadline, "N/A")

    @property
    def start_time(self) -> str:
        return show_timestamp(self._expected_start, "N/A")

    @property
    def start_time_or_unknown(self) -> str:
        return show_timestamp(self._expected_start, "Unknown")

    @property
    def end_time(self) -> str:
        return show_timestamp(self._expected_end, "N/A")

    @property
    def end_time_or_unknown(self) -> str:
        return show_timestamp(self._expected_end, "Unknown")

    @property
    def actual_end_time(self) -> str:
        return show_timestamp(self.row.end, "Unknown")

    @property
    def _expected_start(self) -> float:
        return self.row.start or self.row.when.begin

    @property
    def _expected_end(self) -> float | None:
        """When it has ended, or else when it will reach its time limit."""
        row = self.row
        if not row.end and row.start and row.template.timeout:
            return row.start + row.template.timeout
        return row.end

    # Its files.

    @property
    def work_dir(self) -> str:
        return os.fsdecode(self._jobs.work_dir(self.row))

    @property
    def stdin(self) -> str:
        pattern, _, _ = self._job.streams
        return self._path(pattern)

    @property
    def stdout(self) -> str:
        _, pattern, _ = self._job.streams
        return self._path(pattern)

    @property
    def stderr(self) -> str:
        _, _, pattern = self._job.streams
        return self._path(pattern) if pattern else self.stdout

    def _path(self, pattern: bytes) -> str:
        """Fill in a file name's pattern. `%N` stays until the job has a node."""
        env = {
            b"SLURM_JOB_ID": b"%d" % self.id,
            b"SLURM_JOB_NAME": self._job.name,
            b"SLURM_JOB_USER": self.user.encode(),
            b"SLURMD_NODENAME": self.batch_host.encode() if self.nodes else b"%N",
        }
        indices = self.row.submission.indices
        array_id_and_index = (self.array_id, indices[self.id - self.array_id]) if indices else None
        name = file_name(pattern, name_fields(env, array_id_and_index))
        return os.path.join(self.work_dir, os.fsdecode(name))


def _show_range(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)


def _show_indices(indices: Iterable[int]) -> str:
    """Return the indices in order, with consecutive ones joined, as in `1-3,7`."""
    spans = merge_spans((index, index + 1) for index in indices)
    return ",".join(_show_range(first, end - 1) for first, end in spans)
