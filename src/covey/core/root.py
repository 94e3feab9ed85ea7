"""The root: a dispatcher that owns the task graph, and serves clients.

- Every task ends exactly once, in `_end`. The record of it is written before anybody is told.
- An unended task is blocked in the graph, or waits for a run-wide resource, or is with the dispatcher.
- Only the root hands a task out again, always in a new epoch, which is written first. Each incarnation of the
  root has epochs of its own, so a record that a power cut has lost cannot lead to one epoch being used twice.
- A task is cancelled only if a client asked, or its submission ran out of `max_failures`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from covey.core.clients import Client
from covey.core.dispatcher import Dispatcher
from covey.core.events import (
    Action,
    ChildExited,
    ChildSent,
    ClientLeft,
    ClientSent,
    Drained,
    Event,
    Exit,
    Interrupted,
    Publish,
    Tell,
    Write,
)
from covey.core.graph import Gate, Graph, Waiter
from covey.core.history import History
from covey.core.rations import Rations, throttle_size
from covey.core.retries import LOSSES, Retries
from covey.model import limits
from covey.model import messages as m
from covey.model import requests as r
from covey.model.nodes import Capacity, Node, why_unfit
from covey.model.ranges import RangeMap, merge_spans
from covey.model.records import (
    Defined,
    Ended,
    Requeued,
    RunState,
    Settings,
    Submitted,
    Tally,
    by_id,
    state_of,
)
from covey.model.tasks import Block, Failure, Needs, Span, Tasks

_EPOCHS = 1 << 24  # for each incarnation of the root


class _Budget:
    """How many more failures a submission may have."""

    def __init__(self, first: int, end: int, left: int) -> None:
        self.span, self.left = (first, end), left


class Root:
    def __init__(self, node: Node, incarnation: int, settings: Settings, history: History, now: float) -> None:
        self._below = Dispatcher(settings.plan, settings, self, now)
        self._graph = Graph()
        self._rations = Rations(dict(settings.resources))
        self._nodes = {each.name: each for each in (node, *self._below.nodes())}
        self._capacities = list({each.capacity: None for each in self._nodes.values() if each.capacity})
        self._left: list[Capacity] | None = None  # those of the nodes that remain, once any is lost
        self._retries = Retries(self._nodes)
        self._epoch = (incarnation - 1) * _EPOCHS
        self._clients: dict[int, Client] = {}
        self._running: RangeMap[None] = RangeMap()
        self._budgets: RangeMap[_Budget] = RangeMap()
        self._doomed: deque[tuple[Gate, int]] = deque()  # gates, each with a dependency that did not succeed
        self._idle_waiters: list[Waiter] = []
        self._paused = self._closing = self._over = False
        self._tally: Tally | None = None
        self._nodes_changed = True
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[Any, float], None]] = {
            Drained: self._on_drained,
            ClientSent: self._on_client_sent,
            ClientLeft: lambda event, _: self._forget(event.client),
            ChildSent: lambda event, now: self._below.receive(event.packet, now),
            ChildExited: lambda event, now: self._below.child_exited(event.name, now),
            Interrupted: lambda event, _: self._close(event.reason),
        }
        self._requests: dict[type, Callable[[Any, int], None]] = {
            r.Submit: self._on_submit,
            r.Seen: lambda request, client: self._clients[client].seen(request.count),
            r.Define: self._on_define,
            m.Mark: lambda request, _: self._mark(request.spans, request.mark),
            r.Watch: self._on_watch,
            r.Wait: self._on_wait,
            r.Close: self._on_close,
        }
        self._resume(history)

    @property
    def alarm(self) -> float:
        return self._below.alarm

    def handle(self, event: Event, now: float) -> list[Action]:
        if not self._over:
            self._handlers[type(event)](event, now)
        actions, self._actions = self._actions, []
        return actions

    def check(self) -> None:
        self._below.check()
        held = self._graph.blocked.size + len(self._rations.queue) + len(self._below.queue) + self._below.placed.size
        assert held == self._graph.live, "a task is nowhere, or in two places"

    def _resume(self, history: History) -> None:
        """Keep what succeeded or was cancelled by a user. What was handed out may still be running: audit it."""
        graph = self._graph
        graph.next_id = history.next_id
        self._below.contexts.update((context.key, context) for context in history.contexts)
        self._actions += map(Write, history.adopted)
        for first, end, record in history.ended:
            if record.failure is None or record.failure.cause == "cancelled":
                graph.end(first, end, state_of(record.failure))
        for first, end, most in history.budgets:
            self._budgets.put(first, end, _Budget(first, end, most))
        suspects: list[Block] = []
        for block, tasks in [item for span in graph.ended.gaps(1, graph.next_id) for item in history.blocks(*span)]:
            for first, end, record in history.ended.get(block.first, block.end):
                ran = record.failure is not None and bool(record.failure.node)
                self._admit(self._requeue(block.part(first, end), ran), tasks)
            for span in history.ended.gaps(block.first, block.end):
                if any(graph.ended.gaps(first, first + count) for first, count in _dependencies(tasks)):
                    self._admit(self._requeue(block.part(*span), ran=False), tasks)
                else:
                    self._admit(block.part(*span), tasks, suspects.append)
        for first, end, _ in history.running:
            self._running.put(first, end, None)
        for block in suspects:
            self._rations.take(block.template.needs, block.count)
        waiting = list(self._below.queue)
        self._below.start_over(suspects, paused=False)
        for block in waiting:
            self._below.enqueue(block)

    # From clients.

    def _on_client_sent(self, event: ClientSent, now: float) -> None:
        if event.client not in self._clients:
            self._clients[event.client] = Client()
        for request in event.requests:
            if not self._over:
                self._requests[type(request)](request, event.client)

    def _forget(self, client: int) -> None:
        self._clients.pop(client, None)

    def _on_define(self, request: r.Define, client: int) -> None:
        if request.context.key not in self._below.contexts:
            self._below.contexts[request.context.key] = request.context
            self._actions.append(Write(Defined(request.context)))

    def _on_submit(self, request: r.Submit, number: int) -> None:
        client, graph = self._clients[number], self._graph
        first, count = graph.next_id, sum([tasks.count for tasks in request.tasks])
        for tasks in request.tasks:
            if bad := [id + n - 1 for id, n in tasks.after if id > 0 and id + n > first]:
                client.outbox.append(r.Refused(f"there is no task {bad[0]} to wait for"))
                return
        client.number(first, count)
        graph.next_id += count
        resolved = [_resolve(tasks, client, graph, first, request.max_failures) for tasks in request.tasks]
        self._actions.append(Write(Submitted(first, self._epoch, resolved, request.max_failures)))
        client.outbox.append(r.Accepted(first))
        if request.max_failures:
            self._budgets.put(first, graph.next_id, _Budget(first, graph.next_id, request.max_failures))
        if resolved[0].template.collect:
            graph.listen(first, graph.next_id, number)
        for tasks in resolved:
            self._admit(Block(tasks.template, first, tasks.count, tasks.args, tasks.index, self._epoch), tasks)
            first += tasks.count

    def _on_watch(self, request: r.Watch, number: int) -> None:
        client, id = self._clients[number], request.id
        if not 0 < id < self._graph.next_id:
            client.outbox.append(r.Refused(f"there is no task {id}", request.ticket))
            return
        ended = self._graph.ended.at(id) is not None
        client.outbox.append(r.Answer(request.ticket, ended=ended))
        if not ended:
            self._graph.listen(id, id + 1, number)
        if self._running.get(id, id + 1):
            client.outbox.append(r.Running(id, id + 1))

    def _on_wait(self, request: r.Wait, number: int) -> None:
        waiter = Waiter(number, request.ticket)
        if request.spans is None:
            self._idle_waiters.append(waiter)
            return
        last = max((end - 1 for _, end in request.spans), default=0)
        if last >= self._graph.next_id:
            self._clients[number].outbox.append(r.Refused(f"there is no task {last}", request.ticket))
            return
        waiter.missing, bad = self._graph.wait(merge_spans(request.spans), waiter)
        self._progress(waiter, 0, bad is None)

    def _on_close(self, request: r.Close, number: int) -> None:
        if request.when_done:
            self._closing = True
        else:
            self._close("the run was stopped" if self._graph.live else "")

    def _mark(self, spans: list[Span], mark: int) -> None:
        if mark != m.LEND:
            for span in spans:
                blocked = [gate.block.part(first, end) for first, end, gate in self._graph.blocked.take(*span)]
                for block in blocked + self._rations.queue.remove(*span):
                    self._cancelled(block, block.first, block.end)
        self._below.mark(spans, mark)

    # Through the graph.

    def _admit(self, block: Block, tasks: Tasks, ready: Callable[[Block], None] | None = None) -> None:
        """Put new tasks behind a gate, or in the queue."""
        needs = block.template.needs
        if reason := self._why_unfit(needs):
            self._end(block, block.first, block.end, Failure("unfit", reason))
            return
        if tasks.after or tasks.inputs:
            graph = self._graph
            gate = Gate(block, [value or by_id(id) for id, value in tasks.inputs])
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
        (ready or self._enqueue)(block)

    def _why_unfit(self, needs: Needs) -> str | None:
        for capacity in self._capacities:
            if capacity.slots(needs):
                return self._rations.why_unfit(needs) if needs.resources else None
        return why_unfit(needs, self._capacities)

    def _enqueue(self, block: Block) -> None:
        if block.template.needs.resources:
            self._rations.queue.push(block)
        else:
            self._below.enqueue(block)

    def _requeue(self, block: Block, ran: bool, needs: Needs | None = None) -> Block:
        template = replace(block.template, needs=needs) if needs else block.template
        epoch, attempt = max(block.epoch + 1, self._epoch), block.attempt + ran
        self._actions.append(Write(Requeued(block.first, block.end, epoch, attempt, template.needs)))
        return replace(block, template=template, epoch=epoch, attempt=attempt)

    def _end(
        self, block: Block, first: int, end: int, failure: Failure | None, values: list[bytes] | None = None
    ) -> None:
        self._actions.append(Write(Ended(first, end, block.epoch, failure)))
        for name in self._retries.forget(first, end, failure is None):
            self._below.send_toward(m.SetAside(name))
        for low, high, listeners in self._graph.end(first, end, state_of(failure)):
            part = values[low - first : high - first] if values and high - low < len(values) else values
            for listener in listeners:
                if isinstance(listener, tuple):
                    self._satisfy(*listener, low, high, failure, part)
                elif isinstance(listener, Waiter):
                    self._progress(listener, high - low, failure is None)
                elif client := self._clients.get(listener):
                    if failure:
                        client.outbox.append(r.Failures(low, high, failure))
                    else:
                        client.send_bulk(r.Results(low, high, part))

    def _satisfy(
        self,
        gate: Gate,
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
            for block in self._graph.unblock(gate):
                self._enqueue(replace(block, inputs=gate.inputs) if gate.inputs else block)

    def _progress(self, waiter: Waiter, count: int, succeeded: bool) -> None:
        waiter.missing -= count
        waiter.succeeded &= succeeded
        if not waiter.missing and (client := self._clients.get(waiter.client)):
            client.outbox.append(r.Answer(waiter.ticket, waiter.succeeded))

    def _cancelled(self, block: Block, first: int, end: int) -> None:
        budget = self._budgets.at(first)
        halted = budget is not None and budget.left <= 0
        self._end(block, first, end, Failure("halted", "too many tasks failed") if halted else Failure("cancelled"))

    # From the dispatcher.

    def started(self, block: Block, first: int, end: int) -> None:
        self._running.assign(first, end, None)
        for low, high, client in self._collectors(first, end):
            client.outbox.append(r.Running(low, high))

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        self._running.take(first, end)
        self._rations.take(block.template.needs, first - end)
        self._end(block, first, end, None, values)

    def failed(self, block: Block, first: int, end: int, failure: Failure, mark: int, streak: int) -> None:
        self._rations.take(block.template.needs, first - end)
        unrun = failure.cause in (
            "lost",
            "cancelled",
        )  # a launcher also cancels what it has been told to drop
        if mark & m.KILL or (mark & m.WITHDRAW and unrun):
            self._running.take(first, end)
            self._cancelled(block, first, end)
        elif unrun:
            self._lost(block.part(first, end), failure)
        else:
            self._running.take(first, end)
            self._attempt_failed(block.part(first, end), failure, streak)
        if block.template.cautious and failure.node:
            self._below.send_toward(m.Proceed(failure.node, first))

    def _lost(self, block: Block, failure: Failure) -> None:
        for span in self._running.gaps(block.first, block.end):
            self._retry(block.part(*span), ran=False)
        for first, end, _ in self._running.take(block.first, block.end):
            for id in range(first, end):
                if self._retries.after_loss(id):
                    self._retry(block.part(id, id + 1), ran=True)
                else:
                    self._end(block, id, id + 1, Failure("lost", f"was lost {LOSSES} times", node=failure.node))

    def _attempt_failed(self, block: Block, failure: Failure, streak: int) -> None:
        if failure.shared:  # Try it alone, at no charge, to learn whether it was to blame.
            self._retry(replace(block, template=replace(block.template, executor="process")), ran=True)
        elif needs := self._retries.after_failure(block.first, block.template, failure, streak):
            self._retry(block, ran=True, needs=needs)
        else:
            self._end(block, block.first, block.end, failure)
            if budget := self._budgets.at(block.first):
                budget.left -= 1
                if budget.left == 0:
                    self._mark([budget.span], m.WITHDRAW)

    def _retry(self, block: Block, ran: bool, needs: Needs | None = None) -> None:
        if (budget := self._budgets.at(block.first)) and budget.left <= 0:
            self._cancelled(block, block.first, block.end)
        else:
            self._enqueue(self._requeue(block, ran, needs))

    def heard(self, message: m.Changed | m.Printed | m.Aborted) -> None:
        if isinstance(message, m.Changed):
            self._nodes.update((node.name, node) for node in message.nodes)
            self._nodes_changed = True
            if self._left is not None or any(node.state == "lost" for node in message.nodes):
                left = (node for node in self._nodes.values() if node.state not in ("lost", "sick"))
                self._left = list({node.capacity: None for node in left if node.capacity})
            for node in message.nodes:
                if node.state == "up" and node.name in self._retries.sick:
                    self._below.send_toward(m.SetAside(node.name))
        elif isinstance(message, m.Printed):
            for _, _, client in self._collectors(message.id, message.id + 1):
                if client.backlog < limits.BACKLOG_BYTES // 2:
                    client.send_bulk(message)
        else:
            self._close(message.reason)

    def _collectors(self, first: int, end: int) -> list[tuple[int, int, Client]]:
        found = self._graph.collectors(first, end)
        return [(low, high, self._clients[number]) for low, high, number in found if number in self._clients]

    # Deciding.

    def _on_drained(self, event: Drained, now: float) -> None:
        below, graph = self._below, self._graph
        below.watch(now)
        if below.auditing and (missing := below.finish_audit()) is not None:
            for block in missing:
                self.failed(block, block.first, block.end, Failure("lost"), 0, 0)
        while self._doomed:
            gate, id = self._doomed.popleft()
            for block in graph.unblock(gate):
                verb = "failed" if graph.ended.at(id) == "failed" else "was cancelled"
                self._end(block, block.first, block.end, Failure("dependency", f"task {id} {verb}"))
        if len(self._rations.queue):
            for block in self._rations.release():
                below.enqueue(block)
        if self._paused != any(client.backlog > limits.BACKLOG_BYTES for client in self._clients.values()):
            self._paused = not self._paused
            below.broadcast(m.Pause(self._paused))
        while self._idle_waiters and not graph.live:
            self._progress(self._idle_waiters.pop(), 0, graph.counts["done"] == graph.ended.size)
        if self._closing and not graph.live:
            self._close("")
        elif reason := self._stranded():
            self._close(reason)
        else:
            self._flush("running")

    def _stranded(self) -> str | None:
        if len(self._below.queue) and self._left is not None:
            for needs in self._below.queue.shapes():
                if not any(capacity.slots(needs) for capacity in self._left):
                    id = self._below.queue.head(needs).first
                    return f"every node that could run task {id} has been lost"
        return None

    def _flush(self, state: RunState) -> None:
        self._below.flush(self._actions)
        counts, running = self._graph.counts, self._running.size if state == "running" else 0
        tally = Tally(state, self._graph.live - running, running, counts["done"], counts["failed"], counts["cancelled"])
        if tally != self._tally or self._nodes_changed:
            self._actions.append(Publish(tally, list(self._nodes.values()) if self._nodes_changed else None))
            self._tally, self._nodes_changed = tally, False
        for number, client in self._clients.items():
            if client.outbox:
                self._actions.append(Tell(number, client.outbox))
                client.outbox = []

    def _close(self, reason: str) -> None:
        if self._over:
            return
        self._over = True
        graph = self._graph
        self._below.stop()
        for client in self._clients.values():
            client.outbox.append(r.Closed(reason))
        for name, node in self._nodes.items():
            self._nodes[name] = node if node.state in ("lost", "sick") else replace(node, state="stopped")
        self._nodes_changed = True
        self._flush("stopped" if graph.live else "done" if graph.counts["done"] == graph.ended.size else "failed")
        self._actions.append(Exit(reason))


def _dependencies(tasks: Tasks) -> list[tuple[int, int]]:
    return [*tasks.after, *((id, 1) for id, value in tasks.inputs if value is None)]


def _resolve(tasks: Tasks, client: Client, graph: Graph, first: int, max_failures: int) -> Tasks:
    """Make a submission stand on its own: with absolute ids, and the results that the client has yet to see."""
    template = tasks.template
    if max_failures or template.needs.resources:
        own = tuple((f"{name}@{first}" if throttle_size(name) else name, n) for name, n in template.needs.resources)
        template = replace(template, needs=replace(template.needs, resources=own), cautious=bool(max_failures))
    elif not tasks.after and not tasks.inputs:
        return tasks
    after = tuple(span for id, count in tasks.after for span in client.resolve(id, count))
    inputs = []
    for own_id, value in tasks.inputs:
        id = client.resolve(own_id)[0][0]
        inputs.append((id, value or (client.unseen_value(id) if graph.ended.at(id) == "done" else None)))
    return Tasks(template, tasks.count, tasks.args, tasks.index, after, tuple(inputs))
