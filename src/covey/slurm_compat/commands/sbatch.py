"""Answers sbatch: reads a batch script and its options, and submits it as a job."""

import os
import re

from covey.model.slurm_job import SlurmJob
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.rows import final_state
from covey.slurm_compat.parsing.directives import MAX_SCRIPT_BYTES, check_script, read_directives, read_pbs_directives
from covey.slurm_compat.parsing.export import exported_environment
from covey.slurm_compat.parsing.grammar import Argument, Options, option_variables
from covey.slurm_compat.parsing.hetjobs import propagate_options, read_components
from covey.slurm_compat.parsing.options import SBATCH
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services

_VARIABLES = option_variables(
    "SBATCH_",
    "account partition qos constraint reservation job-name exclusive export gres gpus gpus-per-node gpus-per-task "
    "cpus-per-gpu mem-per-cpu mem-per-gpu distribution open-mode overcommit signal wait ignore-pbs output error input",
    ARRAY_INX="array",
    TIMELIMIT="time",
    MEM_PER_NODE="mem",
)
_WRAPPER = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{}\n"
_LOGIN_SHELL = rb"#!.*bash +(-[a-z]*l|--login)"


async def perform(request: Request, services: Services) -> int:
    command_line, argv = read_components(SBATCH, request.argv, request.env)
    propagate_options(command_line)
    if "wrap" not in command_line[0]:
        script_name, script = await _read_script(request, argv[0] if argv else None)
        components = _merge_options(request, command_line, script_name, os.fsdecode(script))
    elif argv:
        raise SlurmError("Script arguments not permitted with --wrap option")
    else:
        script_name = "wrap"
        script = os.fsencode(_WRAPPER.format(command_line[0]["wrap"]))
        components = _merge_options(request, command_line, script_name, script="")
    services.front_end.note_without_effect(SBATCH.without_effect(*components))

    options = components[0]
    command = " ".join([os.path.join(request.cwd, script_name), *argv[1:]]) if argv else ""
    job = _describe_job(options, script_name, command)
    env = await _job_environment(request, services, options, script)
    job_argv = [services.folder.store_script(script), *argv[1:]]
    job_id = await services.submitter.submit(request, components, job, job_argv, env)

    if "test-only" in options:
        request.report("the job is valid, and was not submitted")
        return 0
    if "parsable" in options:
        request.print(str(job_id))
    elif "quiet" not in options:
        request.print(f"Submitted batch job {job_id}")
    return await _wait_for(services, job_id) if "wait" in options else 0


async def _read_script(request: Request, path: str | None) -> tuple[str, bytes]:
    """Return the script's name and its contents. Without a path, it is the caller's input."""
    limit = MAX_SCRIPT_BYTES + 1  # One more byte shows that a script is too large.
    try:
        script = await request.read_file(path, limit)
    except SlurmError:
        path = _find_on_path(path, request.env.get("PATH", ""))
        if not path:
            raise
        script = await request.read_file(path, limit)
    name = path or "sbatch"
    check_script(name, script)
    return name, script


def _find_on_path(name: str | None, search_path: str) -> str | None:
    if not name or "/" in name:
        return None
    candidates = (f"{folder}/{name}" for folder in search_path.split(":") if folder.startswith("/"))
    return next((path for path in candidates if os.path.isfile(path)), None)


def _merge_options(request: Request, command_line: list[Options], script_name: str, script: str) -> list[Options]:
    """Return the options of each component. The command line overrides the variables, and those the script."""
    variables = SBATCH.read_variables(request.env, _VARIABLES)
    directives = read_directives(script_name, script)
    components = []
    for number in range(max(len(command_line), len(directives))):
        options = _read_directive_options(request, directives[number] if number < len(directives) else [])
        given = command_line[number] if number < len(command_line) else Options()
        if number == 0 and not any("ignore-pbs" in source for source in (options, variables, given)):
            pbs_options, _ = SBATCH.read(read_pbs_directives(script_name, script), request.env)
            options.overlay(pbs_options)
        options.overlay(variables)
        options.overlay(given)
        components.append(options)
    propagate_options(components)
    return components


def _read_directive_options(request: Request, arguments: list[Argument]) -> Options:
    options, stray = SBATCH.read(arguments, request.env)
    if stray:
        raise SlurmError(f"Invalid directive found in batch script: {stray[0].text}", 255, stray[0].origin)
    return options


def _describe_job(options: Options, script_name: str, command: str) -> SlurmJob:
    """Return what only sbatch knows of a job. The submitter fills in the rest."""
    default_output = "slurm-%A_%a.out" if options.get("array") else "slurm-%j.out"
    open_mode = options.get("open-mode", "")[:1].lower()
    variables = {b"SLURM_EXPORT_ENV": options.get("export"), b"SLURM_OPEN_MODE": open_mode}
    return SlurmJob(
        kind="batch",
        name=os.fsencode(options.get("job-name", os.path.basename(script_name))),
        parts=(),
        variables=tuple((name, os.fsencode(value)) for name, value in variables.items() if value),
        streams=(
            _stream_pattern(options.get("input", "none")),
            _stream_pattern(options.get("output") or default_output),
            _stream_pattern(options.get("error", "")),
        ),
        append=open_mode == "a",
        command=os.fsencode(command),
    )


def _stream_pattern(value: str) -> bytes:
    return os.fsencode(os.devnull if value.lower() == "none" else value)


async def _job_environment(request: Request, services: Services, options: Options, script: bytes) -> dict[str, str]:
    export = options.get("export", "NONE" if "export-file" in options else "ALL")
    env = exported_environment(export, request.env, services.front_end.login_env)
    if export_file := options.get("export-file"):
        env |= await _read_export_file(request, export_file)
    # A login shell makes its PATH anew, and would lose the shims. It then reads BASH_ENV, which puts them back.
    login_file = services.folder / "login"
    if re.match(_LOGIN_SHELL, script) and env.get("BASH_ENV") != login_file:
        env["COVEY_BASH_ENV"] = env.get("BASH_ENV", "")
        env["BASH_ENV"] = login_file
    return env


async def _read_export_file(request: Request, path_or_fd: str) -> dict[str, str]:
    """Return the variables in a file of `NAME=VALUE` items that NUL bytes separate."""
    path = f"/dev/fd/{path_or_fd}" if path_or_fd.isdecimal() else path_or_fd
    text = os.fsdecode(await request.read_file(path, MAX_SCRIPT_BYTES))
    items = (item.partition("=") for item in text.split("\0"))
    return {name: value for name, _, value in items if name}


async def _wait_for(services: Services, job_id: int) -> int:
    """Wait for a job or a whole array, and return the highest exit code. A job that a signal has ended counts as 1."""
    services.jobs.refresh()
    [span] = services.jobs.select(str(job_id))
    services.deadlocks.on_awaited(job_id)
    await services.root.wait([span])
    highest = 0
    for failure in services.jobs.failures(span):
        _, status = final_state(failure)
        highest = max(highest, status.code or 1)
    return highest
