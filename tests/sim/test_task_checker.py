"""With one safeguard of the core broken on purpose, some seed fails a check, and for the right reason."""

import re

import pytest
from fault_testing.simulated_tree import SimulatedTree
from fault_testing.task_scenario import TaskScenario
from msgspec.structs import replace

from covey.core.children.link import ChildLink
from covey.core.dependency_graph import DependencyGraph
from covey.core.launcher.allocator import NodeAllocator
from covey.core.launcher.machine import Launcher
from covey.core.manager.dispatcher import Dispatcher
from covey.core.manager.distributor import Distributor
from covey.core.manager.placement_table import PlacementTable
from covey.core.parent_link import ParentLink
from covey.core.replay import ReplayedState
from covey.core.root.awaited_tasks import AwaitedTasks
from covey.core.root.feasibility import Feasibility
from covey.core.root.lifecycle import Lifecycle
from covey.core.root.named_resources import NamedResources
from covey.core.task_table import CANCELLED, FAILED, PENDING
from covey.model import tree_messages as m
from covey.model.journal_records import Requeued


def hear_replaced_incarnations(patch):
    """Fencing has two layers, and either is enough: the sender's incarnation, and the task's epoch."""

    def receive(self, packet, now):
        if packet.incarnation < self._oldest_allowed:
            return [message for message in packet.messages if isinstance(message, m.Done | m.BulkReport | m.Failed)]
        return fenced_receive(self, packet, now)

    def settle(self, child, first, end, epoch):
        claims = [(p.child, low, high, p.block.epoch) for low, high, p in self.entries.get(first, end)]
        return [span for claim in claims for span in fenced_settle(self, *claim)]

    fenced_receive, fenced_settle = ChildLink.receive, PlacementTable.settle
    patch(ChildLink, "receive", receive)
    patch(PlacementTable, "settle", settle)


def hand_out_again_in_the_same_epoch(patch):
    def requeue(self, block, ran, needs=None):
        self._tasks.move(block.first, block.end, PENDING)
        return block

    patch(Lifecycle, "requeue", requeue)


def keep_what_is_returned(patch):
    def on_take_back(self, message, now):
        blocks = self._queue.pop_blocks(message.needs, message.count)
        self._parent.send(m.Returned(blocks))
        for block in blocks:
            self._queue.push(block)

    patch(Launcher, "_on_take_back", on_take_back)


def take_back_without_waiting(patch):
    def take_back(self, needs, count):
        for child in self._children.values():
            held = [span for span in self._table.placed_with(child) if span[2].block.template.needs == needs]
            if child.is_ready and child.load.waiting(needs):
                _, end, placed = held[-1]
                child.link.send(m.Cancel([(end - 1, end)], "withdraw"))
                self._table.settle(child, end - 1, end, placed.block.epoch)
                self._queue.push(placed.block.part(end - 1, end))
        return False

    patch(Distributor, "take_back", take_back)


def drop_what_is_returned(patch):
    patch(Dispatcher, "_on_returned", lambda self, child, message: None)


def lease_the_same_cores(patch):
    def allocate(self, needs):
        lease = original(self, needs)
        return replace(lease, cores=(0,) * len(lease.cores)) if lease else lease

    original = NodeAllocator.allocate
    patch(NodeAllocator, "allocate", allocate)


def lease_the_same_gpu(patch):
    def choose_gpus(self, needs):
        gpus = original(self, needs)
        return (0,) * len(gpus) if gpus else gpus

    original = NodeAllocator._choose_gpus
    patch(NodeAllocator, "_choose_gpus", choose_gpus)


def ignore_dependencies(patch):
    patch(DependencyGraph, "_add_edge", lambda self, first, end, edge: None)


def forget_licences(patch):
    patch(NamedResources, "acquire", lambda self, needs, count: None)


def replay_without_epochs(patch):
    def add(self, record):
        if not isinstance(record, Requeued):
            original(self, record)

    original = ReplayedState.add
    patch(ReplayedState, "add", add)


def replay_failures_as_cancellations(patch):
    """Only the replayed table is spoiled, so neither the records nor the live root's counts show it."""

    def replay(self):
        replayed = original(self)
        for first, end in replayed.tasks.in_state(1, replayed.next_id, FAILED):
            replayed.tasks.move(first, end, PENDING)
            replayed.tasks.move(first, end, CANCELLED)
        return replayed

    original = SimulatedTree.replay
    patch(SimulatedTree, "replay", replay)


def give_up_too_soon(patch):
    patch(Feasibility, "is_stranded", lambda self, needs: True)


def forget_held_successes(patch):
    def release_all_of(self, child):
        for first, end, placement in self.placed_with(child):
            self._count(placement, sum(high - low for low, high in self.held.take_done(first, end)))

    patch(PlacementTable, "release_all_of", release_all_of)


def read_no_journal_in_an_audit(patch):
    patch(SimulatedTree, "read_attempts", lambda *_: [])


def tell_no_node_of_waiters(patch):
    patch(AwaitedTasks, "mark", lambda self, block: [block])


def hold_reports_for_long(patch):
    def note_progress(self, awaited, value_bytes):
        self._usual_delay = self.hurried_delay = 10.0
        original(self, awaited, value_bytes)

    original = ParentLink._note_progress
    patch(ParentLink, "_note_progress", note_progress)


FIRST_SEEDS = {forget_held_successes: 111}  # Few seeds show this fault, so its search begins at one that does.


@pytest.mark.parametrize(
    ("break_core", "complaint"),
    [
        (hear_replaced_incarnations, "nothing justifies|wrong result"),
        (hand_out_again_in_the_same_epoch, "started twice"),
        (keep_what_is_returned, "started twice"),
        (take_back_without_waiting, "started twice"),
        (drop_what_is_returned, "does not end"),
        (lease_the_same_cores, "core .* leased twice"),
        (lease_the_same_gpu, "GPU .* leased twice"),
        (ignore_dependencies, "started before"),
        (forget_licences, "more of .* is in use"),
        (give_up_too_soon, "failed as lost"),
        (replay_without_epochs, "journals give other"),
        (replay_failures_as_cancellations, "task table has other states"),
        (forget_held_successes, "told twice|a client has its result"),
        (read_no_journal_in_an_audit, "had succeeded, and was handed out again"),
        (tell_no_node_of_waiters, "were waited for"),
        (hold_reports_for_long, "counts lag"),
    ],
)
def test_a_broken_core_is_caught(monkeypatch, break_core, complaint):
    break_core(monkeypatch.setattr)
    first = FIRST_SEEDS.get(break_core, 0)
    for seed in [*range(first, 300), *range(first)]:
        try:
            TaskScenario(seed).run()
        except AssertionError as error:
            if re.search(complaint, str(error)):
                return
    pytest.fail("no seed showed it")
