"""The entry point of a worker process. Its arguments are its kind, and the files that it shares with its launcher."""

import sys

from covey.executors.function.batch_runner import serve_process


def main() -> None:
    kind, *arguments = sys.argv[1:]
    del sys.argv[1:]  # A task may parse them.
    if kind == "thread":
        from covey.executors.function.thread_worker import serve_threads

        serve_threads(arguments)
    elif kind == "mpi":
        from covey.executors.function.mpi_worker import serve_rank

        serve_rank(arguments)
    else:
        serve_process(arguments)
