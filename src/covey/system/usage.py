"""The CPU time and peak memory of attempts, from what the kernel counts anyway."""

import resource
from contextlib import suppress

from covey.model.journal_records import Usage

WORTH_METERING = 0.01
"""Seconds that a function must take to be metered. Doing so costs it some 50 microseconds."""


def _own_peak() -> int:
    """`getrusage` would give that of the process which started this one, if that is higher."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        return int(file.read(8192).partition(b"VmHWM:")[2].split(None, 1)[0]) << 10


class ChildMeter:
    """For commands. A new process begins with its parent's peak, so one that stays below that has no known peak."""

    def __init__(self) -> None:
        self._floor = 0

    def read(self, counted: resource.struct_rusage) -> Usage:
        peak = counted.ru_maxrss << 10
        if peak > self._floor:
            self._floor = _own_peak() + (1 << 20)
        return counted.ru_utime + counted.ru_stime, peak if peak > self._floor else 0


class OwnMeter:
    """For functions: this process with the children that it has waited for, or one thread of it."""

    def __init__(self, thread: bool = False) -> None:
        self._thread = thread
        self._start = 0.0
        self._children_peak = 0

    def start(self) -> None:
        self._start = self._cpu()

    def read(self, before: float = 0.0) -> Usage:
        """Since `start`, but for its first `before` seconds, in which other tasks ran."""
        cpu = max(0.0, self._cpu() - self._start - before)
        if self._thread:
            return cpu, 0
        peak = _own_peak()
        with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")  # The next task's peak starts from what is resident now.
        # This one cannot be reset, so it tells of a child only if it has risen. And a child begins with our peak.
        children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
        if children > self._children_peak:
            peak, self._children_peak = max(peak, children), children
        return cpu, peak

    def _cpu(self) -> float:
        if self._thread:
            return sum(resource.getrusage(resource.RUSAGE_THREAD)[:2])
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        return own[0] + own[1] + children[0] + children[1]
