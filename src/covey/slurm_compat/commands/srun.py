import asyncio
import os
import re
import signal
from itertools import groupby
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resources import ResourceRequest
from covey.slurm_compat.jobs.submit import exported
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.hetjobs import join_parts
from covey.slurm_compat.parsing.options import SRUN, Options, typed, variables_for
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.allocations import allocate, hall_of, release
from covey.slurm_compat.steps.state import JobAllocation, Step
from covey.slurm_compat.steps.tasks import direct_streams, make_tasks, read_programs, step_variables
from covey.system.channel import encode

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_Part = tuple[Options, list[str]]
_VARIABLES = variables_for(
    "SLURM_",
    "overlap exact exclusive whole overcommit distribution open-mode",
    EXPORT_ENV="export",
    MPI_TYPE="mpi",
    LABELIO="label",
    UNBUFFEREDIO="unbuffered",
    KILL_BAD_EXIT="kill-on-bad-exit",
) | {"SRUN_CPUS_PER_TASK": "cpus-per-task", "SRUN_EXPORT_ENV": "export"}
_SIZES = variables_for("SLURM_", "ntasks ntasks-per-node gpus-per-task", JOB_NUM_NODES="nodes")


async def perform(desk: "Server", call: Request) -> int:
    parts = _read(call)
    options = parts[0][0]
    if options.get("mpi") == "list":
        call.print("MPI plugin types are...", "\tnone", "\tpmi2", "\tpmix")
        return 0
    desk.note([option for part, _ in parts for option in SRUN.noted(part)])
    own = call.env.get("SLURM_JOB_ID", call.env.get("SLURM_JOBID", ""))
    if word := options.get("jobid", own):
        desk.ledger.refresh()
        spans = desk.ledger.select(word)
        return await _run(
            call, await hall_of(desk, spans[0][0] if spans else int(word.partition("_")[0])), parts, word == own
        )
    join_parts([part for part, _ in parts])
    hall = await allocate(desk, call, [part for part, _ in parts], "allocation", os.path.basename(parts[0][1][0]))
    try:
        for part, _ in parts:  # The step has all of the job.
            part.pop("gpus", None)
        await release(desk, hall, status := await _run(call, hall, parts, False, fresh=True))
        return status
    finally:
        hall.close(1)


def _read(call: Request) -> list[_Part]:
    """A part that names no program runs that of the next."""
    parts: list[_Part] = []
    rest = typed(call.words)
    while not parts or rest:
        options = SRUN.read_variables(call.env, _VARIABLES)
        given, rest = SRUN.read(rest[bool(parts) :], call.env)
        options.overlay(given)
        words = [word for word, _ in rest]
        end = words.index(":") if ":" in words else len(words)
        parts.append((options, words[:end]))
        rest = rest[end:]
    if not parts[-1][1] and options.get("mpi") != "list":
        raise SlurmError("No command given to execute.")
    return [(options, next((words for _, words in parts[at:] if words), [])) for at, (options, _) in enumerate(parts)]


def _groups(hall: JobAllocation, options: Options, default: int) -> list[int]:
    text, groups = options.get("het-group", str(default)), list[int]()
    for item in text.strip("[]").split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < len(hall.seats):
            raise SlurmError(
                f"Attempt to run a job step with het group value of {text}, but the job has {len(hall.seats)}"
            )
        groups += range(int(match[1]), int(match[2] or match[1]) + 1)
    return groups


def _ask(call: Request, hall: JobAllocation, group: int, given: Options, inside: bool, fresh: bool) -> ResourceRequest:
    """What the command line leaves out comes from the job's variables."""
    part, seats = hall.job.parts[group], hall.seats[group]
    if inside and len(hall.seats) == 1:
        options = SRUN.read_variables(call.env, _SIZES)
    else:
        options = Options()
        sizes = {"ntasks": part.tasks, "nodes": len(seats), "ntasks-per-node": part.tasks_per_node}
        for name in sizes if inside or fresh else () if "ntasks" in given else ["nodes"]:
            if sizes[name]:
                options.put(name, str(sizes[name]), "the job")
    if given.keys() & {"nodelist", "exclude", "relative"} and not fresh:
        options.pop("nodes", None)
    if given.keys() & {"gres", "gpus", "gpus-per-node"}:
        options.pop("gpus-per-task", None)
    options.overlay(given)
    ask = ResourceRequest(options)
    warn = (lambda _: None) if "quiet" in options or fresh else call.say
    if 0 < ask.tasks < ask.nodes:
        warn(f"Warning: can't run {ask.tasks} processes on {ask.nodes} nodes, setting nnodes to {ask.tasks}")
        ask.nodes = ask.most_nodes = ask.tasks
    if ask.per_node and ask.tasks and ask.nodes and ask.per_node != ask.tasks // ask.nodes:
        if ask.tasks > ask.per_node:
            warn(
                f"Warning: can't honor --ntasks-per-node set to {ask.per_node} which doesn't match the requested tasks "
                f"{ask.tasks} with the number of requested nodes {ask.nodes}. Ignoring --ntasks-per-node."
            )
        ask.per_node = 0
    return ask


