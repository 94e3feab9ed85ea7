"""The warning about tasks with outputs that have succeeded although a command in their shell line has failed.

formats/shell_watching.py makes such a task leave a file named after it, with a status and a program on each line.
"""

import os
from collections.abc import Mapping

from covey.model.commands import HIDDEN_FAILURES
from covey.model.display_text import clipped, show_count
from covey.store.nfs import afresh
from covey.store.run_directory import RunDir

_MOST_LISTED = 5


def noted_tasks(run: RunDir) -> list[int]:
    """Return the ids of the tasks in which a command has failed, be they done or not."""
    try:
        return sorted(int(name) for name in afresh(os.listdir, run / HIDDEN_FAILURES, run.path) if name.isdecimal())
    except OSError:
        return []


def warning_about(run: RunDir, names: Mapping[int, str]) -> str:
    """Return the warning about some of the `noted_tasks`, which have succeeded and have these names."""
    lines = [f"covey: warning: {show_count(len(names))} succeeded although a command failed; outputs may be cut short"]
    for id in list(names)[:_MOST_LISTED]:
        with open(run / f"{HIDDEN_FAILURES}/{id}", errors="replace") as file:
            status, _, program = file.readline().strip().partition(" ")
        lines.append(f"  task {id} ({clipped(names[id], 60)}): {program} exited with status {status}")
    lines.append("With `strict`, such a task runs again and fails. To accept the failure, write `|| true` after it.")
    return "\n".join(lines)
