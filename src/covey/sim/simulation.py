"""This module simulates one run: it starts a tree, submits a workload as a client would, and times it."""

import gc
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

from msgspec import Struct

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.core.manager.machine import Manager
from covey.core.policy.routing import pulls, split_tree
from covey.core.policy.runner import PolicyRunner
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model.errors import InputError, RunError
from covey.model.journal_records import Ended, Record, TreeConfig
from covey.model.nodes import ROOT, Capacity, Hardware, Node, TreeSpec, default_depth, plan_tree
from covey.model.task_spec import GPU, Needs
from covey.policies import Order, Routing
from covey.runtime.policy_loader import learn_from
from covey.sim.clock import Clock
from covey.sim.cpu_costs import NODE_START_OPERATIONS, Costs
from covey.sim.ideal_schedule import ideal_makespan
from covey.sim.shared_cpus import SharedCpus
from covey.sim.shared_file_system import OPERATIONS_PER_SECOND, SharedFileSystem
from covey.sim.timed_client import TimedClient
from covey.sim.timed_launcher import TimedLauncher
from covey.sim.timed_manager import TimedManager
from covey.sim.timed_process import Platform, TimedProcess
from covey.sim.workloads import Workload
from covey.store.run_directory import RunDir

_GIVE_UP_SECONDS = 1e18
_NEVER_LOST_SECONDS = 1e9  # No node fails here, so none is to be given up for its silence.
_INCARNATION = 1  # No process is ever restarted.


class Cluster(Struct, frozen=True):
    """Describes the machines on which a run is simulated."""

    nodes: Sequence[Capacity]
    depth: int | None = None  # With None, the tree is as deep as a real run's would be.
    resources: tuple[tuple[str, int], ...] = ()  # These are the totals of named resources.
    speeds: Mapping[str, float] = {}  # The key is the site. One that is not listed has speed 1.
    delay: float = 0.0  # Each task keeps its cores for so many seconds before it runs.
    cpus: int | None = None  # All processes share this many CPUs, as on one machine.
    costs: Costs = Costs()
    file_rate: float = OPERATIONS_PER_SECOND  # That of the shared file system. One machine has none.

    def speed_of(self, node: Capacity) -> float:
        return self.speeds.get(node.site, 1.0)


class Outcome(Struct, frozen=True):
    """Holds the figures of a simulated run. The names of the fields are the keys of `covey simulate --json`."""

    tasks: int
    nodes: int
    depth: int
    makespan_s: float
    ideal_makespan_s: float
    lower_bound_s: float
    efficiency: float
    gpu_use: float | None
    startup_s: float
    root_messages: int
    root_busy: float


def simulate(
    workload: Workload,
    cluster: Cluster,
    routings: Sequence[Routing] = (),
    orders: Sequence[Order] = (),
    history: RunDir | None = None,
) -> Outcome:
    """Return how a workload would run on a cluster.

    Policies are listed from the root down. They learn durations beforehand from the earlier run `history`.
    """
    if any(submission.template.replication for submission in workload.submissions):
        raise InputError("replicated tasks and groups cannot be simulated")
    gc_was_enabled = gc.isenabled()
    gc.disable()  # Millions of objects are alive, and a run leaves no garbage in cycles until it is over.
    try:
        return _Simulation(workload, cluster, routings, orders, history).run()
    finally:
        if gc_was_enabled:
            gc.enable()


class _ConfigWithoutHeartbeats(TreeConfig):
    """Keeps a launcher from waking up to look for its parent's heartbeats, since no parent fails here."""

    @property
    def heartbeat_seconds(self) -> float:
        return math.inf


