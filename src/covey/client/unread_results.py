"""Counts the results of `map` that a program has not read, and says when the run should pause for it."""

from collections import deque

from covey.model import limits

_RESUME_BYTES = limits.BACKLOG_BYTES * 3 // 4


class UnreadResults:
    """Any thread may call `add`, and so may the garbage collector. The session's lock guards the rest."""

    def __init__(self) -> None:
        self.is_paused = False
        self._changes: deque[int] = deque()
        self._bytes = 0
        self.add = self._changes.append  # It takes a negative number for what has been read.

    def take_change(self, may_pause: bool) -> bool:
        """Decide anew whether the run is paused, and return whether that has changed."""
        while self._changes:
            self._bytes += self._changes.popleft()
        was_paused = self.is_paused
        self.is_paused = may_pause and self._bytes > (_RESUME_BYTES if was_paused else limits.BACKLOG_BYTES)
        return self.is_paused != was_paused
