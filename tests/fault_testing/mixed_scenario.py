"""This module runs one seed's ordinary tasks, gangs, replicated tasks and groups together, under any policies.

They compete for the same cores. A gang needs two whole nodes at once, and no rank of a group ends until all its ranks
have started, so a gang and a group can each hold what the other waits for. The scenario checks that:

- the run ends, and no task fails without a reason;
- a replicated task gets its own result, from as many different nodes as its quorum, also if its copies share batches;
- without faults, no two copies of a rank share a node, and no copy waits for long while a node that suits it is idle.
"""

import math
from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from covey.core import events as e
from covey.model.journal_records import CopyEnded, CopyPlaced, ReplicaResultChosen
from covey.model.task_spec import Block, Context, Failure, Function, Needs, Replication, Submission, Template
from covey.model.tree_messages import Cancel, CancelMode, GangRequests, Packet
from fault_testing.fake_executor import AttemptPlan
from fault_testing.fault_injector import FaultInjector
from fault_testing.random_trees import draw_policies, draw_tree_config
from fault_testing.seeded_scenario import SeededScenario, up_to_exit
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_CONTEXT = Context("here", b"/", {})
_SPARE = -1  # This is the rank of a copy that has none yet.
_QUICK_LATENCY = 0.001
_KILL_SECONDS = 0.05
_POLL_SECONDS = 0.25
_MAX_IDLE_SECONDS = 1.5  # A copy may wait for this long beside an idle node.
_DEADLINE = 3000.0
_MAX_ROOTS = 30
_MAX_COPIES = 10_000
_QUICK = "quick"  # Most tasks with this tag take a millisecond, and a few are slow or raise an exception.


def _draw_submission(rng: Random, name: str) -> Submission:
    """Return an array of ordinary tasks, of gangs, of replicated tasks or of groups."""
    chance = rng.random()
    replicas = rng.randint(1, 3)
    needs = Needs(cores=rng.choice([1, 1, 1, 2]))
    if chance < 0.15:
        replication = None
        needs = Needs(nodes=2)
    elif chance < 0.4:
        replication = None
    elif chance < 0.7:
        replication = Replication(replicas, quorum=rng.randint(1, replicas))
    else:
        replication = Replication(replicas, spares=rng.choice([0, 1]), size=rng.randint(1, 5))
    template = Template(
        Function(b"", name),
        _CONTEXT.key,
        needs,
        collect=True,
        replication=replication,
        priority=rng.choice([0, 0, 0, 1]),
        estimate=rng.choice([None, 0.1, 1, 5]),
    )
    if replication and not replication.size and rng.random() < 0.3:
        return Submission(replace(template, estimate=None, tags=(_QUICK,)), rng.choice([20, 90]), index=(0, 1))
    return Submission(template, rng.choice([1, 1, 2, 9]), index=(0, 1))


def _result_of(block: Block, id: int) -> bytes:
    """Return the result of the task with this id in the block, which tells the function and its argument."""
    assert isinstance(block.template.work, Function) and block.index
    first_index, _ = block.index
    return f"{block.template.work.name}({first_index + id - block.first})".encode()


