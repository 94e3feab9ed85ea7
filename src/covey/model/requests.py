"""What a client and the root say to each other. Each sends lists of these."""

from covey.model.messages import Mark, Message, Printed, Signal
from covey.model.pilots import Offer
from covey.model.tasks import Change, Context, Failure, Span, Tasks

PROTOCOL = 1


class Define(Message):
    context: Context


class Submit(Message):
    """Answered by Accepted or Refused."""

    tasks: list[Tasks]
    max_failures: int = 0


class Watch(Message):
    """Report this task's outcome to me too. Answered by Answer or Refused."""

    serial: int
    id: int


class Wait(Message):
    """Answered once these tasks have ended; with no spans, once all have."""

    serial: int
    spans: list[Span] | None = None


class Update(Message):
    """Change when those of these tasks may run that have not started. Answered by Answer or Refused."""

    serial: int
    spans: list[Span]
    change: Change


class Seen(Message):
    """The client has taken in this many more Results and Printed messages, so the root may forget them."""

    count: int


class Close(Message):
    when_done: bool


class AddPilot(Message):
    serial: int
    offer: Offer


class CancelPilots(Message):
    serial: int
    names: list[str]  # of pilots or sites; none: all


class Invite(Message):
    """The run's tickets have changed. Answered once the root goes by them."""

    serial: int


class Accepted(Message):
    """The oldest unanswered Submit is in the journal, and its ids begin here."""

    first: int


class Refused(Message):
    reason: str
    serial: int = 0  # 0: the oldest unanswered Submit


class Answer(Message):
    serial: int
    succeeded: bool = False  # Wait: they all did
    ended: bool = False  # Watch: it had ended before, so the journal has its outcome


class Running(Message):
    first: int
    end: int


class Results(Message):
    first: int
    end: int
    values: list[bytes] | None  # None: in the journal only


class Failures(Message):
    first: int
    end: int
    failure: Failure


class Notice(Message):
    """Something that the user should read."""

    text: str


class Closed(Message):
    reason: str  # empty if the run ended as asked


Request = Define | Submit | Mark | Signal | Watch | Wait | Update | Seen | Close | AddPilot | CancelPilots | Invite
Reply = Accepted | Refused | Answer | Running | Results | Failures | Printed | Notice | Closed


def weight(reply: Results | Printed) -> int:
    """About how much memory the root spends on a reply until the client has seen it."""
    if isinstance(reply, Printed):
        return 200 + len(reply.data)
    return 200 + (sum(map(len, reply.values)) + 48 * len(reply.values) if reply.values else 0)
