"""The process that a batch system or SSH starts on a host. It starts that host's nodes, and restarts one that dies.

A parent on another host would learn of that death only from silence, and would need a new job step to mend it.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from msgspec.structs import replace

from covey.core.manager.health import RESTARTS
from covey.model.errors import RunError
from covey.runtime.child_processes import (
    DO_NOT_RESTART,
    end_children,
    live_process,
    start_node,
)
from covey.runtime.host_plans import read_own_nodes
from covey.runtime.node_config import STDIN, NodeConfig, check_protocol, open_source, read_config
from covey.runtime.process_setup import STOP_SIGNALS, when_ended
from covey.sites import batch_jobs
from covey.sites.allocations import lingering_job
from covey.store.run_directory import HEARTBEAT_SECONDS, RunDir
from covey.system import log, processes
from covey.system.limits import approach_limits
from covey.system.loop import Loop
from covey.system.processes import Identity

_STEADY_SECONDS = 60.0
"""The earlier deaths of a node no longer count once it has lived this long."""

_ROOT_DEATH_TIMEOUT = 7 * HEARTBEAT_SECONDS
"""Within these seconds, a root that has died on another host counts as dead."""

_ROOT_CHECK_INTERVAL = 0.2
_UNKNOWN_FAILURE = 1


class HostAgent:
    """Supervises nodes on this host, until all have ended for good or it is told to stop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._live_nodes = 0
        self._last_status = 0  # of the node that ended last
        self._is_stopping = False
        processes.adopt_orphans()
        for number in STOP_SIGNALS:
            loop.on_signal(number, self.stop)

    def supervise(self, config: NodeConfig, running: Identity | None = None, deaths: int = 0) -> None:
        """Start a node, or adopt its `running` process, and restart it if it fails, up to `RESTARTS` times in a row."""
        self._live_nodes += 1
        started = monotonic()

        def on_exit(status: int) -> None:
            self._live_nodes -= 1
            self._last_status = status
            if status in (0, DO_NOT_RESTART) or self._is_stopping:
                return
            deaths_in_a_row = deaths + 1 if monotonic() - started < _STEADY_SECONDS else 1
            how = "has gone" if running else processes.describe_exit(status)
            if deaths_in_a_row > RESTARTS:
                log.error(f"{config.name} {how}, and is given up after {RESTARTS} restarts")
            else:
                log.warning(f"{config.name} {how}, and is restarted")
                self.supervise(config, None, deaths_in_a_row)

        if running:  # Only its parent could learn its exit status.
            when_ended(self._loop, running, lambda: on_exit(_UNKNOWN_FAILURE))
        else:
            self._loop.children[start_node(config)] = on_exit

    def stop(self) -> None:
        self._is_stopping = True

    def fail(self, reason: str) -> None:
        log.error(reason)
        self._last_status = _UNKNOWN_FAILURE
        self.stop()

    def end_if_rootless(self, run: RunDir, system: str, job: str) -> None:
        """Wait until this host's nodes have ended, and then cancel a chain's job if its root has died.

        Slurm, for one, keeps a job whose first host has failed, and the chain's next job would wait for its walltime.
        """
        self._wait_for_nodes()
        deadline = monotonic() + _ROOT_DEATH_TIMEOUT
        while not self._is_stopping and monotonic() < deadline and not run.has_ended():
            _, root = run.live_root()
            if not root:
                log.warning(f"the root has died, so job {job} is cancelled")
                with suppress(RunError):
                    batch_jobs.cancel(system, job)
                return
            self._loop.turn(_ROOT_CHECK_INTERVAL)

    def serve(self, scratch: str) -> NoReturn:
        """Wait until this host's nodes have ended, remove the scratch folder if there is one, and exit."""
        self._wait_for_nodes()
        ended_well = not self._is_stopping and not self._last_status
        end_children(2 * processes.GRACE if ended_well else 0)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1 if self._last_status else 0)

    def _wait_for_nodes(self) -> None:
        while self._live_nodes and not self._is_stopping:
            self._loop.turn(3600)


def arrive(config: NodeConfig) -> NodeConfig:
    """Give this process the variables that the nodes on this host inherit, and return their configuration."""
    os.environ.update(config.variables)
    root_env = config.root_env or {}
    if chosen := root_env.get(b"COVEY_ADDRESS"):
        from covey.system.network import is_own_address

        if os.environb.get(b"COVEY_ADDRESS", chosen) == chosen and not is_own_address(chosen.decode().split(",")[0]):
            os.environ["COVEY_ADDRESS"] = ""  # It is the root's, and has come with the job's other variables.
    if processes.SHIPPED_TO:
        from covey.sites.shipping.paths import shipped_variables

        os.environb.update(shipped_variables(os.environb))
        config = replace(config, root_env=shipped_variables(root_env))
    return _add_scratch_if_needed(config)


def _add_scratch_if_needed(config: NodeConfig) -> NodeConfig:
    """Return the configuration for this host: with a new scratch folder, unless the host sees the run directory.

    The folder holds what `RemoteRun` needs to reach the root.
    """
    with suppress(OSError):
        key_here = RunDir(config.dir).key()
        if config.relay:
            config = replace(config, key=key_here)
        elif config.key in (b"", key_here):  # Otherwise this host has another run at the same path.
            return replace(config, scratch="")
    scratch = RunDir(tempfile.mkdtemp(prefix="covey-"))
    for folder in ("journal", "values", "work"):
        os.mkdir(scratch / folder)
    for name, data in (
        ("key", config.key),
        ("depot", config.data_addresses.encode()),
        ("relay", config.relay.encode()),
    ):
        if data:
            scratch.write(name, 0, [data])
    return replace(config, scratch=scratch.path)


def _read_nodes(protocol: str, source: str) -> list[NodeConfig]:
    """Return the configuration of each node that this agent is to start."""
    if source == STDIN:
        return [read_config(protocol, source)]
    check_protocol(protocol)
    with open_source(source) as file:
        return read_own_nodes(file)


def main() -> None:
    """Run the agent. Its mode is "fresh" to start a node anew, or "adopt" to take over those that are alive."""
    protocol, source, mode = sys.argv[1:]
    log.begin(f"agent@{os.uname().nodename}")
    nodes = _read_nodes(protocol, source)
    if not nodes:
        sys.exit(f"covey: {os.uname().nodename} is none of the allocation's hosts")
    config = arrive(nodes[0])
    assert config.allocation
    approach_limits(config.limits)
    if config.umask is not None:
        os.umask(config.umask)
    agent = HostAgent(Loop())
    run = config.open_run()
    for node in nodes:
        running = None
        if mode == "adopt":
            with suppress(RunError):  # The node will say that it cannot reach the root.
                running = live_process(run, node.name)
        agent.supervise(replace(node, scratch=config.scratch, root_env=config.root_env), running)
    if config.tree.chain and (job := lingering_job(config.allocation)):
        agent.end_if_rootless(run, config.allocation.system, job)
    agent.serve(config.scratch)
