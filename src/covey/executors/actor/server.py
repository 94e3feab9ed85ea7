"""Serves the calls of one actor, on the main thread of its worker.

- Calls run in the order in which they were read. A batch takes later calls of its method out of turn, but never one
  whose caller has another call before it.
- The links are read only between calls. So what comes while a batch runs is the next, and none waits for more.
- Each answer leaves as soon as it is there, since the next call may take long or crash. Only those of a long stream
  of quick calls, from one caller to one method, are held for a millisecond.
- With `async def` methods, all of this happens in an event loop, and each call of one goes on beside the later calls.
"""

import os
import signal
import threading
from collections import deque
from functools import cached_property
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NoReturn, cast

from covey.executors.actor.held_answers import HOLD_SECONDS, HeldAnswers
from covey.executors.actor.instance import Instance, Outcome
from covey.executors.actor.large_values import LargeValueWriter
from covey.executors.actor.links import Answer, Answers, Call, Link, decode_calls
from covey.executors.actor.methods import methods_of
from covey.executors.function.batch_runner import BatchRunner
from covey.executors.reachability import may_have_other_hosts
from covey.executors.task_context import task_runner, template_of
from covey.model.task_notes import LOAD_INTERVAL, Load, Serving
from covey.store.run_directory import RunDir
from covey.stored import stored_name
from covey.system.channel import Channel
from covey.system.loop import Loop
from covey.system.unix_listener import UnixListener

if TYPE_CHECKING:
    from covey.executors.actor.ranks import FrontRank
    from covey.executors.actor.remote_links import RemoteListener

_READ_INTERVAL = 0.001  # While calls are waiting, the links are read this often, so that no caller is starved.
_STALLED_WRITE_SECONDS = 0.05  # A long answer holds up the next call only while its caller keeps reading.
_QUICK_SECONDS = HOLD_SECONDS / 4
_SHORTEST_STREAM = 8
_LOOKAHEAD = 8  # A batch looks at no more than this many calls for each place that it has.

_Waiting = tuple[Link, Call]


@stored_name
def serve_actor(cls: type, /, *args: Any, **kwargs: Any) -> NoReturn:
    """Make an instance of the class, and answer calls of its methods until the process is ended."""
    server = _Server(cls)
    if any(kind.is_async for kind in server.methods.values()):
        import asyncio

        asyncio.run(server.serve_async(args, kwargs))
    server.serve(args, kwargs)


