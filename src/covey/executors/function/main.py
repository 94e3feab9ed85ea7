"""Where a worker's process begins. Its arguments are its kind, and the files that it shares with its launcher."""

import sys

from covey.executors.function.worker import serve_process


def main() -> None:
    kind, *files = sys.argv[1:]
    del sys.argv[1:]
    if kind == "thread":
        from covey.executors.function.thread_worker import serve_threads

        serve_threads(files)
    elif kind == "mpi":
        from covey.executors.function.mpi_worker import serve_rank

        serve_rank(files)
    else:
        serve_process(files)
