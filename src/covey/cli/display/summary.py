"""How tasks have ended: their failures grouped by cause, their counts, and what to do next."""

from collections import Counter
from collections.abc import Iterator

from covey.cli.reading import open_archive
from covey.cli.terminal import say, show_path
from covey.model.display_text import clipped, last_lines, show_count
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import RunCounts, state_of
from covey.model.task_ids import existing
from covey.model.task_spec import Span
from covey.report.counts import show_counts
from covey.report.failures import Group, group_failures
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader
from covey.store.subworkflows import superseded

_GROUPS = 10


def _lines(group: Group, archive: RunReader) -> Iterator[str]:
    yield f"{show_count(group.count)} failed ({group.cause}): {group.ids}"
    for id, failure in group.examples.values():
        name = next(archive.rows(id, id + 1, live=False)).name
        yield f"  task {id} ({clipped(name, 60)}): {clipped(failure.detail or group.cause, 300)}"
        yield from (f"    | {line}" for line in last_lines(failure.stderr))


def _is_job(archive: RunReader, id: int) -> bool:
    found = archive.history.submitted.at(id)
    return bool(found and found[0].template.job)


def _counting(run: RunDir, next_id: int) -> list[Span]:
    """All tasks but those of a sub-workflow that has been planned again since."""
    replaced = RangeMap[None]()
    for span in superseded(run):
        replaced.assign(*span, None)
    return replaced.gaps(1, next_id)


def give_verdict(run: RunDir, spans: list[Span], reason: str) -> int:
    """On these tasks, or on all. `reason` is why the run has stopped, if it has. Gives the exit status."""
    archive, where = open_archive(run), f"--dir {show_path(run.path)}"
    if archive.history.next_id == 1 and not spans and not run.setup().standing:
        say(f"The run in {show_path(run.path)} ended before it was given any task; start a new one.")
        return 2
    spans = existing(spans, archive.history.next_id) if spans else _counting(run, archive.history.next_id)
    counts: Counter[str] = Counter()
    halted = False
    for span in spans:
        for first, end, record in archive.history.ended.get(*span):
            counts[state_of(record.failure)] += end - first
            halted |= record.failure is not None and record.failure.cause == "halted"
    groups = group_failures(archive.history, spans)
    for group in groups[:_GROUPS]:
        say("\n".join(_lines(group, archive)))
    if others := sum(group.count for group in groups[_GROUPS:]):
        say(f"{show_count(others)} failed in other ways; `covey tasks {where} --state failed` lists them.")
    waiting = sum(end - first for first, end in spans) - counts.total()
    say(show_counts(RunCounts("stopped", waiting, 0, counts["done"], counts["failed"], counts["cancelled"])))
    if halted:
        say("The limit on failures was reached, so no more tasks were started.")
    if waiting:
        say(f"The run has stopped{f': {reason}' if reason else ''}.")
    if groups and _is_job(archive, next(iter(groups[0].examples.values()))[0]):
        say("A job's whole output is in its own files: slurm-ID.out, unless its script names others.")
    elif groups:
        say(f"See a task's whole output with: covey logs {where} ID")
    if (waiting or groups or halted) and (run.has_ended() or not run.live_root()[1]):
        say(f"{'Go on' if waiting else 'Try those tasks again, as they were submitted,'} with: covey resume {where}")
    return int(waiting > 0 or counts["done"] < counts.total())
