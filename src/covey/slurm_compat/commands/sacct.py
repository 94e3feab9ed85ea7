"""Answers sacct: lists the run's jobs, including those that have ended.

It needs a shim because the real sacct would take covey's job ids for those of other people's jobs.
"""

from typing import NamedTuple

from covey.model.id_ranges import merge_spans
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import JobFields
from covey.slurm_compat.jobs.filters import filter_rows
from covey.slurm_compat.jobs.rows import split_hetjobs
from covey.slurm_compat.jobs.step_fields import StepFields
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import Grammar, Options, from_command_line
from covey.slurm_compat.parsing.listing_formats import value_of
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services

_GRAMMAR = Grammar(
    honoured="""
        j,jobs= o,fields,format= n,noheader p,parsable P,parsable2 b,brief l,long e,helpformat
        X,allocations s,state= name= u,user=
        r,partition= A,accounts,account= delimiter= a,allusers h,help
    """,
    noted="S,starttime= E,endtime= M,cluster,clusters= L,allclusters D,duplicates units= noconvert v,verbose",
    refused="json yaml B,batch-script env-vars",
)
_DEFAULT_FORMAT = "jobid,jobname,partition,account,alloccpus,state,exitcode"
_BRIEF_FORMAT = "jobid,state,exitcode"
_LONG_FORMAT = """
    jobid jobidraw jobname partition maxvmsize maxvmsizenode maxvmsizetask avevmsize maxrss maxrssnode maxrsstask averss
    maxpages maxpagesnode maxpagestask avepages mincpu mincpunode mincputask avecpu ntasks alloccpus elapsed state
    exitcode avecpufreq reqcpufreqmin reqcpufreqmax reqcpufreqgov reqmem consumedenergy maxdiskread maxdiskreadnode
    maxdiskreadtask avediskread maxdiskwrite maxdiskwritenode maxdiskwritetask avediskwrite reqtres alloctres
    tresusageinave tresusageinmax tresusageinmaxnode tresusageinmaxtask tresusageinmin tresusageinminnode
    tresusageinmintask tresusageintot tresusageoutmax tresusageoutmaxnode tresusageoutmaxtask tresusageoutave
    tresusageouttot
"""
_MAX_WIDTH_CHARACTERS = 4


class _Column(NamedTuple):
    """One column of the listing."""

    heading: str
    width: int  # A negative width aligns to the left.
    source: str  # for `value_of`

    def fit(self, text: str) -> str:
        """Pad the text to the column's width, or cut it off with a `+`."""
        size = abs(self.width)
        if 0 < size < len(text):
            text = text[: size - 1] + "+"
        return text.rjust(size) if self.width > 0 else text.ljust(size)


# Each item is `HEADING=WIDTH=SOURCE`. An abbreviated name stands for the first column that it fits.
_COLUMN_ITEMS = """
    JobID=-12=.label JobIDRaw=-12=.raw_id JobName=10=.name Partition=10=.partition Account=10=.account User=9=.user
    State=10=.state AllocCPUS=10=.cpus NCPUS=10=.cpus NNodes=8=.node_count NTasks=8=.step_tasks NodeList=15=.node_list
    ExitCode=8=.exit_code Elapsed=10=.elapsed_padded ElapsedRaw=10=.elapsed_seconds Timelimit=10=.time_limit_padded
    Submit=19=.submit_time Start=19=.start_time_or_unknown End=19=.actual_end_time ReqMem=10=.memory
    WorkDir=20=.work_dir Reason=22=.reason Comment=14=.comment MaxRSS=10=.peak_memory QOS=10=.qos

    AllocNodes=10=.node_count AllocTRES=10=.allocated_tres Cluster=10=covey Constraints=19=.given.constraint
    CPUTime=10=.core_time CPUTimeRAW=10=.core_seconds DBIndex=10=.id DerivedExitCode=15=0:0 Eligible=19=.eligible_time
    GID=6=.gid Group=9=.group Licenses=10=.given.licenses Planned=10=.pending_time PlannedCPU=10=.pending_core_time
    PlannedCPURAW=13=.pending_core_seconds Priority=10=.priority QOSRAW=6=1 QOSREQ=10=.qos ReqCPUS=8=.cpus
    ReqNodes=8=.node_count ReqTRES=10=.requested_tres Reservation=20=.given.reservation
    ReqReservation=20=.given.reservation Reserved=10=.pending_time Restarts=8=.restarts ResvCPU=10=.pending_core_time
    ResvCPURAW=10=.pending_core_seconds StdErr=20=.stderr StdIn=20=.stdin StdOut=20=.stdout SubmitLine=20=.submit_line
    TimelimitRaw=10=.time_limit_minutes TotalCPU=10=.cpu_time UID=6=.uid WCKey=10=.given.wckey

    ReqCPUFreq=10=Unknown ReqCPUFreqGov=13=Unknown ReqCPUFreqMax=13=Unknown ReqCPUFreqMin=13=Unknown AssocID=7=0
    Suspended=10=00:00:00 WCKeyID=10=0 AdminComment=15= AveCPU=10= AveCPUFreq=10= AveDiskRead=14= AveDiskWrite=14=
    AvePages=10= AveRSS=10= AveVMSize=10= BlockID=16= ConsumedEnergy=14= ConsumedEnergyRaw=17= Container=19=
    Exclusive=9= Extra=14= FailedNode=8= Flags=19= Layout=9= MaxDiskRead=12= MaxDiskReadNode=15= MaxDiskReadTask=15=
    MaxDiskWrite=12= MaxDiskWriteNode=16= MaxDiskWriteTask=16= MaxPages=8= MaxPagesNode=12= MaxPagesTask=14=
    MaxRSSNode=10= MaxRSSTask=10= MaxVMSize=10= MaxVMSizeNode=14= MaxVMSizeTask=14= McsLabel=12= MinCPU=10=
    MinCPUNode=10= MinCPUTask=10= OriginalSLUID=14= OverSubscribe=13= ReservationId=8= SegmentSize=11= SLUID=14=
    SystemComment=15= SystemCPU=10= TRESUsageInAve=14= TRESUsageInMax=14= TRESUsageInMaxNode=18= TRESUsageInMaxTask=18=
    TRESUsageInMin=14= TRESUsageInMinNode=18= TRESUsageInMinTask=18= TRESUsageInTot=14= TRESUsageOutAve=15=
    TRESUsageOutMax=15= TRESUsageOutMaxNode=19= TRESUsageOutMaxTask=19= TRESUsageOutMin=15= TRESUsageOutMinNode=19=
    TRESUsageOutMinTask=19= TRESUsageOutTot=15= UserCPU=10=
"""
_COLUMNS = {
    heading.lower(): _Column(heading, int(width), source)
    for heading, width, source in (item.split("=") for item in _COLUMN_ITEMS.split())
}
_HEADINGS = sorted((column.heading for column in _COLUMNS.values()), key=str.lower)
_USAGE = {".cpu_time", ".peak_memory"}


