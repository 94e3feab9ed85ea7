import re
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from covey.model.id_ranges import merge_spans
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import STATES, JobFields, chosen, each_element, each_part
from covey.slurm_compat.jobs.table import Row
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import Grammar, Options, typed, variables_for
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_GRAMMAR = Grammar(
    "h,noheader o,format= O,Format= j,job,jobs? n,name= u,users,user= me t,state,states= p,partition= A,account= "
    "q,qos= w,nodelist= r,array l,long S,sort= s,steps? start a,all",
    "v,verbose M,cluster,clusters= local federation hide noconvert array-unique P,priority",
    "i,iterate= json yaml R,reservation= L,licenses= sibling",
)
_VARIABLES = variables_for("SQUEUE_", "format sort states partition account qos array", NAMES="name", FORMAT2="Format")
_FORMATS = {
    "": "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
}
# Each field's letter, its name for --Format, its heading, and the fact that it shows.
_FIELDS = """
    i:JobArrayID:JOBID:label A:JobID:JOBID:id F:ArrayJobID:ARRAY_JOB_ID:array_id K:ArrayTaskID:ARRAY_TASK_ID:index
    j:Name:NAME:name P:Partition:PARTITION:partition u:UserName:USER:user U:UserID:UID:uid a:Account:ACCOUNT:account
    q:QOS:QOS:qos t:StateCompact:ST:code T:State:STATE:state r:Reason:REASON:reason R:ReasonList:NODELIST(REASON):where
    M:TimeUsed:TIME:used l:TimeLimit:TIME_LIMIT:limit L:TimeLeft:TIME_LEFT:left D:NumNodes:NODES:node_count
    C:NumCPUs:CPUS:cpus N:NodeList:NODELIST:nodes B:BatchHost:EXEC_HOST:host E:Dependency:DEPENDENCY:dependency
    S:StartTime:START_TIME:start e:EndTime:END_TIME:end V:SubmitTime:SUBMIT_TIME:submitted Z:WorkDir:WORK_DIR:cwd
    o:Command:COMMAND:command k:Comment:COMMENT:comment m:MinMemory:MIN_MEMORY:memory b:tres-per-node:TRES_PER_NODE:gres
    Q:PriorityLong:PRIORITY:priority y:Nice:NICE:nice Y:SchedNodes:SCHEDNODES:null f:Feature:FEATURES:null
    v:Reservation:RESERVATION:null :NumTasks:TASKS:tasks :exit_code:EXIT_CODE:wait_status :StdOut:STDOUT:output
    :StdErr:STDERR:errors :cpus-per-task:CPUS_PER_TASK:cpus_per_task :RestartCnt:RESTART_COUNT:restarts
"""
_BY_KEY = {
    key: (heading, fact)
    for a, b, heading, fact in (f.split(":") for f in _FIELDS.split())
    for key in (a, b.lower())
    if key
}


class _Column(NamedTuple):
    heading: str
    fact: str
    width: int
    right: bool
    suffix: str

    def show(self, text: str) -> str:
        fitted = text[: self.width or None]
        return (fitted.rjust(self.width) if self.right else fitted.ljust(self.width)) + self.suffix


async def perform(desk: "Server", call: Request) -> int:
    options, ledger = _GRAMMAR.read_variables(call.env, _VARIABLES), desk.ledger
    given, rest = _GRAMMAR.read(typed(call.words), call.env, mixed=True)
    if given.keys() & {"format", "Format", "long"}:
        options.pop("format", None), options.pop("Format", None)
    options.overlay(given)
    if rest and not options.keys() & {"jobs", "steps"}:
        raise SlurmError(f"Unrecognized option: {rest[0][0]}")
    prefix, columns = _columns(options)
    words = values.split_list(
        ",".join([options.get("jobs", ""), options.get("steps", ""), *(word for word, _ in rest)])
    )
    ledger.refresh()
    spans = merge_spans(span for word in words for span in ledger.select(word.partition(".")[0]))
    if len(words) == 1 and not spans:
        call.print("slurm_load_jobs error: Invalid job id specified", fd=2)
        return 1
    if "start" in options:
        options.setdefault("states", "PD")
    ended = bool(set(options.get("states", "R").upper().split(",")) - {"R", "RUNNING", "PD", "PENDING", "CG"})
    rows = list(chosen(ledger, ledger.rows(spans if words else None, ended), options))
    desk.stalls.polled(call, rows)
    listed = [JobFields(ledger, row) for row in each_part(each_element(rows) if "array" in options else rows)]
    listed.sort(key=lambda facts: (facts.partition, list(STATES).index(facts.state), facts.row.when.held, facts.row.id))
    for key in reversed(values.split_list(options.get("sort", ""))):
        listed.sort(key=_sorter(_field(key.lstrip("+-"))[1]), reverse=key.startswith("-"))
    lines = [[column.heading for column in columns]] if "noheader" not in options else []
    if lines and "long" in options:
        call.print(time.ctime())
    if "steps" in options:
        lines = [["STEPID" if text == "JOBID" else text for text in line] for line in lines]
        lines += [[own.get(c.fact) or getattr(facts, c.fact) for c in columns] for facts, own in _steps(desk, rows)]
    else:
        lines += [[getattr(facts, column.fact) for column in columns] for facts in listed]
    call.print(*(prefix + "".join(map(_Column.show, columns, map(str, line))) for line in lines))
    return 0


def _sorter(fact: str) -> Callable[[JobFields], list[tuple[int, str]]]:
    def key(facts: JobFields) -> list[tuple[int, str]]:
        return [
            (int(number or -1), text)
            for number, text in re.findall(r"([0-9]{1,18})|([^0-9]+)", str(getattr(facts, fact)))
        ]

    return key


def _steps(desk: "Server", rows: list[Row]) -> Iterable[tuple[JobFields, dict[str, str]]]:
    for facts in (JobFields(desk.ledger, row) for row in rows if row.state == "RUNNING"):
        for step in desk.halls[facts.id].steps.values() if facts.id in desk.halls else ():
            own = {"name": step.name, "nodes": step.nodes, "used": values.show_clock(time.time() - step.start)}
            yield facts, own | {"label": f"{facts.label}.{step.number}"}
        if facts.row.entry.job.kind == "batch":
            yield facts, {"label": f"{facts.label}.batch", "name": "batch", "nodes": facts.host}


def _field(key: str) -> tuple[str, str]:
    if key not in _BY_KEY:
        raise SlurmError(f"Invalid job format specification: covey does not support the field {key}")
    return _BY_KEY[key]


def _columns(options: Options) -> tuple[str, list[_Column]]:
    """With the text that goes before the first."""
    if "Format" in options and "format" not in options:
        items = (
            re.fullmatch(r"([^:]*)(?:(:)(\.?)(\d{0,4})(.*))?", item, re.DOTALL) for item in options["Format"].split(",")
        )
        found = (match.groups("") for match in items if match)
        return "", [
            _Column(*_field(k.lower()), int(n or 0) if colon else 20, bool(dot), end) for k, colon, dot, n, end in found
        ]
    text = options.get("format") or _FORMATS[next((name for name in _FORMATS if name in options), "")]
    if text == "%all":
        text = "|".join(f"%{key}" for key in _BY_KEY if len(key) == 1)
    fields = re.findall(r"%(\.?)(\d{0,4})([^%])([^%]*)", text)
    return text.partition("%")[0], [_Column(*_field(key), int(n or 0), bool(dot), end) for dot, n, key, end in fields]
