"""The root's account of its clients: who waits for what, and what each is still to be told."""

from bisect import bisect_right
from collections import deque

from covey.core.dependency_graph import Graph, Waiter
from covey.core.events import Action, SendReplies
from covey.model import client_messages as r
from covey.model import limits
from covey.model.client_messages import Reply, Results, weight
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Failure
from covey.model.tree_messages import Printed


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


class Clients:
    def __init__(self, graph: Graph) -> None:
        self.present: dict[int, Client] = {}
        self._graph = graph
        self._idle_waiters: list[Waiter] = []

    @property
    def overfull(self) -> bool:
        return any(client.backlog > limits.BACKLOG_BYTES for client in self.present.values())

    # What they ask.

    def watch(self, request: r.Watch, number: int, running: bool) -> None:
        outbox, id = self.present[number].outbox, request.id
        if not 0 < id < self._graph.next_id:
            outbox.append(r.Refused(f"there is no task {id}", request.serial))
            return
        ended = self._graph.ended.at(id) is not None
        outbox.append(r.Answer(request.serial, ended=ended))
        if not ended:
            self._graph.listen(id, id + 1, number)
        if running:
            outbox.append(r.Running(id, id + 1))

    def wait(self, request: r.Wait, number: int) -> None:
        waiter = Waiter(number, request.serial)
        if request.spans is None:
            self._idle_waiters.append(waiter)
            return
        spans = merge_spans(request.spans)
        if spans and not (spans[0][0] > 0 and spans[-1][1] <= self._graph.next_id):
            unknown = spans[-1][1] - 1 if spans[0][0] > 0 else spans[0][0]
            self.present[number].outbox.append(r.Refused(f"there is no task {unknown}", request.serial))
            return
        waiter.missing, bad = self._graph.wait(spans, waiter)
        self._progress(waiter, 0, bad is None)

    # What they are told.

    def started(self, first: int, end: int) -> None:
        for low, high, client in self._collectors(first, end):
            client.outbox.append(r.Running(low, high))

    def printed(self, message: Printed) -> None:
        for _, _, client in self._collectors(message.id, message.id + 1):
            if client.backlog < limits.BACKLOG_BYTES // 2:
                client.send_bulk(message)

    def ended(
        self, listener: int | Waiter, first: int, end: int, failure: Failure | None, values: list[bytes] | None
    ) -> None:
        if isinstance(listener, Waiter):
            self._progress(listener, end - first, failure is None)
        elif client := self.present.get(listener):
            if failure:
                client.outbox.append(r.Failures(first, end, failure))
            else:
                client.send_bulk(Results(first, end, values))

    def notify(self, text: str) -> None:
        for client in self.present.values():
            client.outbox.append(r.Notice(text))

    def closed(self, reason: str) -> None:
        for client in self.present.values():
            client.outbox.append(r.Closed(reason))

    def answer_if_idle(self) -> None:
        while self._idle_waiters and not self._graph.live:
            self._progress(self._idle_waiters.pop(), 0, self._graph.all_done)

    def flush(self, actions: list[Action]) -> None:
        for number, client in self.present.items():
            if client.outbox:
                actions.append(SendReplies(number, client.outbox))
                client.outbox = []

    def _progress(self, waiter: Waiter, count: int, succeeded: bool) -> None:
        waiter.missing -= count
        waiter.succeeded &= succeeded
        if not waiter.missing and (client := self.present.get(waiter.client)):
            client.outbox.append(r.Answer(waiter.serial, waiter.succeeded))

    def _collectors(self, first: int, end: int) -> list[tuple[int, int, Client]]:
        found = self._graph.collectors(first, end)
        return [(low, high, self.present[number]) for low, high, number in found if number in self.present]
