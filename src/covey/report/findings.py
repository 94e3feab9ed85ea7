"""What a person should know of a run before looking at any chart, in plain sentences."""

from collections import Counter
from collections.abc import Iterator

from covey.model.display_text import clipped, show_count
from covey.model.journal_records import RunCounts
from covey.model.units import show_size
from covey.report.amounts import show_share, show_time, time_unit
from covey.report.failures import Group
from covey.report.series import summed
from covey.report.utilisation import Account
from covey.report.waits import Idleness, Link

_NOTABLE = 0.1  # of the run's core time
_ORDERS = {"longest": "longest-first", "largest": "largest-first", "critical-path": "critical-path order"}

Finding = tuple[str, str]
"""A fact, and what may be done about it."""


class Findings:
    def __init__(
        self, account: Account, tally: RunCounts, groups: list[Group], chain: list[Link], idleness: Idleness
    ) -> None:
        self._idle = idleness
        self._account, self._tally, self._groups, self._chain = account, tally, groups, chain
        self._total = sum(account.cores) * account.axis.step
        self._unit = f"core-{time_unit(self._total)[0]}"

    def __iter__(self) -> Iterator[Finding]:
        yield from self._outcome()
        if self._account.stretches:
            yield from self._queueing()
            yield from self._idleness()
            yield from self._gpus()
            yield from self._requests()

    def _of_cores(self, seconds: float) -> str:
        return f"{show_share(seconds / self._total).capitalize()} of {self._unit}"

    def _outcome(self) -> Iterator[Finding]:
        tally, account = self._tally, self._account
        if own := [group for group in self._groups if group.cause != "dependency"]:
            count, (id, failure) = sum(group.count for group in own), next(iter(own[0].examples.values()))
            alike = "each" if len(own) == 1 else f"{own[0].count:,} of them"
            who = f"Task {id} failed" if count == 1 else f"{show_count(count)} failed, {alike} as task {id} did"
            who = f"{count:,} tasks failed, among them task {id}" if own[0].count == 1 < count else who
            followers = sum(group.count for group in self._groups) - count
            yield (
                f"{who} ({failure.cause}): {clipped(failure.detail, 120).rstrip('.')}."
                + (f" That kept {show_count(followers)} from running." if followers else ""),
                f"`covey why {id}` tells its story, and `covey resume` retries what failed.",
            )
        if tally.state == "stopped" and tally.waiting:
            yield f"The run stopped with {show_count(tally.waiting)} still to run.", "`covey resume` goes on with them."
        failures, nodes = account.failures, len(account.row_of)
        if nodes > 2 and failures.total() >= 5:
            node, count = failures.most_common(1)[0]
            if count >= 0.75 * failures.total():
                yield f"{count:,} of {failures.total():,} failed attempts were on one of {nodes:,} nodes, {node}.", ""
        if account.wasted > _NOTABLE / 2 * self._total:
            yield f"{self._of_cores(account.wasted)} went to attempts that failed or were stopped.", ""
        if account.surplus > _NOTABLE * self._total:
            yield f"{self._of_cores(account.surplus)} went to replicas and spares that were not needed.", ""

    def _queueing(self) -> Iterator[Finding]:
        axis, chronicle = self._account.axis, self._account.chronicle
        waited = axis.start - chronicle.submitted_at(1)
        if chronicle.history.pilots and waited > _NOTABLE * axis.seconds:
            yield f"The run waited {show_time(waited)} for its first node.", "The charts begin when that came."

    def _idleness(self) -> Iterator[Finding]:
        account, idleness = self._account, self._idle
        notable = [each for each in idleness.seconds.items() if each[1] >= _NOTABLE * self._total]
        better = self._better_order() if any(reason != "empty" for reason, _ in notable) else None
        for reason, seconds in sorted(notable, key=lambda each: -each[1]):
            fact, advice = self._explain(reason, idleness)
            if better and reason != "empty":
                fact, advice, better = f"{fact}; {better[0]}", better[1], None
            yield f"{self._of_cores(seconds)} were idle {fact}.", advice
        if not notable:
            yield f"{self._of_cores(self._total - sum(idleness.seconds.values()))} went to tasks.", ""
        chain, seconds = self._chain, account.axis.seconds
        if len(chain) > 1 and chain[-1].length > seconds / 2:
            yield (
                f"A chain of {show_count(len(chain))} took {show_time(chain[-1].length)} of {show_time(seconds)}.",
                "No number of nodes makes the run shorter than that.",
            )

    def _explain(self, reason: str, idleness: Idleness) -> Finding:
        if reason == "ready":
            count = sum(len(kind.durations) for kind in self._account.kinds)
            mean = sum(sum(kind.durations) for kind in self._account.kinds) / (count or 1)
            if count and mean < 0.005:
                return f"between tasks, which took only {show_time(mean)} on average", "Give each task more to do."
            return "while tasks were ready", "Their workers were starting, or they needed more than was free."
        if reason == "blocked":
            return "while tasks waited for their dependencies", ""
        if reason == "empty":
            return "because the run had no task", ""
        stragglers = idleness.stragglers
        if not stragglers or len(stragglers[0].ends) > 1:
            return "because there were too few tasks at a time", "Submit more at once, or use fewer cores."
        name = clipped(self._account.chronicle.name(stragglers[0].first), 60)
        took = show_time(stragglers[0].ends[0] - stragglers[0].start)
        return (
            f"behind {show_count(len({each.first for each in stragglers}), 'long task')}",
            f"The longest was task {stragglers[0].first} ({name}), at {took}.",
        )

    def _better_order(self) -> Finding | None:
        run = self._account.chronicle.run
        if self._tally.state not in ("done", "failed") or self._account.chronicle.archive.lineups:
            return None
        from covey.sim.reruns import makespans

        spans = makespans(run, ["fifo", *_ORDERS], most=5000)
        if not spans:
            return None
        best = min(_ORDERS, key=lambda order: round(spans[order] / spans["fifo"], 2))
        # A run that had an order of its own, or was submitted bit by bit, may have been quicker than the baseline.
        saved = min(spans["fifo"], self._account.axis.seconds) - spans[best]
        if saved < 0.05 * self._account.axis.seconds:
            return None
        advice = f"Give the tasks an `estimate`, and run with `--order {best}`."
        return f"{_ORDERS[best]} would have saved {show_time(saved)} (simulated)", advice

    def _gpus(self) -> Iterator[Finding]:
        account = self._account
        if total := sum(account.gpus):
            idle = 1 - sum(summed(account.busy_gpus.values())) / total
            if idle > 2.5 * _NOTABLE:
                yield f"The GPUs were idle for {show_share(idle)} of their time.", ""

    def _requests(self) -> Iterator[Finding]:
        said: Counter[str] = Counter()
        for kind in self._account.kinds:
            name, used, memory = clipped(kind.name, 60), kind.cores_used, kind.needs.memory
            if kind.core_seconds < _NOTABLE / 2 * self._total:
                return
            if used is not None and kind.cores > 1 and used < kind.cores / 2 and said["cores"] < 2:
                said["cores"] += 1
                yield (
                    f"Tasks of {name} held {kind.cores} cores each, and used {used:.2g}.",
                    "Ask for fewer, and more will run at once.",
                )
            if 0 < kind.peak_memory < memory / 4 and said["memory"] < 2:
                said["memory"] += 1
                peak = show_size(kind.peak_memory)
                yield f"Tasks of {name} asked for {show_size(memory)} of memory, and used at most {peak}.", ""
