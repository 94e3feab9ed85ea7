"""The main loop of a root, a manager or a launcher. It feeds events to state machines, and performs their actions.

Every task passes through `drive` several times, so it does as little as it can.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic, time
from typing import Any

from covey.core.events import Action, Event, Exit, Machine, TurnEnded
from covey.system.loop import Loop

_TURN_ENDED = TurnEnded()
_UNIX_OFFSET = time() - monotonic()


def now() -> float:
    """Return the Unix time by a clock that never jumps."""
    return monotonic() + _UNIX_OFFSET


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
    while True:
        now = monotonic() + _UNIX_OFFSET
        busy = [hosted for hosted in machines if hosted.events or hosted.machine.alarm <= now]
        while busy:
            for hosted in busy:
                if ending := _handle_events(hosted, now):
                    if hosted.on_exit is None:
                        return ending
                    hosted.on_exit()
            busy = [hosted for hosted in machines if hosted.events]
        for callback in after_turn:
            callback()
        timeout = min([0 if hosted.events else hosted.machine.alarm - now for hosted in machines])
        loop.turn(timeout)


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
