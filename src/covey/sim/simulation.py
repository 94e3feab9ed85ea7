"""One simulated run: start a tree, submit a load, and see how long it takes."""

import gc
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy

from msgspec import Struct
from msgspec.structs import replace

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.core.manager.machine import Manager
from covey.core.policy.routing import pulls, split_tree
from covey.core.policy.runner import PolicyRunner
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model import client_messages as r
from covey.model.errors import InputError, RunError
from covey.model.journal_records import Ended, TreeConfig
from covey.model.nodes import ROOT, Capacity, Hardware, Node, TreeSpec, default_depth, plan_tree
from covey.model.task_spec import GPU, Context, Submission, Template
from covey.policies import Order, Routing
from covey.runtime.policy_loader import learn_from
from covey.sim.clock import Clock
from covey.sim.costs import Costs
from covey.sim.cpus import Cpus
from covey.sim.loads import Load
from covey.sim.timing import Branch, Leaf, Process
from covey.store.run_directory import RunDir

_NEVER = 1e18  # seconds
_SUBMISSION = 10_000  # blocks in one request, if none of them depends on another


class Cluster(Struct, frozen=True):
    nodes: Sequence[Capacity]
    depth: int | None = None
    resources: tuple[tuple[str, int], ...] = ()
    speeds: Mapping[str, float] = {}  # by site
    delay: float = 0.0  # for which each task holds its cores before it runs
    cpus: int | None = None  # all processes share this many, as on one machine
    costs: Costs = Costs()


class Outcome(Struct, frozen=True):
    """As `covey simulate --json` prints it."""

    tasks: int
    nodes: int
    depth: int
    makespan_s: float
    lower_bound_s: float
    efficiency: float
    gpu_use: float | None
    startup_s: float
    root_messages: int
    root_busy: float


class _Unwatched(TreeConfig):
    """For launchers, whose parents never fail here."""

    @property
    def beat(self) -> float:
        return math.inf


def simulate(
    load: Load,
    cluster: Cluster,
    routings: Sequence[Routing] = (),
    orders: Sequence[Order] = (),
    history: RunDir | None = None,
) -> Outcome:
    """Policies are listed from the root down. Durations are learned from `history` beforehand."""
    if any(tasks.template.copies for tasks in load.tasks):
        raise InputError("replicated tasks and groups cannot be simulated")
    collecting = gc.isenabled()
    gc.disable()  # Millions of objects are alive, and a run leaves no garbage in cycles until it is over.
    try:
        return _Simulation(load, cluster, routings, orders, history).run()
    finally:
        if collecting:
            gc.enable()