class _Simulation:
    """Starts the tree's processes, and once they are up the run's only client."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        routings: Sequence[Routing],
        orders: Sequence[Order],
        history: RunDir | None,
    ) -> None:
        self._workload = workload
        self._cluster = cluster
        self._routings = routings
        self._orders = orders
        self._history = history
        self._config = _plan(cluster, routings)
        self._clock = Clock()
        costs = cluster.costs
        cpus = SharedCpus(self._clock, cluster.cpus) if cluster.cpus else None
        link_seconds = costs.zeromq + costs.network if self._config.depth else 0.0
        files = None
        if self._config.depth and not cpus:
            files = SharedFileSystem(self._clock, cluster.file_rate, costs.file_operation)
        self._platform = Platform(self._clock, costs, cpus, link_seconds, files)
        self._submitted_at = math.inf
        self._ended_at = math.inf
        self._root = self._start_root()
        self._client = TimedClient(self._platform, self._root.post)

    def run(self) -> Outcome:
        clock = self._clock
        while self._ended_at == math.inf:
            clock.step()
            if clock.now > _GIVE_UP_SECONDS:
                raise RunError("the simulated run never ends")
        makespan = max(self._ended_at, self._client.busy_until) - self._submitted_at
        bounds = _lower_bounds(self._workload, self._cluster)
        return Outcome(
            tasks=self._workload.task_count,
            nodes=len(self._cluster.nodes),
            depth=self._config.depth,
            makespan_s=makespan,
            ideal_makespan_s=max(*bounds, _ideal_makespan(self._workload, self._cluster)),
            lower_bound_s=max(bounds),
            efficiency=bounds.cores / makespan if makespan else 1.0,
            gpu_use=bounds.gpus / makespan if bounds.gpus else None,
            startup_s=self._submitted_at,
            root_messages=self._root.message_count,
            root_busy=min(1.0, self._root.busy_seconds / makespan) if makespan else 0.0,
        )

    # Starting the tree.

    def _start_root(self) -> TimedManager:
        config = self._config
        node = Node(ROOT, "root", state="up")
        machine = Root(node, _INCARNATION, config, ReplayedState(), self._clock.now, self._policy_runner(node))
        root = TimedManager(self._platform, machine, None, config.heartbeat_seconds, self._on_root_action)
        self._spawn_children(config.tree, root)
        return root

    def _spawn_children(self, spec: TreeSpec, parent: TimedManager) -> None:
        """Spawn a process's children one after the other."""
        for number, child in enumerate(spec.children, 1):
            self._spawn(child, parent, spec.name, self._clock.now + number * self._cluster.costs.spawn)

    def _spawn(self, spec: TreeSpec, parent: TimedManager, parent_name: str, time: float) -> None:
        def start_at(loaded: float) -> None:
            self._clock.at(loaded, self._start_child, spec, parent, parent_name)

        costs = self._cluster.costs
        seconds = costs.process_startup
        if spec.hardware:  # A launcher counts as up once its warm parent has forked a worker for each core.
            seconds += costs.process_startup + costs.fork * spec.hardware.capacity.cores
        if cpus := self._platform.cpus:
            cpus.spend(time, seconds, start_at)
        elif spec.hardware and (files := self._platform.files):  # The host's agent has started first.
            start_at(files.operate(time + costs.process_startup + seconds, NODE_START_OPERATIONS))
        else:
            start_at(time + seconds)

    def _start_child(self, spec: TreeSpec, parent: TimedManager, parent_name: str) -> None:
        now = self._clock.now
        child: TimedProcess
        if spec.hardware:
            capacity = spec.hardware.capacity
            node = Node(spec.name, "launcher", host=spec.name, parent=parent_name, state="up", capacity=capacity)
            config = _ConfigWithoutHeartbeats(spec, self._config.depth)
            launcher = Launcher(node, _INCARNATION, config, now, None, self._policy_runner(node))
            speed = self._cluster.speed_of(capacity)
            delay = self._cluster.delay
            child = TimedLauncher(self._platform, launcher, parent, spec.name, self._workload, speed, delay)
        else:
            node = Node(spec.name, "manager", parent=parent_name, state="up")
            manager = Manager(node, _INCARNATION, spec, self._config, now, self._policy_runner(node))
            child = TimedManager(self._platform, manager, parent, self._config.heartbeat_seconds)
            self._spawn_children(spec, child)
        parent.add_child(spec.name, child)

    def _policy_runner(self, node: Node) -> PolicyRunner | None:
        if not self._routings and not self._orders:
            return None
        routings, orders = deepcopy((self._routings, self._orders))
        runner = PolicyRunner(node, routings, orders)
        if self._history and node.name == ROOT:
            learn_from(self._history, runner.durations)
        return runner

    # Following the run.

    def _on_root_action(self, action: e.Action, time: float) -> None:
        if isinstance(action, e.Write):
            _raise_if_failed(action.record)
        elif isinstance(action, e.WriteStatus):
            self._submit_once_up(action.nodes, time)
        elif isinstance(action, e.SendReplies):
            self._client.on_replies(action.replies, time)
        elif isinstance(action, e.Exit):
            if action.reason:
                raise RunError(f"the simulated run stopped: {action.reason}")
            self._ended_at = time

    def _submit_once_up(self, nodes: list[Node] | None, time: float) -> None:
        """Begin to submit once all nodes are up, so that the makespan leaves the start-up out."""
        if self._submitted_at == math.inf and nodes and all(node.state == "up" for node in nodes):
            self._submitted_at = time
            self._clock.at(time, self._submit)

    def _submit(self) -> None:
        self._root.reset_statistics()
        self._client.submit(self._workload.submissions)


