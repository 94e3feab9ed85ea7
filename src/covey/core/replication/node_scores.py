"""Which nodes the copies of replicated tasks go to: those with room, the fastest and most available first.

A host's score is its measured speed times the share of its time that it has been up, relative to the best host's.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from covey.model.journal_records import NodeUptime
from covey.model.nodes import Capacity, Node
from covey.model.task_spec import GPU, Needs

CROWD = 32
"""Processes of a group on one core, where the run will never have a core for each."""

_CREDIT = 600.0  # seconds that every host is taken to have been up, so that one early loss does not condemn it
_PENALTY = 60.0  # seconds that a loss counts as, however soon the host was back: its work had to be repeated


class NodeScores:
    def __init__(
        self, nodes: dict[str, Node], records: dict[str, NodeUptime], write: Callable[[NodeUptime], object], now: float
    ) -> None:
        self.nodes, self.records, self._write = nodes, records, write
        self._since: dict[str, tuple[bool, float]] = {}  # whether each is up, and since when
        self._used: dict[str, list[int]] = {}
        self._scores: dict[str, float] = {}  # of those that are up
        self._scored: float | None = None
        self.busy: dict[str, float] = {}  # until when other work is thought to fill a node
        for node in nodes.values():
            self.note(node, now)

    def note(self, node: Node, now: float) -> None:
        """Only a node that has gone away is journalled, so that a large tree starts without a record for each."""
        self._scored = None
        up, known = node.state == "up", self._since.get(node.name)
        if not node.capacity or (known[0] if known else False) == up:
            return
        self._since[node.name] = up, now
        if known:
            self.records[node.name] = record = self._attendance(node.name, known, now)
            if not up:
                self.records[node.name] = record = replace(record, losses=record.losses + 1)
            self._write(record)

    def _attendance(self, name: str, since: tuple[bool, float], now: float) -> NodeUptime:
        record, (up, began) = self.records.get(name) or NodeUptime(name), since
        return replace(record, up=record.up + now - began) if up else replace(record, down=record.down + now - began)

    def merit(self, node: Node, usual_speed: float, now: float) -> float:
        record = self._attendance(node.name, self._since.get(node.name, (True, now)), now)
        availability = (record.up + _CREDIT) / (record.up + _CREDIT + record.down + record.losses * _PENALTY)
        return (node.speed or usual_speed) * availability

    def scores(self, now: float) -> dict[str, float]:
        if self._scored is None or now > self._scored + 10:
            up = [node for node in self.nodes.values() if node.capacity and node.state == "up"]
            speeds = sorted(node.speed for node in up if node.speed) or [1.0]
            merits = {node.name: self.merit(node, speeds[len(speeds) // 2], now) for node in up}
            best = max(merits.values(), default=1.0)
            self._scores, self._scored = {name: merit / best for name, merit in merits.items()}, now
        return self._scores

    def is_up(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].state == "up"

    def book(self, name: str, needs: Needs, count: int) -> None:
        """With a negative count, give back."""
        used = self._used.setdefault(name, [0, 0, 0])
        for at, amount in enumerate((needs.cores, needs.gpus, needs.memory)):
            used[at] += amount * (needs.ranks or 1) * count

    def room(self, name: str, needs: Needs, crowded: bool, empty: bool = False) -> int:
        """For how many more copies. Other tasks are not counted: a copy waits its turn behind them."""
        capacity = self.nodes[name].capacity
        assert capacity
        cores, gpus, memory = (0, 0, 0) if empty else self._used.get(name, (0, 0, 0))
        if not capacity.slots(needs) or (needs.only and name not in needs.only):
            return 0
        free = capacity.cores * (CROWD if crowded else 1) - cores, capacity.gpus * GPU - gpus, capacity.memory - memory
        each = needs.cores, needs.gpus, needs.memory
        return max(
            0, min(left // (amount * (needs.ranks or 1)) for left, amount in zip(free, each, strict=True) if amount)
        )

    def best(self, names: Iterable[str], siblings: Collection[str], avoid: Collection[str], now: float) -> str | None:
        """Not a node of the process's other copies, and if it can be helped not their host either."""
        scores, hosts = self.scores(now), Counter(self.nodes[name].host for name in siblings if name in self.nodes)

        def badness(name: str) -> tuple[bool, bool, int, float, float]:
            node = self.nodes[name]
            load = self._used.get(name, (0,))[0] / (node.capacity or Capacity(1)).cores
            # Hosts that differ by less than measurements do are filled evenly.
            return name in avoid, self.busy.get(name, 0) > now, hosts[node.host], -round(scores[name], 1), load

        return min((name for name in names if name not in siblings), key=badness, default=None)
