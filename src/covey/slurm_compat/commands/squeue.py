"""Answers squeue: lists the jobs that are pending or running, or their steps."""

import re
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from covey.model.id_ranges import merge_spans
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import STATE_CODES, JobFields
from covey.slurm_compat.jobs.filters import filter_rows
from covey.slurm_compat.jobs.rows import JobRow, split_arrays, split_hetjobs
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import Grammar, Options, from_command_line, option_variables
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services

_GRAMMAR = Grammar(
    honoured="""
        h,noheader o,format= O,Format= j,job,jobs? n,name= u,users,user= me t,state,states= p,partition= A,account=
        q,qos= w,nodelist= r,array l,long S,sort= s,steps? start a,all
    """,
    noted="v,verbose M,cluster,clusters= local federation hide noconvert array-unique P,priority",
    refused="i,iterate= json yaml R,reservation= L,licenses= sibling",
)
_VARIABLES = option_variables(
    "SQUEUE_", "format sort states partition account qos array", NAMES="name", FORMAT2="Format"
)
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_FORMAT_BY_OPTION = {
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
}
_DEFAULT_WIDTH = 20  # of a column of --Format
_UNENDED_STATES = {"R", "RUNNING", "PD", "PENDING", "CG"}
_STATE_ORDER = {state: position for position, state in enumerate(STATE_CODES)}


class _Field(NamedTuple):
    """Something that squeue can print."""

    letter: str  # in --format, if it has one
    name: str  # in --Format
    heading: str
    attribute: str  # of JobFields


_FIELDS = (
    _Field("i", "JobArrayID", "JOBID", "label"),
    _Field("A", "JobID", "JOBID", "id"),
    _Field("F", "ArrayJobID", "ARRAY_JOB_ID", "array_id"),
    _Field("K", "ArrayTaskID", "ARRAY_TASK_ID", "array_index"),
    _Field("j", "Name", "NAME", "name"),
    _Field("P", "Partition", "PARTITION", "partition"),
    _Field("u", "UserName", "USER", "user"),
    _Field("U", "UserID", "UID", "uid"),
    _Field("a", "Account", "ACCOUNT", "account"),
    _Field("q", "QOS", "QOS", "qos"),
    _Field("t", "StateCompact", "ST", "state_code"),
    _Field("T", "State", "STATE", "state"),
    _Field("r", "Reason", "REASON", "reason"),
    _Field("R", "ReasonList", "NODELIST(REASON)", "node_list_or_reason"),
    _Field("M", "TimeUsed", "TIME", "elapsed"),
    _Field("l", "TimeLimit", "TIME_LIMIT", "time_limit"),
    _Field("L", "TimeLeft", "TIME_LEFT", "time_left"),
    _Field("D", "NumNodes", "NODES", "node_count"),
    _Field("C", "NumCPUs", "CPUS", "cpus"),
    _Field("N", "NodeList", "NODELIST", "node_list"),
    _Field("B", "BatchHost", "EXEC_HOST", "batch_host"),
    _Field("E", "Dependency", "DEPENDENCY", "dependency"),
    _Field("S", "StartTime", "START_TIME", "start_time"),
    _Field("e", "EndTime", "END_TIME", "end_time"),
    _Field("V", "SubmitTime", "SUBMIT_TIME", "submit_time"),
    _Field("Z", "WorkDir", "WORK_DIR", "work_dir"),
    _Field("o", "Command", "COMMAND", "command"),
    _Field("k", "Comment", "COMMENT", "comment"),
    _Field("m", "MinMemory", "MIN_MEMORY", "memory"),
    _Field("b", "tres-per-node", "TRES_PER_NODE", "gres"),
    _Field("Q", "PriorityLong", "PRIORITY", "priority"),
    _Field("y", "Nice", "NICE", "nice"),
    _Field("Y", "SchedNodes", "SCHEDNODES", "null"),
    _Field("f", "Feature", "FEATURES", "null"),
    _Field("v", "Reservation", "RESERVATION", "null"),
    _Field("", "NumTasks", "TASKS", "tasks"),
    _Field("", "exit_code", "EXIT_CODE", "wait_status"),
    _Field("", "StdOut", "STDOUT", "stdout"),
    _Field("", "StdErr", "STDERR", "stderr"),
    _Field("", "cpus-per-task", "CPUS_PER_TASK", "cpus_per_task"),
    _Field("", "RestartCnt", "RESTART_COUNT", "restarts"),
)
_FIELD_BY_KEY = {key: field for field in _FIELDS for key in (field.letter, field.name.lower()) if key}


class _Column(NamedTuple):
    """A field as one format prints it."""

    field: _Field
    width: int  # 0 for as wide as its text
    is_right_aligned: bool
    suffix: str

    def show(self, text: str) -> str:
        cut = text[: self.width or None]
        padded = cut.rjust(self.width) if self.is_right_aligned else cut.ljust(self.width)
        return padded + self.suffix


class _Layout(NamedTuple):
    """How each line of the listing is printed."""

    prefix: str
    columns: list[_Column]

    def header(self, of_steps: bool) -> str:
        headings = [column.field.heading for column in self.columns]
        if of_steps:
            headings = ["STEPID" if heading == "JOBID" else heading for heading in headings]
        return self._join(headings)

    def line(self, job: JobFields, **overrides: str) -> str:
        """Return the line of a job. That of a step has `overrides` for some of its job's attributes."""
        attributes = [column.field.attribute for column in self.columns]
        return self._join([overrides.get(name) or str(getattr(job, name)) for name in attributes])

    def _join(self, cells: list[str]) -> str:
        return self.prefix + "".join(column.show(cell) for column, cell in zip(self.columns, cells, strict=True))


