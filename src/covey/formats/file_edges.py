"""The dependencies that files imply: a task that reads a file comes after the task that writes it."""

import os
from collections.abc import Iterator, Sequence

from covey.formats.steps import Step
from covey.model.commands import fill
from covey.model.errors import InputError
from covey.model.tasks import Pattern


def file_edges(steps: list[Step]) -> dict[int, list[int]]:
    """For each task that reads what others write, those others."""
    here = _here()
    producers = _producers(steps, here)
    edges: dict[int, list[int]] = {}
    outside: dict[bytes, Step] = {}
    for step in steps:
        for task, path in _paths(step, step.inputs, here):
            producer = producers.get(path)
            # A task that changes a file in place needs it to be there already.
            if producer is None or producer[1] == task:
                outside.setdefault(path, step)
            else:
                edges.setdefault(task, []).append(producer[1])
    missing = [(path, step) for path, step in outside.items() if not os.path.exists(path)]
    if missing:
        listing = "".join(f"\n  {step.where}: {_shown(path, here)}" for path, step in missing)
        raise InputError(
            f"{missing[0][1].where}: these inputs do not exist and no other task makes them; "
            f'create them, or list them under some step\'s "outputs":{listing}'
        )
    return edges


def _producers(steps: list[Step], here: bytes) -> dict[bytes, tuple[Step, int]]:
    producers: dict[bytes, tuple[Step, int]] = {}
    for step in steps:
        for task, path in _paths(step, step.command.outputs, here):
            other_step, other = producers.setdefault(path, (step, task))
            if other != task:
                raise InputError(
                    f'{step.where}: "{_shown(path, here)}" is an output of both {other_step.label(other)} '
                    f"({other_step.where}) and {step.label(task)}; give each task a file of its own"
                )
    return producers


def _paths(step: Step, patterns: Sequence[Pattern], here: bytes) -> Iterator[tuple[int, bytes]]:
    """Each task's files, seen from the directory that it starts in."""
    if not patterns:
        return
    shared = os.path.join(here, step.template.cwd or b"")
    cwd = step.command.cwd
    for task, values in enumerate(step.rows, step.first):
        folder = os.path.join(shared, fill(cwd, values)) if cwd else shared
        for pattern in patterns:
            yield task, os.path.normpath(os.path.join(folder, fill(pattern, values)))


def _here() -> bytes:
    try:
        return os.getcwdb()
    except OSError:
        raise InputError("the current directory is gone; change to one that exists") from None


def _shown(path: bytes, here: bytes) -> str:
    return path.removeprefix(os.path.join(here, b"")).decode(errors="replace")
