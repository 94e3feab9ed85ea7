"""The real sacct would take covey's job ids for those of other people's jobs."""

from typing import TYPE_CHECKING

from covey.model.id_ranges import merge_spans
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import JobFields, chosen, each_part
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import Grammar, typed
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_GRAMMAR = Grammar(
    "j,jobs= o,fields,format= n,noheader p,parsable P,parsable2 b,brief X,allocations s,state= name= u,user= "
    "r,partition= A,accounts,account= delimiter= a,allusers h,help",
    "S,starttime= E,endtime= M,cluster,clusters= L,allclusters D,duplicates units= noconvert v,verbose",
    "l,long json yaml B,batch-script env-vars",
)
# Each field's name, its fact and its width. A negative width aligns to the left.
_FIELDS = """
    JobID:label:-12 JobIDRaw:id:-12 JobName:name:10 Partition:partition:10 Account:account:10 User:user:9 State:state:10
    AllocCPUS:cpus:10 NCPUS:cpus:10 NNodes:node_count:8 NTasks:blank:8 NodeList:nodes:15 ExitCode:exit_code:8
    Elapsed:elapsed:10 ElapsedRaw:seconds:10 Timelimit:padded_limit:10 Submit:submitted:19 Start:known_start:19
    End:finish:19 ReqMem:memory:10 WorkDir:cwd:20 Reason:reason:22 Comment:comment:14 MaxRSS:blank:10 QOS:qos:10
"""
_COLUMNS = {name.lower(): (name, fact, int(width)) for name, fact, width in (f.split(":") for f in _FIELDS.split())}


async def perform(desk: "Server", call: Request) -> int:
    (options, _), ledger = _GRAMMAR.read(typed(call.words), call.env, mixed=True), desk.ledger
    usual = "jobid,state,exitcode" if "brief" in options else "jobid,jobname,partition,account,alloccpus,state,exitcode"
    columns = []
    for key, _, size in (item.lower().partition("%") for item in values.split_list(options.get("format", usual))):
        if not (found := _COLUMNS.get(key) or next((c for name, c in _COLUMNS.items() if name.startswith(key)), None)):
            raise SlurmError(f'Invalid field requested: covey does not support "{key}"')
        columns.append((*found[:2], int(size) if size.lstrip("-").isdecimal() and len(size) < 5 else found[2]))
    ledger.refresh()
    words = values.split_list(options.get("jobs", ""))
    spans = merge_spans(span for word in words for span in ledger.select(word.partition(".")[0]))
    rows = sorted(chosen(ledger, ledger.rows(spans if words else None, ended=True), options), key=lambda row: row.id)
    desk.stalls.polled(call, rows)
    plain = bool(options.keys() & {"parsable", "parsable2"})
    lines = [[name for name, _, _ in columns]] + [["-" * abs(width) for _, _, width in columns]] * (not plain)
    lines = [] if "noheader" in options else lines
    lines += [[str(getattr(JobFields(ledger, row), fact)) for _, fact, _ in columns] for row in each_part(rows)]
    bar = options.get("delimiter", "|") if plain else " "
    for line in lines:
        cells = line if plain else [_fit(text, width) for text, (_, _, width) in zip(line, columns, strict=True)]
        call.print(bar.join(cells) + ("" if "parsable2" in options else bar))
    return 0


def _fit(text: str, width: int) -> str:
    text = f"{text[: abs(width) - 1]}+" if len(text) > abs(width) > 0 else text
    return text.rjust(width) if width > 0 else text.ljust(-width)
