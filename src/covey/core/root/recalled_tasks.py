"""Tasks that the root takes back for a reason of its own: a change, a missed deadline, or the loss of their nodes.

The root asks for them as a client asks to cancel them, so the tree knows only one way to give tasks back. This module
remembers what is to happen to each once it is back. A task that has no reason here was really cancelled.
"""

from msgspec.structs import replace

from covey.model.id_ranges import RangeMap
from covey.model.start_conditions import merge_updates, updated_submission
from covey.model.task_spec import Block, Failure, Span, Submission, WhenUpdate

Reason = Failure | WhenUpdate | Submission
"""A recalled task either fails, or is admitted anew: with other start conditions, or as this submission has it."""


class Recalls:
    """Holds the reason for each recall, and the changed tasks that are back and PENDING."""

    def __init__(self) -> None:
        self._reasons: RangeMap[Reason] = RangeMap()
        self._changed: RangeMap[tuple[Block, Submission]] = RangeMap()

    def __len__(self) -> int:
        return self._changed.size

    def expect_update(self, span: Span, change: WhenUpdate) -> None:
        """Note a change to these tasks. It adds to an earlier one that is still on its way, and yields to a failure."""
        for first, end, earlier in self._reasons.assign(*span, change):
            if isinstance(earlier, WhenUpdate):
                earlier = merge_updates(earlier, change)
            elif isinstance(earlier, Submission):
                earlier = updated_submission(earlier, change)
            self._reasons.assign(first, end, earlier)

    def expect_new_options(self, span: Span, submission: Submission) -> None:
        self._reasons.assign(*span, submission)

    def expect_failure(self, span: Span, failure: Failure) -> None:
        self._reasons.assign(*span, failure)

    def forget(self, first: int, end: int) -> None:
        """Drop the reasons for tasks that have ended before they could be taken back."""
        self._reasons.take(first, end)

    def take_reasons(self, first: int, end: int) -> list[tuple[int, int, Reason | None]]:
        """Forget why these tasks were recalled, and return them as spans that each had one reason, or none."""
        without_reason = [(low, high, None) for low, high in self._reasons.gaps(first, end)]
        return [*self._reasons.take(first, end), *without_reason]

    def add_changed(self, block: Block, submission: Submission | None, change: WhenUpdate) -> None:
        """Change tasks that are back, and keep them until the turn ends, so that the recall cannot meet them again.

        Only tasks that still wait for dependencies come with their submission.
        """
        submission = replace(submission, template=block.template) if submission else Submission(block.template, 0)
        submission = updated_submission(submission, change)
        self._changed.put(block.first, block.end, (replace(block, template=submission.template), submission))

    def find(self, first: int, end: int) -> list[tuple[Block, Submission]]:
        """Return those of these tasks that have been changed, and are still to be admitted anew."""
        return [(block.part(low, high), submission) for low, high, (block, submission) in self._changed.get(first, end)]

    def remove(self, first: int, end: int) -> list[tuple[Block, Submission]]:
        """Remove and return what `find` would return."""
        found = self.find(first, end)
        self._changed.take(first, end)
        return found
