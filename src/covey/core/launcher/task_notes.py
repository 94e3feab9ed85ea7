"""This module passes on what the running tasks of one node make known about themselves.

- Every note goes to the parent at once. The latest of each kind is sent again after an audit, as it may have been lost.
- The journal gets an address at once, a load now and then, and the last of both load and progress at the attempt's end.
"""

from collections.abc import Callable

from covey.core.events import Action, Write
from covey.core.launcher.allocator import amounts_of
from covey.core.launcher.slot import Slot
from covey.model.journal_records import NoteTaken
from covey.model.task_notes import Holding, Load, Note, Serving
from covey.model.task_spec import Block
from covey.model.tree_messages import Noted

_JOURNAL_INTERVAL = 60.0  # Seconds between two records of one attempt's load.


class _Attempt:
    """The latest note of each kind from one attempt."""

    def __init__(self, id: int, epoch: int, now: float) -> None:
        self.id = id
        self.epoch = epoch
        self.latest: dict[type, Note] = {}
        self.unjournalled: dict[type, Note] = {}
        self.journalled_at = now


class NoteRelay:
    """Keeps the notes of each slot that has had any."""

    def __init__(self, node: str, send: Callable[[Noted], object], actions: list[Action]) -> None:
        self.by_slot: dict[int, _Attempt] = {}
        self._node = node
        self._send = send
        self._actions = actions

    def take(self, slot: Slot, id: int, note: Note, now: float) -> None:
        """Pass on a note, unless its task has been reported as ended."""
        block = next((block for block in slot.blocks if block.first <= id < block.end), None)
        if block is None:
            return
        attempt = self.by_slot.get(slot.number)
        if attempt is None or attempt.id != id:
            self.slot_over(slot.number, now)
            attempt = self.by_slot[slot.number] = _Attempt(id, block.epoch, now)
        if isinstance(note, Serving):
            slot.note_serving()
        attempt.latest[type(note)] = note
        if not isinstance(note, Holding):
            attempt.unjournalled[type(note)] = note
        if isinstance(note, Serving) or (isinstance(note, Load) and now >= attempt.journalled_at + _JOURNAL_INTERVAL):
            self._journal(attempt, now)
        self._send(Noted(id, block.epoch, note))

    def announce(self, slot: Slot, now: float) -> None:
        """Say what an actor or a service holds, as it starts."""
        block = slot.blocks[0]
        holding = _holding_of_gang(block) if block.gang else Holding(((self._node, amounts_of(slot.lease)),))
        self.take(slot, block.first, holding, now)

    def slot_over(self, number: int, now: float) -> None:
        if attempt := self.by_slot.pop(number, None):
            self._journal(attempt, now)

    def send_again(self) -> None:
        for attempt in self.by_slot.values():
            for note in attempt.latest.values():
                self._send(Noted(attempt.id, attempt.epoch, note))

    def _journal(self, attempt: _Attempt, now: float) -> None:
        self._actions += [Write(NoteTaken(attempt.id, attempt.epoch, now, n)) for n in attempt.unjournalled.values()]
        attempt.unjournalled = {}
        attempt.journalled_at = now


def _holding_of_gang(block: Block) -> Holding:
    assert block.gang
    needs = block.template.needs
    members = block.gang.members
    return Holding(tuple((m.node, (m.cores, needs.gpus * m.ranks, needs.memory * m.ranks)) for m in members))
