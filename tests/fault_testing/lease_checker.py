"""This module checks that each batch gets the resources that it needs, and that a launcher leases none twice.

Like the other checkers, it keeps its own records, and shares no code with the core's.
"""

from collections import Counter
from collections.abc import Container

from msgspec.structs import replace

from covey.core.events import StartBatch
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Block, Needs
from fault_testing.simulated_tree import SimulatedProcess


def has_released_cores(order: StartBatch, released: Container[int]) -> bool:
    """Return whether one of a batch's tasks is among those that have let others use their cores."""
    return any(id in released for block in order.blocks for id in range(block.first, block.end))


class LeaseChecker:
    """Checks the cores, GPUs and memory of each batch as it starts. A failed check raises AssertionError."""

    def __init__(self, released: Container[int]) -> None:
        """Begin with no batch running. `released` holds, at any time, the tasks whose cores others may use."""
        self._released = released
        self._running: dict[SimulatedProcess, dict[int, StartBatch]] = {}  # The inner key is the slot.

    def on_batch_over(self, process: SimulatedProcess, slot: int) -> None:
        del self._running[process][slot]

    def on_batch_started(self, process: SimulatedProcess, order: StartBatch) -> None:
        hardware = process.tree.specs[process.name].hardware
        assert hardware
        lease = order.lease
        leased = (len(lease.cores), len(lease.gpus) * lease.share, lease.memory)
        for block in order.blocks:
            assert leased == hardware.capacity.demand(_needs_on(process.name, block)), "a lease is wrong"
        self._running.setdefault(process, {})[order.slot] = order
        self._check_nothing_is_leased_twice(process, hardware.capacity)

    def _check_nothing_is_leased_twice(self, process: SimulatedProcess, capacity: Capacity) -> None:
        cores: list[int] = []
        gpu_shares: Counter[int] = Counter()
        memory = 0
        for order in self._running[process].values():
            lease = order.lease
            if not has_released_cores(order, self._released):
                cores += lease.cores
            for gpu in lease.gpus:
                gpu_shares[gpu] += lease.share
            memory += lease.memory
        assert len(cores) == len(set(cores)), f"a core of {process} is leased twice"
        assert max(gpu_shares.values(), default=0) <= GPU, f"a GPU of {process} is leased twice"
        assert memory <= capacity.memory, f"memory of {process} is leased twice"


def _needs_on(node: str, block: Block) -> Needs:
    """Return what a task needs of the node that starts it. A gang's members are checked on the way."""
    needs = block.template.needs
    if not block.gang:
        return needs
    members = block.gang.members
    assert members[0].node == node, f"task {block.first} was not started by its first member"
    assert len({member.node for member in members}) == len(members), f"task {block.first} has a node twice"
    assert needs.nodes in (0, len(members)), f"task {block.first} has a wrong number of nodes"
    assert sum(member.ranks for member in members) == needs.ranks, f"task {block.first} has a wrong number of ranks"
    return replace(needs, ranks=members[0].ranks)
