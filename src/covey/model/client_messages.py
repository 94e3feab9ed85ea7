"""What a client and the root say to each other. Each sends lists of these."""

from covey.model.pilots import PilotTemplate
from covey.model.task_spec import Context, Failure, Span, Submission, WhenUpdate
from covey.model.tree_messages import Mark, Message, Printed, Signal

PROTOCOL = 2


class DefineContext(Message):
    context: Context


class Submit(Message):
    """Answered by Accepted or Refused."""

    tasks: list[Submission]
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
    change: WhenUpdate


class Seen(Message):
    """The client has taken in this many more Results and Printed messages, so the root may forget them."""

    count: int


class Close(Message):
    when_done: bool


class AddPilot(Message):
    serial: int
    offer: PilotTemplate


class CancelPilots(Message):
    serial: int
    names: list[str]  # of pilots or sites; none: all


class ReloadTickets(Message):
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


Request = (
    DefineContext
    | Submit
    | Mark
    | Signal
    | Watch
    | Wait
    | Update
    | Seen
    | Close
    | AddPilot
    | CancelPilots
    | ReloadTickets
)
Reply = Accepted | Refused | Answer | Running | Results | Failures | Printed | Notice | Closed


def weight(reply: Results | Printed) -> int:
    """About how much memory the root spends on a reply until the client has seen it."""
    if isinstance(reply, Printed):
        return 200 + len(reply.data)
    return 200 + (sum(map(len, reply.values)) + 48 * len(reply.values) if reply.values else 0)
