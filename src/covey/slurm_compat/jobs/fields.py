"""What squeue, scontrol and sacct say of a job, and the filters that they share with scancel."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby

from covey.executors.command.slurm_script import JobNode, file_name, name_fields
from covey.model.task_spec import GPU, Condition, Needs
from covey.sites.hosts import compress, expand
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.table import JobTable, Row
from covey.slurm_compat.parsing.options import Options
from covey.slurm_compat.parsing.values import show_clock, show_memory, show_moment, split_list
from covey.slurm_compat.request import user_name

STATES = {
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
FILTERS = frozenset({"name", "user", "me", "state", "states", "partition", "account", "qos", "nodelist"})
_NULL = "(null)"


def chosen(ledger: JobTable, rows: Iterable[Row], options: Options) -> Iterator[Row]:
    wanted = {
        name: set(split_list(options[name])) for name in ("name", "partition", "account", "qos") if name in options
    }
    states = set(split_list(options.get("states", options.get("state", "all")).upper()))
    if unknown := sorted(states - {"ALL", *STATES, *STATES.values()}):
        raise SlurmError(f"Invalid job state specified: {unknown[0]}")
    if "user" in options and not {user_name(), str(os.getuid())} & set(split_list(options["user"])):
        return
    nodes = set(expand(options.get("nodelist", "")))
    for row in rows:
        facts = JobFields(ledger, row)
        alike = all(getattr(facts, name) in names for name, names in wanted.items())
        if (
            alike
            and states & {"ALL", row.state, facts.code}
            and (not nodes or nodes & {seat.name for seat in facts.seats})
        ):
            yield row


def each_element(rows: Iterable[Row]) -> Iterator[Row]:
    return (row._replace(spans=[(id, id + 1)], alone=True) for row in rows for span in row.spans for id in range(*span))


def each_part(rows: Iterable[Row]) -> Iterator[Row]:
    return (row._replace(part=number) for row in rows for number in range(len(row.entry.job.parts)))


class JobFields:
    """Each is worked out when it is asked for, since a listing may have very many rows."""

    null, blank = _NULL, ""

    def __init__(self, ledger: JobTable, row: Row) -> None:
        self._ledger, self.row, self._job = ledger, row, row.entry.job
        self._part = self._job.parts[row.part]
        self.id, self.array_id, self.state, self.code = row.id, row.entry.first, row.state, STATES[row.state]
        self.reason, self.restarts = row.reason, row.attempt - 1
        labels = ledger.labels.get(row.id, {})
        variables = dict(self._part.variables)
        self.name = labels.get("name", os.fsdecode(variables.get(b"SLURM_JOB_NAME", self._job.name)))
        self.comment = labels.get("comment", os.fsdecode(self._job.comment)) or _NULL
        self.user, self.uid, self.is_batch = user_name(), os.getuid(), int(self._job.kind == "batch")
        self.cpus_per_task, self.nice = self._part.cpus_per_task, -int(row.template.priority)
        self.priority = 0 if row.when.held else max(1, (1 << 31) - row.id - self.nice)
        self.partition, self.account, self.qos = (
            os.fsdecode(variables.get(b"SLURM_JOB_" + name, _NULL.encode()))
            for name in (b"PARTITION", b"ACCOUNT", b"QOS")
        )

    # Who it is.

    @property
    def index(self) -> str:
        row, array = self.row, self._job.array
        if not array:
            return "N/A"
        runs = [row.entry.indices[first - self.array_id : end - self.array_id] for first, end in row.spans]
        if row.state != "PENDING" or row.alone:
            return str(runs[0][0])
        if len(runs) == 1 and isinstance(run := runs[0], range) and (run.step == 1 or len(run) > 32):
            text = _span(run[0], run[-1]) + (f":{run.step}" if run.step > 1 else "")
        else:
            indices = enumerate(sorted(index for run in runs for index in run))
            groups = ([index for _, index in group] for _, group in groupby(indices, lambda pair: pair[1] - pair[0]))
            text = ",".join(_span(group[0], group[-1]) for group in groups)
        return text + (f"%{array.throttle}" if array.throttle else "")

    @property
    def label(self) -> str:
        if not self._job.array:
            return f"{self.id}+{self.row.part}" if len(self._job.parts) > 1 else str(self.id)
        several = self.state == "PENDING" and not self.row.alone
        return f"{self.array_id}_[{self.index}]" if several else f"{self.array_id}_{self.index}"

    @property
    def kinship(self) -> str:
        if self._job.array:
            return f" ArrayJobId={self.array_id} ArrayTaskId={self.index}"
        return f" HetJobId={self.id} HetJobOffset={self.row.part}" if len(self._job.parts) > 1 else ""

    @property
    def command(self) -> str:
        return os.fsdecode(self._job.command) or _NULL

    # What it has.

    @cached_property
    def seats(self) -> list[JobNode]:
        return self._ledger.seats(self.row)

    @property
    def nodes(self) -> str:
        return compress(seat.name for seat in self.seats)

    @property
    def node_list(self) -> str:
        return self.nodes or _NULL

    @property
    def host(self) -> str:
        return self.seats[0].name if self.seats else "n/a"

    @property
    def where(self) -> str:
        return f"({self.reason})" if self.state in ("PENDING", "FAILED", "TIMEOUT", "DEADLINE") else self.nodes

    @property
    def node_count(self) -> int:
        return len(self.seats) or self._part.nodes or 1

    @property
    def tasks(self) -> int:
        return self._part.tasks or self.node_count

    @property
    def cpus(self) -> int:
        return sum(seat.member.cores for seat in self.seats) or self.tasks * self.cpus_per_task

    @property
    def memory(self) -> str:
        return show_memory(int(dict(self._part.variables).get(b"SLURM_MEM_PER_CPU", self._part.memory)))

    @property
    def gres(self) -> str:
        needs: Needs = self.row.template.needs
        gpus = self._part.shares[0].gpus if self._part.shares else (needs.parts or [needs])[0].gpus // GPU
        return f"gres:gpu:{gpus}" if gpus else "N/A"

    # What it waits for, and how it has ended.

    @property
    def dependency(self) -> str:
        clauses = self.row.when.clauses if self.state == "PENDING" else ()
        verdicts = [[(each, self._ledger.is_met(each, self.id)) for each in clause] for clause in clauses]
        unmet = (clause for clause in verdicts if not any(met for _, met in clause))
        return ",".join("?".join(self._condition(*each) for each in clause) for clause in unmet) or _NULL

    def _condition(self, condition: Condition, met: bool | None) -> str:
        text: str = condition.kind
        if entry := self._ledger.entry(condition.first):
            whole = entry.indices and condition.count == len(entry.indices)
            text += f":{entry.first}_*" if whole else f":{entry.label(condition.first)}"
        return (
            text
            + (f"+{condition.delay / 60:g}" if condition.delay else "")
            + ("(unfulfilled)" if met is None else "(failed)")
        )

    @property
    def exit_code(self) -> str:
        return "{}:{}".format(*self.row.status)

    @property
    def wait_status(self) -> int:
        return self.row.status[0] << 8 | self.row.status[1]

    # Times.

    @property
    def seconds(self) -> int:
        return int((self.row.end or self._ledger.chronicle.now) - self.row.start) if self.row.start else 0

    @property
    def used(self) -> str:
        return show_clock(self.seconds)

    @property
    def elapsed(self) -> str:
        return show_clock(self.seconds, padded=True)

    @property
    def limit(self) -> str:
        return show_clock(limit) if (limit := self.row.template.timeout) else "UNLIMITED"

    @property
    def padded_limit(self) -> str:
        return show_clock(limit, padded=True) if (limit := self.row.template.timeout) else "UNLIMITED"

    @property
    def left(self) -> str:
        return show_clock(limit - self.seconds) if (limit := self.row.template.timeout) else "UNLIMITED"

    @property
    def submitted(self) -> str:
        return show_moment(self._ledger.chronicle.submitted_at(self.id), "N/A")

    @property
    def eligible(self) -> str:
        return show_moment(self.row.when.begin, self.submitted)

    @property
    def deadline(self) -> str:
        return show_moment(self.row.when.deadline, "N/A")

    @property
    def start(self) -> str:
        return show_moment(self.row.start or self.row.when.begin, "N/A")

    @property
    def end(self) -> str:
        row = self.row
        return show_moment(row.end or (row.start and row.template.timeout and row.start + row.template.timeout), "N/A")

    @property
    def known_start(self) -> str:
        return self.start.replace("N/A", "Unknown")

    @property
    def known_end(self) -> str:
        return self.end.replace("N/A", "Unknown")

    @property
    def finish(self) -> str:
        return show_moment(self.row.end, "Unknown")

    # Files.

    @property
    def cwd(self) -> str:
        contexts = reversed(self._ledger.history.contexts)
        return next(os.fsdecode(context.cwd) for context in contexts if context.key == self.row.template.context)

    def _file(self, pattern: bytes) -> str:
        env = {
            b"SLURM_JOB_ID": b"%d" % self.id,
            b"SLURM_JOB_NAME": self._job.name,
            b"SLURM_JOB_USER": self.user.encode(),
        }
        env[b"SLURMD_NODENAME"] = self.host.encode() if self.seats else b"%N"
        indices = self.row.entry.indices
        fields = name_fields(env, (self.array_id, indices[self.id - self.array_id]) if indices else None)
        return os.path.join(self.cwd, os.fsdecode(file_name(pattern, fields)))

    @property
    def input(self) -> str:
        return self._file(self._job.streams[0])

    @property
    def output(self) -> str:
        return self._file(self._job.streams[1])

    @property
    def errors(self) -> str:
        return self._file(self._job.streams[2] or self._job.streams[1])


def _span(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)