async def perform(request: Request, services: Services) -> int:
    options, _ = _GRAMMAR.read(from_command_line(request.argv), request.env, intermixed=True)
    if "helpformat" in options:
        request.print(
            *("".join(f"{name:<20}" for name in _HEADINGS[at : at + 4]) for at in range(0, len(_HEADINGS), 4))
        )
        return 0
    default = _LONG_FORMAT if "long" in options else request.env.get("SACCT_FORMAT", _DEFAULT_FORMAT)
    items = values.split_list(options.get("format", _BRIEF_FORMAT if "brief" in options else default))
    columns = [_read_column(each) for item in items for each in (_HEADINGS if item.lower() == "all" else [item])]
    lists_steps = "allocations" not in options and any(column.source in _USAGE for column in columns)

    jobs = services.jobs
    jobs.refresh()
    specs = values.split_list(options.get("jobs", ""))
    spans = merge_spans(span for spec in specs for span in jobs.select(spec.partition(".")[0])) if specs else None
    rows = sorted(filter_rows(jobs, jobs.rows(spans, with_ended=True), options), key=lambda row: row.id)
    services.deadlocks.on_polled(request, rows)

    table = _header(columns, options)
    for row in split_hetjobs(rows):
        lines = [JobFields(jobs, row, request.time_format)]
        if lists_steps and not row.component:
            lines += [StepFields(jobs, row, request.time_format, step) for step in services.journal.steps_of(row.id)]
        for fields in lines:
            cells = (value_of(column.source, fields) for column in columns)
            table.append(["" if cell == "(null)" else cell for cell in cells])
    request.print(*(_format_line(cells, columns, options) for cells in table))
    return 0


def _read_column(item: str) -> _Column:
    """Return the column for one item of `--format`, such as `jobname` or `jobname%-30`."""
    name, _, width = item.lower().partition("%")
    column = _COLUMNS.get(name) or next((column for key, column in _COLUMNS.items() if key.startswith(name)), None)
    if not column:
        raise SlurmError(f'Invalid field requested: "{name}"')
    if width.lstrip("-").isdecimal() and len(width) <= _MAX_WIDTH_CHARACTERS:
        return column._replace(width=int(width))
    return column


def _is_parsable(options: Options) -> bool:
    return options.has_any("parsable", "parsable2")


def _header(columns: list[_Column], options: Options) -> list[list[str]]:
    if "noheader" in options:
        return []
    if _is_parsable(options):
        return [[column.heading for column in columns]]
    headings = [column.heading[: abs(column.width) or None] for column in columns]
    return [headings, ["-" * abs(column.width) for column in columns]]


def _format_line(cells: list[str], columns: list[_Column], options: Options) -> str:
    """Join the cells of one line. Only `--parsable2` leaves out the separator after the last."""
    if _is_parsable(options):
        separator = options.get("delimiter", "|")
    else:
        separator = " "
        cells = [column.fit(cell) for column, cell in zip(columns, cells, strict=True)]
    return separator.join(cells) + ("" if "parsable2" in options else separator)
