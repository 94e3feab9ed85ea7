"""Try out a pilot, or else this machine or the allocation that this is in, and say
what to change: addresses, versions, the shared directory, concurrent steps, MPI
and GPU masks. The exit status is 1 if a check fails.

examples:
  covey doctor
  covey doctor --pilot slurm:nodes=2,gpus=1,walltime=10m
"""

from argparse import Namespace

from covey.cli.doctor_checks import Checkup, Finding
from covey.cli.parsing import Parser
from covey.cli.terminal import emit, printable, say, show_path
from covey.client.ensemble import Ensemble
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    parser.add_argument("--pilot", metavar="SPEC", help="the nodes to try, such as slurm:nodes=2,walltime=10m")


def perform(args: Namespace) -> int:
    ensemble, failed = Ensemble(dir=args.dir, pilots=[args.pilot] if args.pilot else []), False
    try:
        for finding in Checkup(ensemble, say).findings():
            failed |= finding.verdict == "FAIL"
            emit(_lines(finding))
    finally:
        ensemble._submitter.session.stop()
        ensemble.shutdown()
    if args.dir is None:
        RunDir(ensemble.dir).remove()
    elif failed:
        say(f"The logs are in {show_path(ensemble.dir)}")
    return int(failed)


def _lines(finding: Finding) -> list[str]:
    first, *rest = [
        *map(str.strip, finding.text.strip().splitlines()),
        *[f"-> {finding.advice}"] * bool(finding.advice),
    ]
    return [
        printable(line)
        for line in (f"{finding.verdict:<6}{finding.subject:<11}{first}", *(" " * 17 + each for each in rest))
    ]
