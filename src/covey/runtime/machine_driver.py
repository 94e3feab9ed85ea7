"""Feeds the machines of one process, and performs what they order."""

from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic, time
from typing import Any

from covey.core.events import Event, Exit, Machine, TurnEnded
from covey.system.loop import Loop

_DRAINED = TurnEnded()
_OFFSET = time() - monotonic()


def now() -> float:
    """Unix time, without its jumps."""
    return monotonic() + _OFFSET


class HostedMachine:
    """One machine, with the events that wait for it, and who performs each kind of action."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque([_DRAINED])
        self.post = self.events.append
        self.machine: Machine
        self.performers: Mapping[type, Callable[[Any], object]]


def drive(loop: Loop, seats: list[HostedMachine], after_turn: list[Callable[[], object]]) -> Exit:
    """Run until a machine orders an exit. Seats that share a process hand packets to each other in memory."""
    while True:
        now = monotonic() + _OFFSET
        busy = [seat for seat in seats if seat.events or seat.machine.alarm <= now]
        while busy:
            for seat in busy:
                if ending := _settle(seat, now):
                    return ending
            busy = [seat for seat in seats if seat.events]
        for chore in after_turn:
            chore()
        wait = min([0 if seat.events else seat.machine.alarm - now for seat in seats])
        loop.turn(wait)


def _settle(seat: HostedMachine, now: float) -> Exit | None:
    events, handle, performers = seat.events, seat.machine.handle, seat.performers
    event = None
    while event is not _DRAINED:
        event = events.popleft() if events else _DRAINED
        for action in handle(event, now):
            if type(action) is Exit:
                return action
            performers[type(action)](action)
    return None
