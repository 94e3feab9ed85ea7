"""This module rates nodes, so that copies go to the fastest and the most available.

A node's score is its measured speed times the share of its time that it has been up, relative to the best node's.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from covey.model.journal_records import NodeUptime
from covey.model.nodes import Node

_CREDIT = 600.0  # Every node is taken to have been up for so many seconds, so that one early loss does not condemn it.
_LOSS_PENALTY = 60.0  # A loss counts as so many seconds down, however soon the node was back: its work was repeated.
_RATING_INTERVAL = 10.0


class _Period(Struct, frozen=True):
    """The time since a node last came up or went away."""

    is_up: bool
    since: float


class NodeScores:
    """The run's nodes, with how long each has been up and down."""

    def __init__(
        self, nodes: Iterable[Node], uptimes: dict[str, NodeUptime], write: Callable[[NodeUptime], object], now: float
    ) -> None:
        """`uptimes` is what the journal holds from earlier incarnations of the root, by node."""
        self.nodes: dict[str, Node] = {}
        self._uptimes = dict(uptimes)  # up to the start of each node's present period
        self._write = write
        self._periods: dict[str, _Period] = {}
        self._by_threshold: dict[float, dict[str, float]] = {}
        self._rated_at = now
        for node in nodes:
            self.update(node, now)

    def update(self, node: Node, now: float) -> None:
        """Note a node's new state. Its first coming up is not journalled, which spares a large tree many records."""
        self.nodes[node.name] = node
        self._by_threshold.clear()
        is_up = node.state == "up"
        period = self._periods.get(node.name)
        was_up = period is not None and period.is_up
        if not node.capacity or is_up == was_up:
            return
        if period:
            uptime = self._uptime(node.name, now)
            if was_up:
                uptime = replace(uptime, losses=uptime.losses + 1)
            self._uptimes[node.name] = uptime
            self._write(uptime)
        self._periods[node.name] = _Period(is_up, now)

    def is_up(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].state == "up"

    def is_gone(self, name: str) -> bool:
        return name not in self.nodes or self.nodes[name].state in ("lost", "stopped")

    def at_least(self, threshold: float, now: float) -> dict[str, float]:
        """Return the scores of the launchers that are up and reach this threshold."""
        if not self._by_threshold or now > self._rated_at + _RATING_INTERVAL:
            self._by_threshold = {0.0: self._rate_all(now)}
            self._rated_at = now
        if threshold not in self._by_threshold:
            scores = self._by_threshold[0.0]
            self._by_threshold[threshold] = {name: score for name, score in scores.items() if score >= threshold}
        return self._by_threshold[threshold]

    def useful_speed(self, node: Node, median_speed: float, now: float) -> float:
        """Return a node's speed times its availability. One that was never measured has the median speed."""
        uptime = self._uptime(node.name, now)
        up = uptime.up + _CREDIT
        down = uptime.down + uptime.losses * _LOSS_PENALTY
        return (node.speed or median_speed) * up / (up + down)

    def _rate_all(self, now: float) -> dict[str, float]:
        launchers = [node for node in self.nodes.values() if node.capacity and node.state == "up"]
        measured = sorted(node.speed for node in launchers if node.speed)
        median = measured[len(measured) // 2] if measured else 1.0
        speeds = {node.name: self.useful_speed(node, median, now) for node in launchers}
        best = max(speeds.values(), default=1.0)
        return {name: speed / best for name, speed in speeds.items()}

    def _uptime(self, name: str, now: float) -> NodeUptime:
        """Return a node's record with its present period added."""
        uptime = self._uptimes.get(name) or NodeUptime(name)
        period = self._periods[name]
        if period.is_up:
            return replace(uptime, up=uptime.up + now - period.since)
        return replace(uptime, down=uptime.down + now - period.since)
