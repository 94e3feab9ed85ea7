"""The root's tasks, from their submission to their end.

- Every task ends exactly once, in `_end`. The record of it is written before anybody is told.
- An unended task is blocked in the graph, or waits for a run-wide resource, or is with the dispatcher.
  One that runs as copies is with `replicas` instead, and its copies are with the dispatcher.
- Only the root hands a task out again, always in a new epoch, which is written first. Each incarnation of the
  root has epochs of its own, so a record that a power cut has lost cannot lead to one epoch being used twice.
- A task is cancelled only if a client asked, or its submission ran out of `max_failures`.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core.dependency_graph import BlockedTasks, Graph
from covey.core.events import Action, Write
from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.replay import ReplayedState
from covey.core.replication.node_scores import NodeScores
from covey.core.root.clients import Clients
from covey.core.root.feasibility import Feasibility
from covey.core.root.named_resources import NamedResources
from covey.core.root.pilots import PilotManager
from covey.core.root.retries import Retries
from covey.core.root.start_conditions import StartConditions
from covey.core.task_queue import TaskQueue
from covey.model import tree_messages as m
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import (
    Ended,
    Record,
    Requeued,
    Submitted,
    TreeConfig,
    Updated,
    by_id,
    state_of,
)
from covey.model.nodes import LOSSES, Node
from covey.model.task_spec import Block, Failure, Needs, Span, Submission, Template, WhenUpdate
from covey.model.volunteer_nodes import ANY_VOLUNTEER

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner
    from covey.core.replication.coordinator import ReplicaCoordinator

_EPOCHS = 1 << 24  # for each incarnation of the root


class _Budget:
    """How many more failures a submission may have."""

    def __init__(self, first: int, end: int, left: int) -> None:
        self.span, self.left = (first, end), left


class Lifecycle:
    def __init__(
        self,
        node: Node,
        incarnation: int,
        settings: TreeConfig,
        heard: Callable[[m.News], None],
        actions: list[Action],
        now: float,
        steering: "PolicyRunner | None" = None,
    ) -> None:
        self.graph = Graph()
        self.clients = Clients(self.graph)
        self.below = RootDispatcher(settings.plan, settings, self, heard, now, steering)
        if steering:
            steering.follow(self.graph)
        self.nodes = {each.name: each for each in (node, *self.below.nodes())}
        self.retries = Retries(self.nodes)
        self.running: RangeMap[None] = RangeMap()
        self.agenda = StartConditions(self, now)
        self._rations = NamedResources(dict(settings.resources), steering.new_queue() if steering else TaskQueue())
        self.fleet = PilotManager(self.below, actions, self.clients.notify)
        joinable = settings.joinable or ANY_VOLUNTEER  # TRANSITIONAL: until tree_planning passes it
        self.prospects = Feasibility(self.nodes, self.fleet, settings.chain, joinable, now)
        self._rescue = settings.rescue
        self._epoch = (incarnation - 1) * _EPOCHS
        self._budgets: RangeMap[_Budget] = RangeMap()
        self._doomed: deque[tuple[BlockedTasks, int]] = deque()  # gates, each with a dependency that did not succeed
        self._actions = actions
        self._incarnation = incarnation
        self.scores: NodeScores
        self.replicas: ReplicaCoordinator | None = None  # until it is needed

    def check(self) -> None:
        below = self.below
        below.check()
        handed_down: RangeMap[None] = RangeMap()
        for span in below.placed_spans() + (self.replicas.open_spans() if self.replicas else []):
            handed_down.put(*span, None)
        held = self.graph.blocked.size + len(self._rations.queue) + handed_down.size
        held += sum(end - first for first, end in below.queued_spans())
        assert held == self.graph.live, "a task is nowhere, or in two places"
        assert not any(handed_down.gaps(first, end) for first, end, _ in self.running), (
            "a task runs, and is not handed down"
        )

    def replicate(self) -> "ReplicaCoordinator":
        if self.replicas is None:
            from covey.core.replication.coordinator import ReplicaCoordinator

            self.replicas = ReplicaCoordinator(self, self.below, self.scores, self._incarnation)
        return self.replicas

    # From the root.

    def resume(self, history: ReplayedState) -> None:
        """Keep what succeeded or was cancelled by a user. What was handed out may still be running: audit it."""
        graph = self.graph
        graph.next_id = history.next_id
        self.scores = NodeScores(self.nodes.values(), history.attendance, self.write, self.agenda.now)
        for context in history.contexts:
            self.below.add_context(context)
        self._actions += map(Write, history.adopted)
        for first, end, record in history.ended:
            if record.failure is None or record.failure.cause == "cancelled" or not self._rescue:
                for span in history.unproven.gaps(first, end) if history.unproven else [(first, end)]:
                    graph.end(*span, state_of(record.failure))
        for first, end, most in history.budgets:
            failed = (high - low for low, high, state in graph.ended.get(first, end) if state == "failed")
            self._budgets.put(first, end, _Budget(first, end, most - sum(failed)))
        suspects: list[Block] = []
        for block, tasks in [item for span in graph.ended.gaps(1, graph.next_id) for item in history.blocks(*span)]:
            for first, end, record in history.ended.get(block.first, block.end):
                ran = record.failure is None or bool(record.failure.node)
                self._admit(self._requeue(block.part(first, end), ran), tasks)
            for span in history.ended.gaps(block.first, block.end):
                if any(graph.ended.gaps(first, first + count) for first, count in _dependencies(tasks)):
                    self._admit(self._requeue(block.part(*span), ran=False), tasks)
                else:
                    self._admit(block.part(*span), tasks, suspects.append)
        suspects += self.agenda.resume(history.running)
        copies: list[Block] = []
        for block in suspects:
            self._rations.take(block.template.needs, block.count)
            if block.template.copies:
                copies += self.replicate().restore(block, history.pasts)
            for first, end, _ in history.running.get(block.first, block.end):
                self.running.put(first, end, None)
        self.below.begin_recovery([block for block in suspects if not block.template.copies] + copies)

    def submit(self, first: int, submitted: list[Submission], max_failures: int) -> None:
        """The graph has these ids already, and every id within the tasks is absolute."""
        self._actions.append(Write(Submitted(first, self._epoch, submitted, max_failures)))
        if max_failures:
            self._budgets.put(first, self.graph.next_id, _Budget(first, self.graph.next_id, max_failures))
        for tasks in submitted:
            self._admit(Block(tasks.template, first, tasks.count, tasks.args, tasks.index, self._epoch), tasks)
            first += tasks.count

    def update(self, spans: list[Span], change: WhenUpdate) -> str | None:
        """Give the reason, if it is refused."""
        prepared = self.agenda.prepare(spans, change)
        if isinstance(prepared, str):
            return prepared
        self._actions += [Write(Updated(*span, prepared[1])) for span in prepared[0]]
        self.agenda.update(*prepared)
        return None

    def release_cores(self, spans: list[Span]) -> None:
        self.below.release_cores(spans)
        if self.replicas:
            self.replicas.release_cores(spans)

    def mark(self, spans: list[Span], mark: m.Cancellation) -> None:
        for span in spans:
            self.agenda.intents.take(*span)
        self.recall(spans, mark)

    def recall(self, spans: list[Span], mark: m.Cancellation) -> None:
        for span in spans:
            blocked = [gate.block.part(first, end) for first, end, gate in self.graph.blocked.take(*span)]
            for block in blocked + self._rations.queue.remove(*span):
                self._cancelled(block, block.first, block.end, mark)
        self.below.cancel(spans, mark)
        if self.replicas:
            self.replicas.cancel(spans, mark)

    def advance(self) -> bool:
        """Do what this turn's events have made possible. Tell whether that may have made more possible."""
        below, graph = self.below, self.graph
        if below.is_recovering:
            below.try_finish_recovery()
        while self._doomed or self.agenda.advance():
            while self._doomed:
                gate, id = self._doomed.popleft()
                for block in graph.unblock(gate):
                    verb = "failed" if graph.ended.at(id) == "failed" else "was cancelled"
                    self._end(block, block.first, block.end, Failure("dependency", f"task {id} {verb}"))
        if len(self._rations.queue):
            for block in self._rations.release():
                self._hand_down(block)
        return bool(self.replicas and self.replicas.advance(self.agenda.now))

    def drop_unfit(self) -> None:
        """Fail the waiting tasks that the nodes, now that they are known, cannot hold."""
        for needs in self.below.waiting_shapes():
            if reason := self.prospects.why_unfit(needs, needs.seconds):
                for block in self.below.drop_waiting(needs):
                    self._rations.take(needs, -block.count)
                    self._end(block, block.first, block.end, Failure("unfit", reason))

    # From the agenda.

    def readmit(self, block: Block, tasks: Submission) -> None:
        self._admit(self._requeue(block, ran=False), tasks)

    def release(self, block: Block, stale: bool) -> None:
        self._enqueue(self._requeue(block, ran=False) if stale else block)

    def give_up(self, block: Block, failure: Failure) -> None:
        self._end(block, block.first, block.end, failure)

    # Through the graph.

    def _admit(self, block: Block, tasks: Submission, ready: Callable[[Block], None] | None = None) -> None:
        """Put new tasks behind a gate, or in the queue."""
        if block.template.reused:
            self.graph.reused += block.count
            self._end(block, block.first, block.end, None, block.args if block.template.collect else None)
            return
        needs = block.template.needs
        reason = self.prospects.why_unfit(needs, block.template.least_seconds)
        reason = reason or (block.template.copies.why_not(needs) if block.template.copies else None)
        if reason := reason or (self._rations.why_unfit(needs) if needs.resources else None):
            self._end(block, block.first, block.end, Failure("unfit", reason))
            return
        if block.template.name or block.template.when:
            self.agenda.note(block)
        if tasks.after or tasks.inputs:
            graph = self.graph
            gate = BlockedTasks(block, [value or by_id(id) for id, value in tasks.inputs], tasks)
            gate.missing, bad = graph.wait([(id, id + count) for id, count in tasks.after], (gate, None))
            for position, (id, value) in enumerate(tasks.inputs):
                if value is None:
                    missing, failed = graph.wait([(id, id + 1)], (gate, position))
                    gate.missing, bad = gate.missing + missing, bad or failed
            if gate.missing or bad:
                graph.blocked.put(block.first, block.end, gate)
                if bad:
                    gate.missing += 1  # so that it never opens
                    self._doomed.append((gate, bad))
                return
            block = replace(block, inputs=gate.inputs or None)
        (self.agenda.hold if block.template.when else ready or self._enqueue)(block)

    def _enqueue(self, block: Block) -> None:
        if block.template.needs.resources:
            self._rations.queue.push(block)
        else:
            self._hand_down(block)

    def _hand_down(self, block: Block) -> None:
        if block.template.copies:
            self.replicate().admit(block)
        else:
            self.below.enqueue(block)

    def _requeue(self, block: Block, ran: bool, needs: Needs | None = None) -> Block:
        template = replace(block.template, needs=needs) if needs else block.template
        epoch, attempt = max(block.epoch + 1, self._epoch), block.attempt + ran
        self._actions.append(Write(Requeued(block.first, block.end, epoch, attempt, template.needs)))
        return replace(block, template=template, epoch=epoch, attempt=attempt)

    def _end(
        self, block: Block, first: int, end: int, failure: Failure | None, values: list[bytes] | None = None
    ) -> None:
        self._actions.append(Write(Ended(first, end, block.epoch, failure)))
        for name in self.retries.forget(first, end, failure is None):
            self.below.send_toward(m.Quarantine(name))
        for low, high, listeners in self.graph.end(first, end, state_of(failure)):
            part = values[low - first : high - first] if values and high - low < len(values) else values
            for listener in listeners:
                if isinstance(listener, tuple):
                    self._satisfy(*listener, low, high, failure, part)
                else:
                    self.clients.ended(listener, low, high, failure, part)

    def _satisfy(
        self,
        gate: BlockedTasks,
        input: int | None,
        first: int,
        end: int,
        failure: Failure | None,
        values: list[bytes] | None,
    ) -> None:
        if failure:
            self._doomed.append((gate, first))
            return
        if values and input is not None:
            gate.inputs[input] = values[0]
        gate.missing -= end - first
        if not gate.missing:
            for block in self.graph.unblock(gate):
                proceed = self.agenda.hold if block.template.when else self._enqueue
                proceed(replace(block, inputs=gate.inputs) if gate.inputs else block)

    def _cancelled(self, block: Block, first: int, end: int, mark: m.Cancellation) -> None:
        """A resumed run takes up what was halted, but not what a user has cancelled."""
        halted = mark.mode != "kill" and (mark.resumable or self._is_halted(first))
        for span in self.agenda.returned(block, first, end):
            self._end(block, *span, Failure("halted", "too many tasks failed") if halted else Failure("cancelled"))

    def _is_halted(self, id: int) -> bool:
        budget = self._budgets.at(id)
        return budget is not None and budget.left <= 0

    # From the replicas.

    def write(self, record: Record) -> None:
        self._actions.append(Write(record))

    def notify(self, text: str) -> None:
        self.clients.notify(text)

    def timed(self, template: Template) -> Needs:
        return self.prospects.timed(template)

    def with_more_memory(self, needs: Needs) -> Needs | None:
        return self.retries.with_more_memory(needs)

    def decided(self, block: Block, failure: Failure | None, value: bytes | None) -> None:
        if failure is None:
            self.done(block, block.first, block.end, None if value is None else [value])
        else:
            self._rations.take(block.template.needs, -block.count)
            self.running.take(block.first, block.end)
            self._fail_for_good(block, failure)

    def may_get_nodes(self, needs: Needs) -> bool:
        supplies = self.fleet.supplies.values()
        coming = any(pilot.state != "running" for pilot in self.fleet.live.values())
        live = Counter(pilot.spec for pilot in self.fleet.live.values())
        more = any(not supply.spent and live[supply.offer.spec] < supply.offer.max for supply in supplies)
        joining = self.prospects.is_open or self.prospects.waits_for_joiners(needs)
        return coming or more or joining or not any(node.capacity for node in self.nodes.values())

    # From the dispatcher.

    def started(self, block: Block, first: int, end: int) -> None:
        self.running.assign(first, end, None)
        self.graph.start(first, end)
        self.clients.started(first, end)

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        self.running.take(first, end)
        self._rations.take(block.template.needs, first - end)
        self._end(block, first, end, None, values)

    def failed(
        self, block: Block, first: int, end: int, failure: Failure, mark: m.Cancellation | None, streak: int
    ) -> None:
        self._rations.take(block.template.needs, first - end)
        unrun = failure.cause in ("lost", "cancelled")  # A launcher also cancels what it has been told to drop.
        if mark and (mark.mode == "kill" or unrun):
            self.running.take(first, end)
            self._cancelled(block, first, end, mark)
        elif unrun:
            self._lost(block.part(first, end), failure)
        else:
            self.running.take(first, end)
            self._attempt_failed(block.part(first, end), failure, streak)
        if block.template.cautious and failure.node:
            self.below.send_toward(m.FailureHandled(failure.node, first))

    def _lost(self, block: Block, failure: Failure) -> None:
        needs = self.prospects.timed(block.template)
        for span in self.running.gaps(block.first, block.end):
            self._retry(block.part(*span), ran=False, needs=needs)
        for first, end, _ in self.running.take(block.first, block.end):
            for id in range(first, end):
                if block.template.signal or self.retries.after_loss(id):  # It is made to be interrupted.
                    self._retry(block.part(id, id + 1), ran=True, needs=needs)
                else:
                    self._end(block, id, id + 1, Failure("lost", f"was lost {LOSSES} times", node=failure.node))

    def _attempt_failed(self, block: Block, failure: Failure, streak: int) -> None:
        if failure.shared:  # Try it alone, at no charge, to learn whether it was to blame.
            self._retry(replace(block, template=replace(block.template, executor="process")), ran=True)
        elif failure.cause != "unfit" and (
            needs := self.retries.after_failure(block.first, block.template, failure, streak)
        ):
            self._retry(block, ran=True, needs=needs)
        else:
            self._fail_for_good(block, failure)

    def _fail_for_good(self, block: Block, failure: Failure) -> None:
        self._end(block, block.first, block.end, failure)
        if budget := self._budgets.at(block.first):
            had_some_left = budget.left > 0
            budget.left -= block.count
            if had_some_left and budget.left <= 0:
                self.mark([budget.span], m.WITHDRAWAL)

    def _retry(self, block: Block, ran: bool, needs: Needs | None = None) -> None:
        if self._is_halted(block.first):
            self._cancelled(block, block.first, block.end, m.WITHDRAWAL)
        else:
            self._enqueue(self._requeue(block, ran, needs))


def _dependencies(tasks: Submission) -> list[tuple[int, int]]:
    return [*tasks.after, *((id, 1) for id, value in tasks.inputs if value is None)]
