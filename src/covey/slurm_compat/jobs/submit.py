"""From the options of sbatch, salloc or srun to the tasks that are submitted."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.client.environment import make_context
from covey.model import limits
from covey.model.commands import pack_values
from covey.model.errors import InputError
from covey.model.slurm_job import PRESENT, JobArray, SlurmJob
from covey.model.start_conditions import parse_clauses
from covey.model.task_spec import Clauses, Command, Condition, Submission, Template, When
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resources import shape
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import Options
from covey.slurm_compat.request import Request, user_name
from covey.system.channel import encode

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG")
_SERIES = iter(range(-1, -(1 << 62), -1))


async def submit(
    desk: "Server", call: Request, parts: Sequence[Options], job: SlurmJob, words: Sequence[str], env: Mapping[str, str]
) -> int:
    """`job` has what only the command knows. Gives the id, or 0 for a test."""
    options = parts[0]
    needs, shaped, warnings = shape(parts, cluster := desk.cluster())
    indices, array = _array(options, len(parts))
    resources = _licences(options, desk) + ([(f"%{array.throttle}", 1)] if array and array.throttle else [])
    limit = values.parse_limit(options.get("time", "0")) or None
    # Nobody could mend the dependency of a job whose submitter waits for it.
    patient = job.kind == "batch" and "wait" not in options and options.get("kill-on-invalid-dep", "").lower() != "yes"
    when = When(read_dependency(options, desk.ledger, indices), *_times(options), "hold" in options, patient)
    for_shell, *warning = values.parse_warning(options["signal"]) if "signal" in options else (False,)
    job = replace(
        job,
        parts=shaped,
        variables=job.variables + _variables(call),
        umask=call.umask,
        array=array,
        pretended=cluster.pretended,
        warning=(warning[0], warning[1]) if warning and not for_shell else None,
        comment=os.fsencode(options.get("comment", "")),
    )
    if not call.cwd:
        raise SlurmError("the working directory has been removed; change to one that exists")
    env = {name: value for name, value in desk.folder.on_path(env).items() if name != PRESENT}
    cwd = os.path.join(call.cwd, options["chdir"]) if "chdir" in options else call.cwd
    context = make_context(os.fsencode(os.path.normpath(cwd)), {os.fsencode(k): os.fsencode(v) for k, v in env.items()})
    label = (job.name + b"_", 0) if array else ()
    template = Template(
        Command(tuple((os.fsencode(word),) for word in words), label=label, job=encode(job)),
        context.key,
        replace(needs, resources=tuple(resources)),
        priority=-int(options["nice"] or 100) if "nice" in options else 0,
        timeout=limit,
        # A time limit is mostly far too generous, and as an estimate it would keep the job out of short allocations.
        estimate=(values.parse_limit(options.get("time-min", "0")) or limit) if when.deadline else None,
        name=job.name.decode(errors="replace"),
        signal=(int(warning[0]), warning[1]) if for_shell and job.kind == "batch" else None,
        when=None if when == When(patient=patient) else when,
    )
    for text in warnings:
        call.say(text)
    if "test-only" in options:
        return 0
    if not array or isinstance(indices, range):
        tasks = Submission(template, len(indices) or 1, index=(array.least, array.step) if array else None)
    else:
        tasks = Submission(
            template, array.count, [pack_values([b"%d" % i, b"%d" % at]) for at, i in enumerate(indices)]
        )
    id = await desk.submit(context, tasks)
    if parent := call.presence:
        desk.stalls.parents[id] = parent.id
    return id


def _variables(call: Request) -> tuple[tuple[bytes, bytes], ...]:
    found = {"SUBMIT_DIR": call.cwd, "SUBMIT_HOST": call.host, "CLUSTER_NAME": "covey", "JOB_USER": user_name()}
    found |= {"JOB_UID": str(os.getuid()), "JOB_GID": str(os.getgid()), "NODE_ALIASES": "(null)"}
    return tuple((f"SLURM_{name}".encode(), os.fsencode(value)) for name, value in found.items())


def _array(options: Options, parts: int) -> tuple[Sequence[int], JobArray | None]:
    if not options.get("array"):
        return (), None
    from covey.formats.arrays import parse_array

    try:
        ranges, throttle = parse_array(options["array"].rstrip(",%"))
        if parts > 1:
            raise InputError("a heterogeneous job cannot be an array")
        if len(ranges) > 1 and sum(map(len, ranges)) > limits.LISTED_TASKS:
            raise InputError(f"more than {limits.LISTED_TASKS:,} tasks in several ranges; split the array")
    except InputError as error:
        raise options.error("array", f"Invalid job array specification: {error}") from None
    indices = ranges[0] if len(ranges) == 1 else sorted(index for each in ranges for index in each)
    step = ranges[0].step if len(ranges) == 1 and len(indices) > 1 else 1
    return indices, JobArray(indices[0], indices[-1], step, len(indices), throttle)


def _licences(options: Options, desk: "Server") -> list[tuple[str, int]]:
    """Those that `--total-resources` has named are counted. Others are the site's business."""
    found = []
    for item in filter(None, options.get("licenses", "").split(",")):
        if not (match := re.fullmatch(r"([^:*]+)(?:[:*]([0-9]{1,9}))?", item)):
            raise options.error("licenses", f'Invalid license specification "{item}": expected NAME[:COUNT]')
        if match[1] in desk.setup.total_resources:
            found.append((match[1], int(match[2] or 1)))
        else:
            desk.notify(f"the licence {match[1]} is not counted, since --total-resources does not name it")
    return found


