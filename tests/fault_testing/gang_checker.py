"""This module checks the tasks that span nodes. Like the other checkers, it keeps its own records, core by core.

- A launcher never uses or grants again a core that it has granted, until it has said that the grant is gone.
- A gang's members are always parts that their launchers have granted to that very task.
- Until the first fault, no other task has any core of a gang while its task runs. After a fault, a gang's
  reservations may go a moment before its task has been stopped.
"""

from collections.abc import Container

from covey.core import events as e
from covey.model import tree_messages as m
from covey.model.task_spec import GangMember
from fault_testing.lease_checker import has_released_cores
from fault_testing.simulated_tree import SimulatedProcess

_Core = tuple[str, int]
"""The name of a node, and the number of a core on it."""

_Attempt = tuple[int, int]
"""The id of a task, and the epoch in which it was handed out."""


class GangChecker:
    """Watches the turns of launchers. A failed check raises AssertionError."""

    def __init__(self, released: Container[int]) -> None:
        """Begin with no grants. `released` holds, at any time, the tasks whose cores others may use."""
        self.gangs_started = 0
        self._released = released
        self._ever_granted: set[tuple[_Attempt, GangMember]] = set()
        self._grants: dict[SimulatedProcess, list[m.GangGrant]] = {}  # Each launcher last reported these.
        self._ended: set[tuple[SimulatedProcess, _Attempt]] = set()  # A first member is free once its task has ended.
        self._running: dict[tuple[SimulatedProcess, int], e.StartBatch] = {}  # The key is the launcher and the slot.

    def on_turn(
        self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action], *, after_fault: bool
    ) -> None:
        if not process.tree.specs[process.name].hardware:
            return
        for event in events:
            if isinstance(event, e.BatchProgressed) and event.then == "over":
                order = self._running.pop((process, event.slot))
                self._ended.add((process, _first_attempt_of(order)))
        has_reported_grants = self._note_grants(process, actions)
        started = [action for action in actions if isinstance(action, e.StartBatch)]
        for order in started:
            self._check_members_are_granted(order)
            if not after_fault:
                self._check_no_core_is_shared(process, order)
            self._running[process, order.slot] = order

        # A launcher that is exiting or crashing may not get to report that a grant is gone.
        if has_reported_grants or (started and actions[-1] != e.Exit() and process.actions_until_crash is None):
            self._check_granted_cores_are_unused(process)

    def _note_grants(self, process: SimulatedProcess, actions: list[e.Action]) -> bool:
        """Record the grants that a launcher reports in this turn, and return whether it made any such report."""
        has_reported = False
        for action in actions:
            if not isinstance(action, e.SendUp):
                continue
            for message in action.packet.messages:
                if isinstance(message, m.Hello):
                    self._grants[process] = []
                elif isinstance(message, m.GangGrants | m.AuditReply):
                    grants = message.grants if isinstance(message, m.GangGrants) else list(message.gang_grants)
                    self._grants[process] = grants
                    self._ever_granted.update(((grant.id, grant.epoch), grant.member) for grant in grants)
                    has_reported = True
        return has_reported

    def _check_members_are_granted(self, order: e.StartBatch) -> None:
        block = order.blocks[0]
        if not block.gang:
            return
        self.gangs_started += 1
        assert order.lease.cores == block.gang.members[0].cpus, f"task {block.first} is not on its own part"
        attempt = _first_attempt_of(order)
        for member in block.gang.members:
            assert (attempt, member) in self._ever_granted, f"task {block.first} has no grant: {member}"

    def _check_no_core_is_shared(self, process: SimulatedProcess, order: e.StartBatch) -> None:
        """Check a starting batch against all that run anywhere. Two that are not gangs are left to LeaseChecker."""
        if has_released_cores(order, self._released):
            return
        block = order.blocks[0]
        cores = _cores_of(process, order)
        for (launcher, _), other in self._running.items():
            other_block = other.blocks[0]
            involves_gang = block.gang or other_block.gang
            if launcher.alive and involves_gang and not has_released_cores(other, self._released):
                shared = cores & _cores_of(launcher, other)
                assert not shared, f"tasks {block.first} and {other_block.first} both have {sorted(shared)}"

    def _check_granted_cores_are_unused(self, process: SimulatedProcess) -> None:
        """Check that each core that a launcher has granted is in no other grant, and runs no other task."""
        grants = [
            grant
            for grant in self._grants.get(process, ())
            if grant.id not in self._released and (process, (grant.id, grant.epoch)) not in self._ended
        ]
        if not grants:
            return
        granted_to = {(grant.id, grant.epoch) for grant in grants}
        cores = [core for grant in grants for core in grant.member.cpus]
        for (launcher, _), order in self._running.items():
            if launcher is not process or _first_attempt_of(order) in granted_to:
                continue
            if not has_released_cores(order, self._released):
                cores += order.lease.cores
        assert len(cores) == len(set(cores)), f"a core that {process} has granted is leased twice"


def _first_attempt_of(order: e.StartBatch) -> _Attempt:
    block = order.blocks[0]
    return block.first, block.epoch


def _cores_of(launcher: SimulatedProcess, order: e.StartBatch) -> set[_Core]:
    """Return the cores that a batch runs on, which for a gang are those of all its members."""
    if gang := order.blocks[0].gang:
        return {(member.node, core) for member in gang.members for core in member.cpus}
    return {(launcher.name, core) for core in order.lease.cores}
