"""What every format needs to build submissions: a bound on their size, and ids for tasks that have none yet."""

from collections.abc import Iterable

from covey.model import limits
from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Span, Submission, Template

MOST_TASKS_PER_SUBMISSION = 10_000

After = tuple[tuple[int, int], ...]
"""A submission's dependencies: the first id and the count of each span of tasks that must succeed first."""


def split_into_submissions(template: Template, args: list[bytes], after: After = ()) -> list[Submission]:
    """Return submissions of a bounded size that have one task for each argument."""
    submissions = []
    for start in range(0, len(args), MOST_TASKS_PER_SUBMISSION):
        part = args[start : start + MOST_TASKS_PER_SUBMISSION]
        submissions.append(Submission(template, len(part), part, after=after))
    return submissions


def relative_id(number: int) -> int:
    """Return the id by which a submission names its submitter's own task of this number, counted from 0."""
    return -1 - number


def relative_after(spans: Iterable[Span]) -> After:
    """Return the dependencies on these spans of the submitter's own tasks, which are counted from 0."""
    return tuple((relative_id(first), end - first) for first, end in merge_spans(spans))


def too_many_tasks(where: str) -> InputError:
    """Return the error for a file that spells out more tasks than covey accepts."""
    return InputError(f"{where}: more than {limits.LISTED_TASKS:,} tasks; split them, or use --array")
