"""Records which of a run's tasks belong to each plan of a sub-workflow.

The task that plans a sub-workflow is its owner, and plans it again each time that it is run. Each plan leaves an empty
file whose name is `OWNER-FIRST-END`.
"""

import os

from covey.model.task_spec import Span
from covey.store.generated_plans import generated_plans
from covey.store.run_directory import RunDir

_FOLDER = "subworkflows"


def note_plan(run: RunDir, owner: int, span: Span) -> None:
    """Record that the task `owner` has submitted these tasks as one plan."""
    first, end = span
    os.makedirs(run / _FOLDER, exist_ok=True)
    with open(run / f"{_FOLDER}/{owner}-{first}-{end}", "wb"):
        pass


def plans(run: RunDir) -> dict[int, list[Span]]:
    """Return the tasks of every plan, by owner. The lowest owner comes first, and so does each one's oldest plan."""
    if not run.has(_FOLDER):
        return {}
    entries = sorted(tuple(map(int, name.split("-"))) for name in os.listdir(run / _FOLDER))
    by_owner: dict[int, list[Span]] = {}
    for owner, first, end in entries:
        by_owner.setdefault(owner, []).append((first, end))
    return by_owner


def superseded(run: RunDir) -> list[Span]:
    """Return the tasks that no longer count, because their workflow or one above it has been planned again."""
    spans = [span for plan in generated_plans(run).values() for span in plan.spans[:-1]]
    for owner, own_plans in plans(run).items():  # An owner has a lower id than the tasks that it plans.
        if any(first <= owner < end for first, end in spans):
            spans += own_plans
        else:
            spans += own_plans[:-1]
    return spans
