"""Performs a command's file operations in order: in a staging process, or for a volunteer's task in the root."""

import os
import shutil

from msgspec.structs import replace

from covey.executors.command.with_files import Execute, run_placeholder, run_program
from covey.executors.environment import Env
from covey.files.errors import StagingError, quoted
from covey.files.registration import register
from covey.files.staging import remove, restage_changed, stage_in, stage_out
from covey.files.workdir import WorkDir
from covey.model.file_ops import (
    FetchInput,
    FileContext,
    FileOp,
    Placeholder,
    Register,
    RemoveFile,
    RunProgram,
    StageIn,
    StageOut,
)
from covey.model.task_spec import Failure

_LONGEST_LABEL = 200


def perform(context: FileContext, ops: list[FileOp], argv: list[bytes], env: Env, execute: Execute) -> Failure | None:
    """Perform a task's file operations, and return the first failure. `execute` runs each program.

    After a failure, the programs of a cluster that do not depend on it still run, but no file is removed.
    """
    workdir = WorkDir(context, env)
    needs_catalog = context.plan and not isinstance(ops[0], Placeholder)
    if needs_catalog and not workdir.sees_catalog():
        return Failure("exit", f"cannot see {quoted(context.catalog)}; a workflow's hosts must share that folder", 1)
    if _is_superseded(workdir):
        os.write(2, b"covey: nothing to do, since its sub-workflow has been planned again\n")
        return None
    is_cluster = sum(1 for op in ops if isinstance(op, RunProgram)) > 1
    workdir.cluster = [op for op in ops if isinstance(op, RunProgram) and op.shares_folder]
    first_failure = None
    failed: set[int] = set()  # The positions of the operations that have failed, or that were skipped for that.
    for position, op in enumerate(ops):
        if isinstance(op, RemoveFile) and failed:
            continue
        if isinstance(op, RunProgram) and failed.intersection(op.after):
            failed.add(position)
            continue
        failure = _attempt(op, workdir, argv, env, execute)
        if failure:
            failed.add(position)
            if is_cluster and isinstance(op, RunProgram):
                failure = replace(failure, detail=f"{op.label[:_LONGEST_LABEL]} {failure.detail}")
            first_failure = first_failure or failure
    if workdir.cluster_folder and not failed:
        shutil.rmtree(workdir.cluster_folder, ignore_errors=True)
    return first_failure


def _is_superseded(workdir: WorkDir) -> bool:
    """Tell whether the task belongs to a sub-workflow that has a later plan."""
    context = workdir.context
    latest = workdir.catalog.get(context.latest) if context.latest else None
    return latest is not None and latest.plan > context.plan


def _attempt(op: FileOp, workdir: WorkDir, argv: list[bytes], env: Env, execute: Execute) -> Failure | None:
    try:
        match op:
            case RunProgram():
                restage_changed(op.inputs, workdir)
                run_program(op, workdir, argv, env, execute)
            case Placeholder():
                run_placeholder(op, env)
            case StageIn():
                stage_in(op, workdir)
            case FetchInput():
                workdir.fetch(op.file)
            case StageOut():
                stage_out(op, workdir)
            case RemoveFile():
                remove(op.file, workdir)
            case Register():
                register(op, workdir)
    except StagingError as error:
        return error.failure
    except OSError as error:
        file = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        return StagingError("exit", f"{file}{error.strerror}").failure
    return None
