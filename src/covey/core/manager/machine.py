"""A manager below the root: a dispatcher whose tasks come from a parent.

- It stores nothing. Each audit from above makes it forget all, and rebuild its ledger from its children's answers.
- It passes outcomes up as they come, merged into ranges where nobody waits for a value.
- It answers a take-back from its own queue, or else with what its children return.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from covey.core.events import Action, ChildExited, ChildSent, Event, Exit, Interrupted, ParentSent, TurnEnded
from covey.core.manager.dispatcher import Dispatcher
from covey.core.parent_link import ParentLink
from covey.model import tree_messages as m
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Node, TreeSpec
from covey.model.task_spec import Block, Failure

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner


class Manager:
    def __init__(
        self,
        node: Node,
        epoch: int,
        plan: TreeSpec,
        settings: TreeConfig,
        now: float,
        steering: "PolicyRunner | None" = None,
    ) -> None:
        self._node = node
        self._uplink = ParentLink(node.name, epoch, settings, sum(bool(p.hardware) for p in plan.walk()), now)
        self._below = Dispatcher(plan, settings, self, self._heard, now, steering)
        self._audit = 0
        self._owed: m.TakeBack | None = None
        self._pulls = settings.pulled or bool(settings.routing and settings.routing.pulls)
        self._grants: list[m.GangGrant] = []  # as last told
        self._changes: dict[str, Node] = {}
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[Any, float], None]] = {
            TurnEnded: self._on_drained,
            ParentSent: self._on_parent_sent,
            ChildSent: lambda event, now: self._below.receive(event.packet, now),
            ChildExited: lambda event, now: self._below.child_exited(event.name, now),
            Interrupted: lambda event, _: self._actions.append(Exit(event.reason, alone=True)),
            m.Audit: self._on_audit,
            m.Assign: self._on_assign,
            m.TakeBack: self._on_take_back,
            m.GangRequests: lambda message, _: self._below.inherit(message.holds),
            m.Mark: lambda message, _: self._below.mark(message.spans, message.mark),
            m.Signal: lambda message, _: self._below.signal(message),
            m.FailureHandled: lambda message, _: self._below.send_toward(message),
            m.Quarantine: lambda message, _: self._below.send_toward(message),
            m.Pause: lambda message, _: self._below.broadcast(message),
            m.DataspaceReply: lambda message, _: self._below.answer(message),
            m.Stop: self._on_stop,
            m.Dismiss: lambda *_: self._actions.append(Exit("replaced by a newer incarnation", alone=True)),
        }

    @property
    def alarm(self) -> float:
        return min(self._uplink.alarm, self._below.alarm)

    def handle(self, event: Event, now: float) -> list[Action]:
        self._handlers[type(event)](event, now)
        actions, self._actions = self._actions, []
        return actions

    def check(self) -> None:
        self._below.check()

    # From the parent.

    def _on_parent_sent(self, event: ParentSent, now: float) -> None:
        for message in self._uplink.receive(event.packet, now):
            self._handlers[type(message)](message, now)

    def _on_audit(self, message: m.Audit, now: float) -> None:
        self._audit, self._owed = message.number, None
        self._below.contexts.update((context.key, context) for context in message.contexts)
        self._below.start_over(message.claims, message.paused, message.thorough)

    def _on_assign(self, message: m.Assign, now: float) -> None:
        if message.context:
            self._below.contexts[message.context.key] = message.context
        self._below.enqueue(message.block)

    def _on_take_back(self, message: m.TakeBack, now: float) -> None:
        self._owed = message

    def _on_stop(self, message: m.Stop, now: float) -> None:
        self._below.stop()
        self._below.flush(self._actions)
        self._actions.append(Exit())

    # From the dispatcher.

    def started(self, block: Block, first: int, end: int) -> None:
        if block.template.collect:
            self._uplink.send(m.Started(first, end, block.epoch))
        else:
            self._uplink.note(m.Started, first, end, block.epoch)

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        if values is None:
            self._uplink.note(m.Done, first, end, block.epoch)
        else:
            self._uplink.send(m.Done(first, end, block.epoch, values))

    def failed(self, block: Block, first: int, end: int, failure: Failure, mark: int, streak: int) -> None:
        self._uplink.send(m.Failed(first, end, block.epoch, failure, streak))

    def _heard(self, message: m.News) -> None:
        if isinstance(message, m.NodesChanged):
            self._changes.update((node.name, node) for node in message.nodes)
        else:
            self._uplink.send(message)

    # Deciding.

    def _on_drained(self, event: TurnEnded, now: float) -> None:
        below = self._below
        below.watch(now)
        if self._changes:
            self._uplink.send(m.NodesChanged(list(self._changes.values())))
            self._changes = {}
        if below.auditing and below.finish_audit() is not None:
            held = [replace(p.block.part(first, end), args=None, inputs=None) for first, end, p in below.placed]
            self._grants, holds = below.gangs.grants(), tuple(below.gangs.inherited())
            self._uplink.send(m.AuditReply(self._audit, held, [self._node, *below.nodes()], holds, tuple(self._grants)))
        elif (below.gangs.holds or self._grants) and not below.auditing and below.gangs.grants() != self._grants:
            self._grants = below.gangs.grants()
            self._uplink.send(m.GangGrants(self._grants))
        if self._owed:
            blocks = below.queue.pop_blocks(self._owed.needs, self._owed.count)
            if blocks or not below.take_back(self._owed.needs, self._owed.count):
                self._uplink.send(m.Returned(blocks))
                self._owed = None
        below.flush(self._actions)
        if not len(below.queue):
            self._uplink.hurry(at_once=not below.placed)
        appetite = 2 * sum([child.appetite for child in below.children.values()]) if self._pulls else 0
        self._uplink.flush(now, appetite, self._actions)
