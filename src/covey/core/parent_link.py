"""A child's end of the link to its parent.

- Packets are numbered within a session. Any gap, seen at either end, leads to a new session.
- A session opens with the parent's audit. Until then nothing is reported: the audit finds it all again.
- What somebody waits for leaves in the same turn. Mere progress is merged, and leaves on a timer.
"""

import math

from covey.core.events import Action, Exit, FindParent, SendUp
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import TreeConfig
from covey.model.task_spec import Span
from covey.model.tree_messages import Audit, Dismiss, Done, Down, Hello, Packet, PrefetchTarget, Reset, Started, Up

QUIET_BEATS = 3


class ParentLink:
    def __init__(self, name: str, epoch: int, settings: TreeConfig, nodes: int, now: float) -> None:
        self._name, self._epoch, self._settings = name, epoch, settings
        # The more nodes report through a link, the more there is to gain by merging.
        self._gap = min(0.002 * nodes, 0.25)
        self._interval = min(max(0.1, 0.01 * nodes), 1.0)
        self._session = 0
        self._heard = self._checked = now
        self._flushed = -math.inf
        self._begin_session()

    def _begin_session(self) -> None:
        self._session += 1
        self._sent = self._received = self._told = 0
        self.attached = False
        self._messages: list[Down | Up] = [Hello()]
        self._started: dict[int, list[Span]] = {}
        self._done: dict[int, list[Span]] = {}
        self._due = math.inf

    @property
    def alarm(self) -> float:
        return min(self._due, self._checked + self._settings.beat)

    def receive(self, packet: Packet, now: float) -> list[Down | Up]:
        messages = packet.messages
        if messages and isinstance(messages[0], Dismiss):
            return messages
        if packet.session != self._session:
            return []
        self._heard = now
        if packet.sequence != self._received + bool(messages) or (messages and isinstance(messages[0], Reset)):
            self._begin_session()
            return []
        self._received = packet.sequence
        self.attached = self.attached or any(isinstance(message, Audit) for message in messages)
        return messages

    def send(self, message: Up) -> None:
        if self.attached:
            self._messages.append(message)

    def note(self, kind: type[Started | Done], first: int, end: int, epoch: int) -> None:
        """Report progress that nobody is waiting for."""
        if self.attached:
            (self._done if kind is Done else self._started).setdefault(epoch, []).append((first, end))
            self._due = min(self._due, self._flushed + self._interval)

    def hurry(self, at_once: bool) -> None:
        """The parent could act on the progress noted so far."""
        if self._done or self._started:
            self._due = min(self._due, self._flushed + (0 if at_once else self._gap))

    def flush(self, now: float, appetite: int, actions: list[Action]) -> bool:
        """Send what is due. Tell whether anything was."""
        if now >= self._checked + self._settings.beat:
            self._check_parent(now, actions)
        if not self._messages and now < self._due:
            return False
        messages = self._messages
        if self._started or self._done:
            # Before the rest, so that an answer finds the parent's ledger up to date.
            messages = [
                *(Started(*span, epoch) for epoch, spans in self._started.items() for span in merge_spans(spans)),
                *(Done(*span, epoch) for epoch, spans in self._done.items() for span in merge_spans(spans)),
                *messages,
            ]
            self._started, self._done = {}, {}
        if self.attached and abs(appetite - self._told) > self._told // 4:
            messages.append(PrefetchTarget(appetite))
            self._told = appetite
        self._messages, self._due, self._flushed = [], math.inf, now
        self._sent += 1
        actions.append(SendUp(Packet(self._name, self._epoch, self._session, self._sent, messages)))
        return True

    def _check_parent(self, now: float, actions: list[Action]) -> None:
        settings = self._settings
        # Time in which this process itself did not run says nothing of the parent.
        self._heard = min(now, self._heard + max(0.0, now - self._checked - 2 * settings.beat))
        self._checked = now
        if settings.depth == 0 or now - self._heard < QUIET_BEATS * settings.beat:
            return
        if now - self._heard < settings.grace:
            actions.append(FindParent())
        else:
            actions.append(Exit(f"no word from the parent for {settings.grace:g} s", alone=True))
