"""Opens a run's journals for the subcommands that read them but need no times."""

from covey.model.task_spec import Span
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader


def open_journals(run: RunDir, only: list[Span] | None = None, *, summarised: bool = False) -> RunReader:
    """Read these tasks, or with none the whole run. `RunReader` says what `summarised` leaves out."""
    return RunReader(run, proving=False, only=only or None, summarised=summarised)
