import time
from typing import TYPE_CHECKING

from covey.model.client_messages import Update
from covey.model.commands import words_of
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Span, WhenUpdate
from covey.model.tree_messages import INTERRUPT
from covey.sites.hosts import compress, expand
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import JobFields, each_part
from covey.slurm_compat.jobs.submit import read_dependency
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import Grammar, Options, typed
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_GRAMMAR = Grammar("o,oneliner Q,quiet h,help", "a,all d,details v,verbose M,cluster,clusters= local hide", "json yaml")
_JOB = """\
JobId={f.id}{f.kinship} JobName={f.name}
UserId={f.user}({f.uid}) Priority={f.priority} Nice={f.nice} Account={f.account} QOS={f.qos}
JobState={f.state} Reason={f.reason} Dependency={f.dependency}
Requeue=1 Restarts={f.restarts} BatchFlag={f.is_batch} Reboot=0 ExitCode={f.exit_code}
RunTime={f.elapsed} TimeLimit={f.padded_limit} TimeMin=N/A
SubmitTime={f.submitted} EligibleTime={f.eligible}
StartTime={f.known_start} EndTime={f.known_end} Deadline={f.deadline}
Partition={f.partition}
NodeList={f.node_list}
BatchHost={f.host}
NumNodes={f.node_count} NumCPUs={f.cpus} NumTasks={f.tasks} CPUs/Task={f.cpus_per_task}
MinMemoryNode={f.memory}
Command={f.command}
WorkDir={f.cwd}
Comment={f.comment}
StdErr={f.errors}
StdIn={f.input}
StdOut={f.output}"""
_KEYS = {"dependency": "dependency", "starttime": "begin", "eligibletime": "begin", "deadline": "deadline"}
_KEYS |= {"jobname": "name", "name": "name", "comment": "comment"}
_NOTED = ("partition", "account", "qos", "mailtype", "mailuser", "features", "reservationname", "wckey")


async def perform(desk: "Server", call: Request) -> int:
    options, rest = _GRAMMAR.read(typed(call.words), call.env, mixed=True)
    verb, *words = [word for word, _ in rest] or [""]
    desk.ledger.refresh()
    match verb.lower():
        case "show" if words:
            what, _, value = words[0].partition("=")
            _show(desk, call, what.lower(), [value] if value else words[1:], "oneliner" in options)
        case "update":
            await _update(desk, words)
        case "hold" | "uhold" | "release":
            spans = _live_jobs(desk, words)
            if waiting := [span for row in desk.ledger.rows(spans) if row.state == "PENDING" for span in row.spans]:
                await desk.ask(lambda serial: Update(serial, waiting, WhenUpdate(held=verb.lower() != "release")))
        case "requeue":
            rows = list(desk.ledger.rows(_jobs(desk, words)))
            if not rows or any(row.entry.job.kind != "batch" for row in rows):
                raise SlurmError("covey can requeue only a batch job that has not ended")
            await desk.signal([row.id for row in rows if row.state == "RUNNING"], INTERRUPT)
        case "write" if len(words) in (2, 3) and words[0] == "batch_script":
            entry = desk.ledger.entry(_jobs(desk, words[1:2])[0][0])
            if not entry or entry.job.kind != "batch" or words[2:] != ["-"]:
                raise SlurmError("covey writes only the script of a batch job, and only to -")
            with open(words_of(entry.block.template.work, [])[0], "rb") as file:  # type: ignore[arg-type]
                call.send("write", 1, file.read())
        case "ping":
            call.print(f"Slurmctld(primary) at {desk.ledger.chronicle.nodes['root'].host} is UP")
        case _:
            raise SlurmError(
                f'covey does not support "scontrol {verb}"; it has show, update, write, hold, release and requeue'
            )
    return 0


def _jobs(desk: "Server", words: list[str]) -> list[Span]:
    found = [desk.ledger.select(item) for word in words for item in values.split_list(word.rpartition("=")[2])]
    if not found or not all(found):
        raise SlurmError("Invalid job id specified")
    return merge_spans(span for spans in found for span in spans)


def _live_jobs(desk: "Server", words: list[str]) -> list[Span]:
    if not desk.ledger.unended(spans := _jobs(desk, words)):
        raise SlurmError(f"Job has already finished for job {words[0]}")
    return spans


def _show(desk: "Server", call: Request, what: str, words: list[str], one_line: bool) -> None:
    if what in ("hostname", "hostnames"):
        if not (text := words[0] if words else call.env.get("SLURM_JOB_NODELIST", "")):
            raise SlurmError("host list is empty")
        call.print(*expand(text))
    elif what in ("hostlist", "hostlistsorted") and words:
        names = expand(words[0])
        call.print(compress(sorted(names, key=lambda name: (len(name), name)) if what != "hostlist" else names))
    elif what in ("job", "jobs", "jobid"):
        rows = sorted(desk.ledger.rows(_jobs(desk, words) if words else None, ended=True), key=lambda row: row.id)
        desk.stalls.polled(call, rows)
        gap, end = (" ", "") if one_line else ("\n   ", "\n")
        records = [_JOB.replace("\n", gap).format(f=JobFields(desk.ledger, row)) + end for row in each_part(rows)]
        call.print(*records or ["No jobs in the system"])
    else:
        raise SlurmError(f'covey does not support "scontrol show {what}"; it shows job, hostnames and hostlist')


async def _update(desk: "Server", words: list[str]) -> None:
    if len(words) > 1 and words[0].lower() in ("job", "jobid"):
        words = [f"job={words[1]}", *words[2:]]
    options, ids = Options(), []
    for key, equals, value in (word.partition("=") for word in words):
        names = [name for name in (*_KEYS, *_NOTED) if len(key) > 2 and name.startswith(key.lower())]
        if equals and key.lower() in ("job", "jobid"):
            ids.append(value)
        elif not equals or not names:
            others = "Dependency, StartTime, Deadline, Comment and JobName"
            raise SlurmError(f"covey does not support updating {key}; it updates {others}")
        elif names[0] in _KEYS:
            options.put(_KEYS[names[0]], value, "")
        else:
            desk.note(names[:1])
    spans, now, times = _live_jobs(desk, ids), time.time(), {}
    for name in options.keys() & {"begin", "deadline"}:
        try:
            times[name] = values.parse_moment(options[name], now)
        except ValueError as error:
            raise SlurmError(f'Invalid time specification "{options[name]}": {error}') from None
    if labels := {name: options.pop(name) for name in options.keys() & {"name", "comment"}}:
        rows = list(desk.ledger.rows(spans))
        if "name" in labels and any(row.state == "PENDING" for row in rows):  # Its files and variables would follow.
            raise SlurmError("covey does not support updating the JobName of a job that has not started")
        for row in rows:
            desk.ledger.labels.setdefault(row.id, {}).update(labels)
    for span in spans if options else ():
        entry = desk.ledger.entry(span[0])
        indices = entry.indices[span[0] - entry.first : span[1] - entry.first] if entry else ()
        clauses = read_dependency(options, desk.ledger, indices) if "dependency" in options else None
        change = WhenUpdate(clauses, times.get("begin"), times.get("deadline"))
        await desk.ask(lambda serial: Update(serial, [span], change))  # noqa: B023