async def _run(call: Request, hall: JobAllocation, parts: list[_Part], inside: bool, fresh: bool = False) -> int:
    options = parts[0][0]
    if apart := len(parts) > len(hall.seats) == 1:  # The parts of a step may divide an ordinary job between them.
        for given, _ in parts:
            given.put("ntasks", given.get("ntasks") or given.get("nodes", "1"), "")
    wishes = [
        (group, _ask(call, hall, group, given, inside and not apart, fresh), words)
        for number, (given, words) in enumerate(parts)
        for group in _groups(hall, given, 0 if apart else number)
    ]
    name = options.get("job-name", os.path.basename(parts[0][1][0]))
    try:
        async with asyncio.timeout(int(options["immediate"] or 1) if "immediate" in options else None):
            step, layouts = await hall.begin(call, name, [(group, ask) for group, ask, _ in wishes])
    except TimeoutError:
        raise SlurmError(f"Unable to create step for job {hall.id}: Requested nodes are busy") from None
    try:
        step.env = exported(options.get("export", "ALL"), call.env, {"PATH": call.env.get("PATH", os.defpath)})
        step.env |= step_variables(hall, step, options, inside)
        step.tasks = make_tasks(
            hall, step, [(ask, words, own) for (_, ask, words), own in zip(wishes, layouts, strict=True)]
        )
        if "multi-prog" in options:
            path, *extra = parts[0][1]
            step.tasks = read_programs(path, os.fsdecode(await call.read(path, 1 << 20)), step.tasks, extra)
        _launch(call, hall, step, options)
        return await _attend(call, step)
    finally:
        step.left = True
        hall.finish(step)


def _launch(call: Request, hall: JobAllocation, step: Step, options: Options) -> None:
    tasks = step.tasks
    cwd = os.fsencode(os.path.join(call.cwd, options.get("chdir", "")))
    common: dict[str, object] = {"append": options.get("open-mode", "t")[0] in "aA", "cwd": cwd}
    common["terminal"] = "pty" in options and len(tasks) == 1 and tasks[0].seat.member.host == call.host
    step.kill_on_failure = options.get("kill-on-bad-exit", "0") != "0"
    step.linger = int(options["wait"]) if options.get("wait", "").isdecimal() else 0
    step.unclaimed = {task.rank: task for task in tasks}
    step.settings = {
        **common,
        "env": {os.fsencode(name): os.fsencode(value) for name, value in step.env.items()},
        "umask": call.umask,
        "label": len(str(len(tasks) - 1)) if "label" in options else 0,
        "buffered": not options.keys() & {"unbuffered", "pty"} and (len(tasks) > 1 or "label" in options),
    }
    if limit := values.parse_limit(options.get("time", "0")):
        asyncio.get_running_loop().call_later(limit, step.end)
    team = [replace(member, ranks=len(list(own))) for member, own in groupby(task.seat.member for task in tasks)]
    plan = {
        **common,
        "step": [str(hall.id), str(step.number)],
        "streams": direct_streams(step, options),
        "places": encode((team, hall.allocation)),
        "mpi": options.get("mpi", ""),
        "programs": list({task.words[0]: list(map(os.fsencode, task.words)) for task in tasks}.values()),
    }
    call.hand_over("srun", "step", plan)


async def _attend(call: Request, step: Step) -> int:
    """The status is the highest of the tasks', or that of a launcher which has failed them."""
    failed = 0
    while True:
        kind, *details = await call.inbox.get()
        if kind == "input":
            for crew in step.crews:
                crew.send("input", details[0])
        elif kind == "signal":
            step.end() if details[0] in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) else step.signal(details[0])
        else:
            if (failed := failed or details[0]) and details[1]:
                step.end()
            if not details[1]:
                return max(step.statuses.values(), default=0) or failed or int(len(step.statuses) < len(step.tasks))
