"""The downward half of every manager, the root included: it hands tasks to children and answers for them.

- A task is in the queue, or placed with exactly one child, or a suspect: somewhere below, until an audit tells.
- An outcome counts only if it comes from the child that the task is placed with, and in the task's epoch.
  Anything else is stale, and is dropped.
- A task that is taken back stays placed until the child has returned it.
- A task that a child no longer knows of is passed up as lost. Only the root hands it out again, in a new epoch.
- A task with a team is placed with the child that leads to its first member, from when its holds are asked for.
- Every session with a child opens with an audit, so a restart and a dropped packet are mended in the same way.
"""

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from covey.core.events import Action, SendDown, SpawnChild
from covey.core.manager.child import ChildRecord, ChildState
from covey.core.manager.gangs import Gangs
from covey.core.parent_link import QUIET_BEATS
from covey.core.policy.default_routing import choose_donors, share_out
from covey.core.task_queue import DEPTH, TaskQueue
from covey.model import tree_messages as m
from covey.model.gangs import needs_gang
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import TreeConfig
from covey.model.nodes import ROOT, Hardware, Node, TreeSpec
from covey.model.task_spec import Block, Context, Failure, Needs, Span, Template

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner

RESTARTS = 5
"""How often in a row a child is restarted without finishing a task or lasting a minute."""

_CANCELLED = Failure("cancelled")
_BROKEN = Failure("lost", "a node of its team was lost")
_UNKNOWN = Template()
_SLACK = 1.0  # seconds that a task may take to reach a launcher and start
_NO_PRIORITIES = math.inf, -math.inf


class Placed(Struct, frozen=True, gc=False):
    child: ChildRecord | None  # None: a suspect
    block: Block
    mark: int = 0
    teamed: bool = False  # its holds count as the children's load, and not the task itself


class Above(Protocol):
    """Where outcomes go. Each names the ids `first` to `end`, which lie within the block."""

    def started(self, block: Block, first: int, end: int) -> None: ...
    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None: ...
    def failed(self, block: Block, first: int, end: int, failure: Failure, mark: int, streak: int) -> None: ...


