"""In a run of `covey sbatch`, keeps alive the process that answers the Slurm shims on this host."""

import os
from collections.abc import Callable
from contextlib import suppress

from covey.model.nodes import ROOT
from covey.runtime.node_config import NodeConfig
from covey.store.atomic_write import write_atomically
from covey.store.run_directory import RunDir
from covey.system import log, processes
from covey.system.loop import Loop

_START_SECONDS = 60  # A server may take this long to start.
_MAX_CRASHES = 5
_PROXY_CHECK_INTERVAL = 2.0


class SlurmServer:
    """The root's server. It is started again whenever it is killed, but the run stops if it keeps crashing."""

    def __init__(self, loop: Loop, run: RunDir, config: NodeConfig, interrupt: Callable[[str], object]) -> None:
        self._loop = loop
        self._run = run
        self._interrupt = interrupt
        self._flags = ["attached"] if config.attached_root else []
        self._crashes = 0
        self._is_closed = False
        follows_fault = run.has("slurm/open")
        # Shims wait for a server for as long as the launchers wait for a root.
        patience = _START_SECONDS + (0 if config.attached_root else config.tree.grace)
        write_atomically(run / "slurm/open", b"%d" % patience)
        self._start(follows_fault)

    def close(self) -> None:
        """Tell the shims that no server is to come."""
        self._is_closed = True
        with suppress(OSError):
            os.unlink(self._run / "slurm/open")

    def _start(self, follows_fault: bool) -> None:
        flags = [*self._flags, "follows-fault"] if follows_fault else self._flags
        self._loop.children[_start("server", self._run, flags)] = self._on_exit

    def _on_exit(self, status: int) -> None:
        if self._is_closed:
            return
        log.warning(f"the server for Slurm's commands {processes.describe_exit(status)}")
        self._crashes += status >= 0
        if self._crashes < _MAX_CRASHES:
            self._start(follows_fault=True)
        else:
            self._interrupt(f"the server for Slurm's commands keeps crashing; see {self._run / 'log'}")


def keep_proxy(loop: Loop, run: RunDir) -> None:
    """Have this launcher run a proxy whenever the root is on another host."""

    def check_later(*_: object) -> None:
        loop.later(_PROXY_CHECK_INTERVAL, lambda: keep_proxy(loop, run))

    _, root = run.latest(ROOT)
    if root and not root.process.is_on_this_host:
        loop.children[_start("proxy", run, [])] = check_later
    else:
        check_later()


def _start(module: str, run: RunDir, flags: list[str]) -> int:
    with open(os.devnull) as null:
        argv = [*processes.python_command(f"covey.slurm_compat.{module}"), run.path, *flags]
        return processes.start_process(argv, stdin=null.fileno())
