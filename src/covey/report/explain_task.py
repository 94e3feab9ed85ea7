"""One task's story: what it is, each attempt at it, and how it ended or why it waits."""

from collections.abc import Iterator

from msgspec.structs import replace

from covey.model.display_text import clipped, last_lines, printable
from covey.model.journal_records import state_of
from covey.model.options import describe_needs, describe_other_options
from covey.model.start_conditions import show_clauses
from covey.model.task_ids import existing, show_spans
from covey.model.task_spec import Failure, Template
from covey.model.units import show_duration, show_size
from covey.report.counts import show_pilot
from covey.report.dependencies import dependencies, show_clock
from covey.report.explain_wait import WaitExplainer
from covey.report.timeline import TimedAttempts, Timeline

_ATTEMPTS = 20
_PARTING = 10.0  # seconds for which a node may outlast the tasks that were stopped with it


def tell_story(chronicle: Timeline, id: int) -> Iterator[str]:
    history = chronicle.history
    existing([(id, id + 1)], history.next_id)
    block, tasks = next(history.blocks(id, id + 1))
    template, row = block.template, next(chronicle.archive.rows(id, id + 1, chronicle.live))
    verb = {"done": "is done", "failed": "has failed", "cancelled": "was cancelled", "reused": "was reused"}
    yield f"Task {id} ({clipped(row.name, 200)}) {verb.get(row.state, f'is {row.state}')}."
    asks = [printable(text) for text in (describe_needs(chronicle.needs(id)), *describe_other_options(template))]
    if spans := dependencies(replace(tasks, template=Template())):
        asks.append(f"after {show_spans(spans)}")
    if when := template.when:
        asks += [show_clauses(when.clauses)] * bool(when.clauses)
        asks += [f"deadline {show_clock(when.deadline)}"] if when.deadline else []
    yield f"{show_clock(chronicle.submitted_at(id))}  submitted with {', '.join(asks)}"
    found = (each for each in (*chronicle.finished, *chronicle.unfinished()) if each.first <= id < each.end)
    attempts = sorted((each.part(id, id + 1) for each in found), key=lambda each: (each.epoch, each.start))
    ended = history.ended.at(id)
    if template.copies:
        yield from _copies(chronicle, id, attempts)
    else:
        if len(attempts) > _ATTEMPTS:
            yield f"({len(attempts) - _ATTEMPTS:,} earlier attempts are left out)"
        for each in attempts[-_ATTEMPTS:]:
            counts = each.epoch == (ended.epoch if ended else block.epoch)
            outcome = _outcome(each.failure) if each.failure else "succeeded" + ", but too late to count" * (not counts)
            if each.failure and each.failure.cause == "cancelled" and not (ended and counts):
                outcome = f"was stopped, to run again{_why_gone(chronicle, each)}"
            yield from _attempt(each, f"attempt {each.attempt}", outcome)
    if ended and ended.failure and not (attempts and attempts[-1].failure == ended.failure):
        at = next((at for at, verdict in reversed(chronicle.verdicts) if verdict is ended), chronicle.now)
        yield f"{show_clock(at)}  {_outcome(ended.failure)}"
        if ended.failure.cause == "dependency":
            yield from _origin(chronicle, id)
    if not ended and block.template.needs.memory != chronicle.needs(id).memory:
        yield f"It now asks for memory={show_size(block.template.needs.memory)}."
    if row.state == "waiting":
        yield from WaitExplainer(chronicle).explain(id)


def _outcome(failure: Failure) -> str:
    what = "was cancelled" if state_of(failure) == "cancelled" else f"failed ({failure.cause})"
    return f"{what}: {clipped(failure.detail, 300)}" if failure.detail else what


def _why_gone(chronicle: Timeline, attempt: TimedAttempts) -> str:
    """Why its pilot or its run ended, if it did so with the attempt."""
    if attempt.life.end - attempt.ends[0] > _PARTING or attempt.life.end >= chronicle.now:
        return ""
    pilot = chronicle.history.pilots.get(attempt.life.node.partition("-")[0])
    return f": pilot {show_pilot(pilot)}" if pilot and pilot.state in ("ended", "failed") else ": its node stopped"


def _copies(chronicle: Timeline, id: int, attempts: list[TimedAttempts]) -> Iterator[str]:
    """Of many, those that came to grief are told first."""
    if not (lineup := chronicle.archive.lineups.get(id)):
        return
    notes = {copy: retired.note for copy, retired in lineup.retired.items()}

    def is_ordinary(each: TimedAttempts) -> bool:
        return not (each.has_failed or each.was_cut_off or (each.copy and notes.get(each.copy.copy)))

    for each in sorted(sorted(attempts, key=is_ordinary)[:_ATTEMPTS], key=lambda each: each.start):
        assert each.copy
        if note := notes.get(each.copy.copy):
            outcome = f"was dropped: {clipped(note, 300)}"
        elif each.failure:
            unwanted = each.failure.cause == "cancelled" and each.copy.copy in lineup.retired
            outcome = "was stopped" if unwanted else _outcome(each.failure)
        else:
            outcome = "succeeded" + ", but another's result was taken" * chronicle.is_surplus(each)
        yield from _attempt(each, chronicle.role(each), outcome)
    if len(attempts) > _ATTEMPTS:
        yield f"({len(attempts) - _ATTEMPTS:,} more copies are left out)"
    if chronicle.live and (past := chronicle.history.pasts.get(id)):
        started = {each.copy.copy for each in attempts if each.copy}
        if nodes := sorted({copy.node for copy in past.copies.values() if copy.copy not in started}):
            yield f"It has copies that are yet to start on {clipped(','.join(nodes), 100)}."


def _attempt(attempt: TimedAttempts, subject: str, outcome: str) -> Iterator[str]:
    nodes = ",".join(member.node for member in attempt.team[:8]) + ",..." * (len(attempt.team) > 8)
    took = show_duration(round(attempt.ends[0] - attempt.start, 6))
    if usage := attempt.usage and attempt.usage[0]:
        took += f" (CPU {show_duration(round(usage[0], 3))}{f', peak {show_size(usage[1])}' if usage[1] else ''})"
    if attempt.running:
        story = f"has been running for {took}"
    elif attempt.was_cut_off:
        story = "has no recorded end: its node or the run stopped"
    else:
        story = f"ran for {took}, and {outcome}"
    yield f"{show_clock(attempt.start)}  {subject} on {nodes or attempt.life.node} {story}"
    if attempt.failure:
        yield from (f"    | {line}" for line in last_lines(attempt.failure.stderr))


def _origin(chronicle: Timeline, id: int) -> Iterator[str]:
    """The task with which a cascade of failed dependencies began."""
    history, seen = chronicle.history, set()
    while id not in seen and (submitted := history.submitted.at(id)):
        seen.add(id)
        ended = (each for span in dependencies(submitted[1]) for each in history.ended.get(*span))
        bad = [(first, record.failure) for first, _, record in ended if record.failure]
        if not bad:
            return
        id, failure = min(bad, key=lambda each: each[1].cause == "dependency")
        if failure.cause != "dependency":
            yield f"It began with task {id} ({clipped(chronicle.name(id), 60)}): {_outcome(failure)}"
            return
