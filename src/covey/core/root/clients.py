"""The root's record of its clients: which tasks each waits for, and the replies that it is still to be sent."""

from bisect import bisect_right
from collections import deque

from covey.core.bulk_reports import ReportPart
from covey.core.events import Action, SendReplies
from covey.core.root.awaited_tasks import AwaitedTasks
from covey.core.task_table import DONE, ENDED, RUNNING, TaskTable
from covey.model import client_messages as r
from covey.model import limits
from covey.model.id_masks import pack_mask
from covey.model.id_ranges import RangeMultiMap, merge_spans
from covey.model.task_notes import Listing
from covey.model.task_spec import Failure
from covey.model.tree_messages import Listings, Printed


class Client:
    """One connected client.

    A client does not wait to hear its tasks' ids before it names them as dependencies. It calls the first task that
    it ever submitted -1, the next -2, and so on, and this class translates. It also keeps the results that are on
    their way to the client, which may yet pass those tasks as arguments.
    """

    def __init__(self) -> None:
        self.backlog_bytes = 0  # The client has not yet taken in this much of results and output.
        self.follows_listings = False
        self.holds_back = False  # Its program has too many results that it has not read.
        self.shared_keys: set[bytes] = set()
        self._outbox: list[r.Reply] = []
        self._unseen: deque[tuple[r.Results | r.BulkResults | Printed, int]] = deque()
        self._submitted = 0
        self._numbers: list[int] = []  # From each of these of the client's own numbers on,
        self._shifts: list[int] = []  # the run's ids are higher by this much.
        self._series_lengths: dict[int, int] = {}

    def note_submitted(self, first: int, count: int) -> None:
        """Record that the client's next `count` tasks have the ids from `first` on."""
        shift = first - self._submitted - 1
        if not self._shifts or self._shifts[-1] != shift:
            self._numbers.append(self._submitted + 1)
            self._shifts.append(shift)
        self._submitted += count

    def resolve(self, id: int, count: int = 1) -> list[tuple[int, int]]:
        """Translate the client's own negative numbers to ids, which need not be consecutive. Each is (first, count)."""
        if id > 0:
            return [(id, count)]
        number = -id
        end = number + count
        found = []
        while number < end:
            position = bisect_right(self._numbers, number)
            stop = min(end, self._numbers[position]) if position < len(self._numbers) else end
            found.append((number + self._shifts[position - 1], stop - number))
            number = stop
        return found

    def extend_series(self, series: int, count: int) -> int:
        """Add tasks to an `aftercorr` that comes in several submissions, and return how many it had before."""
        before = self._series_lengths.get(series, 0)
        self._series_lengths[series] = before + count
        return before

    def send(self, reply: r.Reply) -> None:
        self._outbox.append(reply)

    def send_counted(self, reply: r.Results | r.BulkResults | Printed) -> None:
        """Send a reply that counts toward the backlog until the client says that it has seen it."""
        size = r.backlog_bytes_of(reply)
        self._outbox.append(reply)
        self._unseen.append((reply, size))
        self.backlog_bytes += size

    def on_seen(self, count: int) -> None:
        for _ in range(count):
            _, size = self._unseen.popleft()
            self.backlog_bytes -= size

    def unseen_value(self, id: int) -> bytes | None:
        """Return a task's result if it has been sent to the client, and the client has not yet seen it."""
        for reply, _ in reversed(self._unseen):
            if isinstance(reply, r.Results) and reply.first <= id < reply.end and reply.values:
                return reply.values[id - reply.first]
        return None

    def flush(self, number: int, actions: list[Action]) -> None:
        if self._outbox:
            actions.append(SendReplies(number, self._outbox))
            self._outbox = []


class _OpenWait:
    """A client's Wait request that has not been answered."""

    __slots__ = ("all_succeeded", "client", "serial", "unended")

    def __init__(self, client: int, serial: int) -> None:
        self.client = client
        self.serial = serial
        self.unended = 0
        self.all_succeeded = True


