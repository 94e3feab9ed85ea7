"""How tasks have ended: their failures grouped by cause, their counts, and what to do next."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from covey.cli.ids import existing, show_span
from covey.cli.progress import show_counts
from covey.cli.reading import open_archive
from covey.cli.terminal import printable, say, show_count, show_path
from covey.model.ranges import merge_spans
from covey.model.records import Tally, state_of
from covey.model.tasks import Failure, Span
from covey.store.archive import Archive
from covey.store.rundir import RunDir

_GROUPS, _SPANS, _EXAMPLES, _LINES, _WIDTH = 10, 8, 3, 5, 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


class _Group:
    """Failures with one cause and exit status."""

    def __init__(self) -> None:
        self.count = 0
        self.spans: list[Span] = []
        self.examples: dict[bytes, tuple[int, Failure]] = {}

    def add(self, first: int, end: int, failure: Failure) -> None:
        self.count += end - first
        if len(self.spans) <= _SPANS:
            self.spans = merge_spans([*self.spans, (first, end)])
        if len(self.examples) < _EXAMPLES:  # Messages that differ only in their numbers tell the same story.
            self.examples.setdefault(re.sub(rb"\d+", b"", failure.detail.encode() + failure.stderr), (first, failure))

    def lines(self, cause: str, archive: Archive) -> Iterator[str]:
        ids = [show_span(*span) for span in self.spans[:_SPANS]] + ["..."] * (len(self.spans) > _SPANS)
        yield f"{show_count(self.count)} failed ({cause}): {','.join(ids)}"
        for id, failure in self.examples.values():
            name = next(archive.rows(id, id + 1, live=False)).name
            yield f"  task {id} ({_clipped(name, 60)}): {_clipped(failure.detail or cause, _WIDTH)}"
            tail = _COLOUR.sub("", failure.stderr.decode(errors="replace")).rstrip().expandtabs()
            yield from (f"    | {_clipped(line, _WIDTH)}" for line in tail.splitlines()[-_LINES:])


def _clipped(text: str, width: int) -> str:
    return printable(text if len(text) <= width else f"{text[: width - 3]}...")


def give_verdict(run: RunDir, spans: list[Span], reason: str) -> int:
    """On these tasks, or on all. `reason` is why the run has stopped, if it has. Gives the exit status."""
    archive, where = open_archive(run), f"--dir {show_path(run.path)}"
    if archive.history.next_id == 1 and not spans and not run.setup().standing:
        say(f"The run in {show_path(run.path)} ended before it was given any task; start a new one.")
        return 2
    spans = existing(spans, archive.history.next_id)
    counts: Counter[str] = Counter()
    groups: dict[tuple[str, int | None], _Group] = defaultdict(_Group)
    halted = False
    for span in spans:
        for first, end, record in archive.history.ended.get(*span):
            counts[state := state_of(record.failure)] += end - first
            if failure := record.failure:
                halted |= failure.cause == "halted"
                if state == "failed":
                    groups[failure.cause, failure.returncode].add(first, end, failure)
    ranked = sorted(groups.items(), key=lambda item: (item[0][0] == "dependency", -item[1].count))
    for (cause, _), group in ranked[:_GROUPS]:
        say("\n".join(group.lines(cause, archive)))
    if others := sum(group.count for _, group in ranked[_GROUPS:]):
        say(f"{show_count(others)} failed in other ways; `covey tasks {where}` lists them.")
    waiting = sum(end - first for first, end in spans) - counts.total()
    say(show_counts(Tally("stopped", waiting, 0, counts["done"], counts["failed"], counts["cancelled"])))
    if halted:
        say("The limit on failures was reached, so no more tasks were started.")
    if waiting:
        say(f"The run has stopped{f': {reason}' if reason else ''}.")
    if groups:
        say(f"See a task's whole output with: covey logs {where} ID")
    if (waiting or groups or halted) and (run.has_ended() or not run.live_root()[1]):
        say(f"{'Go on' if waiting else 'Mend the cause, and try those tasks again'} with: covey resume {where}")
    return int(waiting > 0 or counts["done"] < counts.total())
