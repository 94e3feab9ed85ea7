"""What must hold for tasks that span nodes. Like checks.py, it keeps its own books, core by core.

- Always: a launcher neither uses nor grants again a core that it has granted, until it has said that the grant is gone.
- Always: a team's members are parts that their launchers have granted to that very task.
- Until the first fault: while a task runs, no other task has any core of its team. After one, a team's holds may go
  a moment before its task has been stopped.
"""

from covey.core import events as e
from covey.model import tree_messages as m
from covey.model.task_spec import GangMember
from covey.sim.world import Process

_Core = tuple[str, int]


class GangChecks:
    def __init__(self, lenders: set[int]) -> None:
        self.count = 0
        self._lenders = lenders  # tasks whose cores others may use
        self._granted: set[tuple[int, int, GangMember]] = set()  # ever
        self._grants: dict[Process, list[m.GangGrant]] = {}  # as each launcher last told
        self._spent: set[tuple[Process, int, int]] = set()  # A first member's part is free once its task has ended.
        self._running: dict[tuple[Process, int], e.StartBatch] = {}

    def turned(self, process: Process, events: list[e.Event], actions: list[e.Action], calm: bool) -> None:
        if not process.world.plans[process.name].hardware:
            return
        for event in events:
            if isinstance(event, e.BatchProgressed) and event.then == "over":
                block = self._running.pop((process, event.slot)).blocks[0]
                self._spent.add((process, block.first, block.epoch))
        told = False
        for action in actions:
            if isinstance(action, e.SendUp):
                for message in action.packet.messages:
                    if isinstance(message, m.Hello):
                        self._grants[process] = []
                    elif isinstance(message, m.GangGrants | m.AuditReply):
                        grants = message.grants if isinstance(message, m.GangGrants) else list(message.gang_grants)
                        self._grants[process], told = grants, True
                        self._granted.update((grant.id, grant.epoch, grant.member) for grant in grants)
        starts = [action for action in actions if isinstance(action, e.StartBatch)]
        for order in starts:
            self._started(process, order, calm)
        if told or (starts and actions[-1:] != [e.Exit()] and process.fuse is None):
            self._check_grants(process)

    def _started(self, process: Process, order: e.StartBatch, calm: bool) -> None:
        block = order.blocks[0]
        if block.team:
            self.count += 1
            assert order.booking.cores == block.team.members[0].cpus, f"task {block.first} is not on its own part"
            for member in block.team.members:
                assert (block.first, block.epoch, member) in self._granted, f"task {block.first} has no grant: {member}"
        if calm and not self._lends(order):
            cores = _cores(process, order)
            for (owner, _), other in self._running.items():
                if owner.alive and (block.team or other.blocks[0].team) and not self._lends(other):
                    shared = cores & _cores(owner, other)
                    assert not shared, f"tasks {block.first} and {other.blocks[0].first} both have {sorted(shared)}"
        self._running[process, order.slot] = order

    def _check_grants(self, process: Process) -> None:
        grants = [grant for grant in self._grants.get(process, ()) if grant.id not in self._lenders]
        grants = [grant for grant in grants if (process, grant.id, grant.epoch) not in self._spent]
        keys = {(grant.id, grant.epoch) for grant in grants}
        cores = [core for grant in grants for core in grant.member.cpus]
        for (owner, _), order in self._running.items() if grants else ():
            if owner is process and not self._lends(order):
                cores += () if (order.blocks[0].first, order.blocks[0].epoch) in keys else order.booking.cores
        assert len(cores) == len(set(cores)), f"a core that {process} has granted is booked twice"

    def _lends(self, order: e.StartBatch) -> bool:
        return any(id in self._lenders for block in order.blocks for id in range(block.first, block.end))


def _cores(process: Process, order: e.StartBatch) -> set[_Core]:
    if team := order.blocks[0].team:
        return {(member.node, core) for member in team.members for core in member.cpus}
    return {(process.name, core) for core in order.booking.cores}