class Clients:
    """All connected clients, by the number that the runtime has given each. It tells them of their tasks."""

    def __init__(self, tasks: TaskTable, awaited: AwaitedTasks) -> None:
        self._tasks = tasks
        self._awaited = awaited
        self._connected: dict[int, Client] = {}
        self._greeting = ""
        self._collectors: RangeMultiMap[int] = RangeMultiMap()  # These clients are sent the tasks' outcomes.
        self._waits: RangeMultiMap[_OpenWait] = RangeMultiMap()
        self._waits_for_all: list[_OpenWait] = []

    def get_or_add(self, number: int) -> Client:
        if number not in self._connected:
            self._connected[number] = Client()
            if self._greeting:
                self.greet(self._greeting)
        return self._connected[number]

    def remove(self, number: int) -> None:
        self._connected.pop(number, None)

    def answer(self, number: int, serial: int, refusal: str | None = None) -> None:
        self.get_or_add(number).send(r.Refused(refusal, serial) if refusal else r.Answer(serial))

    def any_is_behind(self) -> bool:
        """Return whether a client has so many unread results that no more tasks should start."""
        for client in self._connected.values():  # Every turn asks this, and a generator is slower.
            if client.holds_back or client.backlog_bytes > limits.BACKLOG_BYTES:
                return True
        return False

    # What clients ask.

    def collect(self, first: int, end: int, number: int) -> None:
        """Send this client the starts, output and outcomes of these tasks."""
        self._collectors.add(first, end, number)

    def collectors_of(self, id: int) -> set[int]:
        """Return the connected clients that are to be sent a task's outcome."""
        return {number for _, _, number in self._collectors.get(id, id + 1) if number in self._connected}

    def rejoin(self, first: int, end: int, number: int, is_map: bool) -> None:
        """Tell a client of tasks that it has not submitted itself, as far as they have come and from now on."""
        client = self._connected[number]
        self._awaited.add(first, end, each=not is_map)
        for low, high, state in self._tasks.states(first, end):
            if state in ENDED:
                client.send(r.EndedBefore(low, high))
                continue
            self.collect(low, high, number)
            if state is RUNNING:
                client.send(r.Running(low, high))

    def on_watch(self, request: r.Watch, number: int) -> None:
        client = self._connected[number]
        id = request.id
        if not 0 < id < self._tasks.next_id:
            client.send(r.Refused(f"there is no task {id}", request.serial))
            return
        ended = self._tasks.has_ended(id)
        client.send(r.Answer(request.serial, ended=ended))
        if not ended:
            self.collect(id, id + 1, number)
            self._awaited.add(id, id + 1)
        if self._tasks.state(id) is RUNNING:
            client.send(r.Running(id, id + 1))

    def on_wait(self, request: r.Wait, number: int) -> None:
        wait = _OpenWait(number, request.serial)
        if request.spans is None:
            self._waits_for_all.append(wait)
            return
        spans = merge_spans(request.spans)
        if spans and (spans[0][0] < 1 or spans[-1][1] > self._tasks.next_id):
            unknown = spans[0][0] if spans[0][0] < 1 else spans[-1][1] - 1
            self._connected[number].send(r.Refused(f"there is no task {unknown}", request.serial))
            return
        for span in spans:
            self._awaited.add(*span)
            if self._tasks.first_unsuccessful(*span) is not None:
                wait.all_succeeded = False
            for first, end in self._tasks.unended(*span):
                self._waits.add(first, end, wait)
                wait.unended += end - first
        if not wait.unended:
            self._answer_wait(wait)

    # What they are told.

    def on_started(self, first: int, end: int) -> None:
        for low, high, number in self._collectors.get(first, end):
            if client := self._connected.get(number):
                client.send(r.Running(low, high))

    def on_printed(self, message: Printed) -> None:
        """Pass on a task's output. A client that is falling behind is spared it, and can read it in the journal."""
        for _, _, number in self._collectors.get(message.id, message.id + 1):
            client = self._connected.get(number)
            if client and client.backlog_bytes < limits.BACKLOG_BYTES // 2:
                client.send_counted(message)

    def on_progress(self, id: int, value: bytes) -> None:
        for _, _, number in self._collectors.get(id, id + 1):
            if client := self._connected.get(number):
                client.send(r.Progressed(id, value))

    def on_listed(self, listings: list[Listing]) -> None:
        for client in self._connected.values():
            if client.follows_listings:
                client.send(Listings(listings))

    def follow_listings(self, number: int, present: list[Listing]) -> None:
        """Send a client these listings, and from now on all that change."""
        client = self._connected[number]
        client.follows_listings = True
        client.send(Listings(present))

    def send_in_bulk(self, part: ReportPart) -> bool:
        """Pass on results as they have come, or return False if some client waits for only some of those tasks."""
        collectors = self._collectors.get(part.first, part.end)
        if any(high - low < part.end - part.first for low, high, _ in collectors):
            return False
        reply = r.BulkResults(part.first, pack_mask(part.done >> (part.first - part.page)), part.values)
        for _, _, number in collectors:
            if client := self._connected.get(number):
                client.send_counted(reply)
        return True

    def forget_collectors(self, first: int, end: int) -> None:
        self._collectors.take(first, end)

    def on_ended(self, first: int, end: int, failure: Failure | None, values: list[bytes] | None) -> None:
        for low, high, number in self._collectors.take(first, end):
            client = self._connected.get(number)
            if client is None:
                continue
            if failure:
                client.send(r.Failures(low, high, failure))
            elif values and high - low < len(values):
                client.send_counted(r.Results(low, high, values[low - first : high - first]))
            else:
                client.send_counted(r.Results(low, high, values))
        for low, high, wait in self._waits.take(first, end):
            wait.unended -= high - low
            if failure:
                wait.all_succeeded = False
            if not wait.unended:
                self._answer_wait(wait)

    @property
    def any_waits_for_all(self) -> bool:
        return bool(self._waits_for_all)

    def answer_waits_for_all(self, long_lived: int) -> None:
        """Answer those that wait for every task, if none is left but so many actors and services."""
        tasks = self._tasks
        while self._waits_for_all and tasks.unended_count == long_lived:
            wait = self._waits_for_all.pop()
            wait.all_succeeded = tasks.count(DONE) + long_lived == tasks.next_id - 1
            self._answer_wait(wait)

    def _answer_wait(self, wait: _OpenWait) -> None:
        if client := self._connected.get(wait.client):
            client.send(r.Answer(wait.serial, wait.all_succeeded))

    def notify(self, text: str) -> None:
        """Send every client something that its user should read."""
        for client in self._connected.values():
            client.send(r.Notice(text))

    def greet(self, text: str) -> None:
        """Send a notice, or keep it for the first client if none has come yet."""
        self._greeting = "" if self._connected else text
        self.notify(text)

    def on_closed(self, reason: str) -> None:
        for client in self._connected.values():
            client.send(r.Closed(reason))

    def flush(self, actions: list[Action]) -> None:
        for number, client in self._connected.items():
            client.flush(number, actions)
