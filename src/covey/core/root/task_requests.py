"""Carries out the requests with which clients submit tasks, ask about them, or change them.

The task table may be behind with tasks that are reported in bulk. A request that depends on the exact state of some
has them released first.
"""

from collections.abc import Callable

from msgspec.structs import replace

from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.root import submissions
from covey.core.root.clients import Clients
from covey.core.root.driver_claims import DriverClaims
from covey.core.root.held_values import HeldValues
from covey.core.root.lifecycle import Lifecycle
from covey.core.root.task_keys import TaskKeys
from covey.core.root.task_notes import TaskNotes
from covey.core.task_table import TaskTable
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.id_ranges import merge_spans


class TaskRequests:
    """Has a handler for each kind of request. Each takes the request, and the number of its client."""

    def __init__(
        self,
        tasks: TaskTable,
        lifecycle: Lifecycle,
        dispatcher: RootDispatcher,
        clients: Clients,
        claims: DriverClaims,
        held: HeldValues,
        notes: TaskNotes,
        keys: TaskKeys,
        now: Callable[[], float],
        date: Callable[[], float],
    ) -> None:
        """`now` never goes back. `date` follows the clock, and judges the dates that users give."""
        self._tasks = tasks
        self._lifecycle = lifecycle
        self._long_lived = lifecycle.long_lived
        self._dispatcher = dispatcher
        self._clients = clients
        self._claims = claims
        self._held = held
        self._notes = notes
        self._keys = keys
        self._now = now
        self._date = date

    def on_submit(self, request: r.Submit, number: int) -> None:
        client = self._clients.get_or_add(number)
        if reason := submissions.why_invalid(request, self._tasks):
            client.send(r.Refused(reason))
            return
        first = self._tasks.next_id
        existing = self._keys.existing_tasks(request, first, self._claims.first_unread_id(number))
        client.send(r.Accepted(first, existing or None))
        if existing:
            request = self._rejoin(request, existing, number)
        count = 0
        for submission in request.submissions:
            count += submission.count
        if not count:
            return
        if not existing:
            client.note_submitted(first, count)
        if request.submissions[0].template.collect:
            self._clients.collect(first, first + count, number)
        if request.submissions[0].calls or request.submissions[-1].calls:
            self._claims.note_calls(first, first + count)
        self._lifecycle.submit(
            submissions.resolve(request, client, self._tasks, self._held, self._long_lived.listings, self._date()),
            request.max_failures,
        )

    def on_watch(self, request: r.Watch, client: int) -> None:
        self._dispatcher.release_held([(request.id, request.id + 1)])
        self._clients.on_watch(request, client)
        self._claims.claim([(request.id, request.id + 1)])
        if progress := self._notes.progress.get(request.id):
            self._clients.on_progress(request.id, progress.value)

    def on_locate(self, request: m.Locate, client: int | None = None) -> None:
        """Note that a caller needs these actors or services. A task's node has their listings already."""
        spans = [(id, id + 1) for id in request.ids if id < self._tasks.next_id]
        self._claims.claim(spans)
        self._lifecycle.revive(spans)
        self._long_lived.on_asked_for(request.ids, self._now())
        if client is not None:
            listings = self._long_lived.listings
            self._clients.follow_listings(client, [listings[id] for id in request.ids if id in listings])

    def _rejoin(self, request: r.Submit, existing: dict[int, int], number: int) -> r.Submit:
        """Number a request's tasks for its client, give it those that exist, and return a request for the others."""
        client = self._clients.get_or_add(number)
        next_id = self._tasks.next_id
        new = []
        for position, submission in enumerate(request.submissions):
            first = existing.get(position, next_id)
            client.note_submitted(first, submission.count)
            if position not in existing:
                new.append(submission)
                next_id += submission.count
            elif first < self._tasks.next_id:
                if submission.template.collect:
                    self._dispatcher.release_held([(first, first + submission.count)])
                    self._clients.rejoin(first, first + submission.count, number, submission.template.bulk)
                self._claims.claim([(first, first + submission.count)])
        return replace(request, submissions=new)

    def on_update(self, request: r.Update, client: int) -> None:
        self._dispatcher.release_held(request.spans)
        refusal = self._lifecycle.update(merge_spans(request.spans), request.change, self._date())
        self._clients.answer(client, request.serial, refusal)

    def on_rerun(self, request: r.Rerun, client: int) -> None:
        self._dispatcher.release_held([(each.block.first, each.block.end) for each in request.tasks])
        self._lifecycle.rerun(request.tasks, request.take_up, self._date())
        self._clients.answer(client, request.serial)

    def on_drop(self, request: r.Drop, client: int) -> None:
        self._lifecycle.drop_failed(request.claims)
        self._clients.answer(client, request.serial)

    def on_drop_unclaimed(self, request: r.DropUnclaimed, client: int) -> None:
        if self._claims.has_unclaimed:  # Whether they are in the way depends on which tasks run.
            self._dispatcher.release_held([(1, self._tasks.next_id)])
        self._claims.on_drop(request, client)
