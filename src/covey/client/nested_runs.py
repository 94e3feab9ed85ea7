"""Warns of what an `Ensemble` cannot do because of where its program has been started."""

import os
import sys
from collections.abc import Mapping

from covey.store.run_directory import RunDir


def warn_of_unused_nodes() -> None:
    """Say so if this is a task with several nodes, since a run that it starts has only the first of them."""
    hosts = set(os.environ.get("COVEY_HOSTS", "").split(","))
    if len(hosts) > 1:
        print(
            f"covey: this Ensemble is a run of its own on {os.uname().nodename}, and cannot use the other nodes of its "
            "task; start the script with `covey run SCRIPT.py`, or submit to the outer run with covey.connect()",
            file=sys.stderr,
        )


def warn_of_ignored_arguments(run: RunDir, dir: str | os.PathLike[str] | None, others: Mapping[str, object]) -> None:
    """Name the arguments of a script's Ensemble that have no effect, because `covey run` has set the run up."""
    names = [name for name, value in others.items() if value]
    if dir is not None and os.path.realpath(dir) != os.path.realpath(run.path):
        names.insert(0, "dir")
    if names:
        print(
            f"covey: this Ensemble is the run in {run.path}, which the flags of `covey run` have set up, "
            f"so it ignores {', '.join(names)}",
            file=sys.stderr,
        )
