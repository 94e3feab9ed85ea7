"""A launcher whose tasks run on this machine. It lives in a process of its own, or in the root's."""

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core.events import BatchProgressed, Event, FreeExtents, KeepExtents, StepLimitReached
from covey.executors.environment import NodeEnvironment
from covey.executors.local import LocalExecutor
from covey.model.nodes import Node
from covey.model.pilots import margin
from covey.model.tree_messages import Packet
from covey.model.units import parse_size
from covey.model.value_refs import Holder, StoreSpec
from covey.runtime.launcher_runtime import LauncherRuntime
from covey.runtime.machine_driver import HostedMachine
from covey.runtime.node_config import NodeConfig
from covey.store.run_directory import RunDir
from covey.system import log, processes, scratch
from covey.system.loop import Loop

if TYPE_CHECKING:
    from covey.runtime.node.store_keeper import StoreKeeper
    from covey.runtime.node.usage_sampler import UsageSampler

_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
"""The return codes of a program that SIGTERM has ended, and of a shell that ran such a program."""

_CROWDED_DELAY = 5.0
_SIGNAL_LAG = 1.0
"""The seconds by which this process may get a batch system's SIGTERM later than its tasks do."""

_STORE_SHARE = 4
"""By default, the store of values may take one part in so many of the node's memory."""

_STORE_CHECK_INTERVAL = 1.0
_FIRST_SAMPLE_DELAY = 1.0  # A run that is shorter than this publishes no samples of usage.
_KEEPER_TIMEOUT = 600.0  # The seconds for which a host that does not share the run directory waits for the root.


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
        store_address: str = "",
    ) -> None:
        """A launcher on another host than the root's has a `store_address`, where its values are served."""
        self._loop = loop
        self._hosted = hosted
        self._config = config
        environment = _find_environment(run, config)
        self._store = _plan_store(environment, store_address)
        self._keeper: StoreKeeper | None = None
        environment = replace(environment, store=self._store)
        post = self._post_from_allocation if config.allocation else hosted.post
        executor = LocalExecutor(loop, run, environment, post, has_queue=True)
        self._runtime = LauncherRuntime(
            loop,
            run,
            hosted,
            _describe_node(config, environment),
            incarnation,
            config.tree,
            executor=executor,
            send_up=send_up,
            hardware=environment.hardware,
            find_parent=find_parent,
            alone=config.tree.depth > 0,
        )
        self.journal = self._runtime.journal
        hosted.performers = {
            **hosted.performers,
            KeepExtents: lambda order: self._need_keeper().keep(order.extents),
            FreeExtents: lambda order: self._need_keeper().free(order.names),
        }
        self._watch_for_store()
        self._sampler: UsageSampler | None = None
        loop.later(_FIRST_SAMPLE_DELAY, lambda: self._start_sampler(environment, incarnation, executor))

    def _start_sampler(self, environment: NodeEnvironment, incarnation: int, executor: LocalExecutor) -> None:
        from covey.runtime.node.usage_sampler import UsageSampler

        run = self._config.open_run(_KEEPER_TIMEOUT)
        self._sampler = UsageSampler(self._loop, run, environment, incarnation, executor.running)

    def _watch_for_store(self) -> None:
        """Begin to look after the store once a worker has made it. A run of small values never has one."""
        if os.path.exists(self._store.holder.folder):
            self._need_keeper()
        else:
            self._loop.later(_STORE_CHECK_INTERVAL, self._watch_for_store)

    def _need_keeper(self) -> "StoreKeeper":
        if self._keeper is None:
            from covey.runtime.node.store_keeper import StoreKeeper

            launcher = self._runtime.launcher
            run = self._config.open_run(_KEEPER_TIMEOUT)
            self._keeper = StoreKeeper(self._loop, run, self._store, self._hosted.post, lambda: launcher.free_memory)
        return self._keeper

    def close(self) -> None:
        """End every task and worker. Idle workers may exit by themselves, so that they flush their files."""
        if self._sampler:
            self._sampler.close()
        idle = self._runtime.close()
        spared = set(processes.with_descendants(idle))
        descendants = processes.with_descendants(processes.children_of(os.getpid()))
        busy = [pid for pid in descendants if pid not in spared]
        for pid in busy:
            processes.send_signal(pid, signal.SIGTERM)
        if self._keeper:
            self._keeper.close()
        if not self._config.temporary:
            self.journal.sync()
        processes.wait_until(lambda: not any(map(processes.is_running, (*idle, *busy))), processes.GRACE)
        processes.kill_descendants()
        scratch.remove_folders()

    def _post_from_allocation(self, event: Event) -> None:
        """Pass on an executor's event, minding that what looks like a task's failure may be the allocation's end."""
        if not isinstance(event, BatchProgressed) or not event.failure:
            self._hosted.post(event)
            return
        from covey.executors.mpi.diagnose import explain_failure, is_crowded, is_step_limit

        failure = event.failure
        explanation = explain_failure(failure.stderr)
        if explanation not in failure.detail:
            failure = replace(failure, detail=f"{failure.detail}: {explanation}")
        explained = replace(event, failure=failure)
        if is_step_limit(failure.stderr):
            self._hosted.post(StepLimitReached())
            self._hosted.post(replace(event, failure=replace(failure, cause="lost")))
        elif is_crowded(failure.stderr):
            log.warning(f"an MPI task waits, and is tried again: {explanation}")
            lost = replace(event, failure=replace(failure, cause="lost"))
            self._loop.later(_CROWDED_DELAY, lambda: self._hosted.post(lost))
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
    hardware = find_hardware(host, config.site, allocation) if host else plan.hardware
    changes = task_changes(dict(os.environb), config.root_env or {})
    if processes.own_umask() != config.root_umask:
        environment = replace(environment, umask=processes.own_umask())
    environment = replace(environment, shared=not config.scratch, allocation_found=config.allocation_found)
    return replace(environment, hardware=hardware, changes=changes)


def _plan_store(node: NodeEnvironment, address: str) -> StoreSpec:
    """Return where the node's store of values lies, and how much of the node's memory it may take."""
    limit = node.hardware.capacity.memory // _STORE_SHARE
    if chosen := os.environ.get("COVEY_STORE_MEMORY"):
        limit = parse_size(chosen)
    return StoreSpec(Holder(node.node, os.getpid(), scratch.memory_folder(), address), scratch.disk_folder(), limit)


def _describe_node(config: NodeConfig, environment: NodeEnvironment) -> Node:
    """Return what the launcher tells the root of itself."""
    capacity = replace(environment.hardware.capacity, runs_functions=config.root_python in ("", processes.PYTHON))
    node = Node(config.name, "launcher", environment.host, os.getpid(), config.parent, "up", capacity)
    if not config.allocation:
        return node
    from covey.sites.allocations import gangs_per_node
    from covey.system.speed import measure_speed

    ends = config.allocation.ends
    if ends:
        walltime = max(0.0, ends - config.allocation_found)
        ends -= margin(walltime)
    capacity = replace(capacity, gangs=gangs_per_node(config.allocation, capacity.cores))
    return replace(node, capacity=capacity, ends=ends, speed=measure_speed())
