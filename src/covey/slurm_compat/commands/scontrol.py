"""Answers scontrol: shows, updates, holds, releases and requeues jobs, shows nodes, and converts host lists."""

import asyncio
import time

from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Span, WhenUpdate
from covey.model.tree_messages import INTERRUPT
from covey.sites.spec_parsing.host_lists import compress, expand
from covey.slurm_compat.cluster import PARTITION
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.dependencies import read_dependency
from covey.slurm_compat.jobs.fields import JobFields
from covey.slurm_compat.jobs.node_fields import NodeFields, list_nodes
from covey.slurm_compat.jobs.rows import spans_of, split_hetjobs
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import Grammar, Options, from_command_line
from covey.slurm_compat.request import Request
from covey.slurm_compat.server_journal import JobNoted
from covey.slurm_compat.services import Services

_GRAMMAR = Grammar(
    honoured="o,oneliner Q,quiet h,help",
    noted="a,all d,details v,verbose M,cluster,clusters= local hide",
    refused="json yaml",
)

# `job` is a JobFields.
_JOB_RECORD = """\
JobId={job.id}{job.array_or_hetjob_ids} JobName={job.name}
UserId={job.user}({job.uid}) Priority={job.priority} Nice={job.nice} Account={job.account} QOS={job.qos}
JobState={job.state} Reason={job.reason} Dependency={job.dependency}
Requeue=1 Restarts={job.restarts} BatchFlag={job.batch_flag} Reboot=0 ExitCode={job.exit_code}
RunTime={job.elapsed_padded} TimeLimit={job.time_limit_padded} TimeMin=N/A
SubmitTime={job.submit_time} EligibleTime={job.eligible_time}
StartTime={job.start_time_or_unknown} EndTime={job.end_time_or_unknown} Deadline={job.deadline}
Partition={job.partition}
NodeList={job.node_list_or_null}
BatchHost={job.batch_host}
NumNodes={job.node_count} NumCPUs={job.cpus} NumTasks={job.tasks} CPUs/Task={job.cpus_per_task}
MinMemoryNode={job.memory}
Command={job.command}
WorkDir={job.work_dir}
Comment={job.comment}
StdErr={job.stderr}
StdIn={job.stdin}
StdOut={job.stdout}"""

# `nodes` is a NodeFields, here and in the next.
_NODE_RECORD = """\
NodeName={nodes.node_list} CoresPerSocket={nodes.cpus}
CPUAlloc={nodes.used_cpus} CPUEfctv={nodes.cpus} CPUTot={nodes.cpus} CPULoad=N/A
AvailableFeatures=(null)
ActiveFeatures=(null)
Gres={nodes.gres}
NodeAddr={nodes.host} NodeHostName={nodes.host}
RealMemory={nodes.memory} AllocMem={nodes.used_memory} FreeMem={nodes.free_memory} Sockets=1 Boards=1
State={nodes.upper_state} ThreadsPerCore=1 TmpDisk=0 Weight=1
Partitions={nodes.partition}"""

_PARTITION_RECORD = """\
PartitionName={nodes.partition}
AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL
AllocNodes=ALL Default={nodes.is_default} QoS=N/A
DefaultTime=NONE
MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0 MaxCPUsPerNode=UNLIMITED
Nodes={nodes.node_list}
State=UP TotalCPUs={nodes.total_cpus} TotalNodes={nodes.count}
DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED"""

# covey has no limit on arrays, and forgets no job, so those two have the largest values that Slurm takes.
_CONFIG = {
    "ClusterName": "covey",
    "GresTypes": "gpu",
    "KillWait": "8 sec",
    "MaxArraySize": "4000001",
    "MinJobAge": "2147483647 sec",
    "SelectType": "select/cons_tres",
    "SLURM_VERSION": "22.05.8",
}

# These are the keys of `scontrol update`, each with what it changes. A key may be abbreviated.
_UPDATE_KEYS = {
    "dependency": "dependency",
    "starttime": "begin",
    "eligibletime": "begin",
    "deadline": "deadline",
    "jobname": "name",
    "name": "name",
    "comment": "comment",
    "timelimit": "time",
}
_KEYS_WITHOUT_EFFECT = ("partition", "account", "qos", "mailtype", "mailuser", "features", "reservationname", "wckey")
_MIN_KEY_LENGTH = 3


