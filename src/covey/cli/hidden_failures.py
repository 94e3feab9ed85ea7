"""Warns, at the end of a run or a wait, of tasks that have succeeded although a command in their line has failed."""

from collections.abc import Sequence

from covey.cli.terminal import print_message
from covey.model.task_spec import Span
from covey.store.hidden_failures import noted_tasks, warning_about
from covey.store.run_directory import RunDir


def warn_of_hidden_failures(run: RunDir, spans: Sequence[Span]) -> None:
    """Print the warning about these tasks, or about all if there are no spans, unless none of them needs it."""
    ids = {id for id in noted_tasks(run) if not spans or any(first <= id < end for first, end in spans)}
    if not ids:
        return
    from covey.cli.open_journals import open_journals

    span = min(ids), max(ids) + 1
    rows = open_journals(run, [span]).rows(*span, live=False)
    if names := {row.id: row.name for row in rows if row.id in ids and row.state == "done"}:
        print_message(warning_about(run, names))
