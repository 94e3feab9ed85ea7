"""The checks bite: with one safeguard of the core broken, some seed fails, and for the right reason."""

import re

import pytest
from msgspec.structs import replace

from covey.core.children.link import ChildLink
from covey.core.dependency_graph import DependencyGraph
from covey.core.launcher.allocator import NodeAllocator
from covey.core.launcher.machine import Launcher
from covey.core.manager.dispatcher import Dispatcher
from covey.core.manager.distributor import Distributor
from covey.core.manager.placement_table import PlacementTable
from covey.core.replay import ReplayedState
from covey.core.root.lifecycle import Lifecycle
from covey.core.root.named_resources import NamedResources
from covey.core.task_table import PENDING
from covey.model import tree_messages as m
from covey.model.journal_records import Requeued
from covey.sim.trial import Trial


def hear_replaced_incarnations(patch):
    """Fencing has two layers, and either is enough: the incarnation's epoch, and the task's."""

    def receive(self, packet, now):
        if packet.epoch < self._oldest_allowed:
            return [message for message in packet.messages if isinstance(message, m.Done | m.Failed)]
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

    patch(Lifecycle, "_requeue", requeue)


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


def book_the_same_cores(patch):
    original = NodeAllocator.allocate
    patch(
        NodeAllocator,
        "allocate",
        lambda self, needs: (b := original(self, needs)) and replace(b, cores=(0,) * len(b.cores)),
    )


def book_the_same_gpu(patch):
    original = NodeAllocator._choose_gpus
    patch(NodeAllocator, "_choose_gpus", lambda self, needs: (gpus := original(self, needs)) and (0,) * len(gpus))


def ignore_dependencies(patch):
    patch(DependencyGraph, "_add_edge", lambda self, first, end, edge: None)


def forget_licences(patch):
    patch(NamedResources, "acquire", lambda self, needs, count: None)


def replay_without_epochs(patch):
    original = ReplayedState.add
    patch(ReplayedState, "add", lambda self, record: isinstance(record, Requeued) or original(self, record))


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (hear_replaced_incarnations, "nothing justifies|wrong result"),
        (hand_out_again_in_the_same_epoch, "started twice"),
        (keep_what_is_returned, "started twice"),
        (take_back_without_waiting, "started twice"),
        (drop_what_is_returned, "does not end"),
        (book_the_same_cores, "core .* booked twice"),
        (book_the_same_gpu, "GPU .* booked twice"),
        (ignore_dependencies, "started before"),
        (forget_licences, "more of .* is in use"),
        (replay_without_epochs, "journals give other"),
    ],
)
def test_a_broken_core_is_caught(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch.setattr)
    for seed in range(100):
        try:
            Trial(seed).run()
        except AssertionError as error:
            if re.search(complaint, str(error)):
                return
    pytest.fail("no seed showed it")
