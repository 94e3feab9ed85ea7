"""The task graph: which tasks have ended, and who waits for which.

Dependencies are between ranges. 3,000 tasks that each wait for 3,000 others are one gate on one range.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Block, Outcome, Span, Submission


class BlockedTasks:
    """Holds a block back until its dependencies have succeeded."""

    __slots__ = ("block", "inputs", "missing", "tasks")

    def __init__(self, block: Block, inputs: list[bytes], tasks: Submission | None = None) -> None:
        self.block, self.inputs, self.tasks = block, inputs, tasks
        self.missing = 0


class Waiter:
    """A client's question about a set of tasks."""

    __slots__ = ("client", "missing", "serial", "succeeded")

    def __init__(self, client: int, serial: int) -> None:
        self.client, self.serial = client, serial
        self.missing = 0
        self.succeeded = True


Listener = int | Waiter | tuple[BlockedTasks, int | None]
"""A client that collects outcomes, a waiter, or a gate with the input (if any) that the result fills."""

Follower = Callable[[int, int, Outcome | None], object]
"""Is told which tasks have ended, and how. With None they have only started."""

_Chain = tuple[Any, "_Chain | None"]
"""Listeners or followers, the newest first. When a span is cut, its parts share the chain and nothing is copied."""


class Graph:
    """A task's life. Only the root's journal moves it along.

    blocked -> ready     its dependencies are met, its time has come, and it is not held
    blocked -> ended     a dependency cannot be met, its deadline has passed, or it was cancelled
    ready   -> blocked   it had not started, and `covey update` has changed what it waits for
    ready   -> ready     an attempt failed or was lost, and it is requeued in a new epoch
    ready   -> ended     an outcome was accepted
    ended   -> blocked   `covey resume` retries a task that did not succeed
    """

    def __init__(self) -> None:
        self.next_id = 1
        self.ended: RangeMap[Outcome] = RangeMap()
        self.counts: Counter[Outcome] = Counter()
        self.reused = 0  # of those that are done
        self.blocked: RangeMap[BlockedTasks] = RangeMap()
        self._listeners: RangeMap[_Chain] = RangeMap()
        self._followers: RangeMap[_Chain] = RangeMap()
        self._starters: RangeMap[_Chain] = RangeMap()

    @property
    def live(self) -> int:
        return self.next_id - 1 - self.ended.size

    @property
    def all_done(self) -> bool:
        return self.counts["done"] == self.next_id - 1

    def listen(self, first: int, end: int, listener: Listener) -> None:
        """Have `end` name this listener when any of these tasks, all unended, ends."""
        _link(self._listeners, first, end, listener)

    def follow(self, first: int, end: int, follower: Follower, starts: bool = False) -> None:
        """Call this once for each of these tasks, all unended, when it ends; or with `starts`, when it starts."""
        _link(self._starters if starts else self._followers, first, end, follower)

    def start(self, first: int, end: int) -> None:
        if self._starters.size:
            _tell(self._starters, first, end, None)

    def collectors(self, first: int, end: int) -> list[tuple[int, int, int]]:
        """The clients that collect the outcomes of these tasks."""
        found = self._listeners.get(first, end)
        return [(low, high, each) for low, high, chain in found for each in _unroll(chain) if isinstance(each, int)]

    def gates(self, first: int, end: int) -> list[tuple[int, int, list[BlockedTasks]]]:
        """What waits for these tasks."""
        found = self._listeners.get(first, end)
        return [(low, high, [each[0] for each in _unroll(chain) if type(each) is tuple]) for low, high, chain in found]

    def wait(self, spans: list[Span], listener: Listener) -> tuple[int, int | None]:
        """Listen for those of these tasks that are unended. Give their number, and one that ended badly."""
        missing, bad = 0, None
        for first, end in spans:
            for low, _, state in self.ended.get(first, end):
                bad = low if state != "done" and bad is None else bad
            for low, high in self.ended.gaps(first, end):
                self.listen(low, high, listener)
                missing += high - low
        return missing, bad

    def end(self, first: int, end: int, state: Outcome) -> list[tuple[int, int, list[Listener]]]:
        self.ended.put(first, end, state)
        self.counts[state] += end - first
        if self._followers.size or self._starters.size:
            _tell(self._starters, first, end, state)
            _tell(self._followers, first, end, state)
        return [(low, high, _unroll(chain)) for low, high, chain in self._listeners.take(first, end)]

    def unblock(self, gate: BlockedTasks) -> list[Block]:
        """What is left of a gate's block, which is then no longer blocked."""
        block, parts = gate.block, []
        for first, end, holder in self.blocked.take(block.first, block.end):
            if holder is gate:
                parts.append(block.part(first, end))
            else:  # These have been changed since.
                self.blocked.put(first, end, holder)
        return parts


def _link(chains: RangeMap[_Chain], first: int, end: int, item: Listener | Follower) -> None:
    for low, high, chain in chains.take(first, end):
        if first < low:
            chains.put(first, low, (item, None))
        chains.put(low, high, (item, chain))
        first = high
    if first < end:
        chains.put(first, end, (item, None))


def _tell(chains: RangeMap[_Chain], first: int, end: int, state: Outcome | None) -> None:
    for low, high, chain in chains.take(first, end):
        for follower in _unroll(chain):
            follower(low, high, state)


def _unroll(chain: _Chain | None) -> list[Any]:
    listeners = []
    while chain:
        listener, chain = chain
        listeners.append(listener)
    listeners.reverse()
    return listeners
