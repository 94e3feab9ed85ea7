"""Which of a run's tasks belong to each plan of a sub-workflow. An empty file's name says it: `OWNER-FIRST-END`."""

import os

from covey.model.task_spec import Span
from covey.store.run_directory import RunDir

_FOLDER = "subworkflows"


def note_plan(run: RunDir, owner: int, span: Span) -> None:
    os.makedirs(run / _FOLDER, exist_ok=True)
    with open(run / f"{_FOLDER}/{owner}-{span[0]}-{span[1]}", "wb"):
        pass


def plans(run: RunDir) -> dict[int, list[Span]]:
    """By the task that made them, the oldest first."""
    names = os.listdir(run / _FOLDER) if os.path.isdir(run / _FOLDER) else []
    found: dict[int, list[Span]] = {}
    for owner, first, end in sorted(tuple(map(int, name.split("-"))) for name in names):
        found.setdefault(owner, []).append((first, end))
    return found


def superseded(run: RunDir) -> list[Span]:
    spans: list[Span] = []
    for owner, own in plans(run).items():  # An owner comes before the tasks that it plans.
        spans += own if any(first <= owner < end for first, end in spans) else own[:-1]
    return spans
