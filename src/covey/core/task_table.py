"""The state of every task of a run, and the transitions between states that are allowed.

- Every id from 1 up to `next_id` has exactly one state, and it changes only along `TRANSITIONS`.
- The live root applies each record to its table as it writes the record. A reader of the journals applies the same
  records with the same method, so the two agree on which tasks have ended, and how.
- The journals do not say which of the waiting states a task is in. In a replayed table, all waiting tasks are PENDING.
- States are kept by range of ids, so an array of any size is one entry until its tasks begin to differ.
"""

from enum import StrEnum

from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Ended, Requeued, RunCounts, RunState, Submitted, state_of
from covey.model.task_spec import Span


class TaskState(StrEnum):
    """Where a task stands between its submission and its end."""

    PENDING = "pending"  # It was just submitted, requeued or changed, and the root has yet to look at it.
    BLOCKED = "blocked"  # It waits for other tasks to succeed.
    DEFERRED = "deferred"  # It waits for a start condition: another kind of dependency, a time or a release.
    THROTTLED = "throttled"  # It waits for a named resource, such as a licence.
    READY = "ready"  # The scheduler has it, in a queue or on its way to a node.
    RUNNING = "running"  # A launcher has reported its start. Quick tasks end without passing through here.
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


PENDING = TaskState.PENDING
BLOCKED = TaskState.BLOCKED
DEFERRED = TaskState.DEFERRED
THROTTLED = TaskState.THROTTLED
READY = TaskState.READY
RUNNING = TaskState.RUNNING
DONE = TaskState.DONE
FAILED = TaskState.FAILED
CANCELLED = TaskState.CANCELLED

ENDED = frozenset({DONE, FAILED, CANCELLED})

TRANSITIONS: dict[TaskState, frozenset[TaskState]] = {
    # A reused task is done at once. In a replay, a task also goes straight from here to running or to its end.
    PENDING: frozenset({PENDING, BLOCKED, DEFERRED, THROTTLED, READY, RUNNING, DONE, FAILED, CANCELLED}),
    # A waiting task only moves forward, unless `covey update` sends it back. It cannot succeed without an attempt.
    BLOCKED: frozenset({DEFERRED, THROTTLED, READY, PENDING, FAILED, CANCELLED}),
    DEFERRED: frozenset({THROTTLED, READY, PENDING, FAILED, CANCELLED}),
    THROTTLED: frozenset({READY, PENDING, FAILED, CANCELLED}),
    # An attempt that fails or is lost is requeued. An audit may report a start for the second time.
    READY: frozenset({RUNNING, PENDING, DONE, FAILED, CANCELLED}),
    RUNNING: frozenset({RUNNING, PENDING, DONE, FAILED, CANCELLED}),
    # Only a resumed run takes up a task that has ended: one that failed, was halted, or whose result has been lost.
    DONE: frozenset({PENDING}),
    FAILED: frozenset({PENDING}),
    CANCELLED: frozenset({PENDING}),
}

_STATE_OF_OUTCOME = {state.value: state for state in ENDED}


class IllegalTransition(AssertionError):
    """The scheduler has tried to move a task in a way that `TRANSITIONS` does not allow, which is a bug in covey."""


