"""The process that a batch system or SSH starts on a host. It starts that host's nodes, and restarts one that dies.

A parent on another host would learn of that death only from silence, and would need a new step to mend it.
"""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from covey.core.manager.dispatcher import RESTARTS
from covey.model.errors import RunError
from covey.runtime.child_processes import end_children, live_process, start_node
from covey.runtime.node.main import GIVEN_UP
from covey.runtime.node_config import NodeConfig, receive
from covey.sites.batch_system import cancel, fans_out, own_host
from covey.store.run_directory import PULSE, RunDir
from covey.system import processes
from covey.system.loop import Loop
from covey.system.processes import Identity


class HostAgent:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._kept = self._status = 0
        self._ending = False
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.on_signal(number, self.end)

    def keep(self, assignment: NodeConfig, alive: Identity | None = None, deaths: int = 0) -> None:
        self._kept += 1
        born = monotonic()

        def on_exit(status: int) -> None:
            self._kept -= 1
            self._status = status
            count = deaths + 1 if monotonic() - born < 60 else 1
            if status not in (0, GIVEN_UP) and count <= RESTARTS and not self._ending:
                self.keep(assignment, None, count)

        def watch() -> None:
            if alive and alive.is_alive:
                self._loop.later(0.5, watch)
            else:
                on_exit(1)

        if alive:
            watch()
        else:
            self._loop.children[start_node(assignment)] = on_exit

    def end(self) -> None:
        self._ending = True

    def _wait(self) -> None:
        while self._kept and not self._ending:
            self._loop.turn(3600)

    def end_if_rootless(self, run: RunDir, job: str) -> None:
        """Slurm keeps a job whose first host has failed, and the chain's next job would wait for its walltime."""
        self._wait()
        deadline = monotonic() + 7 * PULSE  # by when a root that died on another host counts as dead
        while not self._ending and monotonic() < deadline and not run.has_ended():
            if not run.live_root()[1]:
                with suppress(RunError):
                    cancel("slurm", job)
                return
            self._loop.turn(0.2)

    def serve(self, scratch: str) -> None:
        self._wait()
        end_children(0 if self._ending or self._status else 2 * processes.GRACE)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(self._status and 1)


def settle(assignment: NodeConfig) -> NodeConfig:
    """If this host does not see the run directory, make a scratch folder to stand in for it."""
    with suppress(OSError), open(RunDir(assignment.dir) / "key", "rb") as file:
        if assignment.key in (b"", file.read()):
            return replace(assignment, scratch="")
    scratch = RunDir(tempfile.mkdtemp(prefix="covey-"))
    for folder in ("journal", "values", "work"):
        os.mkdir(scratch / folder)
    for name, data in (("key", assignment.key), ("depot", assignment.depot.encode())):
        with open(scratch / name, "wb") as out:
            out.write(data)
    return replace(assignment, scratch=scratch.path)


def _on_host(own: NodeConfig, host: str) -> Iterator[NodeConfig]:
    for plan in own.settings.plan.children:
        if any(each.host == host for each in plan.walk()):
            child = own.for_child(plan)
            yield from [child] * (plan.host == host)
            yield from _on_host(child, host)


def main() -> None:
    protocol, source, mode = sys.argv[1:]
    own = settle(receive(protocol, source))
    assert own.allocation
    alone = mode == "fresh" or fans_out(own.allocation)
    agent, run = HostAgent(Loop()), own.open_run()
    for assignment in [own] if alone else _on_host(own, own_host(own.allocation, os.environ)):
        alive = None
        with suppress(RunError):  # The node will say that it cannot reach the root.
            alive = live_process(run, assignment.settings.plan.name) if mode == "adopt" else None
        agent.keep(assignment, alive)
    if own.settings.chain and own.allocation.system == "slurm":
        agent.end_if_rootless(run, dict(own.allocation.facts)["job"])
    agent.serve(own.scratch)
