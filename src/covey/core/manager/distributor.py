"""This module hands a dispatcher's waiting tasks to its children, and takes back those that are in the wrong place.

- Shapes are served in the order of their first tasks. One that no child has room for does not delay the others.
- Managers, and an only child, are pushed all tasks at once. Otherwise children pull: each gets what it can start, and
  prefetches a few more.
- A task that waits in one child while another could start it is taken back, and handed out again.
- No child is given, or left with, a task that could not start beside its actors and services.
"""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.manager.gang_scheduler import GangScheduler
from covey.core.manager.held_room import HeldRoom
from covey.core.manager.locality import InputLocality
from covey.core.manager.placement_table import PlacementTable
from covey.core.policy.default_routing import Delivery, choose_donors, share_out
from covey.core.task_queue import DEPTH, CopyShape, TaskQueue, is_pinned
from covey.model.gangs import needs_gang
from covey.model.task_notes import Listing
from covey.model.task_spec import Needs

if TYPE_CHECKING:
    from covey.core.policy.routing import Router
    from covey.core.policy.runner import PolicyRunner

_Served = Literal["nothing", "next_only", "all_that_fit"]
"""What a shape's turn has handed out. After "next_only", another shape may have the next task in the order."""


class CopyHandler(Protocol):
    """Places the copies of replicated tasks. Only the root has one; see copy_placer.py."""

    def begin_round(self) -> None: ...
    def awaits_loads(self, now: float) -> bool: ...
    def serve_next(self, shape: CopyShape, now: float) -> bool: ...
    def take_back(self, now: float) -> None: ...


