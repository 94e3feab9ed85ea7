import asyncio
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from covey.model.id_ranges import merge_spans
from covey.model.tree_messages import KILL, Mark
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import FILTERS, chosen
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import Grammar, typed, variables_for
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_GRAMMAR = Grammar(
    "n,jobname,name= u,user= me t,state= p,partition= A,account= q,qos= w,nodelist= s,signal= b,batch f,full Q,quiet",
    "v,verbose M,cluster,clusters= ctld H,hurry",
    "i,interactive R,reservation= wckey= sibling=",
)
_VARIABLES = variables_for("SCANCEL_", "name user state partition account qos batch full")


async def perform(desk: "Server", call: Request) -> int:
    options, ledger = _GRAMMAR.read_variables(call.env, _VARIABLES), desk.ledger
    given, rest = _GRAMMAR.read(typed(call.words), call.env, mixed=True)
    options.overlay(given)
    words = [item for word, _ in rest for item in values.split_list(word)]
    if not words and not options.keys() & FILTERS:
        raise SlurmError("No job identification provided")
    try:
        number = values.parse_signal(options.get("signal", "KILL"))
    except ValueError:
        raise SlurmError(f"Unknown job signal: {options['signal']}") from None
    ledger.refresh()
    jobs = merge_spans(span for word in words if "." not in word for span in ledger.select(word))
    rows = list(chosen(ledger, ledger.rows(jobs if words else None), options))
    for job, _, name in (word.partition(".") for word in words if "." in word):
        for id, _ in ledger.select(job):
            if name == "batch":
                await desk.signal([id], number)
            elif not name.isdecimal():
                raise SlurmError(f"Invalid job id {job}.{name}")
            elif id in desk.halls and (step := desk.halls[id].steps.get(int(name))):
                step.signal(number)
    if number != signal.SIGKILL:
        running = [row for row in rows if row.state == "RUNNING"]
        for row in running if "batch" not in options else ():
            if row.id in desk.halls:
                desk.halls[row.id].signal(number)
        if options.keys() & {"batch", "full"}:
            scripts = [row.id for row in running if row.entry.job.kind == "batch"]
            await desk.signal(scripts, number, "full" in options)
        return 0
    # To cancel a reservation is the way to end it, and no failure.
    kept = {row.id for row in rows if row.entry.job.kind == "reservation" and row.id in desk.halls}
    ledger.released |= kept
    for id in kept:
        desk.halls[id].close()
    desk.send(Mark(merge_spans(span for row in rows if row.id not in kept for span in row.spans), KILL))
    await desk.wait(merge_spans(span for row in rows if row.state == "PENDING" for span in row.spans))
    with suppress(TimeoutError):  # A script that traps the signal may be waiting for the caller.
        await asyncio.wait_for(desk.wait(merge_spans(span for row in rows for span in row.spans)), 2)
    return 0
