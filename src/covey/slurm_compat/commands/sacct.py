"""Answers sacct: lists the run's jobs, including those that have ended.

It needs a shim because the real sacct would take covey's job ids for those of other people's jobs.
"""

from typing import NamedTuple

from covey.model.id_ranges import merge_spans
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import JobFields
from covey.slurm_compat.jobs.filters import filter_rows
from covey.slurm_compat.jobs.rows import split_hetjobs
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import Grammar, Options, from_command_line
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services

_GRAMMAR = Grammar(
    honoured="""
        j,jobs= o,fields,format= n,noheader p,parsable P,parsable2 b,brief X,allocations s,state= name= u,user=
        r,partition= A,accounts,account= delimiter= a,allusers h,help
    """,
    noted="S,starttime= E,endtime= M,cluster,clusters= L,allclusters D,duplicates units= noconvert v,verbose",
    refused="l,long json yaml B,batch-script env-vars",
)
_DEFAULT_FORMAT = "jobid,jobname,partition,account,alloccpus,state,exitcode"
_BRIEF_FORMAT = "jobid,state,exitcode"
_MAX_WIDTH_CHARACTERS = 4


class _Column(NamedTuple):
    """One column of the listing."""

    heading: str
    attribute: str  # of JobFields
    width: int  # A negative width aligns to the left.

    def fit(self, text: str) -> str:
        """Pad the text to the column's width, or cut it off with a `+`."""
        size = abs(self.width)
        if 0 < size < len(text):
            text = text[: size - 1] + "+"
        return text.rjust(size) if self.width > 0 else text.ljust(size)


# An abbreviated name stands for the first column that it fits.
_COLUMNS = (
    _Column("JobID", "label", -12),
    _Column("JobIDRaw", "id", -12),
    _Column("JobName", "name", 10),
    _Column("Partition", "partition", 10),
    _Column("Account", "account", 10),
    _Column("User", "user", 9),
    _Column("State", "state", 10),
    _Column("AllocCPUS", "cpus", 10),
    _Column("NCPUS", "cpus", 10),
    _Column("NNodes", "node_count", 8),
    _Column("NTasks", "blank", 8),
    _Column("NodeList", "node_list", 15),
    _Column("ExitCode", "exit_code", 8),
    _Column("Elapsed", "elapsed_padded", 10),
    _Column("ElapsedRaw", "elapsed_seconds", 10),
    _Column("Timelimit", "time_limit_padded", 10),
    _Column("Submit", "submit_time", 19),
    _Column("Start", "start_time_or_unknown", 19),
    _Column("End", "actual_end_time", 19),
    _Column("ReqMem", "memory", 10),
    _Column("WorkDir", "work_dir", 20),
    _Column("Reason", "reason", 22),
    _Column("Comment", "comment", 14),
    _Column("MaxRSS", "blank", 10),
    _Column("QOS", "qos", 10),
)


async def perform(request: Request, services: Services) -> int:
    options, _ = _GRAMMAR.read(from_command_line(request.argv), request.env, intermixed=True)
    format_list = options.get("format", _BRIEF_FORMAT if "brief" in options else _DEFAULT_FORMAT)
    columns = [_read_column(item) for item in values.split_list(format_list)]

    jobs = services.jobs
    jobs.refresh()
    specs = values.split_list(options.get("jobs", ""))
    spans = merge_spans(span for spec in specs for span in jobs.select(spec.partition(".")[0])) if specs else None
    rows = sorted(filter_rows(jobs, jobs.rows(spans, with_ended=True), options), key=lambda row: row.id)
    services.deadlocks.on_polled(request, rows)

    table = _header(columns, options)
    for row in split_hetjobs(rows):
        fields = JobFields(jobs, row)
        table.append([str(getattr(fields, column.attribute)) for column in columns])
    request.print(*(_format_line(cells, columns, options) for cells in table))
    return 0


def _read_column(item: str) -> _Column:
    """Return the column for one item of `--format`, such as `jobname` or `jobname%-30`."""
    name, _, width = item.lower().partition("%")
    column = next((column for column in _COLUMNS if column.heading.lower().startswith(name)), None)
    if not column:
        raise SlurmError(f'Invalid field requested: covey does not support "{name}"')
    if width.lstrip("-").isdecimal() and len(width) <= _MAX_WIDTH_CHARACTERS:
        return column._replace(width=int(width))
    return column


def _is_parsable(options: Options) -> bool:
    return options.has_any("parsable", "parsable2")


def _header(columns: list[_Column], options: Options) -> list[list[str]]:
    if "noheader" in options:
        return []
    headings = [column.heading for column in columns]
    if _is_parsable(options):
        return [headings]
    return [headings, ["-" * abs(column.width) for column in columns]]


def _format_line(cells: list[str], columns: list[_Column], options: Options) -> str:
    """Join the cells of one line. Only `--parsable2` leaves out the separator after the last."""
    if _is_parsable(options):
        separator = options.get("delimiter", "|")
    else:
        separator = " "
        cells = [column.fit(cell) for column, cell in zip(columns, cells, strict=True)]
    return separator.join(cells) + ("" if "parsable2" in options else separator)
