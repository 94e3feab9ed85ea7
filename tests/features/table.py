"""The table of every check in every way of executing, and what is expected of each cell.

The rule is that an option has its effect, or is refused at once with an `InputError` that names it. It is never
silently ignored, and no task waits for ever because of it. Every cell that is not listed here must simply work.

A key is `(way, check)`, or `(way, check, kind)` for only functions or only commands. The way `*` is every way. In place
of a check, an option's name stands for all its checks.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import pytest

import covey
from features.checks import CHECKS
from features.trial import Trial
from features.ways import Way, start_run

_COPY_OPTIONS = ("replicas", "quorum", "size", "spares", "threshold")

REFUSED = {
    ("thread", "ranks"): "thread",
    ("thread", "mpi"): "thread",
    ("thread", "signal"): "thread",
    **{("thread", option): "thread" for option in _COPY_OPTIONS},
    ("mpi", "executor", "function"): "thread",
    ("mpi", "keep"): "keep",
    ("mpi", "size"): "ranks",
    ("mpi", "spares"): "ranks",
    ("volunteer", "ranks"): "ranks",
    ("volunteer", "mpi"): "ranks",
    ("volunteer", "nodes"): "nodes",
    ("volunteer", "keep"): "keep",
    **{("volunteer", option): option for option in ("python", "conda", "container")},
    ("replicated", "executor", "function"): "thread",
    ("replicated", "nodes"): "nodes",
    ("replicated", "keep"): "keep",
    ("replicated", "outputs"): "outputs",
    ("replicated", "cache"): "cache",
    **{("files", option): "outputs" for option in _COPY_OPTIONS},
}
"""These are refused at submission. The value is a pattern that the error's message must match."""

LIMITS = {
    ("*", "executor", "command"): {"executor": "thread"},  # Every command is a process.
    **{(way, "keep", "command"): {"keep": False} for way in ("process", "files", "ssh")},  # Its output is journalled.
    ("*", "shell", "function"): {"shell": "bash"},
    ("*", "strict", "function"): {"strict": True},
    ("thread", "memory_is_enforced"): {"memory": "1M"},  # A thread's memory is booked, but cannot be measured.
    ("volunteer", "cwd"): {"cwd": "/nowhere"},  # Its tasks work in a temporary directory.
    ("volunteer", "cache"): {"cache": True},  # Its results are not trusted enough to be kept.
}
"""The manual says that these have no effect. A task with the options that are given must succeed all the same."""

UNFIT = {
    ("ssh", "inputs"): {"inputs": ["input"]},
    ("ssh", "outputs"): {"outputs": ["output"]},
}
"""Only the node can tell that these cannot work. A task with the options that are given must fail there as `unfit`."""

_TIMEOUT = 90


class Cell(NamedTuple):
    """One check, in one way of executing, for functions or for commands."""

    way: Way
    check: str
    kind: str

    def table_keys(self):
        """Return the keys by which the tables above may name this cell."""
        ways = self.way.name, "*"
        rows = self.check, CHECKS[self.check].option
        return [(way, row, *kind) for way in ways for row in rows for kind in ([self.kind], [])]

    def entry_in(self, table):
        return next((table[key] for key in self.table_keys() if key in table), None)


def cells_of(way):
    return [Cell(way, check, kind) for check in CHECKS for kind in way.kinds]


def parameters(ways):
    """Return the cells of these columns as pytest's parameters, one column after another."""
    cells = [cell for way in ways for cell in cells_of(way)]
    return [pytest.param(cell, id=f"{cell.way.name}-{cell.kind}-{cell.check}") for cell in cells]


class CellRunner:
    """Runs cells for pytest, and keeps one way's run going until a cell of another way comes.

    The checks that mostly wait all start in the background with the run, if pytest has selected their cells.
    """

    def __init__(self, session, new_workdir, new_shared_dir):
        self._selected = [item.callspec.params.get("cell") for item in session.items if hasattr(item, "callspec")]
        self._new_workdir = new_workdir
        self._new_shared_dir = new_shared_dir
        self._run = None
        self._in_background = {}
        self._cleanup = ExitStack()

    def verify(self, cell):
        if not self._run or self._run.way is not cell.way:
            self._start(cell.way)
        if future := self._in_background.get((cell.check, cell.kind)):
            future.result()
        else:
            self._try(cell)

    def close(self):
        if self._run:
            self._run.stopped = True  # Checks that still wait in the background give up.
        self._cleanup.close()
        self._run = None

    def _start(self, way):
        self.close()
        self._run = self._cleanup.enter_context(start_run(way, self._new_workdir(), self._new_shared_dir()))
        cells = [cell for cell in cells_of(way) if CHECKS[cell.check].in_background and cell in self._selected]
        threads = self._cleanup.enter_context(ThreadPoolExecutor(len(cells) + 1))
        self._in_background = {(cell.check, cell.kind): threads.submit(self._try, cell) for cell in cells}

    def _try(self, cell):
        check = CHECKS[cell.check].function
        with closing(Trial(self._run, cell.kind, _TIMEOUT)) as trial:
            if pattern := cell.entry_in(REFUSED):
                with pytest.raises(covey.InputError, match=pattern):
                    check(trial)
                assert not trial.futures, "the refusal has come after a task was accepted"
            elif options := cell.entry_in(UNFIT):
                Path("input").touch()
                assert "does not share" in str(trial.submit(**options).fails("unfit"))
            elif options := cell.entry_in(LIMITS):
                trial.submit(**options).succeeds()
            else:
                check(trial)