class _Simulation:
    def __init__(
        self, load: Load, cluster: Cluster, routings: Sequence[Routing], orders: Sequence[Order], history: RunDir | None
    ) -> None:
        self._load, self._cluster, self._policies, self._history = load, cluster, (routings, orders), history
        self._clock = Clock()
        self._cpus = Cpus(self._clock, cluster.cpus) if cluster.cpus else None
        launchers = [TreeSpec(f"n{n}", Hardware(capacity)) for n, capacity in enumerate(cluster.nodes, 1)]
        depth = cluster.depth
        if depth is None:
            depth = default_depth(len(launchers)) if len(launchers) > 1 else 0
        plan = split_tree(launchers, depth, deepcopy(routings)) if routings else plan_tree(launchers, depth)
        self._settings = TreeConfig(plan, depth, cluster.resources, 1e9, math.inf, pulled=pulls(routings))
        self._began = self._ended = math.inf
        self._root = self._start(self._settings.plan, None)

    def run(self) -> Outcome:
        clock, cluster = self._clock, self._cluster
        while self._ended == math.inf:
            clock.step()
            if clock.now > _NEVER:
                raise RunError("the simulated run never ends")
        root, makespan = self._root, self._ended - self._began
        assert isinstance(root, Branch)
        cores, gpus, longest = _shares(self._load, cluster)
        return Outcome(
            tasks=len(self._load.seconds) - 1,
            nodes=len(cluster.nodes),
            depth=self._settings.depth,
            makespan_s=makespan,
            lower_bound_s=max(cores, gpus, longest),
            efficiency=cores / makespan if makespan else 1.0,
            gpu_use=gpus / makespan if gpus else None,
            startup_s=self._began,
            root_messages=root.messages,
            root_busy=min(1.0, root.busy / makespan) if makespan else 0.0,
        )

    def _start(self, plan: TreeSpec, parent: Branch | None, above: str | None = None) -> Process:
        clock, cluster, cpus, settings = self._clock, self._cluster, self._cpus, self._settings
        costs, now = cluster.costs, clock.now
        process: Process
        if plan.hardware:
            capacity = plan.hardware.capacity
            node = Node(plan.name, "launcher", plan.name, None, above, "up", capacity)
            launcher = Launcher(node, 1, _Unwatched(plan, settings.depth), now, None, self._steer(node))
            speed = cluster.speeds.get(capacity.site, 1.0)
            process = Leaf(clock, costs, cpus, launcher, self._load.seconds, speed, cluster.delay)
        else:
            if parent:
                node = Node(plan.name, "manager", parent=above, state="up")
                manager = Manager(node, 1, plan, settings, now, self._steer(node))
                process = Branch(clock, costs, cpus, manager, settings.beat)
            else:
                node = Node(ROOT, "root", state="up")
                root = Root(node, 1, settings, ReplayedState(), now, self._steer(node))
                process = Branch(clock, costs, cpus, root, settings.beat)
                process.on_action = self._on_root_action
            for number, child in enumerate(plan.children, 1):
                self._spawn(child, process, plan.name, now + number * costs.spawn)
        if parent:
            process.parent, parent.children[plan.name] = parent, process
        if not settings.depth:
            process.hop = 0.0
        return process

    def _spawn(self, plan: TreeSpec, parent: Branch, above: str, time: float) -> None:
        def start(loaded: float) -> None:
            self._clock.at(loaded, self._start, plan, parent, above)

        seconds = self._cluster.costs.load
        self._cpus.spend(time, seconds, start) if self._cpus else start(time + seconds)

    def _steer(self, node: Node) -> PolicyRunner | None:
        if not any(self._policies):
            return None
        steering = PolicyRunner(node, *deepcopy(self._policies))
        if self._history and node.name == ROOT:
            learn_from(self._history, steering.durations)
        return steering

    def _on_root_action(self, action: e.Action, time: float) -> None:
        if isinstance(action, e.Write):
            if isinstance(action.record, Ended) and action.record.failure:
                raise InputError(f"task {action.record.first} {action.record.failure.detail}")
        elif isinstance(action, e.WriteStatus):
            if self._began == math.inf and action.nodes and all(node.state == "up" for node in action.nodes):
                self._began = time
                self._clock.at(time, self._submit)
        elif isinstance(action, e.SendReplies):
            for reply in action.replies:
                if isinstance(reply, r.Refused):
                    raise InputError(reply.reason)
            if bulk := sum(isinstance(reply, r.Results) for reply in action.replies):
                self._request(time, r.Seen(bulk))
        elif isinstance(action, e.Exit):
            if action.reason:
                raise RunError(f"the simulated run stopped: {action.reason}")
            self._ended = time

    def _submit(self) -> None:
        root, tasks = self._root, self._load.tasks
        assert isinstance(root, Branch)
        root.messages, root.busy = 0, 0.0
        for key in {each.template.context for each in tasks}:
            self._request(self._began, r.DefineContext(Context(key, b"/", {})))
        if any(each.template.timeout or each.template.stall for each in tasks):
            tasks = [replace(each, template=replace(each.template, timeout=None, stall=None)) for each in tasks]
        self._feed(tasks, 0, len(tasks) if any(each.after or each.template.when for each in tasks) else _SUBMISSION)

    def _feed(self, tasks: list[Submission], at: int, step: int) -> None:
        """As a client does, whose socket lets it be one request ahead of the root."""
        now, part = self._clock.now, tasks[at : at + step]
        self._request(now, r.Submit(part))
        if at + step < len(tasks):
            self._clock.after(len(part) * self._cluster.costs.block, self._feed, tasks, at + step, step)
        else:
            self._request(now, r.Close(when_done=True))

    def _request(self, time: float, request: r.Request) -> None:
        self._root.post(time, e.ClientSent(0, [request]))


def _shares(load: Load, cluster: Cluster) -> tuple[float, float, float]:
    """How long the load would keep all cores busy, and all GPUs; and its longest task on the fastest node."""
    speeds = [cluster.speeds.get(node.site, 1.0) for node in cluster.nodes]
    largest = max(cluster.nodes, key=lambda node: node.amounts)
    cores = gpus = longest = 0.0
    for template, seconds in load.parts():
        width, work = _width(template, largest), sum(seconds)
        cores, gpus, longest = cores + width[0] * work, gpus + width[1] * work, max(longest, max(seconds))
    all_cores = sum(node.cores * speed for node, speed in zip(cluster.nodes, speeds, strict=True))
    all_gpus = sum(node.gpus * speed for node, speed in zip(cluster.nodes, speeds, strict=True))
    return cores / all_cores, gpus / (all_gpus or 1), longest / max(speeds)


def _width(template: Template, node: Capacity) -> tuple[float, float]:
    needs = template.needs
    if needs.nodes:
        return needs.nodes * node.cores, needs.nodes * node.gpus
    return needs.cores * (needs.ranks or 1), needs.gpus * (needs.ranks or 1) / GPU