class Dispatcher:
    def __init__(
        self,
        plan: TreeSpec,
        settings: TreeConfig,
        above: Above,
        heard: Callable[[m.News], None],
        now: float,
        steering: "PolicyRunner | None" = None,
    ) -> None:
        self.queue = steering.queue() if steering else TaskQueue()
        self.placed: RangeMap[Placed] = RangeMap()
        self.children = {child.name: ChildRecord(child, plan.name, now) for child in plan.children}
        self.contexts: dict[str, Context] = {}
        self.gangs = Gangs(plan.name, self.children, not steering or steering.backfill)
        self.wanted: dict[Needs, int] = {}  # copies of replicated tasks, for which the root has found no node
        self._ways: dict[str, ChildRecord] = {}  # back to each node that has called a dataspace
        self._steering, self._router = steering, None
        if steering:
            from covey.core.policy.routing import Router

            self._router = steering.routing and Router(steering, steering.routing, self.children)
            steering.watch_children(self.children)
        self.auditing = self._thorough = False
        self._name, self._settings, self._above, self._heard = plan.name, settings, above, heard
        self._push = len(self.children) == 1 or not any(c.is_launcher for c in self.children.values())
        self._now = now
        self._paused = False
        self._audits = 0
        self._suspects = 0
        self._checked = now
        self._changed = False  # since tasks were last routed
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[ChildRecord, Any], None]] = {
            m.Hello: lambda child, _: self._audit(child),
            m.AuditReply: self._on_holding,
            m.GangGrants: lambda child, message: child.set_grants(message.grants),
            m.NodesChanged: lambda child, message: self._update(child, message.nodes),
            m.Started: self._on_started,
            m.Done: self._on_done,
            m.Failed: self._on_failed,
            m.Returned: self._on_returned,
            m.PrefetchTarget: self._on_appetite,
            m.DurationStats: lambda _, message: steering.hear(message) if steering else None,
            m.Printed: lambda _, message: heard(message),
            m.DataspaceRequest: self._on_asked,
            m.Aborted: lambda _, message: heard(message),
        }

    @property
    def alarm(self) -> float:
        return self._checked + self._settings.beat

    def nodes(self) -> list[Node]:
        return [node for child in self.children.values() for node in child.visible_nodes()]

    def check(self) -> None:
        held: dict[tuple[ChildRecord | None, Needs], int] = {}
        for first, end, placed in self.placed:
            if placed.child and not placed.mark & m.LEND and not placed.teamed:
                key = placed.child, placed.block.template.needs
                held[key] = held.get(key, 0) + end - first
        ledger = {(child, needs): n for child in self.children.values() for needs, n in child.held.items()}
        assert held == ledger, "the children's loads are out of step with the tasks placed"
        assert not any(self.placed.get(b.first, b.end) for b in self.queue), "a task is both queued and placed"

    # Pilots, which only the root has.

    def pull(self) -> None:
        """From now on, keep what no child can use soon."""
        self._push = False

    def add_pilot(self, name: str, now: float, hardware: Hardware | None = None) -> None:
        """With hardware, it is a volunteer's launcher."""
        self.children[name] = ChildRecord(TreeSpec(name, hardware), self._name, now, is_pilot=True)

    def remove_pilot(self, name: str) -> None:
        if child := self.children.pop(name, None):
            self._release(child)
            self._changed = True
            self._heard(m.NodesChanged([replace(node, state="stopped") for node in child.nodes.values()]))
            child.send(m.Stop())
            if child.outbox:
                self._actions.append(SendDown(child.flush()))

    def unserved(self) -> dict[Needs, int]:
        """The ready tasks that there is no room for, even with all that is below at work."""
        counts = {needs: self.queue.count(needs) for needs in self.queue.shapes()}
        for child in self.children.values():
            for needs, count in child.held.items():
                counts[needs] = counts.get(needs, 0) + count
        unserved = {needs: count for needs, count in self.wanted.items() if count}
        for needs, count in counts.items():
            plain = replace(needs, avoid=())
            for child in self.children.values():
                held = child.held.get(needs, 0)
                count -= held - child.surplus(needs) + child.spare(plain) if child.ready else held
            if count > 0:
                unserved[plain] = unserved.get(plain, 0) + count
        return unserved

    def can_start(self, needs: Needs) -> bool:
        """Whether a child has the room and the time for it, or may yet show that it has."""
        plain = replace(needs, avoid=())
        children = self.children.values()
        if any(child.slots(plain) or (not child.ready and child.state != "lost") for child in children):
            return True
        coming = any(node.state in ("starting", "quiet") for node in self.nodes())
        return coming or (self._has_time(needs) and self.gangs.could_hold(needs))

    # From above.

    def enqueue(self, block: Block) -> None:
        self._changed = True
        if block.team is None:
            self.queue.push(block)
        elif (child := self.gangs.child_toward(block.team.members[0].node)).ready:
            self._place(block.first, block.end, Placed(child, block, teamed=True))
            self._assign(child, block)
        else:
            self._above.failed(block, block.first, block.end, _BROKEN, 0, 0)

    def inherit(self, holds: list[m.GangRequest]) -> None:
        self.gangs.inherit(holds)
        self._changed = True

    def mark(self, spans: list[Span], mark: int) -> None:
        concerned: dict[ChildRecord, list[Span]] = {}
        for span in spans:
            if mark != m.LEND:
                for block in self.queue.remove(*span):
                    self._above.failed(block, block.first, block.end, _CANCELLED, mark, 0)
            for first, end, placed in self.placed.take(*span):
                self._count(placed, first - end)
                self._place(first, end, replace(placed, mark=placed.mark | mark))
                if placed.child:
                    concerned.setdefault(placed.child, []).append((first, end))
        for child, parts in concerned.items():
            child.send(m.Mark(parts, mark))
        self._changed = True

    def send_toward(self, message: m.FailureHandled | m.Quarantine) -> None:
        for child in self.children.values():
            if message.node in child.nodes:
                child.send(message)

    def signal(self, message: m.Signal) -> None:
        for child in dict.fromkeys(placed.child for span in message.spans for *_, placed in self.placed.get(*span)):
            if child:
                child.send(message)

    def answer(self, message: m.DataspaceReply) -> None:
        if child := self._ways.get(message.node):
            child.send(message)

    def broadcast(self, message: m.Pause) -> None:
        self._paused = message.paused
        for child in self.children.values():
            child.send(message)

    def stop(self) -> None:
        self.queue.clear()
        self.gangs.forget()
        self._actions = [action for action in self._actions if not isinstance(action, SpawnChild)]
        for child in self.children.values():
            child.outbox.clear()
            child.send(m.Stop())
        self._changed = False

    def start_over(self, suspects: list[Block] | list[m.Claim], paused: bool, thorough: bool = False) -> None:
        """Forget all tasks, and find out which of these are below. `auditing` is true until that is known."""
        self._paused, self._thorough = paused, thorough
        if self._steering:
            self._steering.report_again()
        self.queue.clear()
        self.gangs.forget()
        for first, end, placed in self.placed.take(0, sys.maxsize):
            self._count(placed, first - end)
        for item in suspects:
            block = item if isinstance(item, Block) else Block(_UNKNOWN, item[0], item[1] - item[0], epoch=item[2])
            self._place(block.first, block.end, Placed(None, block))
        for child in self.children.values():
            if child.linked:
                self._audit(child)
        self.auditing = True

    def finish_audit(self) -> list[Block] | None:
        """Once all that can be known is: the suspects that nobody has."""
        unsure = self._suspects or self._thorough
        if unsure and any(c.audit is not None and c.state != "lost" for c in self.children.values()):
            return None
        self.auditing = self._thorough = False
        self._changed = True
        missing = [(first, end, placed) for first, end, placed in self.placed if placed.child is None]
        for first, end, placed in missing:
            self._settle(None, first, end, placed.block.epoch)
            if placed.mark & (m.KILL | m.WITHDRAW):
                self._above.failed(placed.block, first, end, _CANCELLED, placed.mark, 0)
        return [p.block.part(first, end) for first, end, p in missing if not p.mark & (m.KILL | m.WITHDRAW)]

    def take_back(self, needs: Needs, count: int) -> bool:
        """Ask children for unstarted tasks, which will land in the queue. Tell whether any answer is to come."""
        children = [child for child in self.children.values() if child.ready]
        coming = sum(child.asked[1] for child in children if child.asked and child.asked[0] == needs)
        donors = [child for child in children if not child.asked and not child.dry]
        for child, share in choose_donors(needs, count - coming, donors):
            child.asked = needs, share
            child.send(m.TakeBack(needs, share))
            coming += share
        return coming > 0

    # From below.

    def receive(self, packet: m.Packet, now: float) -> None:
        child = self.children.get(packet.node)
        if child is None:  # a pilot that has been given up
            self._actions.append(SendDown(m.Packet(packet.node, packet.epoch, packet.session, 0, [m.Dismiss()])))
            return
        messages = child.receive(packet, now)
        if isinstance(messages, m.Packet):
            self._actions.append(SendDown(messages))
            return
        if child.state != "up" and child.linked and child.heard == now:
            child.joined = child.joined if child.state == "quiet" else now
            self._set_state(child, "up")
        for message in messages:
            self._changed = True
            self._handlers[type(message)](child, message)

    def child_exited(self, name: str, now: float) -> None:
        child = self.children[name]
        if child.state != "lost":
            self._replace(child, now)

    def _on_started(self, child: ChildRecord, message: m.Started) -> None:
        child.dry = False
        for first, end, placed in self.placed.get(message.first, message.end):
            if placed.block.epoch == message.epoch and placed.child in (child, None):
                if placed.mark & m.WITHDRAW:
                    self.placed.assign(first, end, replace(placed, mark=placed.mark & ~m.WITHDRAW))
                self._above.started(placed.block, first, end)

    def _on_done(self, child: ChildRecord, message: m.Done) -> None:
        child.restarts, child.dry = 0, False
        values, base = message.values, message.first
        for first, end, placed in self._settle(child, base, message.end, message.epoch):
            if self._router:
                self._router.ended(child, placed.block.part(first, end), succeeded=True)
            whole = values is None or end - first == len(values)
            self._above.done(placed.block, first, end, values if whole else (values or [])[first - base : end - base])

    def _on_failed(self, child: ChildRecord, message: m.Failed) -> None:
        child.dry = False
        settled = self._settle(child, message.first, message.end, message.epoch)
        for first, end, placed in settled:
            if self._router:
                self._router.ended(child, placed.block.part(first, end), succeeded=False)
            failure = message.failure
            # Ranks may notice that one of them has gone before any heartbeat is missed for long.
            gang = self.gangs.own.get(first) if placed.teamed and failure.cause != "unfit" else None
            if gang and not self.gangs.is_whole(gang):
                failure = replace(_BROKEN, node=failure.node)
            self._above.failed(placed.block, first, end, failure, placed.mark, message.streak)
        if not settled and message.failure.node:  # Its launcher may be waiting for a verdict, and nobody else knows.
            child.send(m.FailureHandled(message.failure.node, message.first))

    def _on_returned(self, child: ChildRecord, message: m.Returned) -> None:
        if child.audit is not None:
            return  # The audit will find them missing.
        child.asked, child.dry = None, not message.blocks
        for block in message.blocks:
            for first, end, placed in self._settle(child, block.first, block.end, block.epoch):
                if placed.mark & (m.KILL | m.WITHDRAW):
                    self._above.failed(block, first, end, _CANCELLED, placed.mark, 0)
                else:
                    self.queue.push(block.part(first, end))

    def _on_asked(self, child: ChildRecord, message: m.DataspaceRequest) -> None:
        if (placed := self.placed.at(message.id)) and placed.child in (child, None):
            self._ways[message.node] = child
            self._heard(message)

    def _on_appetite(self, child: ChildRecord, message: m.PrefetchTarget) -> None:
        child.appetite = message.count

    def _audit(self, child: ChildRecord) -> None:
        self._audits += 1
        child.audit, child.asked, child.dry = self._audits, None, False
        claims = [(first, end, p.block.epoch) for first, end, p in self.placed if p.child in (child, None)]
        # A restarted manager may be handed back tasks whose context it has never seen.
        contexts = list(self.contexts.values()) if claims else []
        child.send(m.Audit(self._audits, claims, contexts, self._paused, self._thorough or bool(self.gangs.holds)))

    def _on_holding(self, child: ChildRecord, message: m.AuditReply) -> None:
        if message.number != child.audit:
            return
        child.audit = None
        self._update(child, message.nodes)
        child.holds, self.gangs.stale = set(message.holds), True
        child.set_grants(message.grants)
        if self.auditing:
            self.gangs.recover(message.blocks, message.holds, self._now)
            self._thorough |= bool(message.holds)
        kept = []
        for block in message.blocks:
            for first, end, placed in self._settle(child, block.first, block.end, block.epoch):
                known = block if placed.block.template is _UNKNOWN else placed.block
                teamed = block.team is not None and block.team.owner not in child.nodes
                kept.append((first, end, Placed(child, known, placed.mark, teamed)))
        self._release(child)
        for first, end, placed in kept:
            self._place(first, end, placed)
            for mark in (m.WITHDRAW, m.KILL, m.LEND):
                if placed.mark & mark:
                    child.send(m.Mark([(first, end)], mark))

    # The ledger.

    def _place(self, first: int, end: int, placed: Placed) -> None:
        self.placed.put(first, end, placed)
        self._count(placed, end - first)

    def _count(self, placed: Placed, count: int) -> None:
        if placed.child is None:
            self._suspects += count
        elif not placed.mark & m.LEND and not placed.teamed:
            placed.child.hold(placed.block.template.needs, count)

    def _settle(self, child: ChildRecord | None, first: int, end: int, epoch: int) -> list[tuple[int, int, Placed]]:
        """Strike off those of these tasks that the child may answer for."""
        settled = []
        for span in self.placed.take(first, end):
            placed = span[2]
            if placed.block.epoch == epoch and (placed.child is child or placed.child is None):
                self._count(placed, span[0] - span[1])
                settled.append(span)
            else:
                self.placed.put(*span)
        return settled

    def _release(self, child: ChildRecord) -> None:
        """Pass up as lost all that is placed with this child."""
        lost = Failure("lost", f"node {child.name} was lost", node=child.name)
        for first, end, placed in [span for span in self.placed if span[2].child is child]:
            self._settle(child, first, end, placed.block.epoch)
            self._above.failed(placed.block, first, end, lost, placed.mark, 0)

    # The children's health.

    def _update(self, child: ChildRecord, nodes: list[Node]) -> None:
        child.update(nodes)
        self._heard(m.NodesChanged(nodes))

    def _set_state(self, child: ChildRecord, state: ChildState) -> None:
        child.state = state
        self._changed = True
        self._heard(m.NodesChanged(child.visible_nodes()))

    def _check_children(self, now: float) -> None:
        beat = self._settings.beat
        # Time in which this process itself did not run says nothing of its children.
        stalled = max(0.0, now - self._checked - 2 * beat)
        self._checked = now
        for child in self.children.values():
            if not self._settings.depth and not child.is_pilot:  # It shares this process.
                continue
            child.heard = min(now, child.heard + stalled)
            child.dry = False
            silence = now - child.heard
            if child.state == "up" and silence > QUIET_BEATS * beat:
                self._set_state(child, "quiet")
            # A new process may be slow to load, however quickly the loss of a running one is to be noticed.
            patience = self._settings.lost_after + (30 if child.state == "starting" else 0)
            if child.state != "lost" and silence > patience:
                # What is behind a manager may well be alive, so its successor gets one chance to find it.
                if child.is_launcher or child.state == "starting":
                    self._release(child)
                    child.grants = {}
                self._replace(child, now)

    def _replace(self, child: ChildRecord, now: float) -> None:
        if child.state != "starting" and now - child.joined > 60:
            child.restarts = 0
        child.fence()
        child.heard = now
        child.restarts += 1
        given_up = child.restarts > RESTARTS or child.is_pilot  # A pilot's job restarts its manager, if anything can.
        if given_up or child.is_launcher:
            child.grants = {}
        if given_up:
            self._release(child)
            self._set_state(child, "lost")
        else:
            self._actions.append(SpawnChild(child.name))
            self._set_state(child, "starting")

    # Deciding.

    def watch(self, now: float) -> None:
        self._now = now
        if now >= self.alarm:
            self._changed = True
            self._check_children(now)
        if self._steering:
            self._steering.revise(now)
            for message in self._steering.news():
                self._heard(message)
        if self.gangs.own and self._changed and not self.auditing:
            self._review_gangs()

    def _review_gangs(self) -> None:
        """Send off those that have all their parts, and let go of those that have ended or never will."""
        gangs = self.gangs
        for id, gang in list(gangs.own.items()):
            placed, team = self.placed.at(id), gangs.team(gang)
            if not placed or not placed.child or placed.block.epoch != gang.block.epoch:
                gangs.drop(gang)
            elif gang.sent:
                if team is None:
                    gangs.drop(gang)
            elif placed.mark & (m.KILL | m.WITHDRAW) or not gangs.is_whole(gang):
                gangs.drop(gang)
                self._settle(placed.child, id, id + 1, gang.block.epoch)
                self._above.failed(placed.block, id, id + 1, _BROKEN, placed.mark, 0)
            elif team and not self._paused:
                gang.sent = True
                self._assign(placed.child, replace(gang.block, team=team))

    def flush(self, actions: list[Action]) -> None:
        if self._changed and not self.auditing and not (self._steering and self._steering.fault):
            self._changed = False
            ready = [child for child in self.children.values() if child.ready]
            if self._name == ROOT:
                for child in ready:
                    child.seconds_left = child.ends - self._now - _SLACK
            wide: set[Needs] = set()
            while ready and len(self.queue) and sum([self._hand_out(n, ready, wide) for n in self.queue.shapes()]):
                pass
            if wide:
                for gang in self.gangs.form(self.queue, wide, self._now):
                    lead = self.gangs.child_toward(gang.holds[0].node)
                    self._place(gang.block.first, gang.block.end, Placed(lead, gang.block, teamed=True))
            if self.gangs.stale:
                self.gangs.sync()
            if len(self.children) > 1 or not self._push or self._router:
                self._rebalance(ready)
        actions += self._actions
        self._actions.clear()
        for child in self.children.values():
            if child.outbox:
                actions.append(SendDown(child.flush()))

    def _hand_out(self, needs: Needs, ready: list[ChildRecord], wide: set[Needs]) -> int:
        """A shape that no child can hold alone is added to `wide`."""
        able = [child for child in ready if child.slots(needs)]
        if not able and needs.avoid:  # better a node where it failed than none
            able = [child for child in ready if child.slots(replace(needs, avoid=()))]
        if not able:
            if (needs_gang(needs) or needs.ranks > 1) and self._has_time(needs):
                wide.add(needs)
            return 0
        lean = bool(self._steering and self._steering.is_lean(self.queue, needs, able))
        if self._router:
            return self._router.hand_out(self.queue, needs, able, self._push, lean, self._give, self._now)
        priority = self.queue.head(needs).template.priority
        shares = share_out(needs, self.queue.count(needs), priority, able, self._push, lean)
        for child, count in shares:
            for block in self.queue.pop_blocks(needs, count):
                self._give(child, block)
        return len(shares)

    def _give(self, child: ChildRecord, block: Block) -> None:
        template = block.template
        placed = Placed(child, block)
        self.placed.put(block.first, block.first + block.count, placed)
        child.hold(template.needs, block.count)
        low, high = child.priorities.get(template.needs, _NO_PRIORITIES)
        if not low <= template.priority <= high:
            child.priorities[template.needs] = min(low, template.priority), max(high, template.priority)
        self._assign(child, block)

    def _assign(self, child: ChildRecord, block: Block) -> None:
        key = block.template.context
        child.send(m.Assign(block, None if key in child.contexts else self.contexts[key]))
        child.contexts.add(key)

    def _has_time(self, needs: Needs) -> bool:
        left = (max(child.seconds_left, 0) for child in self.children.values() if not child.is_pilot)
        return not needs.seconds or all(needs.seconds <= seconds for seconds in left)

    def _rebalance(self, ready: list[ChildRecord]) -> None:
        """Take back what waits in one child while another could start it, or in a subtree that no longer can."""
        shapes: dict[Needs, None] = {}
        for child in ready:
            if len(shapes) < DEPTH:
                shapes.update((needs, None) for needs, _ in zip(child.held, range(DEPTH), strict=False))
        takes_back = not self._router or self._router.takes_back
        for needs in shapes:
            if takes_back and not self.queue.count(needs) and (idle := sum(child.spare(needs) for child in ready)):
                self.take_back(needs, idle)
            elif stuck := [c for c in ready if not c.is_launcher and needs in c.held and not c.slots(needs)]:
                for child in stuck:
                    if not child.asked and not child.dry and not child.slots(replace(needs, avoid=())):
                        child.asked = needs, child.held[needs]
                        child.send(m.TakeBack(*child.asked))
