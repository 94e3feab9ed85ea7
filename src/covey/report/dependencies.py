"""What a task waits for before it is ready: other tasks, a time, or a release."""

import time
from collections.abc import Iterator

from covey.core.replay import ReplayedState
from covey.model.id_ranges import merge_spans
from covey.model.start_conditions import is_met, partner_of, show_clauses
from covey.model.task_spec import Block, Condition, Span, Submission

_ENDINGS = ("afterok", "afterany", "afternotok")


def dependencies(tasks: Submission) -> list[Span]:
    """The tasks that must all have ended before any of these starts."""
    when = tasks.template.when
    if not tasks.after and not tasks.inputs and not when:
        return []
    spans = [*tasks.after, *((id, 1) for id, _ in tasks.inputs)]
    for condition, *alternatives in when.clauses if when else ():
        if condition.kind in _ENDINGS and not alternatives:
            spans.append((condition.first, condition.count))
    return merge_spans((id, id + count) for id, count in spans)


def unmet(tasks: Submission, history: ReplayedState) -> list[Span]:
    return [gap for span in dependencies(tasks) for gap in history.ended.gaps(*span)]


def show_clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def holdups(block: Block, history: ReplayedState, now: float) -> Iterator[str]:
    """What keeps the block's first task from being ready, once its `dependencies` have ended."""
    if not (when := block.template.when):
        return
    if when.held:
        yield f"is held. `covey update {block.first} --release` lets it start."
    for clause in when.clauses:
        verdicts = [_is_met(condition, block, history) for condition in clause]
        if all(met is False for met in verdicts):
            yield f"waits for {show_clauses((clause,))}, which cannot be met. `covey update` can change that."
        elif not any(verdicts):
            yield f"waits for {show_clauses((clause,))}."
    if when.begin > now:
        yield f"may not start before {show_clock(when.begin)}."


def _is_met(condition: Condition, block: Block, history: ReplayedState) -> bool | None:
    if condition.kind == "singleton":
        earlier = (each for gap in history.ended.gaps(1, block.first) for each in history.submitted.get(*gap))
        return all(other.template.name != block.template.name for _, _, (other, _) in earlier) or None
    partner = partner_of(condition, block.first)
    span = (partner, partner + 1) if partner else (condition.first, condition.first + condition.count)
    unended = history.ended.gaps(*span)
    if condition.kind == "after":  # Only the root knows when a delay began, so one is never taken to be over.
        return not (condition.delay or any(history.running.gaps(*gap) for gap in unended)) or None
    return is_met(condition.kind, len(unended), any(record.failure for _, _, record in history.ended.get(*span)))
