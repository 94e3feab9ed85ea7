"""Keeps the results of a `map` that have come in bulk, until those before them have come too."""

from collections.abc import Iterator
from itertools import repeat, takewhile

from covey.client.submissions import PendingSubmission
from covey.client.unread_results import UnreadResults
from covey.model.client_messages import BulkResults, Results
from covey.model.id_masks import decode_values, ids_in, unpack_mask
from covey.model.id_ranges import RangeMap
from covey.model.value_refs import total_length


class EarlyResults:
    """Turns scattered results into long spans, so that no step in Python is taken for each task.

    Their tasks count as unended meanwhile. Only the session's reader thread uses this.
    """

    def __init__(self, unended: RangeMap[PendingSubmission], unread: UnreadResults) -> None:
        self.values: dict[int, bytes] = {}  # By id.
        self._unended = unended
        self._unread = unread
        self._changed: dict[PendingSubmission, None] = {}  # This is a set that keeps its order.

    def add(self, reply: BulkResults) -> None:
        done = unpack_mask(reply.done)
        values = decode_values(reply.values)
        self.values.update(zip(ids_in(reply.first, done), values, strict=True))
        self._unread.add(total_length(values))
        for _, _, submission in self._unended.get(reply.first, reply.first + done.bit_length()):
            self.note_change(submission)

    def note_change(self, submission: PendingSubmission) -> None:
        """Note that some of a submission's tasks have ended, so that it may be the turn of others."""
        self._changed[submission] = None

    def take_due(self) -> Iterator[Results]:
        """Yield the results that follow no unended task of their submission. The caller must end each one's tasks."""
        while self._changed:
            submission, _ = self._changed.popitem()
            while (span := self._unended.first_between(*submission.span)) and span[0] in self.values:
                yield self._take(*span)

    def take_all(self) -> Iterator[Results]:
        """Yield all results, whatever is missing before them."""
        for id in sorted(self.values):
            if id in self.values:
                yield self._take(id, id + len(self.values))

    def _take(self, first: int, end: int) -> Results:
        values = list(takewhile(bool, map(self.values.pop, range(first, end), repeat(b""))))
        self._unread.add(-total_length(values))
        return Results(first, first + len(values), values)
