"""The root's account of one client."""

from bisect import bisect_right
from collections import deque

from covey.model.messages import Printed
from covey.model.requests import Reply, Results, weight


class Client:
    """Keeps the results that are on their way, because the client may yet name those tasks as dependencies."""

    def __init__(self) -> None:
        self.outbox: list[Reply] = []
        self.backlog = 0  # bytes of results and output that it has not taken in
        self._unseen: deque[tuple[Results | Printed, int]] = deque()
        self._submitted = 0
        self._numbers: list[int] = []  # from each of these on, its own numbering
        self._shifts: list[int] = []  # lies this far behind the run's ids

    def number(self, first: int, count: int) -> None:
        """Its next `count` tasks have the ids from `first` on."""
        shift = first - self._submitted - 1
        if not self._shifts or self._shifts[-1] != shift:
            self._numbers.append(self._submitted + 1)
            self._shifts.append(shift)
        self._submitted += count

    def resolve(self, id: int, count: int = 1) -> list[tuple[int, int]]:
        """From its own negative numbers to ids, which need not be consecutive. Both as (first, count)."""
        if id > 0:
            return [(id, count)]
        number, end, found = -id, count - id, []
        while number < end:
            at = bisect_right(self._numbers, number)
            stop = min(end, self._numbers[at]) if at < len(self._numbers) else end
            found.append((number + self._shifts[at - 1], stop - number))
            number = stop
        return found

    def send_bulk(self, reply: Results | Printed) -> None:
        size = weight(reply)
        self.outbox.append(reply)
        self._unseen.append((reply, size))
        self.backlog += size

    def seen(self, count: int) -> None:
        for _ in range(count):
            self.backlog -= self._unseen.popleft()[1]

    def unseen_value(self, id: int) -> bytes | None:
        for results, _ in reversed(self._unseen):
            if isinstance(results, Results) and results.first <= id < results.end and results.values:
                return results.values[id - results.first]
        return None
