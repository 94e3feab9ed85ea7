"""This module decides which of the tasks in a node's queue start now.

- The requests of gangs go before the queue, but for the processes of groups that were there first.
- Tasks start in the queue's order until one does not fit, and then those that cannot delay it (see backfill.py).
- A group's process also passes a task that cannot start before another such process has ended. That one may be waiting
  for it, so otherwise all three could wait for ever. It does so only if its group is no newer than one that runs here.
  Then the oldest group can always go on, and an endless stream of groups cannot starve the task.
- A group's process never passes on the strength of its estimate, since it cannot end before its peers have started.
- A task that cannot fit beside the node's actors and services holds up no other.
- An actor or a service that lacks only cores takes those of running tasks after a moment, since they may be waiting
  for it. They go on, and share those cores with it until they end.
- A task whose software is being prepared holds up no other.
- A task that would not end before the allocation does is given back.
"""

import math

from covey.core.events import ResourceLease, SoftwareChanged
from covey.core.launcher.allocator import NodeAllocator
from covey.core.launcher.backfill import BackfillReservation
from covey.core.launcher.batching import Batcher
from covey.core.launcher.gang_reservations import GangReservations
from covey.core.launcher.reporter import Reporter
from covey.core.launcher.slot_table import SlotTable
from covey.core.task_queue import TaskQueue
from covey.model.task_spec import Block, Needs, Software

_LONG_LIVED_WAIT_SECONDS = 2.0  # In this time its manager can take it back for a node that has room.


