"""Try out a pilot, and say what to change. Without --pilot, try this machine, or
the allocation that this command runs in. It checks addresses, versions, the
shared directory, concurrent steps, MPI, NFS, cores and GPUs. The exit status is
1 if a check fails.

examples:
  covey doctor
  covey doctor --pilot slurm:nodes=2,gpus=1,walltime=10m
  covey doctor --pilot pbs:nodes=2,walltime=10m --program 'lmp -in /dev/null'
"""

import shlex
from argparse import Namespace

from covey.cli.doctor_checks import CheckResult, Doctor
from covey.cli.parsing import Parser
from covey.cli.terminal import EXIT_FAILED, print_message, print_results, show_path
from covey.client.ensemble import Ensemble
from covey.model.display_text import printable
from covey.model.errors import InputError
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    parser.add_argument("--pilot", metavar="SPEC", help="the nodes to try, such as slurm:nodes=2,walltime=10m")
    parser.add_argument("--program", metavar="COMMAND", default="", help="a short MPI program of yours to try as well")


def perform(args: Namespace) -> int:
    try:
        program = shlex.split(args.program)
    except ValueError as error:
        raise InputError(f"--program: {str(error).lower()}") from None
    ensemble = Ensemble(dir=args.dir, pilots=[args.pilot] if args.pilot else [])
    failed = False
    try:
        for result in Doctor(ensemble, print_message, program).run_checks():
            print_results(_show_result(result))
            if result.status == "FAIL":
                failed = True
    finally:
        ensemble._submitter.session.stop()
        ensemble.shutdown()
    if args.dir is None:
        RunDir(ensemble.dir).remove()
    elif failed:
        print_message(f"The logs are in {show_path(ensemble.dir)}")
    return EXIT_FAILED if failed else 0


def _show_result(result: CheckResult) -> list[str]:
    """Return a line with the status, the subject and the text, and the rest of the text and the advice below that."""
    texts = [line.strip() for line in result.text.strip().splitlines()]
    if result.advice:
        texts.append(f"-> {result.advice}")
    first, *rest = texts
    heading = f"{result.status:<6}{result.subject:<11}"
    return [printable(heading + first), *(printable(" " * len(heading) + text) for text in rest)]
