"""Writes the sentences at the top of the report: what went wrong, where the time went, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

from covey.model.display_text import clipped, show_count
from covey.model.journal_records import RunCounts
from covey.model.units import show_size
from covey.report.critical_path import PathTask
from covey.report.failure_groups import FailureGroup
from covey.report.idle_time import IdleTime
from covey.report.number_formats import show_share, show_time, time_unit
from covey.report.time_bins import sum_by_bin
from covey.report.utilisation import Utilisation

# Each of these is the share of the run's time, or of its core or GPU time, from which a thing is worth a sentence.
_NOTABLE_SHARE = 0.1
_NOTABLE_WASTE = 0.05
_NOTABLE_KIND = 0.05
_NOTABLE_SAVING = 0.05
_NOTABLE_GPU_IDLENESS = 0.25

# A node is named if the run has enough nodes and failed attempts, and this share of the failures were on it.
_SUSPECT_NODE_SHARE = 0.75
_LEAST_NODES_TO_SUSPECT = 3
_LEAST_FAILURES_TO_SUSPECT = 5

_TINY_TASK_SECONDS = 0.005
_MOST_OVERSIZED_KINDS = 2  # This many are named for their cores, and as many for their memory.
_MOST_TASKS_SIMULATED = 5000
_ORDER_NAMES = {"longest": "longest-first", "largest": "largest-first", "critical-path": "critical-path order"}


class Finding(NamedTuple):
    """A fact about a run, and what may be done about it."""

    fact: str
    advice: str = ""


class Findings:
    """The findings about one run. Iterating yields them, with failures first."""

    def __init__(
        self,
        utilisation: Utilisation,
        counts: RunCounts,
        failure_groups: list[FailureGroup],
        critical_path: list[PathTask],
        idle_time: IdleTime,
    ) -> None:
        self._utilisation = utilisation
        self._timeline = utilisation.timeline
        self._counts = counts
        self._failure_groups = failure_groups
        self._critical_path = critical_path
        self._idle_time = idle_time
        self._core_seconds = utilisation.core_seconds
        self._run_seconds = utilisation.axis.seconds

    def __iter__(self) -> Iterator[Finding]:
        yield from self._failed_tasks()
        yield from self._tasks_left()
        yield from self._suspect_node()
        yield from self._wasted_time()
        if self._utilisation.attempt_count:
            yield from self._wait_for_first_node()
            yield from self._idle_cores()
            yield from self._long_critical_path()
            yield from self._idle_gpus()
            yield from self._oversized_requests()

    def _show_share(self, core_seconds: float) -> str:
        """Return the start of a sentence, such as "40% of core-hours"."""
        unit, _ = time_unit(self._core_seconds)
        return f"{show_share(core_seconds / self._core_seconds).capitalize()} of core-{unit}"

    # How the run ended.

    def _failed_tasks(self) -> Iterator[Finding]:
        groups = [group for group in self._failure_groups if group.cause != "dependency"]
        if not groups:
            return
        count = sum(group.count for group in groups)
        largest = groups[0]
        id, failure = largest.examples[0]
        if count == 1:
            subject = f"Task {id} failed"
        elif largest.count == 1:
            subject = f"{count:,} tasks failed, among them task {id}"
        elif len(groups) == 1:
            subject = f"{show_count(count)} failed, each as task {id} did"
        else:
            subject = f"{show_count(count)} failed, {largest.count:,} of them as task {id} did"
        fact = f"{subject} ({failure.cause}): {clipped(failure.detail, 120).rstrip('.')}."
        dependents = sum(group.count for group in self._failure_groups) - count
        if dependents:
            fact += f" That kept {show_count(dependents)} from running."
        yield Finding(fact, f"`covey why {id}` tells its story, and `covey resume` retries what failed.")

    def _tasks_left(self) -> Iterator[Finding]:
        if self._counts.state == "stopped" and self._counts.waiting:
            fact = f"The run stopped with {show_count(self._counts.waiting)} still to run."
            yield Finding(fact, "`covey resume` goes on with them.")

    def _suspect_node(self) -> Iterator[Finding]:
        failures = self._utilisation.failures_by_node
        total = failures.total()
        nodes = len(self._utilisation.row_of_node)
        if nodes < _LEAST_NODES_TO_SUSPECT or total < _LEAST_FAILURES_TO_SUSPECT:
            return
        [(node, count)] = failures.most_common(1)
        if count >= _SUSPECT_NODE_SHARE * total:
            yield Finding(f"{count:,} of {total:,} failed attempts were on one of {nodes:,} nodes, {node}.")

    # Where the time went.

    def _wasted_time(self) -> Iterator[Finding]:
        wasted = self._utilisation.wasted_core_seconds
        if wasted > _NOTABLE_WASTE * self._core_seconds:
            yield Finding(f"{self._show_share(wasted)} went to attempts that failed or were stopped.")
        surplus = self._utilisation.surplus_core_seconds
        if surplus > _NOTABLE_SHARE * self._core_seconds:
            yield Finding(f"{self._show_share(surplus)} went to replicas and spares that were not needed.")

    def _wait_for_first_node(self) -> Iterator[Finding]:
        waited = self._utilisation.axis.start - self._timeline.submitted_at(1)
        if self._timeline.replayed.pilots and waited > _NOTABLE_SHARE * self._run_seconds:
            yield Finding(f"The run waited {show_time(waited)} for its first node.", "The charts begin when that came.")

    def _idle_cores(self) -> Iterator[Finding]:
        idle = self._idle_time.core_seconds
        reasons = [reason for reason in idle if idle[reason] >= _NOTABLE_SHARE * self._core_seconds]
        if not reasons:
            yield Finding(f"{self._show_share(self._core_seconds - self._idle_time.total)} went to tasks.")
            return
        reasons.sort(key=lambda reason: -idle[reason])
        # Another order cannot fill time in which the run had no task. It is offered with the largest other reason.
        reason_for_order = next((reason for reason in reasons if reason != "empty"), None)
        for reason in reasons:
            why, advice = self._explain_idleness(reason)
            if reason == reason_for_order and (better_order := self._better_order()):
                why = f"{why}; {better_order.fact}"
                advice = better_order.advice
            yield Finding(f"{self._show_share(idle[reason])} were idle {why}.", advice)

    def _explain_idleness(self, reason: str) -> Finding:
        """Return the end of the sentence "... were idle", with advice."""
        if reason == "ready":
            return self._explain_idleness_while_ready()
        if reason == "blocked":
            return Finding("while tasks waited for their dependencies")
        if reason == "empty":
            return Finding("because the run had no task")
        return self._explain_tail()

    def _explain_idleness_while_ready(self) -> Finding:
        kinds = self._utilisation.kinds
        if successes := sum(len(kind.durations) for kind in kinds):
            mean = sum(sum(kind.durations) for kind in kinds) / successes
            if mean < _TINY_TASK_SECONDS:
                fact = f"between tasks, which took only {show_time(mean)} on average"
                return Finding(fact, "Give each task more to do.")
        return Finding("while tasks were ready", "Their workers were starting, or they needed more than was free.")

    def _explain_tail(self) -> Finding:
        stragglers = self._idle_time.stragglers
        if not stragglers or len(stragglers[0].ends) > 1:  # A batch of quick tasks is no long task.
            return Finding("because there were too few tasks at a time", "Submit more at once, or use fewer cores.")
        longest = stragglers[0]
        name = clipped(self._timeline.name(longest.first), 60)
        count = len({attempt.first for attempt in stragglers})
        return Finding(
            f"behind {show_count(count, 'long task')}",
            f"The longest was task {longest.first} ({name}), at {show_time(longest.ends[0] - longest.start)}.",
        )

    def _better_order(self) -> Finding | None:
        """Simulate a finished run under other orders, and return the best if it would have saved a notable time."""
        if self._counts.state not in ("done", "failed") or self._timeline.reader.copies:
            return None
        from covey.sim.recorded_runs import makespans_by_order

        makespan_of = makespans_by_order(self._timeline.run, ["fifo", *_ORDER_NAMES], most=_MOST_TASKS_SIMULATED)
        if not makespan_of:
            return None
        # Of orders that are within a hundredth of each other, the first is taken.
        best = min(_ORDER_NAMES, key=lambda order: round(makespan_of[order] / makespan_of["fifo"], 2))
        # A run that had an order of its own, or was submitted bit by bit, may have been quicker than the baseline.
        saved = min(makespan_of["fifo"], self._run_seconds) - makespan_of[best]
        if saved < _NOTABLE_SAVING * self._run_seconds:
            return None
        return Finding(
            f"{_ORDER_NAMES[best]} would have saved {show_time(saved)} (simulated)",
            f"Give the tasks an `estimate`, and run with `--order {best}`.",
        )

    def _long_critical_path(self) -> Iterator[Finding]:
        path = self._critical_path
        if len(path) > 1 and path[-1].path_seconds > self._run_seconds / 2:
            took = show_time(path[-1].path_seconds)
            yield Finding(
                f"A chain of {show_count(len(path))} took {took} of {show_time(self._run_seconds)}.",
                "No number of nodes makes the run shorter than that.",
            )

    # What tasks asked for, and did not use.

    def _idle_gpus(self) -> Iterator[Finding]:
        present = sum(self._utilisation.gpus)
        if not present:
            return
        idle_share = 1 - sum(sum_by_bin(self._utilisation.busy_gpus.values())) / present
        if idle_share > _NOTABLE_GPU_IDLENESS:
            yield Finding(f"The GPUs were idle for {show_share(idle_share)} of their time.")

    def _oversized_requests(self) -> Iterator[Finding]:
        """Yield the large kinds of task that used under half of their cores, or under a quarter of their memory."""
        named_for_cores = 0
        named_for_memory = 0
        for kind in self._utilisation.kinds:
            if kind.core_seconds < _NOTABLE_KIND * self._core_seconds:
                return
            name = clipped(kind.name, 60)
            held, used = kind.cores_held, kind.cores_used
            if used is not None and held > 1 and used < held / 2 and named_for_cores < _MOST_OVERSIZED_KINDS:
                named_for_cores += 1
                fact = f"Tasks of {name} held {held} cores each, and used {used:.2g}."
                yield Finding(fact, "Ask for fewer, and more will run at once.")
            if 0 < kind.peak_memory < kind.needs.memory / 4 and named_for_memory < _MOST_OVERSIZED_KINDS:
                named_for_memory += 1
                asked, peak = show_size(kind.needs.memory), show_size(kind.peak_memory)
                yield Finding(f"Tasks of {name} asked for {asked} of memory, and used at most {peak}.")
