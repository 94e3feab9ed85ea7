"""The numbering of the messages between a volunteer and the run, which both ends keep in the same way."""

from time import monotonic

from covey.core.parent_link import discount_pause


class Session:
    """One end of a session. Messages in each direction are numbered from 1, and none may be missing."""

    def __init__(self, id: int) -> None:
        self.id = id
        self._last_heard = monotonic()
        self._sent = 0
        self._received = 0

    def next_number(self) -> int:
        """Return the number for a message that is about to be sent."""
        self._sent += 1
        return self._sent

    def accept(self, session: int, number: int) -> bool:
        """Count a message as received if it is the next one of this session, and return whether it is."""
        if session != self.id or number != self._received + 1:
            return False
        self._received = number
        self._last_heard = monotonic()
        return True

    def is_silent_for(self, seconds: float) -> bool:
        return monotonic() - self._last_heard > seconds

    def allow_for_pause(self, last_check: float, now: float, beat: float) -> None:
        """Do not count against the other end any time since the last check in which this process did not run."""
        self._last_heard = discount_pause(self._last_heard, last_check, now, beat)
