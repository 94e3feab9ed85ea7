"""Run Slurm scripts unchanged, and wait until all their jobs have ended. In them,
sbatch, srun, squeue, sacct and their kin are covey's. Options that are not
listed here go to sbatch. What follows the script is passed to it.

examples:
  covey sbatch job.sh
  covey sbatch -j 8 --array=1-1000 job.sh input.dat
  covey sbatch --shell './driver.sh'
  covey sbatch --driver-status --shell 'snakemake --executor slurm --jobs 100'
  covey sbatch --pilot local:nodes=2,cores=4 two-nodes.sh
"""

import os
from argparse import Namespace
from contextlib import closing, suppress
from time import monotonic

from covey.cli.args.run_config import add_run_flags, read_run_config
from covey.cli.parsing import Parser
from covey.cli.root_requests import PING, ask
from covey.cli.start_run import report_end, wait_for_end
from covey.cli.terminal import STDIN, print_message, show_path
from covey.client.connection import Connection
from covey.model.client_messages import Close
from covey.model.errors import InputError
from covey.slurm_compat.driver import run_driver
from covey.slurm_compat.install import ShimFolder
from covey.store.run_directory import RunConfig, RunDir

_LAST_NOTICES_TIMEOUT = 5.0


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] SCRIPT [ARG ...]\n       %(prog)s [OPTION ...] --shell LINE"
    parser.add_argument("--shell", metavar="LINE", help="a line for /bin/sh that submits the jobs")
    parser.add_argument(
        "--driver-status", action="store_true", help="exit with that line's status, even if jobs have failed"
    )
    add_run_flags(parser)
    parser.accept_foreign_arguments(_takes_value)


def _takes_value(option: str) -> bool:
    """Return whether sbatch takes the argument after this option as its value."""
    from covey.slurm_compat.parsing.options import SBATCH

    return SBATCH.wants_value(option)


def perform(args: Namespace) -> int:
    _check_arguments(args)
    directory_existed = bool(args.dir) and os.path.isdir(args.dir)
    start = monotonic()
    run = RunDir.create(args.dir, read_run_config(args, RunConfig()))
    folder = ShimFolder(run)
    folder.install()
    argv = [f"{folder.bin}/sbatch", *args.foreign] if args.shell is None else ["/bin/sh", "-c", args.shell]
    driver_status = 0
    closed = None  # It stays None if the user interrupts.
    with closing(Connection.start(run, attached=not args.detach)) as connection, suppress(KeyboardInterrupt):
        ask(connection, PING)
        print_message(f"Running in {show_path(run.path)}")
        driver_status, notice_printer = run_driver(folder, argv)
        connection.send(Close(when_done=True))
        if args.detach:
            return driver_status
        closed = wait_for_end(connection)
        notice_printer.join(_LAST_NOTICES_TIMEOUT)
    with suppress(FileNotFoundError):
        os.unlink(folder / "open")
    if closed and not closed.reason and _has_no_tasks(run):
        run.remove()
        if directory_existed:
            os.mkdir(run.path)
        return driver_status
    run_status = report_end(run, closed, start)
    if closed and (driver_status or (args.driver_status and not closed.reason)):
        return driver_status
    return run_status


def _check_arguments(args: Namespace) -> None:
    if args.shell is not None and args.foreign:
        raise InputError(f'"{args.foreign[0]}" stands beside --shell; give it to sbatch within the line')
    if args.shell is None and not args.foreign and os.isatty(STDIN):
        raise InputError("nothing to run; name a script, or give a command with --shell")
    if args.batch:
        raise InputError("--batch does not go with sbatch; use --pilot, or call `covey sbatch` in a batch job")


def _has_no_tasks(run: RunDir) -> bool:
    counts = run.counts(incarnation=1)
    return counts is not None and not (counts.waiting or counts.done or counts.failed or counts.cancelled)
