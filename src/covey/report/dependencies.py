"""What a task waits for before it is ready, put into words. The verdicts come from the root's own evaluator."""

import time
from collections.abc import Iterator

from covey.core.dependency_evaluator import Met, Verdict, required_spans
from covey.core.replay import ReplayedState
from covey.model.id_ranges import merge_spans
from covey.model.start_conditions import show_clauses
from covey.model.task_spec import Block, Condition, Span, Submission

_KINDS_THAT_WAIT_FOR_ALL = ("afterok", "afterany", "afternotok")


def dependencies(submission: Submission) -> list[Span]:
    """Return the tasks that must all have ended before any of these starts."""
    when = submission.template.when
    if not submission.after and not submission.inputs and not when:
        return []
    spans = required_spans(submission) + [(id, id + 1) for id, _ in submission.inputs]
    if when:
        spans += [_span_of(clause[0]) for clause in when.clauses if _waits_for_all(clause)]
    return merge_spans(spans)


def _waits_for_all(clause: tuple[Condition, ...]) -> bool:
    return len(clause) == 1 and clause[0].kind in _KINDS_THAT_WAIT_FOR_ALL


def _span_of(condition: Condition) -> Span:
    return condition.first, condition.first + condition.count


def awaited_tasks(block: Block, submission: Submission, replayed: ReplayedState, now: float) -> list[Span]:
    """Return those of the `dependencies` of a block's first task that have not ended, and that it still waits for."""
    if replayed.start_check(block.template).verdict(block.first, now) is Verdict.NEVER:
        spans = merge_spans(required_spans(submission))  # The end of the others would change nothing.
    else:
        spans = dependencies(submission)
    return [unended for span in spans for unended in replayed.tasks.unended(*span)]


def is_ready(block: Block, submission: Submission, replayed: ReplayedState, now: float) -> bool:
    """Return whether the root lets a block's first task start, as soon as there is room for it."""
    if any(replayed.tasks.unended(*span) for span in required_spans(submission)):
        return False
    if block.template.when is None:
        return True
    return replayed.start_check(block.template).verdict(block.first, now) is Verdict.MAY_START


def show_clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def explain_conditions(block: Block, replayed: ReplayedState, now: float) -> Iterator[str]:
    """Yield a sentence, less its subject, for each start condition that holds back a block's first task."""
    when = block.template.when
    if when is None:
        return
    if when.held:
        yield f"is held. `covey update {block.first} --release` lets it start."
    clauses_met = replayed.start_check(block.template).clauses_met(block.first, now)
    for clause, met in zip(when.clauses, clauses_met, strict=True):
        if met is Met.NEVER:
            yield f"waits for {show_clauses((clause,))}, which cannot be met. `covey update` can change that."
        elif met is Met.NOT_YET and Met.NEVER not in clauses_met:  # Otherwise meeting it would change nothing.
            yield f"waits for {show_clauses((clause,))}."
    if when.begin > now:
        yield f"may not start before {show_clock(when.begin)}."
