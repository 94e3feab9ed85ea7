"""A manager's account of one child: the link, the nodes behind it, and how much work it holds."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from covey.model.gangs import count_slots, needs_gang
from covey.model.nodes import Amounts, Capacity, Node, TreeSpec
from covey.model.task_spec import Needs
from covey.model.tree_messages import Dismiss, Down, GangGrant, GangRequest, Hello, Packet, Reset, Up

ChildState = Literal["starting", "up", "quiet", "lost"]


class ChildRecord:
    def __init__(self, plan: TreeSpec, parent: str, now: float, is_pilot: bool = False) -> None:
        self.name, self.is_pilot = plan.name, is_pilot
        self.is_launcher = plan.hardware is not None
        self.state: ChildState = "starting"
        self.nodes = {node.name: node for node in _planned(plan, parent)}
        self.updates = 0  # of those
        self.heard = now
        self.restarts = 0  # since it last did any good
        self.joined = now

        self.epoch = self.session = 0
        self._fence = 0  # incarnations below this have been replaced
        self._sent = self._received = 0
        self._linked = False
        self.outbox: list[Down | Up] = []
        self.audit: int | None = 0  # the audit that it has yet to answer
        self.contexts: set[str] = set()

        self.held: dict[Needs, int] = {}
        self.priorities: dict[Needs, tuple[float, float]] = {}  # the lowest and the highest that it may hold
        self.appetite = 0
        self.asked: tuple[Needs, int] | None = None  # the take-back that it has yet to answer
        self.dry = False  # it had nothing to return, and has not been heard from since
        self.holds: set[GangRequest] = set()  # as it was last told, or has last said
        self.grants: dict[tuple[int, int, str], GangGrant] = {}
        self.reserved: Amounts = (0, 0, 0)  # by those holds
        self.ends = self.seconds_left = math.inf  # Only the root minds the second.
        self._load = [0, 0, 0]
        self._total: Amounts = (0, 0, 0)
        self.size = 0, self._total  # how many of its nodes are up, and what they have
        self._capacities: Counter[Capacity] = Counter()
        self._shapes: dict[Needs, tuple[int, Amounts]] = {}

    # The link.

    def receive(self, packet: Packet, now: float) -> list[Down | Up] | Packet:
        """The messages to act on, or the packet with which to turn the sender away."""
        if packet.epoch < self._fence:
            return Packet(self.name, packet.epoch, packet.session, 0, [Dismiss()])
        if (packet.epoch, packet.session) < (self.epoch, self.session):
            return []
        self.heard = now
        if (packet.epoch, packet.session) > (self.epoch, self.session):
            self.epoch = self._fence = packet.epoch
            self.session = packet.session
            self._sent = self._received = 0
            self._linked = bool(packet.messages) and isinstance(packet.messages[0], Hello)
            self.outbox, self.contexts, self.appetite = [], set(), 0
        if not self._linked or packet.sequence != self._received + bool(packet.messages):
            self.unlink()
            return Packet(self.name, packet.epoch, packet.session, 0, [Reset()])
        self._received = packet.sequence
        return packet.messages

    @property
    def linked(self) -> bool:
        return self._linked

    @property
    def ready(self) -> bool:
        return self.audit is None and self.state == "up"

    def unlink(self) -> None:
        self._linked, self.outbox, self.audit, self.asked = False, [], 0, None

    def fence(self) -> None:
        self.unlink()
        self._fence = self.epoch + 1

    def send(self, message: Down) -> None:
        if self._linked:
            self.outbox.append(message)

    def flush(self) -> Packet:
        self._sent += 1
        messages, self.outbox = self.outbox, []
        return Packet(self.name, self.epoch, self.session, self._sent, messages)

    # The nodes.

    def update(self, nodes: list[Node]) -> None:
        self.updates += 1
        self.nodes.update((node.name, node) for node in nodes)
        usable = (node for node in self.nodes.values() if node.state == "up")
        self._capacities = Counter(node.capacity for node in usable if node.capacity)
        cores, gpus, memory = (sum(c.amounts[n] * k for c, k in self._capacities.items()) for n in range(3))
        self._total = cores, gpus, memory
        self.size = self._capacities.total(), self._total
        self._shapes.clear()
        self._load = [sum(self._shape(needs)[1][n] * k for needs, k in self.held.items()) for n in range(3)]
        self._load = [load + more for load, more in zip(self._load, self.reserved, strict=True)]
        self.ends = min([self.ends, *(node.ends for node in nodes if node.ends)])

    def visible_nodes(self) -> list[Node]:
        """The subtree as seen from outside: a node is only as reachable as the child that leads to it."""
        if self.state == "up":
            return list(self.nodes.values())
        return [replace(node, state=self.state) for node in self.nodes.values()]

    # The work.

    def hold(self, needs: Needs, count: int) -> None:
        """Count tasks as held, or with a negative count as no longer held."""
        held = self.held[needs] = self.held.get(needs, 0) + count
        if not held:
            del self.held[needs]
            self.priorities.pop(needs, None)
        cores, gpus, memory = self._shape(needs)[1]
        load = self._load
        load[0] += cores * count
        load[1] += gpus * count
        load[2] += memory * count

    def reserve(self, amounts: Amounts) -> None:
        self._load = [load + new - old for load, new, old in zip(self._load, amounts, self.reserved, strict=True)]
        self.reserved = amounts

    def set_grants(self, grants: Iterable[GangGrant]) -> None:
        self.grants = {(grant.id, grant.epoch, grant.member.node): grant for grant in grants}

    @property
    def busy(self) -> float:
        return self._load[0] / (self._total[0] or 1)

    @property
    def free(self) -> Amounts:
        cores, gpus, memory = (max(0, total - load) for total, load in zip(self._total, self._load, strict=True))
        return cores, gpus, memory

    def slots(self, needs: Needs) -> int:
        """How many such tasks it could run at once."""
        return 0 if needs.seconds and needs.seconds > self.seconds_left else self._shape(needs)[0]

    def spare(self, needs: Needs) -> int:
        """How many more it could start now, as far as totals tell."""
        spare = self.slots(needs) - self.held.get(needs, 0)
        if spare <= 0:
            return 0
        demand = self._shape(needs)[1]
        for need, load, total in zip(demand, self._load, self._total, strict=True):
            if need:
                spare = min(spare, (total - load) // need)
        return max(spare, 0)

    def surplus(self, needs: Needs) -> int:
        """How many of those that it holds cannot be running."""
        slots, demand = self._shape(needs)
        held = self.held.get(needs, 0)
        over = (
            math.ceil((load - total) / n) for n, load, total in zip(demand, self._load, self._total, strict=True) if n
        )
        return max(0, min(held, max(held - slots, max(over, default=0))))

    def use(self, needs: Needs) -> float:
        """Its load, relative to its size, in the busiest resource that these tasks use."""
        columns = zip(self._shape(needs)[1], self._load, self._total, strict=True)
        return max((load / total for need, load, total in columns if need and total), default=0.0)

    def _shape(self, needs: Needs) -> tuple[int, Amounts]:
        shape = self._shapes.get(needs)
        if shape is None:
            capacities = self._capacities
            if needs.only:
                allowed = [self.nodes[name] for name in needs.only if name in self.nodes]
                capacities = Counter(n.capacity for n in allowed if n.capacity and n.state == "up")
            if needs.avoid:
                avoided = [self.nodes[name] for name in needs.avoid if name in self.nodes]
                capacities = capacities - Counter(n.capacity for n in avoided if n.capacity and n.state == "up")
            if self.is_launcher:
                slots = 0 if needs_gang(needs) else sum(capacity.slots(needs) for capacity in capacities)
            else:
                slots = count_slots(needs, capacities)
            typical = max(self._capacities, key=self._capacities.__getitem__, default=Capacity(1))
            if len(self._shapes) > 4096:
                self._shapes.clear()
            cores, gpus, memory = typical.demand(needs)
            times = 1 if needs.spread else needs.nodes or 1
            shape = self._shapes[needs] = slots, (cores * times, gpus * times, memory * times)
        return shape


def _planned(plan: TreeSpec, parent: str) -> list[Node]:
    if plan.hardware:
        return [Node(plan.name, "launcher", parent=parent, capacity=plan.hardware.capacity)]
    below = [node for child in plan.children for node in _planned(child, plan.name)]
    return [Node(plan.name, "manager", parent=parent), *below]