class MixedScenario(SeededScenario):
    """Tests the core on the mixed tasks and the faults of one seed."""

    def __init__(self, seed: int, with_faults: bool = True, log: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, log)
        rng = self._rng
        self._with_faults = with_faults
        self._max_wake_seconds = 0.0005
        config = draw_tree_config(rng)
        routings, orders = draw_policies(rng)
        self.tree = SimulatedTree(self._clock, config, self, self, routings, orders)
        self._client = self.tree.add_client(lambda action: None)
        self.faults = FaultInjector(rng, self.tree, self._log, on_power_cut=lambda: None)
        self._submissions = [_draw_submission(rng, f"f{number}") for number in range(rng.randint(2, 14))]
        templates = [submission.template for submission in self._submissions for _ in range(submission.count)]
        self._templates = dict(enumerate(templates, 1))  # The key is the task's id.
        blocks = [Block(each.template, 0, each.count, index=each.index) for each in self._submissions]
        self._results = dict(enumerate([_result_of(block, id) for block in blocks for id in range(block.count)], 1))
        self._cancelled: set[int] = set()
        self._raised: set[int] = set()  # A copy of each of these tasks has raised an exception.
        self._ran_on: dict[int, set[str]] = {}  # These nodes have started copies. The key is the task's id.
        self.copies_in_blocks = 0  # So many were started in a block of several.

        self.copies: dict[int, CopyPlaced] = {}  # This has every copy that there has been, by its own id.
        self._unended_copies: dict[int, CopyPlaced] = {}
        self._used_nodes: dict[tuple[int, int], set[str]] = {}  # The key is a task's id and a rank.
        self._started: set[int] = set()  # This has the ids of tasks and of copies.
        self._last_busy: dict[str, float] = {}  # The key is the launcher's name, as in the next.
        self._has_gang_requests: dict[str, bool] = {}
        self._at_barrier: dict[tuple[SimulatedProcess, int], int] = {}  # This maps a launcher's slot to its copy.
        self._ranks_arrived: dict[int, set[int]] = {}  # The key is the id of the group's task.

        if with_faults:
            for _ in range(rng.choice([1, 2, 4, 7])):
                self._clock.at(rng.uniform(0, 20), self.faults.inject)
        for _ in range(rng.choice([0, 0, 3])):
            self._clock.at(rng.uniform(1, 10), self._cancel_some_tasks)

    def run(self) -> None:
        """Run to the end. A failed check raises AssertionError, and whatever the core raises is let through."""
        self._log(f"{self.tree.config} {self._submissions}")
        while True:
            self._run_one_root()
            ended = self.tree.replay().ended
            if ended.size == len(self._templates):
                break
            assert self._with_faults, "the run has stopped without a fault"
            assert self.tree.root.incarnation < _MAX_ROOTS, "the run has to be resumed again and again"
        for first, end, record in ended:
            for id in range(first, end):
                assert record.failure is None or self._may_fail(id, record.failure), f"nothing justifies {record}"

    def _run_one_root(self) -> None:
        """Start or resume the run, and go on until its root has gone."""
        clock = self._clock
        self._start_with(self._client, _CONTEXT, self._submissions)
        while self.tree.root.alive:
            assert clock.now < _DEADLINE, "the run does not end"
            clock.run(clock.now + _POLL_SECONDS)
            if not self._with_faults:
                self._note_busy_nodes()
                self._check_no_copy_waits_beside_an_idle_node()
            self._release_barriers()
        clock.run(clock.now + self._rng.choice([0, 4, 20]))

    def _cancel_some_tasks(self) -> None:
        first = self._rng.randint(1, len(self._templates))
        end = first + self._rng.randint(1, 4)
        self._cancelled.update(range(first, end))
        modes: list[CancelMode] = ["kill", "withdraw"]
        self.tree.root.post(e.ClientSent(self._client, [Cancel([(first, end)], self._rng.choice(modes))]))

    def _release_barriers(self) -> None:
        """End each running copy of a group, once a copy of every rank of that group has been seen to run."""
        for (launcher, slot), id in list(self._at_barrier.items()):
            if not launcher.executor.is_running(slot):
                del self._at_barrier[launcher, slot]
                continue
            copy = self.copies.get(id)
            if copy is None or copy.rank == _SPARE:
                continue
            arrived = self._ranks_arrived.setdefault(copy.id, set())
            arrived.add(copy.rank)
            replication = self._templates[copy.id].replication
            if replication and len(arrived) == replication.size:
                launcher.executor.finish(slot, b"result")
                del self._at_barrier[launcher, slot]

    # The checks.

    def _may_fail(self, id: int, failure: Failure) -> bool:
        match failure.cause:
            case "exception" | "output" if id in self._raised:
                return True
            case "unfit":
                return True
            case "cancelled":
                return id in self._cancelled
            case "lost":
                return self._with_faults
            case "output":  # Once nodes have been given up, too few may be left for a quorum.
                replication = self._templates[id].replication
                return self._with_faults and replication is not None and replication.quorum > 1
            case _:
                return False

    def _check_no_copy_waits_beside_an_idle_node(self) -> None:
        if not all(routing.take_back for routing in self.tree.routings):
            return  # Such a policy is meant to leave tasks where it has put them.
        long_ago = self._clock.now - _MAX_IDLE_SECONDS
        for id, copy in self._unended_copies.items():
            if id in self._started or copy.time >= long_ago or copy.oversubscribed or copy.rank == _SPARE:
                continue
            used_nodes = self._used_nodes[copy.id, copy.rank]
            for node, cores in self._cores_of_idle_nodes(since=long_ago).items():
                suits_it = node not in used_nodes and cores >= self._templates[copy.id].needs.cores
                assert not suits_it, f"copy {id} waits on {copy.node} while {node} is idle"

    def _cores_of_idle_nodes(self, since: float) -> dict[str, int]:
        idle = {}
        for process in self.tree.processes():
            hardware = self.tree.specs[process.name].hardware
            is_idle = process.executor.is_idle and self._last_busy.get(process.name, 0.0) < since
            if hardware and process.alive and is_idle and not self._has_gang_requests.get(process.name):
                idle[process.name] = hardware.capacity.cores
        return idle

    def _note_busy_nodes(self) -> None:
        """Note the nodes that run a task. When a long one ends, a moment passes before its launcher hears of that."""
        for process in self.tree.processes():
            if not process.executor.is_idle:
                self._last_busy[process.name] = self._clock.now

    def _note_gang_requests(self, node: str, packet: Packet) -> None:
        """Count a node as busy for as long as a gang has asked for it, although only the first member runs a task."""
        for message in packet.messages:
            if isinstance(message, GangRequests):
                self._last_busy[node] = self._clock.now
                self._has_gang_requests[node] = bool(message.requests)

    def _on_copy_placed(self, copy: CopyPlaced) -> None:
        if not self._with_faults and copy.rank != _SPARE:
            places = {(other.id, other.rank, other.node) for other in self._unended_copies.values()}
            assert (copy.id, copy.rank, copy.node) not in places, "two copies of a rank share a node"
        self.copies[copy.copy] = copy
        self._used_nodes.setdefault((copy.id, copy.rank), set()).add(copy.node)
        self._unended_copies[copy.copy] = copy
        assert len(self.copies) < _MAX_COPIES, "copies are made without end"

    def _check_result(self, chosen: ReplicaResultChosen) -> None:
        replication = self._templates[chosen.id].replication
        if chosen.value is not None and replication and not replication.size:
            assert chosen.value == self._results[chosen.id], "a task has got the result of another"
            assert len(self._ran_on[chosen.id]) >= replication.quorum, "a node has had several votes"

    # What the tree asks of its Environment and tells its Observer.

    def packet_seconds(self, sender: SimulatedProcess, receiver: SimulatedProcess) -> float | None:
        # On a slow network, a copy could wait beside an idle node for a good reason.
        return self.faults.packet_seconds(sender, receiver) if self._with_faults else _QUICK_LATENCY

    def plan_attempt(self, process: SimulatedProcess, order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        self._started.add(id)
        template = block.template
        if template.replication and template.replication.size:
            self._at_barrier[process, order.slot] = id
            return AttemptPlan(math.inf, kill_seconds=_KILL_SECONDS)
        seconds = template.estimate or self._rng.choice([0.001, 0.3, 4])
        failure = None
        if template.copy_of:
            task = template.copy_of.task_of(id)
            assert self._results[task] == _result_of(block, id), "a copy takes itself for one of another task"
            self._ran_on.setdefault(task, set()).add(process.name)
            self.copies_in_blocks += block.count > 1
            if _QUICK in template.tags and self._rng.random() < 0.95:
                seconds = 0.001
            elif _QUICK in template.tags and self._rng.random() < 0.3:
                failure = Failure("exception")
                self._raised.add(task)
        return AttemptPlan(seconds, _result_of(block, id), failure, kill_seconds=_KILL_SECONDS)

    def _check_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        if any(isinstance(event, e.BatchProgressed) for event in events):
            self._last_busy[process.name] = self._clock.now
        for event in events:
            if isinstance(event, e.ParentSent):
                self._note_gang_requests(process.name, event.packet)
        super()._check_turn(process, events, up_to_exit(actions))

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        match action:
            case e.Write(record=CopyPlaced() as placed):
                self._on_copy_placed(placed)
            case e.Write(record=CopyEnded() as ended):
                self._unended_copies.pop(ended.copy, None)
            case e.Write(record=ReplicaResultChosen() as chosen):
                self._check_result(chosen)