async def perform(request: Request, services: Services) -> int:
    options, others = _GRAMMAR.read(from_command_line(request.argv), request.env, intermixed=True)
    verb = others[0].text if others else ""
    arguments = [argument.text for argument in others[1:]]
    services.jobs.refresh()
    match verb.lower():
        case "show" if arguments:
            _show(request, services, arguments, one_line="oneliner" in options)
        case "update":
            await _update(request, services, arguments)
        case "hold" | "uhold":
            await _set_held(request, services, arguments, held=True)
        case "release":
            await _set_held(request, services, arguments, held=False)
        case "requeue":
            await _requeue(services, arguments)
        case "write" if len(arguments) in (2, 3) and arguments[0] == "batch_script":
            _write_batch_script(request, services.jobs, *arguments[1:])
        case "ping":
            request.print(f"Slurmctld(primary) at {services.jobs.root_host} is UP")
        case _:
            supported = "show, update, write, hold, release and requeue"
            raise SlurmError(f'covey does not support "scontrol {verb}"; it has {supported}')
    return 0


def _select_jobs(jobs: JobTable, arguments: list[str]) -> list[Span]:
    """Return the jobs that arguments such as `7,8` or `jobid=7` name. Each must be known."""
    specs = [spec for argument in arguments for spec in values.split_list(argument.rpartition("=")[2])]
    selections = [jobs.select(spec) for spec in specs]
    if not selections or not all(selections):
        raise SlurmError("Invalid job id specified")
    return merge_spans(span for spans in selections for span in spans)


def _select_jobs_to_change(request: Request, jobs: JobTable, arguments: list[str]) -> list[Span]:
    """Return the jobs that the arguments name, of which at least one must not have ended."""
    spans = _select_jobs(jobs, arguments)
    if not jobs.unended(spans) and not request.is_repeated:  # The first call may have let them run.
        raise SlurmError(f"Job has already finished for job {arguments[0]}")
    return spans


async def _set_held(request: Request, services: Services, arguments: list[str], held: bool) -> None:
    rows = services.jobs.rows(_select_jobs_to_change(request, services.jobs, arguments))
    if pending := [span for row in rows if row.state == "PENDING" for span in row.spans]:
        await services.root.update(pending, WhenUpdate(held=held))


async def _requeue(services: Services, arguments: list[str]) -> None:
    rows = list(services.jobs.rows(_select_jobs(services.jobs, arguments)))
    if not rows or not all(row.is_batch for row in rows):
        raise SlurmError("covey can requeue only a batch job that has not ended")
    await services.root.signal([row.id for row in rows if row.state == "RUNNING"], INTERRUPT)


def _write_batch_script(request: Request, jobs: JobTable, job_spec: str, destination: str = "") -> None:
    job_id, _ = _select_jobs(jobs, [job_spec])[0]
    submission = jobs.submission_of(job_id)
    if not submission or submission.job.kind != "batch" or destination != "-":
        raise SlurmError("covey writes only the script of a batch job, and only to -")
    with open(submission.script_path, "rb") as file:
        request.send("write", 1, file.read())


# scontrol show


def _show(request: Request, services: Services, arguments: list[str], one_line: bool) -> None:
    """Show what `ENTITY [VALUE ...]` or `ENTITY=VALUE` names."""
    entity, _, attached = arguments[0].partition("=")
    operands = [attached] if attached else arguments[1:]
    match entity.lower():
        case "hostname" | "hostnames":
            host_list = operands[0] if operands else request.env.get("SLURM_JOB_NODELIST", "")
            if not host_list:
                raise SlurmError("host list is empty")
            request.print(*expand(host_list))
        case "hostlist" if operands:
            request.print(compress(expand(operands[0])))
        case "hostlistsorted" if operands:
            request.print(compress(sorted(expand(operands[0]), key=lambda name: (len(name), name))))
        case "job" | "jobs" | "jobid":
            _show_jobs(request, services, operands, one_line)
        case "node" | "nodes" | "partition" | "partitions":
            _show_nodes(request, services.jobs, entity.lower().startswith("node"), operands, one_line)
        case "config":
            request.print(*(f"{name:<23} = {value}" for name, value in _CONFIG.items()))
        case other:
            supported = "job, node, partition, config, hostnames and hostlist"
            raise SlurmError(f'covey does not support "scontrol show {other}"; it shows {supported}')


def _lay_out(record: str, one_line: bool) -> str:
    return record.replace("\n", " ") if one_line else record.replace("\n", "\n   ") + "\n"