class TaskTable:
    """Holds each task's state, and answers questions about ranges of tasks."""

    def __init__(self) -> None:
        self.next_id = 1
        self.version = 0  # It grows with each change of state.
        self._states: RangeMap[TaskState] = RangeMap()
        self._counts = dict.fromkeys(TaskState, 0)
        self._reusable: RangeMap[None] = RangeMap()  # An earlier run did the work of these tasks.
        self._reused = 0  # This many of those are DONE.

    # Changes.

    def apply(self, record: Submitted | Requeued | Ended) -> None:
        """Make the change that a record of the root's journal stands for."""
        if type(record) is Ended:
            state = DONE if record.failure is None else _STATE_OF_OUTCOME[state_of(record.failure)]
            self.move(record.first, record.end, state)
        elif isinstance(record, Submitted):
            self._add(record)
        else:
            self.move(record.first, record.end, PENDING)

    def _add(self, record: Submitted) -> None:
        if record.first != self.next_id:
            raise IllegalTransition(f"task {record.first} is submitted where task {self.next_id} should be")
        end = record.first
        for submission in record.submissions:
            if submission.template.reused:
                self._reusable.put(end, end + submission.count, None)
            end += submission.count
        if end > record.first:
            self._states.put(record.first, end, PENDING)
        self._counts[PENDING] += end - record.first
        self.next_id = end

    def skip_to(self, next_id: int) -> None:
        """Pass over the tasks before this id that a reader of only some tasks does not want. They count as DONE."""
        if next_id > self.next_id:
            self._states.put(self.next_id, next_id, DONE)
            self._counts[DONE] += next_id - self.next_id
            self.next_id = next_id

    def move(self, first: int, end: int, state: TaskState) -> None:
        """Put these tasks in a new state. This is the only place where a state changes."""
        if end > self.next_id:
            raise IllegalTransition(f"task {end - 1} cannot become {state}, since it was never submitted")
        self.version += 1
        counts = self._counts
        for low, high, before in self._states.assign(first, end, state):
            if state not in TRANSITIONS[before]:
                raise IllegalTransition(f"task {low} cannot go from {before} to {state}")
            counts[before] -= high - low
            if before is DONE:
                self._reused -= self._count_reusable(low, high)
        counts[state] += end - first
        if state is DONE and self._reusable.size:
            self._reused += self._count_reusable(first, end)

    def _count_reusable(self, first: int, end: int) -> int:
        return sum(high - low for low, high, _ in self._reusable.get(first, end))

    # Questions about some tasks.

    def state(self, id: int) -> TaskState | None:
        """Return a task's state, or None if there is no such task."""
        return self._states.at(id)

    def has_ended(self, id: int) -> bool:
        return self._states.at(id) in ENDED

    def states(self, first: int, end: int) -> list[tuple[int, int, TaskState]]:
        """Return these tasks as spans that each have one state."""
        return self._states.get(first, end)

    def in_state(self, first: int, end: int, state: TaskState) -> list[Span]:
        """Return those of these tasks that are in one state."""
        return [(low, high) for low, high, found in self._states.get(first, end) if found is state]

    def unended(self, first: int, end: int) -> list[Span]:
        """Return those of these tasks that are waiting or running."""
        return self._all_but(first, end, ENDED)

    def waiting(self, first: int, end: int) -> list[Span]:
        """Return those of these tasks that have neither ended nor been reported as running."""
        return self._all_but(first, end, ENDED | {RUNNING})

    def _all_but(self, first: int, end: int, excluded: frozenset[TaskState]) -> list[Span]:
        spans: list[Span] = []
        for low, high, state in self._states.get(first, end):
            if state in excluded:
                continue
            if spans and spans[-1][1] == low:
                spans[-1] = (spans[-1][0], high)
            else:
                spans.append((low, high))
        return spans

    def first_unsuccessful(self, first: int, end: int) -> int | None:
        """Return the first of these tasks that has failed or been cancelled, if any has."""
        for low, _, state in self._states.get(first, end):
            if state is FAILED or state is CANCELLED:
                return low
        return None

    # Questions about the whole run.

    def count(self, state: TaskState) -> int:
        return self._counts[state]

    @property
    def unended_count(self) -> int:
        counts = self._counts
        return self.next_id - 1 - counts[DONE] - counts[FAILED] - counts[CANCELLED]

    @property
    def all_done(self) -> bool:
        return self._counts[DONE] == self.next_id - 1

    def run_counts(self, run_state: RunState, *, with_running: bool) -> RunCounts:
        """Return the counts that `covey status` shows. Without `with_running`, running tasks count as waiting."""
        counts = self._counts
        running = counts[RUNNING] if with_running else 0
        done, failed, cancelled = counts[DONE], counts[FAILED], counts[CANCELLED]
        waiting = self.next_id - 1 - running - done - failed - cancelled
        return RunCounts(run_state, waiting, running, done - self._reused, failed, cancelled, self._reused)
