"""The program behind every stand-in. Its arguments are the run directory, the script's start, a name, and their own."""

import os
import shutil
import sys

from covey.cli.terminal import EXIT_FAILED, print_message
from covey.model.errors import InputError, RunError
from covey.store.generated_plans import generated_plans
from covey.store.run_directory import RunDir

_VERSION = "5.1.0"


def main() -> None:
    path, start, name, *argv = sys.argv[1:]
    try:
        sys.exit(_perform(RunDir(path), start, name, argv))
    except (InputError, RunError, OSError) as error:
        print_message(f"covey: {error}")
        sys.exit(EXIT_FAILED)


def _perform(run: RunDir, start: str, name: str, argv: list[str]) -> int:
    if name == "pegasus-version":
        print(_VERSION)
        return 0
    from covey.cli.pegasus import progress

    submit_dir = next((word for word in reversed(argv) if not word.startswith("-")), ".")
    match name:
        case "condor_q":
            return _answer_queue_query(run, argv)
        case "pegasus-status":
            return progress.print_status(run, submit_dir)
        case "pegasus-analyzer":
            return progress.analyze(run, submit_dir)
        case "pegasus-statistics":
            return progress.print_statistics(run, submit_dir)
        case "pegasus-remove":
            return progress.remove(run, submit_dir)
    from covey.cli.pegasus import planning

    if name == "pegasus-plan":
        return planning.plan(run, start, argv)
    return planning.submit(run, submit_dir) if name == "pegasus-run" else planning.draw(argv)


def _answer_queue_query(run: RunDir, argv: list[str]) -> int:
    """Renew a workflow's log, since the API asks HTCondor about it just before it reads that. Pass other queries on."""
    from covey.cli.pegasus.progress import count_tasks, write_dagman_log

    for id, plan in generated_plans(run).items():
        if id in " ".join(argv):
            if plan.spans:
                write_dagman_log(plan, count_tasks(run, plan))
            return 0
    others = [folder for folder in os.get_exec_path() if not folder.endswith("/driver/pegasus/bin")]
    real = shutil.which("condor_q", path=":".join(others))
    if not real:
        raise InputError("condor_q is not installed")
    os.execv(real, [real, *argv])