def _show_nodes(request: Request, jobs: JobTable, singly: bool, operands: list[str], one_line: bool) -> None:
    """Show the nodes that are named, or all of them as the partition that is named."""
    cluster = jobs.cluster()
    nodes = {node.name: node for node in list_nodes(jobs, cluster)}
    if singly:
        names = expand(operands[0]) if operands else list(nodes)
        if unknown := [name for name in names if name not in nodes]:
            raise SlurmError(f"Node {unknown[0]} not found")
        shown = [NodeFields([nodes[name]], PARTITION, cluster) for name in names]
    else:
        shown = [NodeFields(list(nodes.values()), operands[0] if operands else PARTITION, cluster)]
    layout = _lay_out(_NODE_RECORD if singly else _PARTITION_RECORD, one_line)
    request.print(*(layout.format(nodes=fields) for fields in shown))


def _show_jobs(request: Request, services: Services, arguments: list[str], one_line: bool) -> None:
    jobs = services.jobs
    spans = _select_jobs(jobs, arguments) if arguments else None
    rows = sorted(jobs.rows(spans, with_ended=True), key=lambda row: row.id)
    services.deadlocks.on_polled(request, rows)
    if not rows:
        request.print("No jobs in the system")
        return
    layout = _lay_out(_JOB_RECORD, one_line)
    request.print(*(layout.format(job=JobFields(jobs, row, request.time_format)) for row in split_hetjobs(rows)))


# scontrol update


async def _update(request: Request, services: Services, arguments: list[str]) -> None:
    job_specs, changes = _read_update(services, arguments)
    spans = _select_jobs_to_change(request, services.jobs, job_specs)
    now = time.time()
    begin = _read_time(changes, "begin", now)
    deadline = _read_time(changes, "deadline", now)
    if labels := {name: changes[name] for name in ("name", "comment") if name in changes}:
        _relabel(services.jobs, spans, labels)
    if "time" in changes:
        await _set_time_limit(services, spans, changes["time"])
    if not changes.has_any("dependency", "begin", "deadline"):
        return
    for span in spans:
        clauses = None
        if "dependency" in changes:
            submission = services.jobs.submission_of(span[0])
            clauses = read_dependency(changes, services.jobs, submission.indices_in(span) if submission else ())
        await services.root.update([span], WhenUpdate(clauses, begin, deadline))


async def _set_time_limit(services: Services, spans: list[Span], text: str) -> None:
    try:
        seconds = values.parse_time_limit(text) or None
    except ValueError as error:
        raise SlurmError(f'Invalid TimeLimit value "{text}": {error}') from None
    asked = False
    # A job that a node has in its queue must first come back from there, and may start meanwhile.
    while rows := [row for row in services.jobs.rows(spans) if row.template.timeout != seconds]:
        if any(row.state == "RUNNING" for row in rows):
            raise SlurmError("covey does not support updating the TimeLimit of a job that has started")
        if not asked:
            await services.root.set_time_limit(spans_of(rows), seconds)
        await asyncio.sleep(0.01 if asked else 0)
        asked = True
        services.jobs.refresh()


def _read_update(services: Services, arguments: list[str]) -> tuple[list[str], Options]:
    """Return the jobs that `KEY=VALUE` arguments name, and the changes that they ask for."""
    if len(arguments) > 1 and arguments[0].lower() in ("job", "jobid"):
        arguments = [f"job={arguments[1]}", *arguments[2:]]
    job_specs = []
    changes = Options()
    for argument in arguments:
        key, equals, value = argument.partition("=")
        full_key = _complete_key(key.lower())
        if equals and key.lower() in ("job", "jobid"):
            job_specs.append(value)
        elif not equals or not full_key:
            supported = "Dependency, StartTime, Deadline, TimeLimit, Comment and JobName"
            raise SlurmError(f"covey does not support updating {key}; it updates {supported}")
        elif full_key in _UPDATE_KEYS:
            changes.put(_UPDATE_KEYS[full_key], value)
        else:
            services.front_end.note_without_effect([full_key])
    return job_specs, changes


def _complete_key(prefix: str) -> str | None:
    if len(prefix) < _MIN_KEY_LENGTH:
        return None
    return next((key for key in (*_UPDATE_KEYS, *_KEYS_WITHOUT_EFFECT) if key.startswith(prefix)), None)


def _read_time(changes: Options, name: str, now: float) -> float | None:
    if name not in changes:
        return None
    try:
        return values.parse_timestamp(changes[name], now)
    except ValueError as error:
        raise SlurmError(f'Invalid time specification "{changes[name]}": {error}') from None


def _relabel(jobs: JobTable, spans: list[Span], labels: dict[str, str]) -> None:
    rows = list(jobs.rows(spans))
    # Under Slurm, the file names and variables of a pending job would follow its new name. Here they could not.
    if "name" in labels and any(row.state == "PENDING" for row in rows):
        raise SlurmError("covey does not support updating the JobName of a job that has not started")
    for row in rows:
        jobs.note(JobNoted(row.id, labels=labels))
