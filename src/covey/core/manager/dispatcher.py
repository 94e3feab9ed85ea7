"""This module holds the downward half of every manager, the root included: it hands tasks down and answers for them.

- A task is in the queue, or in the placement table, and never in both.
- Nothing is handed out before the turn ends, when all its events are known, nor while the dispatcher recovers.
- The dispatcher never retries. What fails or is lost goes up to the root.

The Dispatcher takes the messages and the requests, and leaves each job to a part: placement_table.py knows where the
tasks are, distributor.py hands them out and takes them back, audit.py and health.py deal with restarts and silence,
gang_scheduler.py runs the tasks that have several nodes, and copy_placer.py places the copies of replicated tasks.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from covey.core.bulk_reports import split_report
from covey.core.children.link import refusal
from covey.core.children.record import ChildRecord
from covey.core.events import Action, SendDown, SpawnChild
from covey.core.manager.audit import Auditor, claimed_block
from covey.core.manager.distributor import Distributor
from covey.core.manager.gang_scheduler import GangScheduler
from covey.core.manager.health import HealthMonitor
from covey.core.manager.load_reports import LoadReports
from covey.core.manager.locality import InputLocality
from covey.core.manager.placement_table import CANCELLED, BulkListener, PlacementTable
from covey.core.task_queue import TaskQueue
from covey.model import tree_messages as m
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Node, TreeSpec
from covey.model.task_notes import Listing
from covey.model.task_spec import Block, Context, Span

if TYPE_CHECKING:
    from covey.core.policy.routing import Router
    from covey.core.policy.runner import PolicyRunner

_CHANGES_NO_LOAD = (m.ValuesKept, m.Printed, m.DataspaceRequest, m.Noted, m.Locate)


class Dispatcher:
    """What the root's dispatcher and a manager's have in common. Each has a subclass, with what only it needs."""

    def __init__(
        self,
        spec: TreeSpec,
        config: TreeConfig,
        listener: BulkListener,
        report: Callable[[m.News], None],
        now: float,
        policies: "PolicyRunner | None" = None,
    ) -> None:
        """The outcomes of tasks go to `listener`, and all other news from below to `report`."""
        self._name = spec.name
        self._report = report
        self._policies = policies
        self._children = {child.name: ChildRecord(child, spec.name, now) for child in spec.children}
        self._router = _make_router(policies, self._children)
        self._queue = policies.new_queue() if policies else TaskQueue()
        self._table = PlacementTable(listener)
        self._gangs = GangScheduler(spec.name, self._children, self._table, not policies or policies.backfill)
        self._auditor = Auditor(self._children, self._table, self._gangs)
        self._health = HealthMonitor(self._children, self._table, self._gangs, config, report, self._restart, now)
        self._load_reports = LoadReports(self._children)
        self._locality = InputLocality(self._queue, self._table.assign)
        self._distributor = Distributor(
            self._children, self._queue, self._table, self._gangs, policies, self._router, self._locality
        )
        if policies:
            policies.watch_children(self._children)
        self._dataspace_routes: dict[str, ChildRecord] = {}  # back to each node that has called a dataspace
        self._listings: dict[int, Listing] = {}  # by id
        self._now = now
        self._paused = False
        self._changed = False  # since tasks were last handed out
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[ChildRecord, Any], None]] = {
            m.Hello: self._on_hello,
            m.AuditReply: self._on_audit_reply,
            m.Started: self._on_started,
            m.Done: self._on_done,
            m.BulkReport: self._on_bulk_report,
            m.Failed: self._on_failed,
            m.Returned: self._on_returned,
            m.NodesChanged: self._on_nodes_changed,
            m.NodeLoads: self._load_reports.accept,
            m.GangGrants: lambda child, message: self._gangs.accept_grants(child, message.grants),
            m.PrefetchTarget: lambda child, message: child.load.set_prefetch_target(message.count),
            m.DurationStats: self._on_duration_stats,
            m.DataspaceRequest: self._on_dataspace_request,
            m.Noted: self._on_noted,
            m.Locate: lambda _, message: report(message),
            m.Printed: lambda _, message: report(message),
            m.ValuesKept: lambda _, message: report(message),
            m.Aborted: lambda _, message: report(message),
        }

    @property
    def alarm(self) -> float:
        """The time by which `watch` must be called again."""
        return min(self._health.next_check, self._locality.alarm)

    @property
    def is_recovering(self) -> bool:
        """Whether it is still finding out which tasks are below, after its own restart."""
        return self._auditor.is_recovering

    @property
    def has_placed_tasks(self) -> bool:
        return self._table.entries.size > 0

    def nodes(self) -> list[Node]:
        """Return all the nodes below."""
        return [node for child in self._children.values() for node in child.visible_nodes()]

    def check(self) -> None:
        self._table.check(self._children.values())
        for block in self._queue:
            assert not self._table.entries.get(block.first, block.end), "a task is both queued and placed"

    # Requests from above.

    def add_context(self, context: Context) -> None:
        """Keep a context, for the children that get tasks which name it."""
        self._table.add_context(context)

    def enqueue(self, block: Block) -> None:
        self._changed = True
        if block.held_inputs:
            self._locality.note_queued(block)
        if block.gang is None:
            self._queue.push(block)
        else:
            self._gangs.pass_on(block)

    def cancel(self, spans: list[Span], cancellation: m.Cancellation) -> None:
        """Cancel tasks. Those in the queue fail at once, and the others when their children have answered."""
        for span in spans:
            for block in self._queue.remove(*span):
                self._table.listener.failed(block, block.first, block.end, CANCELLED, cancellation, 0)
        self._table.cancel(spans, cancellation)
        self._changed = True

    def release_cores(self, spans: list[Span]) -> None:
        """Let other tasks use the cores of these running ones."""
        self._table.release_cores(spans)
        self._changed = True

    def signal(self, message: m.Signal) -> None:
        placements = (placement for span in message.spans for _, _, placement in self._table.entries.get(*span))
        for child in dict.fromkeys(placement.child for placement in placements):
            if child:
                child.link.send(message)

    def send_toward(self, message: m.FailureHandled | m.FreeValues | m.Quarantine) -> None:
        """Send a message on its way to the node that it names."""
        for child in self._children.values():
            if message.node in child.subtree.nodes:
                child.link.send(message)

    def send_to_all(self, message: m.DropShared) -> None:
        for child in self._children.values():
            child.link.send(message)

    def answer_dataspace_call(self, reply: m.DataspaceReply) -> None:
        if child := self._dataspace_routes.get(reply.node):
            child.link.send(reply)

    def update_listings(self, listings: list[Listing]) -> None:
        """Tell all launchers how these actors and services stand."""
        self._listings.update((listing.id, listing) for listing in listings)
        self._gangs.avoid_holdings([listing for listing in self._listings.values() if listing.held])
        self._distributor.update_listings(list(self._listings.values()))
        self._changed = True
        for child in self._children.values():
            if child.pending_audit is None:
                child.link.send(m.Listings(listings))

    def set_paused(self, paused: bool) -> None:
        """Have all launchers start no more tasks, or start them again."""
        self._paused = paused
        for child in self._children.values():
            child.link.send(m.Pause(paused))

    def stop(self) -> None:
        """Tell the children that the run is over, in place of all else that they were to hear in this turn."""
        self._queue.clear()
        self._gangs.forget_all()
        self._actions = [action for action in self._actions if not isinstance(action, SpawnChild)]
        for child in self._children.values():
            child.link.discard_unsent()
            child.link.send(m.Stop())
        self._changed = False

    # Events from below.

    def receive(self, packet: m.Packet, now: float) -> None:
        self._now = now
        child = self._children.get(packet.node)
        if child is None:  # It is a dynamic child that has been given up.
            self._actions.append(SendDown(refusal(packet, m.Dismiss())))
            return
        link = child.link
        messages = link.receive(packet, now)
        if isinstance(messages, m.Packet):
            if not link.is_open:
                child.lose_session()
            self._actions.append(SendDown(messages))
            return
        if child.state != "up" and link.is_open and link.last_heard == now:
            self._health.mark_up(child, now)
            self._changed = True
        for message in messages:
            kind = type(message)
            if kind not in _CHANGES_NO_LOAD:
                self._changed = True
            self._handlers[kind](child, message)

    def child_exited(self, name: str, now: float) -> None:
        self._now = now
        self._health.child_exited(self._children[name], now)
        self._changed = True

    def _on_hello(self, child: ChildRecord, message: m.Hello) -> None:
        child.load.set_prefetch_target(0)
        self._auditor.audit(child, self._paused)

    def _on_audit_reply(self, child: ChildRecord, reply: m.AuditReply) -> None:
        if reply.number == child.pending_audit:
            child.end_audit()
            self._on_nodes_changed(child, m.NodesChanged(reply.nodes))
            self._auditor.accept_reply(child, reply, self._now)
            self._load_reports.ask_again(child)
            if self._listings:
                child.link.send(m.Listings(list(self._listings.values())))

    def _on_started(self, child: ChildRecord, message: m.Started) -> None:
        child.allow_take_back()
        self._table.note_started(child, message.first, message.end, message.epoch)

    def _on_done(self, child: ChildRecord, message: m.Done) -> None:
        child.note_success()
        for first, end, placement in self._table.settle(child, message.first, message.end, message.epoch):
            if self._router:
                self._router.ended(child, placement.block.part(first, end), succeeded=True)
            values = message.values
            if values is not None and end - first < len(values):
                values = values[first - message.first : end - message.first]
            self._table.listener.done(placement.block, first, end, values)

    def _on_bulk_report(self, child: ChildRecord, report: m.BulkReport) -> None:
        if report.done:
            child.note_success()
        child.allow_take_back()
        may_hold = child.pending_audit is None and not (self._router and self._router.hears_of_ends)
        for part, placement in split_report(report, self._table.entries):
            if not (may_hold and self._table.hold(child, part, placement)):
                for message in part.as_messages():
                    self._handlers[type(message)](child, message)

    def _on_failed(self, child: ChildRecord, message: m.Failed) -> None:
        child.allow_take_back()
        settled = self._table.settle(child, message.first, message.end, message.epoch)
        for first, end, placement in settled:
            if self._router:
                self._router.ended(child, placement.block.part(first, end), succeeded=False)
            failure = self._gangs.true_cause(first, message.failure) if placement.is_gang else message.failure
            self._table.listener.failed(placement.block, first, end, failure, placement.cancellation, message.streak)
        if not settled and message.failure.node:  # Its launcher may be waiting for an answer, and nobody else knows.
            child.link.send(m.FailureHandled(message.failure.node, message.first))

    def _on_returned(self, child: ChildRecord, message: m.Returned) -> None:
        if child.pending_audit is not None:
            return  # The audit will find them missing.
        child.note_returned(anything=bool(message.blocks))
        for block in message.blocks:
            for first, end, placement in self._table.settle(child, block.first, block.end, block.epoch):
                if placement.cancellation:
                    self._table.listener.failed(block, first, end, CANCELLED, placement.cancellation, 0)
                else:
                    self._locality.note_returned(child, block)
                    self._requeue(replace(block.part(first, end), awaited=placement.block.awaited))

    def _on_nodes_changed(self, child: ChildRecord, message: m.NodesChanged) -> None:
        child.update_nodes(message.nodes)
        self._report(message)

    def _on_duration_stats(self, child: ChildRecord, message: m.DurationStats) -> None:
        if self._policies:
            self._policies.add_durations(message)

    def _on_dataspace_request(self, child: ChildRecord, request: m.DataspaceRequest) -> None:
        placement = self._table.entries.at(request.id)
        if placement and placement.child in (child, None):
            self._dataspace_routes[request.node] = child
            self._report(request)

    def _on_noted(self, child: ChildRecord, message: m.Noted) -> None:
        placement = self._table.entries.at(message.id)
        if placement and placement.child in (child, None) and placement.block.epoch == message.epoch:
            self._report(message)

    def _requeue(self, block: Block) -> None:
        """Let tasks that have been taken back wait here again."""
        self._queue.push(block)

    def _restart(self, name: str, is_overdue: bool) -> None:
        self._actions.append(SpawnChild(name, is_overdue))

    # The end of a turn: first `watch`, then the owner's own decisions, and then `flush`.

    def watch(self, now: float) -> None:
        """Check the children's health, revise the order of the queue, and move the gangs on."""
        self._now = now
        if now >= self._health.next_check:
            self._on_heartbeat(now)
        if now >= self._locality.alarm:
            self._locality.alarm = math.inf
            self._changed = True
        if self._policies:
            self._policies.revise_ranks(now)
            for message in self._policies.take_news():
                self._report(message)
        if self._gangs.owned and self._changed and not self._auditor.is_recovering:
            self._gangs.review(self._paused, now)

    def flush(self, actions: list[Action]) -> None:
        """Hand out what can be, and add to `actions` all that is to be sent or started."""
        policy_has_failed = self._policies and self._policies.fault
        if self._changed and not self._auditor.is_recovering and not policy_has_failed:
            self._changed = False
            self._distributor.distribute(self._now)
        if self._actions:
            actions += self._actions
            self._actions.clear()
        for child in self._children.values():
            if child.link.outbox:
                actions.append(SendDown(child.link.flush()))

    def _on_heartbeat(self, now: float) -> None:
        self._changed = True
        self._health.check_children(now)


