"""This module holds a parent's end of the link to one child. parent_link.py holds the other end.

- Only the newest session of the newest incarnation is heard. An incarnation that has been replaced is told to exit.
- Packets are numbered within a session. After a gap, the child is told to begin another session.
- While no session is open, messages to the child are dropped. The audit that opens the next one makes up for them.
"""

from covey.core.parent_link import discount_pause
from covey.model.task_spec import Block, Context
from covey.model.tree_messages import Assign, Dismiss, Down, Hello, Packet, Reset, Up


class ChildLink:
    """Numbers the packets to a child, and checks those that come from it."""

    def __init__(self, name: str, now: float) -> None:
        self.is_open = False
        self.last_heard = now
        self.outbox: list[Down | Up] = []
        self._name = name
        self._incarnation = 0
        self._oldest_allowed = 0  # Incarnations below this one have been replaced.
        self._session = 0
        self._sent = 0
        self._received = 0
        self._contexts_sent: set[str] = set()

    def receive(self, packet: Packet, now: float) -> list[Down | Up] | Packet:
        """Return the messages to act on, or else a packet with which to turn the sender away."""
        if packet.incarnation < self._oldest_allowed:
            return refusal(packet, Dismiss())
        theirs = packet.incarnation, packet.session
        ours = self._incarnation, self._session
        if theirs < ours:
            return []
        self.last_heard = now
        if theirs > ours:
            self._begin_session(packet)
        # A heartbeat has no messages, and repeats the last number.
        expected = self._received + 1 if packet.messages else self._received
        if not self.is_open or packet.sequence != expected:
            self._close()
            return refusal(packet, Reset())
        self._received = packet.sequence
        return packet.messages

    def send(self, message: Down) -> None:
        if self.is_open:
            self.outbox.append(message)

    def assign(self, block: Block, contexts: dict[str, Context]) -> None:
        """Send tasks, with their context if this session has not carried it yet."""
        key = block.template.context
        if key in self._contexts_sent:
            self.send(Assign(block))
        else:
            self._contexts_sent.add(key)
            self.send(Assign(block, contexts[key]))

    def flush(self) -> Packet:
        """Return the messages of this turn as one packet."""
        self._sent += 1
        packet = Packet(self._name, self._incarnation, self._session, self._sent, self.outbox)
        self.outbox = []
        return packet

    def discard_unsent(self) -> None:
        self.outbox = []

    def fence(self, now: float) -> None:
        """Never hear the present incarnation again, and count its successor's silence from now."""
        self._close()
        self._oldest_allowed = self._incarnation + 1
        self.last_heard = now

    def forgive_pause(self, last_check: float, now: float, beat: float) -> None:
        """Do not count as the child's silence the time in which this process did not run."""
        self.last_heard = discount_pause(self.last_heard, last_check, now, beat)

    def _begin_session(self, packet: Packet) -> None:
        self._incarnation = self._oldest_allowed = packet.incarnation
        self._session = packet.session
        self._sent = self._received = 0
        self._contexts_sent = set()
        self.outbox = []
        self.is_open = bool(packet.messages) and isinstance(packet.messages[0], Hello)

    def _close(self) -> None:
        self.is_open = False
        self.outbox = []


def refusal(packet: Packet, message: Dismiss | Reset) -> Packet:
    """Return an answer to this packet that stands outside the sequence of its session."""
    return Packet(packet.node, packet.incarnation, packet.session, 0, [message])
