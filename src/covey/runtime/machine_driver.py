"""The main loop of a root, a manager or a launcher. It feeds events to state machines, and performs their actions.

Every task passes through `drive` several times, so it does as little as it can.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from operator import attrgetter
from time import monotonic, time
from typing import Any

from covey.core.events import Action, ClockJumped, Event, Exit, Machine, TurnEnded
from covey.system.loop import Loop

_TURN_ENDED = TurnEnded()
_has_events = attrgetter("events")
_LEAST_JUMP = 1.0  # In seconds. Less is taken for a slow turn, or for a clock that is being slewed.
_unix_offset = time() - monotonic()


def now() -> float:
    """Return the Unix time by a clock that never goes back. It follows a step forward within a turn of `drive`."""
    return monotonic() + _unix_offset


class HostedMachine:
    """One state machine in this process, with the events that wait for it and a performer for each kind of action.

    It is made empty, because the performers need its `post`. Its maker then sets `machine` and `performers`.
    If the machine orders an exit, the process ends, unless there is an `on_exit` to call instead.
    """

    def __init__(self, on_exit: Callable[[], object] | None = None) -> None:
        self.on_exit = on_exit
        self.events: deque[Event] = deque([_TURN_ENDED])
        self.post = self.events.append
        self.machine: Machine
        self.performers: Mapping[type, Callable[[Any], object]]

    def stop(self) -> None:
        """Give the machine no more events, even if some are waiting in the present turn."""
        self.machine = _StoppedMachine()


class _StoppedMachine:
    """Ignores every event."""

    alarm = math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        return []


def drive(loop: Loop, machines: list[HostedMachine], after_turn: list[Callable[[], object]]) -> Exit:
    """Run the machines until one orders the process to exit, and return that order.

    Machines in one process post packets to each other directly, so a turn lasts until none has an event left.
    Then each function of `after_turn` is called. Both lists may change while this runs.
    """
    last_turn = due = math.inf
    lag = 0.0
    while True:
        date = time()
        now = monotonic() + _unix_offset
        if now > due + _LEAST_JUMP or abs(now - date - lag) > _LEAST_JUMP:
            now, lag = _follow_clock()
            paused = now - last_turn if now > due + _LEAST_JUMP else 0.0
            for hosted in machines:
                hosted.events.appendleft(ClockJumped(paused, lag))
        is_due = now >= due  # Asking a machine for its alarm takes a dozen calls.
        busy = [hosted for hosted in machines if hosted.events or (is_due and hosted.machine.alarm <= now)]
        while busy:
            for hosted in busy:
                if ending := _handle_events(hosted, now):
                    if hosted.on_exit is None:
                        return ending
                    hosted.on_exit()
            busy = list(filter(_has_events, machines))
        for callback in after_turn:
            callback()
        timeout = min([0 if hosted.events else hosted.machine.alarm - now for hosted in machines])
        last_turn, due = now, now + max(timeout, 0)
        loop.turn(timeout)


def _follow_clock() -> tuple[float, float]:
    """Catch up with a clock that is ahead. Return the time, and by how much the clock is behind that."""
    global _unix_offset
    date, elapsed = time(), monotonic()  # In this order, a pause between the two is not taken for a step forward.
    _unix_offset = max(_unix_offset, date - elapsed)
    return elapsed + _unix_offset, elapsed + _unix_offset - date


def _handle_events(hosted: HostedMachine, now: float) -> Exit | None:
    """Give a machine its waiting events and then `TurnEnded`, and perform its actions. Stop at an `Exit`."""
    events = hosted.events
    handle = hosted.machine.handle
    performers = hosted.performers
    event = None
    while event is not _TURN_ENDED:
        event = events.popleft() if events else _TURN_ENDED
        for action in handle(event, now):
            if type(action) is Exit:
                return action
            performers[type(action)](action)
    return None