def _plan(cluster: Cluster, routings: Sequence[Routing]) -> TreeConfig:
    launchers = [TreeSpec(f"n{number}", Hardware(capacity)) for number, capacity in enumerate(cluster.nodes, 1)]
    depth = cluster.depth
    if depth is None:
        depth = default_depth(len(launchers)) if len(launchers) > 1 else 0
    tree = split_tree(launchers, depth, deepcopy(routings)) if routings else plan_tree(launchers, depth)
    return TreeConfig(
        tree, depth, cluster.resources, lost_after=_NEVER_LOST_SECONDS, grace=math.inf, root_keeps_tasks=pulls(routings)
    )


def _raise_if_failed(record: Record) -> None:
    """Raise InputError if the root has failed a task. No attempt fails here, so the task cannot run at all."""
    if isinstance(record, Ended) and record.failure:
        raise InputError(f"task {record.first} {record.failure.detail}")


class _LowerBounds(NamedTuple):
    """Holds three times in seconds, none of which a run can beat."""

    cores: float  # The workload would keep all cores busy for this long.
    gpus: float  # It would keep all GPUs busy for this long.
    longest_task: float  # Its longest task would take this long on the fastest node.


def _lower_bounds(workload: Workload, cluster: Cluster) -> _LowerBounds:
    largest_node = max(cluster.nodes, key=lambda node: node.amounts)
    core_seconds = gpu_seconds = longest = 0.0
    for template, seconds in workload.seconds_by_submission():
        cores, gpus = _cores_and_gpus(template.needs, largest_node)
        total = sum(seconds)
        core_seconds += cores * total
        gpu_seconds += gpus * total
        longest = max(longest, max(seconds))
    all_cores = sum(node.cores * cluster.speed_of(node) for node in cluster.nodes)
    all_gpus = sum(node.gpus * cluster.speed_of(node) for node in cluster.nodes)
    top_speed = max(map(cluster.speed_of, cluster.nodes))
    return _LowerBounds(core_seconds / all_cores, gpu_seconds / (all_gpus or 1), longest / top_speed)


def _ideal_makespan(workload: Workload, cluster: Cluster) -> float:
    """Return the makespan without overhead. Where nodes differ in speed, every core is given their mean speed."""
    largest_node = max(cluster.nodes, key=lambda node: node.amounts)
    demands = [_cores_and_gpus(each.template.needs, largest_node) for each in workload.submissions]
    cores = sum(node.cores for node in cluster.nodes)
    speed = sum(node.cores * cluster.speed_of(node) for node in cluster.nodes) / cores
    return ideal_makespan(workload, demands, (cores, sum(node.gpus for node in cluster.nodes))) / speed


def _cores_and_gpus(needs: Needs, node: Capacity) -> tuple[float, float]:
    """Return what one task occupies in all. A task that needs whole nodes is taken to get nodes like this one."""
    if needs.nodes:
        return needs.nodes * node.cores, needs.nodes * node.gpus
    ranks = needs.ranks or 1
    return needs.cores * ranks, needs.gpus * ranks / GPU
