"""Works out why a job is pending, in the words of squeue's REASON column."""

from collections.abc import Iterator
from itertools import pairwise

from covey.model.start_conditions import all_met, is_met, partner_of
from covey.model.task_spec import Condition, Span, When
from covey.report.timeline import Timeline
from covey.slurm_compat.jobs.rows import JobSubmission

DEPENDENCY = "Dependency"
DEPENDENCY_NEVER_SATISFIED = "DependencyNeverSatisfied"


class PendingReasons:
    """Judges the start conditions of pending jobs, as of the timeline's last refresh."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._state = timeline.history

    def reasons(self, submission: JobSubmission, when: When, span: Span) -> Iterator[tuple[Span, str]]:
        """Divide these pending jobs into spans that each have one reason, and yield each span with its reason."""
        first, end = span
        cuts = {cut for clause in when.clauses for each in clause for cut in self._cuts(each) if first < cut < end}
        for part in pairwise([first, *sorted(cuts), end]):
            yield part, self._reason(submission, when, part[0])

    def _reason(self, submission: JobSubmission, when: When, job_id: int) -> str:
        if when.held:
            return "JobHeldUser"
        met = all_met([[self.is_met(condition, job_id) for condition in clause] for clause in when.clauses])
        if met is None:
            return DEPENDENCY
        if not met:
            return DEPENDENCY_NEVER_SATISFIED
        if when.begin > self._timeline.now:
            return "BeginTime"
        throttle = submission.job.array.throttle if submission.job.array else 0
        if throttle and len(self._state.running.get(submission.first, submission.end)) >= throttle:
            return "JobArrayTaskLimit"
        return "Resources"

    def _cuts(self, condition: Condition) -> Iterator[int]:
        """Yield the ids at which the verdict of an `aftercorr` may change."""
        for own, other, count in condition.pairs:
            start, partner = condition.origin + own, condition.first + other
            yield from (start, start + count)
            for low, high, _ in self._state.ended.get(partner, partner + count):
                yield from (start + low - partner, start + high - partner)

    def is_met(self, condition: Condition, job_id: int) -> bool | None:
        """Return whether one of a job's conditions is met, or None if it is too early to tell."""
        state = self._state
        span = (condition.first, condition.first + condition.count)
        if condition.kind == "singleton":
            gaps = state.ended.gaps(1, job_id)
            earlier = (found for gap in gaps[::-1] for found in state.submitted.get(*gap)[::-1])
            name = state.submitted.get(job_id, job_id + 1)[0][2][0].template.name
            return all(block.template.name != name for _, _, (block, _) in earlier) or None
        if condition.kind == "after":
            if any(state.running.gaps(*gap) for gap in state.ended.gaps(*span)):
                return None
            last = self._timeline.archive.attempt_of(span[1] - 1)
            return not last or last.start + condition.delay <= self._timeline.now or None
        if partner := partner_of(condition, job_id):
            span = (partner, partner + 1)
        any_failed = any(record.failure for _, _, record in state.ended.get(*span))
        return is_met(condition.kind, len(state.ended.gaps(*span)), any_failed)