def _times(options: Options) -> tuple[float, float]:
    now = time.time()
    begin, deadline = (values.parse_moment(options[n], now) if n in options else 0 for n in ("begin", "deadline"))
    if deadline and deadline < max(begin, now):
        raise options.error("deadline", "Requested time limit is invalid: the deadline is before the job could begin")
    return begin if begin > now else 0, deadline


def read_dependency(options: Options, ledger: JobTable, indices: Sequence[int]) -> Clauses:
    """`indices` are those of the array that is to wait."""
    text = options.get("dependency", "").lower().replace("afterburstbuffer", "afterany")
    if text in ("", "0"):
        return ()
    ledger.refresh()

    def lookup(word: str) -> tuple[int, int] | None:
        """Slurm takes a job that it does not know for one that has long been over."""
        spans = ledger.select(word)
        if len(spans) > 1 or not int(word.partition("_")[0].partition("+")[0]):
            raise InputError(f'"{word}" is not a job, an array or one of its elements')
        return (spans[0][0], spans[0][1] - spans[0][0]) if spans else None

    def paired(condition: Condition) -> Condition:
        entry = ledger.entry(condition.first) if condition.kind == "aftercorr" else None
        if not entry:
            return condition
        skip = condition.first - entry.first
        pairs = _pairs(indices, entry.indices[skip : skip + condition.count])
        return replace(condition, pairs=pairs, origin=next(_SERIES))

    try:
        # With both separators, Slurm needs any one condition.
        clauses = parse_clauses(text.replace(",", "?") if "?" in text else text, lookup, "afterany")
    except (InputError, SlurmError) as error:
        raise options.error("dependency", f"Job dependency problem: {error}") from None
    return tuple(tuple(map(paired, clause)) for clause in clauses)


def _pairs(own: Sequence[int], other: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """Runs of positions at which two arrays have the same index."""
    if own == other:
        return ((0, 0, len(own)),) if own else ()
    places = {index: at for at, index in enumerate(other)}
    runs: list[tuple[int, int, int]] = []
    for at, index in enumerate(own):
        if (place := places.get(index)) is not None:
            if runs and (at - runs[-1][0], place - runs[-1][1]) == (runs[-1][2],) * 2:
                runs[-1] = (*runs[-1][:2], runs[-1][2] + 1)
            else:
                runs.append((at, place, 1))
    return tuple(runs)


def exported(choice: str, env: Mapping[str, str], login: Mapping[str, str]) -> dict[str, str]:
    """What `--export` lets through. Unless that is all, `login` stands in for a login shell's environment."""
    items = [re.sub(r"""(["'])(.*?)\1""", r"\2", item) for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", choice)]
    if not items or "ALL" in map(str.upper, items):
        found = dict(env)
    else:
        found = {name: login[name] for name in _LOGIN if name in login and choice.upper() != "NIL"}
        found |= {name: value for name, value in env.items() if name.startswith(("SLURM_", "COVEY_")) or name in items}
    return found | {name: value for name, equals, value in (item.partition("=") for item in items) if name and equals}
