"""Remembers the failures of tasks that the program has not looked at, and names them in one line as it exits.

A failure has been looked at once its error has been returned or raised, or that of a task which failed because of it.
The failure of an actor or a service may be looked at through a copy of its error, such as a call gets.
"""

import os
import shlex
import sys
from typing import NamedTuple

from covey.model.display_text import clipped
from covey.model.task_spec import Failure

_MOST_ERRORS = 10_000  # Each is kept alive until it has been looked at.
_LONGEST_DETAIL = 200


class _Unseen(NamedTuple):
    error: BaseException
    run_path: str
    id: int  # It is 0 for a copy.
    summary: str
    origin: int  # The task with which the failure began, which is this one unless it had to wait for that.


_by_error: dict[int, _Unseen] = {}  # By the identity of the error, which the futures that stand for one task share.
_errors_by_origin: dict[tuple[str, int], list[int]] = {}
_seen_through_copies: set[tuple[str, int]] = set()  # A copy comes by another way, so it may be seen before the failure.


def note_failure(error: BaseException, run_path: str, task_id: int, failure: Failure, origin: int) -> None:
    """Note the error that a task's future is about to get."""
    is_explained = origin != task_id and (run_path, origin) not in _errors_by_origin
    if is_explained or (run_path, origin) in _seen_through_copies or len(_by_error) >= _MOST_ERRORS:
        return
    summary = f"({failure.cause}): {clipped(failure.detail, _LONGEST_DETAIL)}"
    _by_error[id(error)] = _Unseen(error, run_path, task_id, summary, origin)
    _errors_by_origin.setdefault((run_path, origin), []).append(id(error))


def note_copy(error: BaseException, run_path: str, task_id: int) -> None:
    """Note an error that tells of the failure of an actor or a service. It is not reported by itself."""
    if len(_by_error) < _MOST_ERRORS and (run_path, task_id) not in _seen_through_copies:
        _by_error[id(error)] = _Unseen(error, run_path, 0, "", task_id)
        _errors_by_origin.setdefault((run_path, task_id), []).append(id(error))


def note_seen(error: BaseException | None) -> None:
    """Note that the program has been given this error, and so knows of the failure with which it began."""
    if unseen := _by_error.get(id(error)):
        if not unseen.id:
            _seen_through_copies.add((unseen.run_path, unseen.origin))
        for related in _errors_by_origin.pop((unseen.run_path, unseen.origin), ()):
            _by_error.pop(related, None)


def report_unseen_failures() -> None:
    """Print a line on the failures that nobody has looked at, if there are any."""
    origins = [each for each in list(_by_error.values()) if each.origin == each.id]
    if not origins or sys.stderr is None:
        return
    first = min(origins, key=lambda each: each.id)
    others = f", and at least {len(origins) - 1:,} more" if len(origins) > 1 else ""
    line = f"covey: the program never looked at the failure of task {first.id} {first.summary}{others}"
    if os.path.isdir(first.run_path):
        line += f"; see `covey tasks --state failed --dir {shlex.quote(first.run_path)}`"
    print(line, file=sys.stderr)


def _forget() -> None:
    _by_error.clear()
    _errors_by_origin.clear()
    _seen_through_copies.clear()


os.register_at_fork(after_in_child=_forget)