class ManagerDispatcher(Dispatcher):
    """The dispatcher of a manager below the root. It also gives the answers that the manager owes its parent."""

    @property
    def has_waiting_tasks(self) -> bool:
        return len(self._queue) > 0

    @property
    def has_idle_cores(self) -> bool:
        return any(child.load.core_share < 1 for child in self._children.values())

    @property
    def reports_loads(self) -> bool:
        return self._load_reports.are_on

    def has_placed_any_of(self, first: int, end: int) -> bool:
        return self._table.entries.first_between(first, end) is not None

    def await_tasks(self, message: m.Await) -> None:
        self._queue.await_tasks(message.first, message.end, message.together)
        self._table.await_tasks(message)

    def prefetch_target(self) -> int:
        """Return how many tasks the children would like, beyond those that fill their cores twice."""
        return sum([child.load.prefetch_target for child in self._children.values()])

    def begin_recovery(self, audit: m.Audit) -> None:
        """Forget all tasks, and find out which of those that the parent claims are below."""
        self._paused = audit.paused
        for context in audit.contexts:
            self.add_context(context)
        if self._policies:
            self._policies.report_again()
        self._queue.clear()
        self._load_reports.reset()
        self._auditor.begin_recovery([claimed_block(claim) for claim in audit.claims], audit.paused, audit.thorough)

    def finish_recovery(self, number: int, own_node: Node) -> m.AuditReply | None:
        """Return the reply to the parent's audit, or None while not enough children have replied to theirs."""
        if self._auditor.finish_recovery() is None:
            return None
        self._changed = True
        blocks = [placement.block.part(first, end) for first, end, placement in self._table.entries]
        return m.AuditReply(
            number,
            [replace(block, args=None, inputs=None, held_inputs=()) for block in blocks],
            [own_node, *self.nodes()],
            tuple(self._gangs.inherited_requests()),
            tuple(self._gangs.inherited_grants()),
        )

    def answer_take_back(self, request: m.TakeBack) -> m.Returned | None:
        """Return tasks from the queue, or else None while children are being asked for some."""
        blocks = self._queue.pop_blocks(request.needs, request.count)
        if not blocks and self._distributor.take_back(request.needs, request.count):
            return None
        return m.Returned(blocks)

    def inherit_gang_requests(self, requests: list[m.GangRequest]) -> None:
        self._gangs.inherit(requests)
        self._changed = True

    def inherited_gang_grants(self) -> list[m.GangGrant]:
        return self._gangs.inherited_grants() if self._gangs.requests else []

    def switch_load_reports(self, on: bool) -> None:
        self._load_reports.switch(on)

    def next_load_report(self) -> m.NodeLoads | None:
        return self._load_reports.next_report()


def _make_router(policies: "PolicyRunner | None", children: dict[str, ChildRecord]) -> "Router | None":
    if not policies or not policies.routing:
        return None
    from covey.core.policy.routing import Router

    return Router(policies, policies.routing, children)