class TaskStarter:
    """Moves tasks from one node's queue into slots."""

    def __init__(
        self,
        queue: TaskQueue,
        allocator: NodeAllocator,
        gangs: GangReservations,
        batcher: Batcher,
        slots: SlotTable,
        reporter: Reporter,
        backfills: bool,
    ) -> None:
        self._queue = queue
        self._allocator = allocator
        self._gangs = gangs
        self._batcher = batcher
        self._slots = slots
        self._reporter = reporter
        self._backfills = backfills
        self._has_time_limit = slots.limits.allocation_ends < math.inf
        self._long_lived_since: dict[Needs, float] = {}  # when each such shape last came to the queue
        self._being_prepared: set[Software] = set()

    def note_software(self, event: SoftwareChanged) -> None:
        if event.is_being_prepared:
            self._being_prepared.add(event.software)
        else:
            self._being_prepared.discard(event.software)

    def note_long_lived(self, needs: Needs, now: float) -> None:
        self._long_lived_since[needs] = now

    def start_what_fits(self, now: float) -> None:
        queue, allocator = self._queue, self._allocator
        if self._long_lived_since:
            self._make_room_for_long_lived(now)
        if self._gangs.requests:
            blocked = self._gangs.grant_in_order(lambda process: self._try_to_start(process, now))
            if blocked:
                self._backfill(blocked, self._ready_shapes(), now)
                return
        if self._being_prepared:
            self._start_without(self._ready_shapes(), now)
            return
        while allocator.free_cores and len(queue):
            needs = queue.front()
            lease = allocator.allocate(needs)
            if lease is None:
                self._backfill(needs, queue.shapes()[1:], now)
                return
            self._start_batch(needs, lease, now, may_be_several=True)

    def queued_processes(self) -> list[Block]:
        """Return the processes of groups that wait here."""
        return self._processes_of(self._queue.shapes())

    def give_back_too_long(self, blocks: list[Block], now: float) -> list[Block]:
        """Give back the tasks that would not end before the allocation does, and return the others."""
        in_time = []
        for block in blocks:
            if now + block.template.least_seconds < self._slots.limits.allocation_ends:
                in_time.append(block)
            else:
                self._reporter.give_back(block)
        return in_time

    def _ready_shapes(self) -> list[Needs]:
        return [needs for needs in self._queue.shapes() if needs.software not in self._being_prepared]

    def _make_room_for_long_lived(self, now: float) -> None:
        """Start those that have waited long enough, if they are starting again or no other task was here first."""
        queue, allocator = self._queue, self._allocator
        for needs, since in list(self._long_lived_since.items()):
            if not queue.count(needs):
                del self._long_lived_since[needs]
                continue
            if needs.software in self._being_prepared:
                continue
            head = queue.head(needs)
            is_due = now >= since + _LONG_LIVED_WAIT_SECONDS and (head.epoch > 0 or queue.front() == needs)
            _, lacks_gpus, lacks_memory = allocator.shortages(needs)
            if is_due and not lacks_gpus and not lacks_memory and not self._is_shut_out(needs):
                cores, _, _ = allocator.capacity.demand(needs)
                self._slots.free_cores_for(cores)
                if lease := allocator.allocate(needs):
                    self._start_batch(needs, lease, now, may_be_several=False)

    def _is_shut_out(self, needs: Needs) -> bool:
        leases = self._slots.long_lived_leases()
        return bool(leases) and not self._allocator.would_fit_beside(leases, needs)

    def _start_without(self, shapes: list[Needs], now: float) -> None:
        """Start the tasks of these shapes in order, as if the one before them were not there."""
        for position, needs in enumerate(shapes):
            while self._queue.count(needs) and (lease := self._allocator.allocate(needs)):
                self._start_batch(needs, lease, now, may_be_several=True)
            if self._queue.count(needs) and not self._is_shut_out(needs):
                self._backfill(needs, shapes[position + 1 :], now)
                return

    def _backfill(self, blocked: Needs, shapes: list[Needs], now: float) -> None:
        """Start the tasks of these shapes that cannot delay the blocked one."""
        if self._is_shut_out(blocked):
            self._start_without(shapes, now)
            return
        self._pass_with_peers(blocked, shapes, now)
        if not self._backfills:
            return
        reservation = None
        for needs in shapes:
            while self._queue.count(needs) and not any(self._allocator.shortages(needs)):
                reservation = reservation or self._reserve_for(blocked, now)
                template = self._queue.head(needs).template
                takes_only_unneeded = reservation.take_unneeded(needs)
                seconds = None if needs.waits_for_peers else template.expected or template.timeout
                if not takes_only_unneeded and not reservation.outlasts(seconds):
                    break
                lease = self._allocator.allocate(needs)
                assert lease
                # If it passes only because it ends in time, a batch of several might not.
                self._start_batch(needs, lease, now, may_be_several=takes_only_unneeded)

    def _pass_with_peers(self, blocked: Needs, shapes: list[Needs], now: float) -> None:
        """Start the processes of groups that fit, if the blocked task must wait for a group that is no older."""
        processes = self._processes_of(shapes)
        if not processes:
            return
        running = [slot for slot in self._slots.by_number.values() if slot.blocks[0].template.needs.waits_for_peers]
        if not running or self._allocator.would_fit_beside([slot.lease for slot in running], blocked):
            return
        newest_group = max(_group_of(slot.blocks[0]) for slot in running)
        for process in processes:
            if _group_of(process) <= newest_group:
                self._try_to_start(process, now)

    def _processes_of(self, shapes: list[Needs]) -> list[Block]:
        """Return the processes of groups that wait under these shapes."""
        shapes = [needs for needs in shapes if needs.waits_for_peers]
        return [process for needs in shapes for process in self._queue.blocks_of(needs)]

    def _try_to_start(self, process: Block, now: float) -> bool:
        """Start a group's process out of its turn if it fits, and tell whether it has left the queue."""
        if process.first not in self._queue:
            return True
        lease = self._allocator.allocate(process.template.needs)
        if lease is None:
            return False
        self._start(self._queue.remove(process.first, process.end), lease, now)
        return True

    def _reserve_for(self, blocked: Needs, now: float) -> BackfillReservation:
        running = [(slot.expected_end, slot.lease) for slot in self._slots.by_number.values()]
        running += [(now, lease) for lease in self._gangs.leases.values()]
        return BackfillReservation(self._allocator, blocked, running, now)

    def _start_batch(self, needs: Needs, lease: ResourceLease, now: float, may_be_several: bool) -> None:
        most = 1
        waiting = self._queue.count(needs)
        if may_be_several and waiting > 1:  # A batch takes no more than its share, so that each core gets one.
            most = math.ceil(waiting / self._allocator.capacity.slots(needs))
        self._start(self._batcher.take_batch(self._queue, needs, most), lease, now)

    def _start(self, blocks: list[Block], lease: ResourceLease, now: float) -> None:
        if self._has_time_limit:
            blocks = self.give_back_too_long(blocks, now)
        if blocks:
            self._slots.start(blocks, lease, now)
        else:
            self._allocator.release(lease)


def _group_of(process: Block) -> int:
    """Return the id of the group that a process belongs to."""
    assert process.template.copy_of
    return process.template.copy_of.id
