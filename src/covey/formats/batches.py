"""Tasks that are spelled out one by one, cut into submissions of a bounded size."""

from covey.model import limits
from covey.model.errors import InputError
from covey.model.task_spec import Submission, Template

BATCH = 10_000


def batches(template: Template, args: list[bytes], after: tuple[tuple[int, int], ...] = ()) -> list[Submission]:
    parts = (args[start : start + BATCH] for start in range(0, len(args), BATCH))
    return [Submission(template, len(part), part, after=after) for part in parts]


def too_many(where: str) -> InputError:
    return InputError(f"{where}: more than {limits.LISTED_TASKS:,} tasks; split them, or use --array")
