"""One task's story: what it is, each attempt at it, and how it ended or why it waits."""

from collections.abc import Iterator

from msgspec.structs import replace

from covey.model.conditions import show_clauses
from covey.model.ids import existing, show_spans
from covey.model.records import state_of
from covey.model.tasks import Failure, Template
from covey.model.text import clipped, last_lines, printable
from covey.model.units import show_duration, show_size
from covey.report.chronicle import Chronicle, Stretch
from covey.report.gates import dependencies, show_clock
from covey.report.hindrances import Hindrances
from covey.report.kinds import show_needs

_ATTEMPTS = 20


def tell_story(chronicle: Chronicle, id: int) -> Iterator[str]:
    history = chronicle.history
    existing([(id, id + 1)], history.next_id)
    block, tasks = next(history.blocks(id, id + 1))
    template, row = block.template, next(chronicle.archive.rows(id, id + 1, chronicle.live))
    verb = {"done": "is done", "failed": "has failed", "cancelled": "was cancelled", "reused": "was reused"}
    yield f"Task {id} ({clipped(row.name, 200)}) {verb.get(row.state, f'is {row.state}')}."
    limits = {"retries": template.retries, "priority": template.priority and f"{template.priority:g}"}
    limits |= {
        key: show_duration(value) for key in ("estimate", "timeout", "stall") if (value := getattr(template, key))
    }
    asks = [printable(show_needs(chronicle.needs(id))), *(f"{key}={value}" for key, value in limits.items() if value)]
    if spans := dependencies(replace(tasks, template=Template())):
        asks.append(f"after {show_spans(spans)}")
    if when := template.when:
        asks += [show_clauses(when.clauses)] * bool(when.clauses)
        asks += [f"deadline {show_clock(when.deadline)}"] if when.deadline else []
    yield f"{show_clock(chronicle.submitted_at(id))}  submitted with {', '.join(asks)}"
    found = (each for each in (*chronicle.finished, *chronicle.unfinished()) if each.first <= id < each.end)
    attempts = sorted((each.part(id, id + 1) for each in found), key=lambda each: (each.epoch, each.start))
    if len(attempts) > _ATTEMPTS:
        yield f"({len(attempts) - _ATTEMPTS:,} earlier attempts are left out)"
    ended = history.ended.at(id)
    for attempt in attempts[-_ATTEMPTS:]:
        yield from _attempt(attempt, counts=attempt.epoch == (ended.epoch if ended else block.epoch))
    if ended and ended.failure and not (attempts and attempts[-1].failure == ended.failure):
        at = next((at for at, verdict in reversed(chronicle.verdicts) if verdict is ended), chronicle.now)
        yield f"{show_clock(at)}  {_outcome(ended.failure)}"
        if ended.failure.cause == "dependency":
            yield from _origin(chronicle, id)
    if not ended and block.template.needs.memory != chronicle.needs(id).memory:
        yield f"It now asks for memory={show_size(block.template.needs.memory)}."
    if row.state == "waiting":
        yield from Hindrances(chronicle).explain(id)


def _outcome(failure: Failure) -> str:
    what = "was cancelled" if state_of(failure) == "cancelled" else f"failed ({failure.cause})"
    return f"{what}: {clipped(failure.detail, 300)}" if failure.detail else what


def _attempt(attempt: Stretch, counts: bool) -> Iterator[str]:
    nodes = ",".join(member.node for member in attempt.team[:8]) + ",..." * (len(attempt.team) > 8)
    took = show_duration(round(attempt.ends[0] - attempt.start, 6))
    if usage := attempt.usage and attempt.usage[0]:
        took += f" (CPU {show_duration(round(usage[0], 3))}{f', peak {show_size(usage[1])}' if usage[1] else ''})"
    if attempt.running:
        story = f"has been running for {took}"
    elif attempt.was_cut_off:
        story = "has no recorded end: its node or the run stopped"
    else:
        success = "succeeded" if counts else "succeeded, but too late to count"
        story = f"ran for {took}, and {_outcome(attempt.failure) if attempt.failure else success}"
    yield f"{show_clock(attempt.start)}  attempt {attempt.attempt} on {nodes or attempt.life.node} {story}"
    if attempt.failure:
        yield from (f"    | {line}" for line in last_lines(attempt.failure.stderr))


def _origin(chronicle: Chronicle, id: int) -> Iterator[str]:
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