async def perform(request: Request, services: Services) -> int:
    options, specs = _read_arguments(request)
    layout = _read_layout(options)

    jobs = services.jobs
    jobs.refresh()
    spans = merge_spans(span for spec in specs for span in jobs.select(spec.partition(".")[0]))
    if len(specs) == 1 and not spans:  # Slurm passes over unknown jobs in a list, but not one that is named alone.
        request.print("slurm_load_jobs error: Invalid job id specified", fd=2)
        return 1
    with_ended = not set(options.get("states", "R").upper().split(",")) <= _UNENDED_STATES
    rows = list(filter_rows(jobs, jobs.rows(spans if specs else None, with_ended), options))
    services.deadlocks.on_polled(request, rows)
    listed = _sorted_jobs(jobs, rows, options)

    lines = []
    if "noheader" not in options:
        if "long" in options:
            lines.append(time.ctime())
        lines.append(layout.header(of_steps="steps" in options))
    if "steps" in options:
        lines += _step_lines(services, rows, layout)
    else:
        lines += [layout.line(job) for job in listed]
    request.print(*lines)
    return 0


def _read_arguments(request: Request) -> tuple[Options, list[str]]:
    """Return the options, and the jobs or steps that are named."""
    options = _GRAMMAR.read_variables(request.env, _VARIABLES)
    given, others = _GRAMMAR.read(from_command_line(request.argv), request.env, intermixed=True)
    if given.has_any("format", "Format", "long"):  # Any of these overrides a format in either variable.
        options.pop("format", None)
        options.pop("Format", None)
    options.overlay(given)
    if "start" in options:
        options.setdefault("states", "PD")
    # The value of --jobs or --steps is optional, so in `-j 7` the job is an argument of its own.
    if others and not options.has_any("jobs", "steps"):
        raise SlurmError(f"Unrecognized option: {others[0].text}")
    lists = [options.get("jobs", ""), options.get("steps", ""), *(argument.text for argument in others)]
    return options, values.split_list(",".join(lists))


def _sorted_jobs(jobs: JobTable, rows: list[JobRow], options: Options) -> list[JobFields]:
    """Return the fields of each line that a listing of jobs has, in the order of `--sort` and then of Slurm's."""
    line_rows = split_hetjobs(split_arrays(rows) if "array" in options else rows)
    listed = [JobFields(jobs, row) for row in line_rows]
    listed.sort(key=lambda job: (job.partition, _STATE_ORDER[job.state], job.row.when.held, job.id))
    for key in reversed(values.split_list(options.get("sort", ""))):
        field = _find_field(key.lstrip("+-"))
        listed.sort(key=partial(_natural_order, field.attribute), reverse=key.startswith("-"))
    return listed


def _natural_order(attribute: str, job: JobFields) -> list[tuple[int, str]]:
    """Return a sort key in which each run of digits counts as a number, so that 9 comes before 10."""
    pieces = re.findall(r"([0-9]{1,18})|([^0-9]+)", str(getattr(job, attribute)))
    return [(int(number or -1), text) for number, text in pieces]


def _step_lines(services: Services, rows: list[JobRow], layout: _Layout) -> Iterator[str]:
    """Yield a line for each step of each running job, and one for each batch script."""
    for row in rows:
        if row.state != "RUNNING":
            continue
        job = JobFields(services.jobs, row)
        if allocation := services.allocations.get(row.id):
            for step in allocation.steps:
                elapsed = values.show_duration(time.time() - step.start_time)
                label = f"{job.label}.{step.id}"
                yield layout.line(job, label=label, name=step.name, node_list=step.node_list, elapsed=elapsed)
        if row.is_batch:
            yield layout.line(job, label=f"{job.label}.batch", name="batch", node_list=job.batch_host)


# Formats.


def _read_layout(options: Options) -> _Layout:
    if "Format" in options and "format" not in options:
        return _Layout("", [_read_named_column(item) for item in options["Format"].split(",")])
    default = next((text for name, text in _FORMAT_BY_OPTION.items() if name in options), _DEFAULT_FORMAT)
    return _read_percent_format(options.get("format") or default)


def _read_named_column(item: str) -> _Column:
    """Return the column for one item of `--Format`, which is `NAME[:[.][WIDTH][SUFFIX]]`."""
    name, colon, details = item.partition(":")
    field = _find_field(name.lower())
    if not colon:
        return _Column(field, _DEFAULT_WIDTH, is_right_aligned=False, suffix="")
    match = re.fullmatch(r"(\.?)(\d{0,4})(.*)", details, re.DOTALL)
    assert match
    dot, width, suffix = match.groups()
    return _Column(field, int(width or 0), bool(dot), suffix)


def _read_percent_format(text: str) -> _Layout:
    """Return the layout for a value of `--format`, in which each field is `%[.][WIDTH]LETTER`."""
    if text == "%all":
        text = "|".join(f"%{field.letter}" for field in _FIELDS if field.letter)
    columns = [
        _Column(_find_field(letter), int(width or 0), bool(dot), suffix)
        for dot, width, letter, suffix in re.findall(r"%(\.?)(\d{0,4})([^%])([^%]*)", text)
    ]
    return _Layout(text.partition("%")[0], columns)


def _find_field(key: str) -> _Field:
    if key not in _FIELD_BY_KEY:
        raise SlurmError(f"Invalid job format specification: covey does not support the field {key}")
    return _FIELD_BY_KEY[key]
