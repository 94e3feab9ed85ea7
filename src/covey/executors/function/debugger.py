"""The process in which `covey debug` calls a task's function. Its arguments are the run directory and the task's id.

It is set up as a worker is, but has the user's terminal, and no launcher.
"""

import os
import pdb
import reprlib
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from covey.data.value_files import InputLost, ValueLost
from covey.executors.function.protocol import Init
from covey.executors.function.worker import Worker, from_first_user_frame
from covey.executors.task_context import CurrentTask, awaited, set_process_runner
from covey.model.task_spec import Block, Context, Function, FunctionWithFiles, Submission
from covey.model.value_refs import result_of
from covey.store.journal_index import THE_RUN
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader

_LONGEST_RESULT = 2000


class _ForegroundRunner:
    """The `TaskRunner` of the one task that is being debugged."""

    shares_files = True

    def __init__(
        self, run: RunDir, block: Block, submission: Submission, context: Context, has_own_packages: bool
    ) -> None:
        self._run = run
        self._block = block
        self._inputs = [value or result_of(id) for id, value in submission.inputs]
        self._due_at_end = ExitStack()
        self._comm: Any = None
        if block.template.needs.ranks and block.template.mpi != "none":
            from mpi4py import MPI

            self._comm = MPI.COMM_WORLD
        set_process_runner(self)
        cwd = os.getcwdb()
        init = Init(run.path, "", context.cwd, context.path, context.initializer, True, context.program)
        self._worker = Worker(replace(init, has_own_packages=has_own_packages))
        if block.template.cwd:
            os.chdir(cwd)

    def call(self) -> Any:
        block, work = self._block, self._block.template.work
        assert isinstance(work, Function)
        function = self._worker.load_function(work.code, work.path)
        call: Any = self.load(block.args[0]) if block.args else (block.index or (0, 1))[:1]
        args, kwargs = (call, {}) if type(call) is tuple else call
        if isinstance(work, FunctionWithFiles):  # The catalog is neither asked nor told.
            function, args, kwargs, _ = args
            for name in work.file_op.outputs:
                os.makedirs(os.path.dirname(name) or b".", exist_ok=True)
        with self._due_at_end:
            return awaited(function(*args, **kwargs))

    def current(self) -> CurrentTask:
        block = self._block
        host = os.uname().nodename
        node = os.environ.get("COVEY_NODE", "")
        return CurrentTask(block.first, block.attempt, node, self._run.path, self._comm, block.template, int, (host,))

    def input(self, position: int, read_only: bool = False) -> Any:
        return self._worker.load_input(self._inputs[position], read_only)

    def load(self, data: bytes) -> Any:
        return self._worker.load(data)

    def before_end(self, callback: Callable[[], object]) -> None:
        self._due_at_end.callback(callback)


def _printing_logs(context: Context) -> Context:
    """Return a context whose log records are printed here, since the program that had the handlers is not listening."""
    if not context.program:
        return context
    import logging

    settings = context.program.settings
    if any(logger.handlers for logger in settings.loggers if not logger.is_of_library):
        logging.basicConfig()
    loggers = tuple(replace(logger, handlers=()) for logger in settings.loggers)
    return replace(context, program=replace(context.program, settings=replace(settings, loggers=loggers)))


def main() -> None:
    run, id, has_own_packages = RunDir(sys.argv[1]), int(sys.argv[2]), bool(sys.argv[3])
    del sys.argv[1:]
    state = RunReader(run, only=[THE_RUN, (id, id + 1)], proving=False).state
    [(block, submission)] = state.blocks(id, id + 1)
    context = next(context for context in state.contexts if context.key == block.template.context)
    try:
        result = _ForegroundRunner(run, block, submission, _printing_logs(context), has_own_packages).call()
    except (InputLost, ValueLost) as error:
        sys.exit(f"covey: an argument of task {id} cannot be loaded: {error}")
    except BaseException as error:
        frames = from_first_user_frame(error.__traceback__)
        traceback.print_exception(error.with_traceback(frames))
        if block.template.needs.ranks <= 1:  # Several ranks cannot share a terminal.
            pdb.post_mortem(frames)
            sys.exit(1)
        os._exit(1)  # MPI would wait for the other ranks to end too.
    shown = reprlib.Repr()
    shown.maxstring = shown.maxother = shown.maxlong = _LONGEST_RESULT
    shown.maxdict = shown.maxlist = shown.maxtuple = 100
    print(shown.repr(result))
