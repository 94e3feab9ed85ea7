"""What the server knows of the `covey sbatch` process that has started the run, and how it tells the user things."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from covey.slurm_compat.request import Request
from covey.store.run_directory import RunDir
from covey.system import log
from covey.system.processes import Identity


class FrontEnd:
    """The `covey sbatch` process. A detached or resumed run has none, and its notices then go to the run's log."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._request: Request | None = None
        self._notices: set[str] = set()
        self._noted_options: set[str] = set()

    @contextmanager
    def connected(self, request: Request) -> Iterator[None]:
        """Send notices to this process for the length of the block."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    @property
    def driver_is_running(self) -> bool:
        """Whether the command that `covey sbatch` has started may still submit jobs or steps."""
        process = self._run.load("slurm/driver", Identity)
        return bool(process and process.is_on_this_host and process.is_alive)

    @property
    def login_env(self) -> Mapping[str, str]:
        """The nearest thing to the environment of the user's login shell."""
        return self._request.env if self._request else os.environ

    def notify(self, text: str) -> None:
        """Tell the user something, once. The streams of a Slurm command are no place for it: scripts parse them."""
        if text in self._notices:
            return
        self._notices.add(text)
        if self._request:
            self._request.print(f"covey: {text}", fd=2)
        else:
            log.warning(text)

    def note_without_effect(self, options: list[str]) -> None:
        """Tell the user that these options have no effect, leaving out those that were named before."""
        new = [name for name in options if name not in self._noted_options]
        if new:
            self._noted_options.update(new)
            names = ", ".join(f"--{name}" for name in new)
            self.notify(f"{names} {'has' if len(new) == 1 else 'have'} no effect here")