class _Server:
    def __init__(self, cls: type) -> None:
        self.methods = methods_of(cls)
        self._cls = cls
        self._runner = cast(BatchRunner, task_runner())
        task = self._runner.current()
        assert task
        self._task = task
        self._run = RunDir(task.dir)
        self._loop = Loop(owns_process=False)
        self._remote: RemoteListener | None = None
        self._queue: deque[_Waiting] = deque()
        self._unanswered: dict[Link, int] = {}  # by caller, as far as it has any
        self._unanswered_count = 0
        self._seconds_each = 0.0
        self._load = _LoadMeter(self._runner)
        self._store = LargeValueWriter(self._run, self._runner.store) if self._runner.store else None

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        instance: Instance | FrontRank = self._make_instance(args, kwargs)
        if template_of(self._task).needs.ranks:
            from covey.executors.actor.ranks import join_ranks

            assert isinstance(instance, Instance)
            instance = join_ranks(instance, self._task, self._runner.is_leader)
        self._listen()
        queue = self._queue
        next_read = 0.0
        while True:
            began = monotonic()
            if not queue or began > next_read or self.methods[queue[0][1][1]].batch_size:
                self._read(0 if queue else LOAD_INTERVAL)
                began = monotonic()
                next_read = began + _READ_INTERVAL
            if len(queue) >= _SHORTEST_STREAM and self._is_quick_stream():
                self._run_stream(instance, began)
            elif queue:
                taken = self._take_next()
                self._answer(taken, instance.run(*self._work_of(taken)), began)

    async def serve_async(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        import asyncio

        instance = self._make_instance(args, kwargs)  # It is made within the loop, so that it may start tasks.
        self._listen()
        event_loop = asyncio.get_running_loop()
        has_news = asyncio.Event()
        event_loop.add_reader(self._loop.fileno(), has_news.set)
        overlapping = set()

        async def run_beside_others(taken: list[_Waiting], began: float) -> None:
            self._answer(taken, await instance.run_async(*self._work_of(taken)), began)
            has_news.set()

        async def keep_timers_going() -> None:
            while True:
                await asyncio.sleep(LOAD_INTERVAL)
                has_news.set()

        overlapping.add(event_loop.create_task(keep_timers_going()))
        while True:
            has_news.clear()
            self._read(0)
            if not self._queue:
                await has_news.wait()
                continue
            taken = self._take_next()
            if self.methods[taken[0][1][1]].is_async:
                task = event_loop.create_task(run_beside_others(taken, monotonic()))
                overlapping.add(task)
                task.add_done_callback(overlapping.discard)
            else:
                began = monotonic()
                self._answer(taken, instance.run(*self._work_of(taken)), began)
            await asyncio.sleep(0)  # The call must have begun before the next one does.

    def _make_instance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Instance:
        return Instance(self._cls(*args, **kwargs), self.methods, self._runner)

    # The links.

    def _listen(self) -> None:
        self._listener = UnixListener(self._loop, {os.geteuid()}, self._on_accept)
        self._open_port_if_needed()
        if not self._remote:
            self._runner.note(Serving("", self._listener.name))
        self._load.start(template_of(self._task).stall)
        if not template_of(self._task).needs.ranks:
            self._runner.follow_orders(self._loop)

    def _open_port_if_needed(self) -> None:
        """Listen for other hosts as soon as the run may have any, which may be after a pilot has been added."""
        if not may_have_other_hosts(self._run):
            self._loop.later(LOAD_INTERVAL, self._open_port_if_needed)
            return
        from covey.executors.actor.remote_links import RemoteListener

        self._remote = RemoteListener(self._loop, self._run, self._listener.name, self._on_calls)
        self._runner.note(Serving(self._remote.addresses, self._listener.name))

    def _on_accept(self, fd: int) -> None:
        channel: Channel = Channel(self._loop, fd, fd, lambda data: self._on_calls(channel, data), lambda: None)
        channel.receive()  # Its first calls may have been waiting for as long as those of the others.

    def _read(self, timeout: float) -> None:
        if self._remote:
            self._remote.receive()
        self._loop.turn(0 if self._queue else timeout)

    def _on_calls(self, caller: Link, data: bytes) -> None:
        calls = decode_calls(data)
        self._queue += [(caller, call) for call in calls]
        self._unanswered[caller] = self._unanswered.get(caller, 0) + len(calls)
        self._unanswered_count += len(calls)
        self._load.note_calls(caller, self._unanswered_count)

    # The calls.

    def _take_next(self) -> list[_Waiting]:
        """Take the oldest call from the queue, with those that may join it in a batch."""
        queue = self._queue
        taken = [queue.popleft()]
        name = taken[0][1][1]
        size = self.methods[name].batch_size
        if size < 2:
            return taken
        passed: list[_Waiting] = []
        held_up: set[Link] = set()
        while queue and len(taken) < size and len(passed) < _LOOKAHEAD * size:
            caller, call = waiting = queue.popleft()
            if call[1] == name and caller not in held_up:
                taken.append(waiting)
            else:
                passed.append(waiting)
                held_up.add(caller)
        queue.extendleft(reversed(passed))
        return taken

    def _is_quick_stream(self) -> bool:
        caller, (_, name, _, _) = self._queue[0]
        next_caller, (_, next_name, _, _) = self._queue[1]
        is_stream = caller is next_caller and name == next_name and not self.methods[name].batch_size
        return is_stream and 0 < self._seconds_each < _QUICK_SECONDS

    @cached_property
    def _held(self) -> HeldAnswers:
        return HeldAnswers()

    def _run_stream(self, instance: "Instance | FrontRank", began: float) -> None:
        """Run the oldest calls for a moment, as far as they have one caller and one method, and answer them at once."""
        queue, held = self._queue, self._held
        caller, (_, name, _, _) = queue[0]
        _, store = self._work_of([queue[0]])
        others_waiting = self._unanswered_count - self._unanswered[caller]
        held.begin(lambda answers: self._send(caller, answers, others_waiting), began)
        count = 0
        while queue and queue[0][0] is caller and queue[0][1][1] == name:
            _, call = queue.popleft()
            held.answers.append((call[0], instance.run([call], store)[0]))
            count += 1
            if monotonic() > began + HOLD_SECONDS:
                break
        answers = held.end()
        self._note_answers(count, began)
        self._count_down(caller, count)
        if answers:
            self._send(caller, answers, others_waiting)

    def _work_of(self, taken: list[_Waiting]) -> tuple[list[Call], LargeValueWriter | None]:
        """Return these calls, and the store for their large results if all their callers can take them from there."""
        calls = [call for _, call in taken]
        for caller, _ in taken:
            if type(caller) is not Channel or caller.closed:
                return calls, None
        return calls, self._store

    def _answer(self, taken: list[_Waiting], outcomes: list[Outcome], began: float) -> None:
        self._note_answers(len(taken), began)
        by_caller: dict[Link, list[Answer]] = {}
        for (caller, call), outcome in zip(taken, outcomes, strict=True):
            by_caller.setdefault(caller, []).append((call[0], outcome))
        for caller, answers in by_caller.items():
            self._send(caller, answers, self._unanswered_count - self._count_down(caller, len(answers)))

    def _note_answers(self, count: int, began: float) -> None:
        seconds_each = (monotonic() - began) / count
        self._seconds_each = max(seconds_each, 0.75 * self._seconds_each + 0.25 * seconds_each)
        self._unanswered_count -= count
        self._load.note_answers(count, self._unanswered_count)

    def _count_down(self, caller: Link, answered: int) -> int:
        """Return how many of a caller's calls are left without an answer."""
        left = self._unanswered.pop(caller) - answered
        if left:
            self._unanswered[caller] = left
        return left

    def _send(self, caller: Link, answers: list[Answer], others_waiting: int) -> None:
        caller.send(Answers(answers, others_waiting, self._seconds_each))
        if type(caller) is Channel and not caller.flushed:
            caller.flush(_STALLED_WRITE_SECONDS)


class _LoadMeter:
    """Counts the calls, and reports the load from a thread of its own, since one call may take long."""

    def __init__(self, runner: BatchRunner) -> None:
        self._runner = runner
        self._callers: set[Link] = set()  # since the last report
        self._answered = 0
        self._unanswered = 0
        self._busy_before = 0.0
        self._busy_since = 0.0
        self._reported = Load(0)

    def start(self, stall: float | None) -> None:
        if stall:
            threading.Thread(target=self._keep_showing_progress, args=(stall,), name="covey-stall", daemon=True).start()
        threading.Thread(target=self._keep_reporting, name="covey-load", daemon=True).start()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._report_and_end)

    def note_calls(self, caller: Link, unanswered: int) -> None:
        self._callers.add(caller)
        if not self._unanswered:
            self._busy_since = monotonic()
        self._unanswered = unanswered

    def note_answers(self, count: int, unanswered: int) -> None:
        self._answered += count
        self._unanswered = unanswered
        if not unanswered:
            self._busy_before += monotonic() - self._busy_since

    def _keep_showing_progress(self, stall: float) -> None:
        """Count it as progress to answer calls, or to have none, so that only a call that hangs is a stall."""
        answered = -1
        while True:
            if not self._unanswered or answered != self._answered:
                answered = self._answered
                self._runner.show_progress()
            sleep(stall / 8)

    def _keep_reporting(self) -> None:
        while True:
            sleep(LOAD_INTERVAL)
            self._report()

    def _report(self) -> None:
        callers, self._callers = self._callers, set()
        busy = self._busy_before + (monotonic() - self._busy_since if self._unanswered else 0)
        load = Load(len(callers) or min(1, self._unanswered), self._answered, self._unanswered, round(busy, 3))
        if load != self._reported:
            self._reported = load
            self._runner.note(load)

    def _report_and_end(self, number: int, _: object) -> None:
        if self._runner.is_worker_process:
            self._report()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
