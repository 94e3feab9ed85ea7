"""A launcher whose tasks run on this machine. It lives in a process of its own, or in the root's."""

import os
import signal
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.events import BatchProgressed, Event, StepLimitReached
from covey.executors.environment import NodeEnvironment
from covey.executors.local import LocalExecutor
from covey.model.nodes import Node
from covey.model.pilots import margin
from covey.model.tree_messages import Packet
from covey.runtime.launcher_runtime import LauncherRuntime
from covey.runtime.machine_driver import HostedMachine
from covey.runtime.node_config import NodeConfig
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.loop import Loop

_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
"""The return codes of a program that SIGTERM has ended, and of a shell that ran such a program."""

_SIGNAL_LAG = 1.0
"""The seconds by which this process may get a batch system's SIGTERM later than its tasks do."""


class LocalLauncher:
    """Joins a `LauncherRuntime` to this machine's hardware, allocation and processes."""

    def __init__(
        self,
        loop: Loop,
        run: RunDir,
        hosted: HostedMachine,
        config: NodeConfig,
        incarnation: int,
        send_up: Callable[[Packet], object],
        find_parent: Callable[[], object] = lambda: None,
    ) -> None:
        self._loop = loop
        self._hosted = hosted
        self._config = config
        environment = _find_environment(run, config)
        post = self._post_from_allocation if config.allocation else hosted.post
        self._runtime = LauncherRuntime(
            loop,
            run,
            hosted,
            _describe_node(config, environment),
            incarnation,
            config.tree,
            executor=LocalExecutor(loop, run, environment, post),
            send_up=send_up,
            hardware=environment.hardware,
            find_parent=find_parent,
        )
        self.journal = self._runtime.journal

    def close(self) -> None:
        """End every task and worker. Idle workers may exit by themselves, so that they flush their files."""
        idle = self._runtime.close()
        spared = set(processes.with_descendants(idle))
        descendants = processes.with_descendants(processes.children_of(os.getpid()))
        busy = [pid for pid in descendants if pid not in spared]
        for pid in busy:
            processes.send_signal(pid, signal.SIGTERM)
        if not self._config.temporary:
            self.journal.sync()
        processes.wait_until(lambda: not any(map(processes.is_running, (*idle, *busy))), processes.GRACE)
        processes.kill_descendants()

    def _post_from_allocation(self, event: Event) -> None:
        """Pass on an executor's event, minding that what looks like a task's failure may be the allocation's end."""
        if not isinstance(event, BatchProgressed) or not event.failure:
            self._hosted.post(event)
            return
        from covey.executors.mpi.diagnose import explain_failure, is_step_limit

        failure = event.failure
        if explanation := explain_failure(failure.stderr):
            failure = replace(failure, detail=f"{failure.detail}: {explanation}")
        explained = replace(event, failure=failure)
        if is_step_limit(failure.stderr):
            self._hosted.post(StepLimitReached())
            self._hosted.post(replace(event, failure=replace(failure, cause="lost")))
        elif failure.returncode in _TERMINATED:
            # If the batch system has signalled the whole job, the launcher ends before it can blame the task.
            self._loop.later(_SIGNAL_LAG, lambda: self._hosted.post(explained))
        else:
            self._hosted.post(explained)


def _find_environment(run: RunDir, config: NodeConfig) -> NodeEnvironment:
    """Return where this launcher's tasks run. In an allocation, that takes a look at the host's hardware."""
    plan = config.plan
    allocation = config.allocation
    assert plan.hardware
    hostname = plan.host or os.uname().nodename
    environment = NodeEnvironment(os.fsencode(run.path), plan.name, hostname, plan.hardware, allocation)
    if not allocation:
        return environment
    from covey.sites.job_environment import task_changes
    from covey.sites.launcher_plans import find_hardware

    host = next((host for host in allocation.hosts if host.name == plan.host), None)
    hardware = find_hardware(host, allocation.reserve, config.site) if host else plan.hardware
    changes = task_changes(dict(os.environb), config.root_env or {})
    return replace(environment, hardware=hardware, changes=changes, shared=not config.scratch)


def _describe_node(config: NodeConfig, environment: NodeEnvironment) -> Node:
    """Return what the launcher tells the root of itself."""
    capacity = environment.hardware.capacity
    node = Node(config.name, "launcher", environment.host, os.getpid(), config.parent, "up", capacity)
    if not config.allocation:
        return node
    from covey.system.speed import measure_speed

    ends = config.allocation.ends
    if ends:
        walltime = max(0.0, ends - config.allocation_found)
        ends -= margin(walltime)
    return replace(node, ends=ends, speed=measure_speed())
