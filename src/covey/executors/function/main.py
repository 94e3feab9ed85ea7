"""The entry point of a worker process. Its arguments are its kind, and the files that it shares with its launcher.

A warm parent starts here too. Each worker that is forked from it goes on with arguments of its own.
"""

import sys

import covey.data.definitions.rebuild  # noqa: F401 (Nearly every worker needs it, so its warm parent loads it.)
from covey.executors.function.batch_runner import serve_process
from covey.executors.function.task_state import watch_calls


def main() -> None:
    kind, *arguments = sys.argv[1:]
    del sys.argv[1:]  # A task may parse them.
    watch_calls()
    if kind == "parent":
        from covey.executors.function.warm_parent import serve_forks

        kind, *arguments = serve_forks()
    if kind == "thread":
        from covey.executors.function.thread_worker import serve_threads

        serve_threads(arguments)
    elif kind == "mpi":
        from covey.executors.function.mpi_worker import serve_rank

        serve_rank(arguments)
    else:
        serve_process(arguments)
