"""This module holds a child's end of the link to its parent. children/link.py holds the other end.

- Packets are numbered within a session. Any gap, seen at either end, leads to a new session.
- A session opens with the parent's audit. Until then nothing is reported, since the audit finds it all again.
- What somebody waits for leaves in the same turn. Mere progress is merged into ranges, and leaves on a timer.
"""

import math

from covey.core.events import Action, Exit, FindParent, SendUp
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import TreeConfig
from covey.model.task_spec import Span
from covey.model.tree_messages import Audit, Dismiss, Done, Down, Hello, Packet, PrefetchTarget, Reset, Started, Up

QUIET_BEATS = 3
"""How many heartbeats a peer may miss before it counts as quiet."""


def discount_pause(last_heard: float, last_check: float, now: float, beat: float) -> float:
    """Return when a peer counts as last heard, for a process that checks on it once in each heartbeat.

    If this check comes much later than that, the process itself was paused, and that time says nothing of the peer.
    """
    paused_for = max(0.0, now - last_check - 2 * beat)
    return min(now, last_heard + paused_for)


class ParentLink:
    """Collects a child's messages into numbered packets, checks its parent's, and notices when those stop."""

    def __init__(self, name: str, incarnation: int, config: TreeConfig, launchers: int, now: float) -> None:
        """The more launchers report through a link, the more there is to gain by merging, so the longer it waits."""
        self._name = name
        self._incarnation = incarnation
        self._config = config
        self._hurried_delay = min(0.002 * launchers, 0.25)
        self._usual_delay = min(max(0.1, 0.01 * launchers), 1.0)
        self._session = 0
        self._last_heard = now
        self._last_check = now
        self._next_check = now + config.heartbeat_seconds
        self._last_flush = -math.inf
        self._begin_session()

    def _begin_session(self) -> None:
        self.is_attached = False  # It becomes true with the session's audit.
        self._session += 1
        self._sent = 0
        self._received = 0
        self._reported_target = 0
        self._messages: list[Down | Up] = [Hello()]
        self._started: dict[int, list[Span]] = {}  # by epoch, as is the next
        self._done: dict[int, list[Span]] = {}
        self._progress_due = math.inf

    @property
    def alarm(self) -> float:
        return min(self._progress_due, self._next_check)

    def receive(self, packet: Packet, now: float) -> list[Down | Up]:
        """Return the messages to act on. A gap in the numbers begins a new session."""
        messages = packet.messages
        first_kind = type(messages[0]) if messages else None
        if first_kind is Dismiss:
            return messages
        if packet.session != self._session:
            return []
        self._last_heard = now
        # A heartbeat has no messages, and repeats the last number.
        expected = self._received + 1 if messages else self._received
        if packet.sequence != expected or first_kind is Reset:
            self._begin_session()
            return []
        self._received = packet.sequence
        if not self.is_attached:
            self.is_attached = any(isinstance(message, Audit) for message in messages)
        return messages

    def send(self, message: Up) -> None:
        """Send a message at the end of this turn."""
        if self.is_attached:
            self._messages.append(message)

    def note(self, kind: type[Started | Done], first: int, end: int, epoch: int) -> None:
        """Report progress that nobody is waiting for."""
        if self.is_attached:
            progress = self._done if kind is Done else self._started
            progress.setdefault(epoch, []).append((first, end))
            self._progress_due = min(self._progress_due, self._last_flush + self._usual_delay)

    def hurry(self, at_once: bool) -> None:
        """Send the progress noted so far sooner, since the parent could act on it."""
        if self._done or self._started:
            delay = 0 if at_once else self._hurried_delay
            self._progress_due = min(self._progress_due, self._last_flush + delay)

    def flush(self, now: float, prefetch_target: int, actions: list[Action]) -> bool:
        """Add to `actions` a packet with all that is due, and tell whether there was any."""
        if now >= self._next_check:
            self._check_parent(now, actions)
        if not self._messages and now < self._progress_due:
            return False
        messages = self._messages
        if self._started or self._done:
            # Progress goes first, so that an answer finds the parent's table up to date.
            messages = self._take_progress() + messages
        target_has_moved = abs(prefetch_target - self._reported_target) > self._reported_target // 4
        if self.is_attached and target_has_moved:
            messages.append(PrefetchTarget(prefetch_target))
            self._reported_target = prefetch_target
        self._messages = []
        self._progress_due = math.inf
        self._last_flush = now
        self._sent += 1
        actions.append(SendUp(Packet(self._name, self._incarnation, self._session, self._sent, messages)))
        return True

    def _take_progress(self) -> list[Down | Up]:
        messages: list[Down | Up] = []
        for epoch, spans in self._started.items():
            messages += [Started(first, end, epoch) for first, end in merge_spans(spans)]
        for epoch, spans in self._done.items():
            messages += [Done(first, end, epoch) for first, end in merge_spans(spans)]
        self._started = {}
        self._done = {}
        return messages

    def _check_parent(self, now: float, actions: list[Action]) -> None:
        config = self._config
        self._last_heard = discount_pause(self._last_heard, self._last_check, now, config.heartbeat_seconds)
        self._last_check = now
        self._next_check = now + config.heartbeat_seconds
        silence = now - self._last_heard
        shares_this_process = config.depth == 0
        if shares_this_process or silence < QUIET_BEATS * config.heartbeat_seconds:
            return
        if silence < config.grace:
            actions.append(FindParent())
        else:
            actions.append(Exit(f"no word from the parent for {config.grace:g} s", alone=True))
