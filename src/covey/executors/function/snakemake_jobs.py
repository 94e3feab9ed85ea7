"""Runs one of Snakemake's jobs in a copy of a worker that has loaded Snakemake, which takes most of a short job."""

import multiprocessing
import sys
from functools import cache
from typing import Any

from covey.stored import stored_name
from covey.system.processes import describe_exit


@cache
def _loaded_command_line() -> Any:
    from snakemake import cli

    cli.get_argument_parser()  # This loads all plug-ins.
    return cli


def _run(cli: Any, argv: list[str]) -> None:
    if numpy_random := sys.modules.get("numpy.random"):  # Otherwise all jobs of a worker would draw the same numbers.
        numpy_random.seed()
    cli.main(argv)


@stored_name
def run_snakemake_job(argv: list[str]) -> None:
    """Run Snakemake with these arguments. It keeps global state, so each job gets a process of its own."""
    process = multiprocessing.get_context("fork").Process(target=_run, args=(_loaded_command_line(), argv))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"Snakemake {describe_exit(process.exitcode)}")