class Distributor:
    """Decides which child gets which of the waiting tasks, under the run's routing policy."""

    def __init__(
        self,
        children: Mapping[str, ChildRecord],
        queue: TaskQueue,
        table: PlacementTable,
        gangs: GangScheduler,
        policies: "PolicyRunner | None",
        router: "Router | None",
        locality: InputLocality,
    ) -> None:
        self._children = children
        self._queue = queue
        self._table = table
        self._gangs = gangs
        self._policies = policies
        self._router = router
        self._locality = locality
        self._room = HeldRoom(table)
        self._copies: CopyHandler | None = None
        self._pushes = len(children) == 1 or not any(child.is_launcher for child in children.values())

    def stop_pushing(self) -> None:
        self._pushes = False

    def serve_copies_with(self, handler: CopyHandler) -> None:
        self._copies = handler

    def update_listings(self, listings: list[Listing]) -> None:
        self._room.update(listings)

    def distribute(self, now: float) -> None:
        """Hand out what the children have room for, and then ask for what should be elsewhere."""
        self._locality.begin_round()
        may_rebalance = len(self._children) > 1 or not self._pushes or self._router
        if not (may_rebalance or self._copies or self._gangs.has_unsent_requests or len(self._queue)):
            return
        ready = [child for child in self._children.values() if child.is_ready]
        if self._copies:
            self._copies.begin_round()
        blocked: set[Needs] = set()
        gang_shapes: set[Needs] = set()
        while ready and len(self._queue):
            if not self._serve_shapes(ready, blocked, gang_shapes, now):
                break
        if gang_shapes:
            self._gangs.form(self._queue, gang_shapes, now)
        if self._gangs.has_unsent_requests:
            if self._gangs.requests:
                self._push_group_processes(ready)
            self._gangs.send_requests()
        if may_rebalance:
            self._rebalance(ready)
        if self._copies:
            self._copies.take_back(now)

    def has_time_for(self, needs: Needs) -> bool:
        """Tell whether the allocation in which this dispatcher's own children run lasts long enough for a task."""
        if not needs.seconds:
            return True
        own = (child for child in self._children.values() if not child.is_dynamic)
        return all(needs.seconds <= child.subtree.seconds_left for child in own)

    # Handing out.

    def _serve_shapes(self, ready: list[ChildRecord], blocked: set[Needs], gang_shapes: set[Needs], now: float) -> bool:
        """Give each shape its turn, and tell whether any task was handed out. Those with no room join `blocked`."""
        served_any = False
        for needs in self._queue.shapes_for_many_nodes():
            if needs in blocked:
                continue
            if type(needs) is CopyShape:
                assert self._copies
                if self._copies.awaits_loads(now):  # Later tasks wait too, or they would take the idle nodes.
                    break
                served: _Served = "next_only" if self._copies.serve_next(needs, now) else "nothing"
            else:
                served = self._serve(needs, ready, gang_shapes, now)
            if served == "next_only":
                return True
            if served == "nothing":
                blocked.add(needs)
            else:
                served_any = True
        return served_any

    def _serve(self, needs: Needs, ready: list[ChildRecord], gang_shapes: set[Needs], now: float) -> _Served:
        """Hand out tasks of one shape. If no child can fit one alone, the shape may join `gang_shapes`."""
        queue = self._queue
        if needs.only and is_pinned(needs) and (launcher := self._children.get(needs.only[0])):
            ready = [launcher] if launcher.is_ready else []  # There may be such a shape for each of many children.
        able = [child for child in ready if child.subtree.slots(needs)]
        if not able and needs.avoid:  # A node where it has failed is better than none.
            able = [child for child in ready if child.subtree.slots(replace(needs, avoid=()))]
        if self._room.held:
            able = self._with_room(needs, able, ready)
        if not able:
            if (needs_gang(needs) or needs.ranks > 1) and self.has_time_for(needs):
                gang_shapes.add(needs)
            return "nothing"

        delivery = self._delivery(needs, able)
        most = queue.count(needs)
        served: _Served = "all_that_fit"
        if delivery == "idle_only" and most < len(queue):
            # No launcher will have several tasks to put in order, so the order among the shapes is kept here.
            most = queue.peek(needs).count
            served = "next_only"

        if needs.role:  # It would wait for ever beside others of its kind, so each is placed by itself.
            able = [child for child in able if child.load.has_room_for_long_lived(needs)]
            if not able:
                return "nothing"
            most = 1
            served = "next_only"

        if self._router:
            given = self._router.hand_out(queue, needs, most, able, delivery, self._table.assign, now)
            return served if given else "nothing"
        if self._locality.concerns(needs) and len(self._children) > 1:
            return served if self._locality.hand_out(needs, most, able, delivery, now) else "nothing"
        shares = share_out(needs, most, queue.head(needs).template.priority, able, delivery)
        for child, count in shares:
            for block in queue.pop_blocks(needs, count):
                self._table.assign(child, block)
        return served if shares else "nothing"

    def _with_room(self, needs: Needs, able: list[ChildRecord], ready: list[ChildRecord]) -> list[ChildRecord]:
        """Return the able children whose actors and services leave room, or else those that the task would avoid."""
        able = [child for child in able if not self._room.shuts_out(child, needs)]
        if able or not needs.avoid:
            return able
        anywhere = replace(needs, avoid=())
        return [child for child in ready if child.subtree.slots(anywhere) and not self._room.shuts_out(child, needs)]

    def _push_group_processes(self, ready: list[ChildRecord]) -> None:
        """Hand down all waiting processes of groups, so that no gang's request overtakes one on its way to its node.

        A gang and a group must arrive in the same order wherever they meet; see launcher/gang_reservations.py.
        """
        for needs in self._queue.shapes_for_many_nodes():
            if not needs.waits_for_peers:
                continue
            if child := next((child for child in ready if child.subtree.slots(needs)), None):
                for block in self._queue.pop_blocks(needs, self._queue.count(needs)):
                    self._table.assign(child, block)

    def _delivery(self, needs: Needs, able: list[ChildRecord]) -> Delivery:
        """Return how many tasks of this shape a child may be given."""
        pushes = self._pushes
        if self._router and self._router.pushes is not None:
            pushes = self._router.pushes
        if pushes:
            return "push"
        if not self._policies or not all(child.is_launcher for child in able):
            return "prefetch"
        return "idle_only" if self._policies.forbids_prefetch(self._queue, needs, able) else "prefetch"

    # Taking back.

    def take_back(self, needs: Needs, count: int) -> bool:
        """Ask children for unstarted tasks, which will land in the queue. Tell whether any answer is to come."""
        ready = [child for child in self._children.values() if child.is_ready]
        coming = sum(child.asked_back(needs) for child in ready)
        donors = [child for child in ready if child.take_back == "possible"]
        if needs.role:
            donors = [child for child in donors if self._room.may_wait_in(child, needs)]
        for child, share in choose_donors(needs, count - coming, donors):
            child.ask_back(needs, share)
            coming += share
        return coming > 0

    def _rebalance(self, ready: list[ChildRecord]) -> None:
        """Take back what waits in one child while another could start it, or in a subtree that no longer can."""
        if self._room.held:
            self._take_back_shut_out(ready)
        if not self._router or self._router.takes_back:
            self._take_back_for_idle(ready)
        for child in ready:
            if not child.is_launcher and child.take_back == "possible":
                self._take_back_unrunnable(child)

    def _take_back_for_idle(self, ready: list[ChildRecord]) -> None:
        shapes: dict[Needs, None] = {}
        for child in ready:
            if child.load.assigned and len(shapes) < DEPTH:
                for needs in child.load.assigned:
                    if not needs.only or not is_pinned(needs):  # A pinned task could start nowhere else.
                        shapes[needs] = None
                        if len(shapes) == DEPTH:
                            break
        for needs in shapes:
            if self._queue.count(needs):
                continue
            takers = [child for child in ready if not self._room.shuts_out(child, needs)] if self._room.held else ready
            if idle := sum([child.load.idle_slots(needs) for child in takers]):
                self.take_back(needs, idle)

    def _take_back_shut_out(self, ready: list[ChildRecord]) -> None:
        """Ask children for all their tasks of a shape that an actor or a service has left no room for."""
        room = self._room
        for child in ready:
            for needs, count in islice(child.load.assigned.items(), DEPTH):
                if child.take_back == "possible" and room.shuts_out(child, needs) and room.may_wait_in(child, needs):
                    child.ask_back(needs, count)

    def _take_back_unrunnable(self, manager: ChildRecord) -> None:
        """Ask a manager for all its tasks of a shape that it has lost the nodes, or the time, to run."""
        shapes = manager.load.assigned
        if manager.load.released:  # A late request may have released the cores of an attempt that is yet to start.
            shapes = manager.load.released | shapes
        for needs, count in islice(shapes.items(), DEPTH):
            if not manager.subtree.slots(needs) and not manager.subtree.slots(replace(needs, avoid=())):
                manager.ask_back(needs, count)
                return
