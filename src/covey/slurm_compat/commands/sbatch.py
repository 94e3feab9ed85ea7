import os
import re
from typing import TYPE_CHECKING

from covey.model.slurm_job import SlurmJob
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.submit import exported, submit
from covey.slurm_compat.jobs.table import outcome
from covey.slurm_compat.parsing.directives import SCRIPT_BYTES, check_script, read_directives, read_pbs
from covey.slurm_compat.parsing.hetjobs import join_parts, read_parts
from covey.slurm_compat.parsing.options import SBATCH, Options, variables_for
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_VARIABLES = variables_for(
    "SBATCH_",
    "account partition qos constraint reservation job-name exclusive export gres gpus gpus-per-node gpus-per-task "
    "cpus-per-gpu mem-per-cpu mem-per-gpu distribution open-mode overcommit signal wait ignore-pbs output error input",
    ARRAY_INX="array",
    TIMELIMIT="time",
    MEM_PER_NODE="mem",
)


async def perform(desk: "Server", call: Request) -> int:
    given, words = read_parts(SBATCH, call.words, call.env)
    join_parts(given)
    if "wrap" in given[0]:
        if words:
            raise SlurmError("Script arguments not permitted with --wrap option")
        name, script = (
            "wrap",
            os.fsencode(f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{given[0]['wrap']}\n"),
        )
    else:
        name, script = await _read_script(call, words[0] if words else None)
    parts = _merge(call, given, name, os.fsdecode(script) if "wrap" not in given[0] else "")
    options = parts[0]
    desk.note([option for part in parts for option in SBATCH.noted(part)])
    default = "slurm-%A_%a.out" if options.get("array") else "slurm-%j.out"
    streams = (options.get("input", "none"), options.get("output") or default, options.get("error", ""))
    source, output, errors = (os.fsencode(os.devnull if each.lower() == "none" else each) for each in streams)
    repeated = {"SLURM_EXPORT_ENV": options.get("export"), "SLURM_OPEN_MODE": options.get("open-mode", "")[:1].lower()}
    job = SlurmJob(
        "batch",
        os.fsencode(options.get("job-name", os.path.basename(name))),
        (),
        tuple((variable.encode(), os.fsencode(value)) for variable, value in repeated.items() if value),
        (source, output, errors),
        repeated["SLURM_OPEN_MODE"] == "a",
        command=os.fsencode(" ".join([os.path.join(call.cwd, name), *words[1:]]) if words else ""),
    )
    env = await _environment(desk, call, options, script)
    id = await submit(desk, call, parts, job, [desk.folder.keep(script), *words[1:]], env)
    if not id:
        call.say("the job is valid, and was not submitted")
    elif "quiet" not in options or "parsable" in options:
        call.print(str(id) if "parsable" in options else f"Submitted batch job {id}")
    return await _wait(desk, id) if id and "wait" in options else 0


async def _read_script(call: Request, path: str | None) -> tuple[str, bytes]:
    try:
        script = await call.read(path, SCRIPT_BYTES + 1)
    except SlurmError:
        folders = call.env.get("PATH", "").split(":") if path and "/" not in path else []
        if not (
            found := next(filter(os.path.isfile, (f"{folder}/{path}" for folder in folders if folder[:1] == "/")), None)
        ):
            raise
        script = await call.read(path := found, SCRIPT_BYTES + 1)
    check_script(path or "sbatch", script)
    return path or "sbatch", script


def _merge(call: Request, given: list[Options], name: str, script: str) -> list[Options]:
    """The command line goes over the environment, and that over the script."""
    variables, directives = SBATCH.read_variables(call.env, _VARIABLES), read_directives(name, script)
    parts = []
    for number in range(max(len(given), len(directives))):
        options, stray = SBATCH.read(directives[number] if number < len(directives) else (), call.env)
        if stray:
            raise SlurmError(f"Invalid directive found in batch script: {stray[0][0]}", 255, stray[0][1])
        if not number and not any("ignore-pbs" in each for each in (options, variables, given[0])):
            options.overlay(SBATCH.read(read_pbs(name, script), call.env)[0])
        options.overlay(variables)
        options.overlay(given[number] if number < len(given) else Options())
        parts.append(options)
    join_parts(parts)
    return parts


async def _environment(desk: "Server", call: Request, options: Options, script: bytes) -> dict[str, str]:
    login = desk.owner.env if desk.owner else os.environ
    env = exported(options.get("export", "NONE" if "export-file" in options else "ALL"), call.env, login)
    if path := options.get("export-file"):
        text = os.fsdecode(await call.read(f"/dev/fd/{path}" if path.isdecimal() else path, SCRIPT_BYTES))
        env |= {name: value for name, _, value in (item.partition("=") for item in text.split("\0")) if name}
    if re.match(rb"#!.*bash +(-[a-z]*l|--login)", script) and env.get("BASH_ENV") != desk.folder / "login":
        env |= {"COVEY_BASH_ENV": env.get("BASH_ENV", ""), "BASH_ENV": desk.folder / "login"}
    return env


async def _wait(desk: "Server", id: int) -> int:
    """The highest status of the job's elements. One that a signal has ended has 1."""
    desk.ledger.refresh()
    [span] = desk.ledger.select(str(id))
    desk.stalls.awaited(id)
    await desk.wait([span])
    failures = (record.failure for _, _, record in desk.ledger.history.ended.get(*span) if record.failure)
    return max((outcome(failure)[1][0] or 1 for failure in failures), default=0)
