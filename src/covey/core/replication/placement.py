"""How many copies each process has, and where. A Recruiter serves one turn, since it remembers who has room.

- Every process gets one copy before any gets a second, and spares come last.
- A process with no copy takes a spare, or a free place, or the place of a copy that another process can do without.
- A group starts once each of its processes can have a place. It gets more copies as nodes come.
"""

from collections.abc import Collection
from typing import Protocol

from covey.core.replication.node_scores import CROWD, NodeScores
from covey.core.replication.state import SPARE, Copy, Rank, ReplicatedTask
from covey.model.nodes import VOLUNTEER
from covey.model.task_spec import Needs, Replication, Template

DIVERGENCES = 3
"""Copies of one process that may diverge, before no more are started beside the one that leads."""

_SPARES_LOST = 3  # for each spare, that may end by themselves before no more are started


class Roster(Protocol):
    def recruit(self, party: ReplicatedTask, rank: int, node: str) -> None: ...
    def promote(self, spare: Copy, rank: int) -> None: ...
    def dismiss(self, copy: Copy) -> None: ...
    def crowd(self, party: ReplicatedTask) -> None: ...


class ReplicaPlacer:
    def __init__(self, roster: Roster, hosts: NodeScores, expects_nodes: bool, now: float) -> None:
        self._roster, self._hosts, self._now = roster, hosts, now
        self._scores = hosts.scores(now)
        self._starting = any(node.state == "starting" for node in hosts.nodes.values())
        self._hopeful = expects_nodes or any(node.state in ("starting", "quiet") for node in hosts.nodes.values())
        self._free: dict[tuple[Needs, float, bool, float], list[str]] = {}

    def admits(self, template: Template) -> str:
        """Whether a task can start "roomy" or "crowded"; or must wait, as nodes are "full", come "later" or are "gone";
        or else why it never can.
        """
        copies, needs = template.copies or Replication(), template.needs
        size = copies.size or 1
        if copies.size and self._starting:
            return "later"
        if copies.quorum == 1 and size == 1 and self._with_room(template, needs, copies.threshold, False):
            return "roomy"
        for threshold, crowded in ((copies.threshold, False), (0.0, False), (0.0, True)):
            names = self._usable(template, threshold)
            rooms = [room for name in names if (room := self._hosts.room(name, needs, crowded, empty=True))]
            if len(rooms) >= copies.quorum and sum(rooms) >= size:
                free = sum(self._hosts.room(name, needs, crowded) for name in names)
                return "full" if free < size else "crowded" if crowded else "roomy"
            if self._has_hope(needs):
                return "later"
        every = (name for name, node in self._hosts.nodes.items() if node.capacity)
        rooms = [room for name in every if (room := self._hosts.room(name, needs, True, empty=True))]
        if len(rooms) >= copies.quorum and sum(rooms) >= size:
            return "gone"
        if len(rooms) < copies.quorum:
            return f"needs {copies.quorum} nodes for its quorum, and the run has {len(rooms)} that can hold it"
        return f"needs all its {size} processes at once, and with {CROWD} to a core the run can hold {sum(rooms)}"

    def serve(self, party: ReplicatedTask) -> bool:
        """Tell whether it now has all the copies that it wants."""
        hosts, content = self._hosts, True
        for copy in party.all_copies():
            gone = copy.node not in hosts.nodes or hosts.nodes[copy.node].state in ("lost", "stopped")
            if gone or (not hosts.is_up(copy.node) and (not copy.started or copy.rank == SPARE)):
                self._dismiss(copy)
        wants = [min(party.wanted(p), 1) if p.divergences >= DIVERGENCES else party.wanted(p) for p in party.processes]
        for process, wanted in zip(party.processes, wants, strict=True):
            live = sorted(process.live(self._hosts) if wanted else process.copies.values(), key=_progress)
            for copy in live[: max(0, len(live) - wanted)]:
                self._dismiss(copy)
        for count in range(1, max(wants) + 1):
            for rank, process in enumerate(party.processes):
                if len(process.live(self._hosts)) < count <= wants[rank]:
                    content &= self._add_copy(party, rank, process)
        while len(party.spares) < party.copies.spares and party.spares_lost < _SPARES_LOST * party.copies.spares:
            taken = {copy.node for copy in party.all_copies()}
            if not (node := self._choose(party, (), taken, party.copies.threshold)):
                return False
            self._roster.recruit(party, SPARE, node)
        return content

    def hopeless(self, party: ReplicatedTask) -> Rank | None:
        """A process that has no copy, and no node that could ever take one."""
        for process in party.processes if not self._has_hope(party.needs) and not party.mark else ():
            if not process.copies and not process.winner:
                names = set(self._usable(party.block.template, 0.0)).difference(process.nodes())
                room = sum(self._hosts.room(name, party.needs, bool(party.exchange), empty=True) for name in names)
                if room < max(1, party.unfinished):
                    return process
        return None

    def could_move(self, copy: Copy) -> bool:
        party = copy.party
        siblings = [copy.node] if copy.rank == SPARE else party.processes[copy.rank].nodes()
        node = self._choose(party, siblings, (), party.copies.threshold)
        return not party.crowded and node is not None and self._hosts.busy.get(node, 0) <= self._now

    def _has_hope(self, needs: Needs) -> bool:
        """Of more nodes."""
        return self._hopeful or needs.site == VOLUNTEER

    def _add_copy(self, party: ReplicatedTask, rank: int, process: Rank) -> bool:
        siblings = process.nodes()
        if spares := [spare for spare in party.spares.values() if spare.node not in siblings]:
            self._roster.promote(max(spares, key=lambda spare: (spare.asked is not None, spare.started)), rank)
            return True
        node = self._choose(party, siblings, process.avoid, party.copies.threshold)
        if not node and not process.live(self._hosts) and (party.exchange or not self._has_hope(party.needs)):
            node = self._choose(party, siblings, process.avoid, 0.0) or self._make_room(party, siblings)
        if node:
            self._roster.recruit(party, rank, node)
        return node is not None

    def _make_room(self, party: ReplicatedTask, siblings: list[str]) -> str | None:
        """The whole group waits for a process that has no copy."""
        spare = [copy for each in party.processes for copy in sorted(each.live(self._hosts), key=_progress)[:-1]]
        if victim := next((copy for copy in spare if copy.node not in siblings), None):
            self._dismiss(victim)
            return victim.node
        if party.exchange and party.unfinished > 1 and not self._has_hope(party.needs):
            self._roster.crowd(party)
            return self._choose(party, siblings, (), 0.0)
        return None

    def _dismiss(self, copy: Copy) -> None:
        self._roster.dismiss(copy)
        self._free.clear()

    def _choose(
        self, party: ReplicatedTask, siblings: Collection[str], avoid: Collection[str], threshold: float
    ) -> str | None:
        names = self._with_room(party.block.template, party.needs, threshold, party.crowded)
        return self._hosts.best(names, siblings, avoid, self._now)

    def _with_room(self, template: Template, needs: Needs, threshold: float, crowded: bool) -> list[str]:
        key = needs, threshold, crowded, template.least_seconds
        names = self._free[key] if key in self._free else self._usable(template, threshold)
        self._free[key] = [name for name in names if self._hosts.room(name, needs, crowded)]
        return self._free[key]

    def _usable(self, template: Template, threshold: float) -> list[str]:
        nodes, until = self._hosts.nodes, self._now + template.least_seconds + 1
        good = (name for name, score in self._scores.items() if score >= threshold)
        return [name for name in good if (ends := nodes[name].ends) is None or until < ends]


def _progress(copy: Copy) -> tuple[int, bool, int]:
    return -1 if copy.number is None else copy.number, copy.started, -copy.id
