"""Puts the root's verdict on a pending job into the words of squeue's REASON column."""

from collections.abc import Iterator

from covey.core.dependency_evaluator import Verdict
from covey.core.replay import ReplayedState
from covey.model.task_spec import Span, Template
from covey.slurm_compat.jobs.rows import JobSubmission

DEPENDENCY = "Dependency"
DEPENDENCY_NEVER_SATISFIED = "DependencyNeverSatisfied"
BEGIN_TIME = "BeginTime"
RESOURCES = "Resources"

_REASON_BY_VERDICT = {
    Verdict.NEVER: DEPENDENCY_NEVER_SATISFIED,
    Verdict.WAITS_FOR_TASKS: DEPENDENCY,
    Verdict.TOO_EARLY: BEGIN_TIME,
}


def pending_reasons(
    state: ReplayedState, submission: JobSubmission, template: Template, span: Span, now: float
) -> Iterator[tuple[Span, str]]:
    """Divide these pending jobs of one submission into spans that each have one reason, and yield each with it."""
    if template.when and template.when.held:  # Slurm names a hold first, even if a dependency has failed too.
        yield span, "JobHeldUser"
        return
    for first, end, verdict in state.start_check(template).verdicts(*span, now):
        if verdict is not Verdict.MAY_START:
            yield (first, end), _REASON_BY_VERDICT[verdict]
        elif _is_throttled(state, submission):
            yield (first, end), "JobArrayTaskLimit"
        else:
            yield (first, end), RESOURCES


def _is_throttled(state: ReplayedState, submission: JobSubmission) -> bool:
    """Return whether as many of an array's elements run as its `%N` allows."""
    array = submission.job.array
    if not array or not array.throttle:
        return False
    return len(state.running.get(submission.first, submission.end)) >= array.throttle
