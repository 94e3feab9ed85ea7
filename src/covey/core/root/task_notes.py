"""What the root does with the notes of running tasks: it tells their clients, and keeps `covey status` up to date.

It also warns of a task that cannot start for as long as the actors and services keep what they hold.
"""

from collections import Counter
from itertools import islice

from covey.core.events import Action, WriteNotes
from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.root.clients import Clients
from covey.core.root.long_lived import LongLivedTasks
from covey.core.root.node_table import NodeTable
from covey.core.root.pilots import PilotManager
from covey.core.task_table import TaskTable
from covey.model.gangs import count_slots
from covey.model.nodes import NOTHING
from covey.model.options import describe_needs
from covey.model.task_notes import LiveNotes, Note, Progress, held_on_nodes, left_for
from covey.model.task_spec import Needs

_REVIEW_INTERVAL = 0.5
_MOST_SHOWN = 1000  # The progress of no more tasks than this is published.
_MOST_NAMED = 5


class TaskNotes:
    """Keeps the latest progress of each unended task, and publishes that with the actors and services."""

    def __init__(
        self,
        tasks: TaskTable,
        long_lived: LongLivedTasks,
        dispatcher: RootDispatcher,
        nodes: NodeTable,
        pilots: PilotManager,
        clients: Clients,
    ) -> None:
        self.progress: dict[int, Progress] = {}
        self.is_active = False  # There is something to publish, or something published to withdraw.
        self._tasks = tasks
        self._long_lived = long_lived
        self._dispatcher = dispatcher
        self._nodes = nodes
        self._pilots = pilots
        self._clients = clients
        self._published = LiveNotes([], {}, {})
        self._next_review = 0.0
        self._crowded_out: dict[Needs, str] = {}  # The shapes that had no room at the last review, with the warning.
        self._warned: set[str] = set()

    def on_note(self, id: int, note: Note, now: float) -> None:
        self.is_active = True
        if isinstance(note, Progress):
            self.progress[id] = note
            self._clients.on_progress(id, note.value)
        else:
            self._long_lived.on_note(id, note, now)

    def advance(self, now: float, actions: list[Action]) -> None:
        """Send the listings that have changed, and publish the rest if that is due."""
        long_lived = self._long_lived
        if long_lived.changed:
            self.is_active = True
            listings = long_lived.take_changed()
            self._dispatcher.update_listings(listings)
            self._clients.on_listed(listings)
        if now < self._next_review:
            return
        self._next_review = now + _REVIEW_INTERVAL
        self.progress = {id: note for id, note in self.progress.items() if not self._tasks.has_ended(id)}
        texts = {id: note.text for id, note in islice(self.progress.items(), _MOST_SHOWN)}
        notes = LiveNotes(long_lived.statuses(now), texts, self._review_room())
        if notes != self._published:
            self._published = notes
            actions.append(WriteNotes(notes))
        self.is_active = bool(long_lived.live or self.progress)

    def _review_room(self) -> dict[str, str]:
        """Return a warning for each shape that has had no room for two reviews. Clients are told of each once."""
        before, self._crowded_out = self._crowded_out, self._find_crowded_out()
        warnings = {describe_needs(needs): text for needs, text in self._crowded_out.items() if needs in before}
        for text in warnings.values():
            if text not in self._warned:
                self._warned.add(text)
                self._clients.notify(text)
        return warnings

    def _find_crowded_out(self) -> dict[Needs, str]:
        holders = [instance.listing for instance in self._long_lived.live.values() if instance.listing.held]
        if not holders or self._pilots.may_bring_nodes():
            return {}
        held = held_on_nodes(holders)
        capacities = {node.name: node.capacity for node in self._nodes.all() if node.capacity and node.state == "up"}
        named = ", ".join(str(listing.id) for listing in holders[:_MOST_NAMED])
        if len(holders) > _MOST_NAMED:
            named += f" and {len(holders) - _MOST_NAMED} more"
        warnings = {}
        for needs in [*self._dispatcher.unended_shapes(), *self._long_lived.unstarted_shapes()]:
            left = (left_for(needs, capacity, held.get(name, NOTHING)) for name, capacity in capacities.items())
            if not count_slots(needs, Counter(filter(None, left))) and count_slots(needs, Counter(capacities.values())):
                warnings[needs] = (
                    f"no {needs.role or 'task'} with {describe_needs(needs)} can start, since actors and services hold "
                    f"what it needs (task {named}); cancel one, or give the run more room"
                )
        return warnings
