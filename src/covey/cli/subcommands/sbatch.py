"""Run Slurm scripts unchanged, and wait until all their jobs have ended. In them,
sbatch, srun, squeue, scancel, scontrol, salloc and sacct are covey's. Options
that are not listed here are sbatch's, and words after the script are its own.

examples:
  covey sbatch job.sh
  covey sbatch -j 8 --array=1-1000 job.sh input.dat
  covey sbatch --shell './driver.sh'
  covey sbatch --pilot local:nodes=2,cores=4 two-nodes.sh
"""

import os
import subprocess
import threading
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing, suppress
from time import monotonic

from covey.cli.args.run import add_setup_flags, read_setup
from covey.cli.attach import conclude, see_out
from covey.cli.parsing import Parser
from covey.cli.requests import PING, ask
from covey.cli.terminal import say, show_path
from covey.client.connection import Connection
from covey.model.client_messages import Close
from covey.model.errors import InputError
from covey.model.slurm_job import PRESENT
from covey.sites.variables import is_of_job, without_stand_ins
from covey.slurm_compat.install import ShimFolder
from covey.slurm_compat.shim.client import Line, follow
from covey.store.run_directory import RunConfig, RunDir


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] SCRIPT [ARG ...]\n       %(prog)s [OPTION ...] --shell LINE"
    parser.add_argument("--shell", metavar="LINE", help="a line for /bin/sh that submits the jobs")
    add_setup_flags(parser)
    parser.set_defaults(passes=_wants_value)


def _wants_value(word: str) -> bool:
    from covey.slurm_compat.parsing.options import SBATCH

    return SBATCH.wants_value(word)


def perform(args: Namespace) -> int:
    if args.shell is not None and args.passed:
        raise InputError(f'"{args.passed[0]}" stands beside --shell; give it to sbatch within the line')
    if args.shell is None and not args.passed and os.isatty(0):
        raise InputError("nothing to run; name a script, or give a command with --shell")
    if args.batch:
        raise InputError("--batch does not go with sbatch; use --pilot, or call `covey sbatch` in a batch job")
    existed, start = bool(args.dir) and os.path.isdir(args.dir), monotonic()
    run = RunDir.create(args.dir, read_setup(args, RunConfig()))
    (folder := ShimFolder(run)).install()
    words = [f"{folder.bin}/sbatch", *args.passed] if args.shell is None else ["/bin/sh", "-c", args.shell]
    status, ending = 0, None
    with closing(Connection.start(run, attached=not args.detach)) as connection, suppress(KeyboardInterrupt):
        ask(connection, PING)
        say(f"Running in {show_path(run.path)}")
        status, listener = _drive(folder, words)
        connection.send(Close(when_done=True))
        if args.detach:
            return status
        ending = see_out(connection)
        listener.join(5)
    with suppress(FileNotFoundError):
        os.unlink(folder / "open")
    if ending and not ending.reason and _is_empty(run):
        run.remove()
        if existed:
            os.mkdir(run.path)
        return status
    verdict = conclude(run, ending, start)
    return status if status and ending else verdict


def _is_empty(run: RunDir) -> bool:
    tally = run.tally(1)
    return tally is not None and not (tally.waiting or tally.done or tally.failed or tally.cancelled)


def _environment(folder: ShimFolder) -> Mapping[str, str]:
    """The command is outside any job, even if covey is not."""
    own = without_stand_ins(os.environ)
    return folder.on_path({name: value for name, value in own.items() if name != PRESENT and not is_of_job(name)})


def _drive(folder: ShimFolder, words: list[str]) -> tuple[int, threading.Thread]:
    """Run the command. The thread prints the desk's notices, until the desk ends."""
    env, line = _environment(folder), Line(folder.path, folder.door)
    line.call("owner", [], {os.fsencode(name): os.fsencode(value) for name, value in env.items()})
    line.receive()

    def listen() -> None:
        with suppress(OSError):
            follow(line)

    (listener := threading.Thread(target=listen, daemon=True)).start()
    status = subprocess.call(words, env=env, close_fds=False)
    with suppress(OSError):
        line.send("left")
    return status if status >= 0 else 128 - status, listener
