"""Draws the full-screen view of `covey status --watch`. Every frame is made anew, to fit the terminal as it is then."""

import os
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from covey.cli.display.node_tree import Glyphs, draw_tree
from covey.cli.display.progress import RateMeter
from covey.cli.terminal import show_path
from covey.model.display_text import clipped, last_lines, printable
from covey.model.journal_records import RunCounts, state_of
from covey.model.task_ids import show_span
from covey.model.task_notes import LiveNotes
from covey.model.task_spec import Failure
from covey.model.units import show_duration
from covey.report.node_usage import NodeUsage
from covey.report.run_status import (
    active_pilots_first,
    count_tasks,
    read_nodes,
    read_notes,
    show_counts,
    show_long_lived,
    show_pilot,
)
from covey.report.timeline import TimedAttempts, Timeline
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_counts

_REDRAW_SECONDS = 0.5
_MOST_FAILURES = 12
_MOST_RUNNING = 12
_TITLE_LINES = 2  # A list has a blank line and a title above it.
_STYLE_OF_RUN_STATE = {"running": "cyan", "done": "green", "failed": "red", "stopped": "yellow"}
_STYLE_OF_PILOT_STATE = {"failed": "red", "ended": "dim"}


def watch(run: RunDir) -> None:
    """Redraw the view until the run has ended, and leave its last frame on the screen."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    console = Console()
    view = LiveView(run)
    with Live(console=console, screen=True, auto_refresh=False) as live, suppress(FileNotFoundError):
        while view.counts.state == "running":
            live.update(view.frame(console), refresh=True)
            time.sleep(view.pause_seconds)
            view.refresh()
    if os.path.isdir(run.path):
        view.refresh()
        console.print(view.frame(console))
    else:
        console.print(Text(f"{show_path(run.path)} has been removed, as a run with no `dir` is once it has succeeded."))


class LiveView:
    """Makes the frames. The first needs no journal, so that it shows at once however large the run is."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self.counts = read_counts(run)
        self.pause_seconds = 0.0  # The next refresh should wait this long.
        self._rate = RateMeter()
        # The first refresh makes these three.
        self._timeline: Timeline | None = None
        self._node_usage: NodeUsage | None = None
        self._failures: _RecentFailures | None = None

    def refresh(self) -> None:
        start = time.monotonic()
        self.counts = read_counts(self._run)
        if self._timeline and self._failures:
            self._timeline.refresh()
            # Reading takes at most a fifth of the time, since this may share a login node.
            self.pause_seconds = max(_REDRAW_SECONDS, 4 * (time.monotonic() - start))
        else:
            self._timeline = Timeline(self._run)
            self._node_usage = NodeUsage(self._timeline)
            self._failures = _RecentFailures(self._timeline)
            self.pause_seconds = _REDRAW_SECONDS
        self._failures.refresh()

    def frame(self, console: Console) -> Group:
        width = console.width
        height = console.height - 1
        glyphs = Glyphs(console.options.ascii_only)
        lines = self._header(width, glyphs) + self._pilots(most=max(2, height // 7))
        notes = read_notes(self._run, self.counts)
        lines += _titled("Actors and services", _long_lived(notes, most=max(2, height // 6)))
        failures = self._failures.lines(width) if self._failures else []
        running = _longest_running(self._timeline, notes) if self._timeline else []
        lists = [entries for entries in (failures, running) if entries]

        # Each list is sure of a fifth of the lines that are left. The tree takes what it needs of the rest.
        assured = max(2, (height - len(lines)) // 5)
        lines.append(Text())
        tree_height = height - len(lines) - sum(min(assured, len(entries)) + _TITLE_LINES for entries in lists)
        busy = self._node_usage.read() if self._node_usage else {}
        lines += draw_tree(read_nodes(self._run, self.counts), busy, width, max(2, tree_height), glyphs)

        # What the tree has left goes to the failures first.
        room = height - len(lines) - _TITLE_LINES * len(lists)
        failures = failures[: max(0, room - min(assured, len(running)))]
        running = running[: max(0, room - len(failures))]
        lines += _titled("Recent failures", failures) + _titled("Running longest", running)
        for line in lines:
            line.truncate(width, overflow="crop" if glyphs.ascii_only else "ellipsis")
        return Group(*lines[:height])

    def _header(self, width: int, glyphs: Glyphs) -> list[Text]:
        counts = self.counts
        is_running = counts.state == "running"
        path_width = width - 30  # The rest is for the state and the time.
        path = Text(printable(show_path(self._run.path))[-path_width:], "bold")
        title = Text.assemble(path, "  ", (counts.state, _STYLE_OF_RUN_STATE[counts.state]))
        seconds = _elapsed_seconds(self._timeline) if self._timeline else None
        if seconds is not None:
            title.append(f" {'for' if is_running else 'after'} {show_duration(round(seconds))}")
        bar = _progress_bar(counts, max(10, width - 36), glyphs)  # The rest is for the percentage and the rate.
        rate = self._rate.show(counts, time.monotonic()) if is_running else ""
        return [title, bar.append(f"  {rate}"), Text(show_counts(counts))]

    def _pilots(self, most: int) -> list[Text]:
        pilots = active_pilots_first(self._run.pilots())
        lines = [
            Text(f"Pilot {show_pilot(pilot)}", _STYLE_OF_PILOT_STATE.get(pilot.state, "")) for pilot in pilots[:most]
        ]
        awaited_job = self._timeline.awaited_job() if self._timeline else ""
        if awaited_job:
            lines.append(Text(f"Waiting for {printable(awaited_job)}"))
        elif len(pilots) > most:
            others = Counter(pilot.state for pilot in pilots[most - 1 :])
            by_state = ", ".join(f"{count:,} {state}" for state, count in others.items())
            lines[-1] = Text(f"Other pilots: {by_state}", "dim")
        return [Text(), *lines] if lines else []


def _titled(title: str, entries: list[Text]) -> list[Text]:
    return [Text(), Text(title, "bold"), *entries] if entries else []


def _elapsed_seconds(timeline: Timeline) -> float | None:
    """Return the time from the first record in any journal to the last, or None if there is none."""
    started = [incarnation for incarnation in timeline.incarnations.values() if incarnation.start]
    if not started:
        return None
    return max(incarnation.end for incarnation in started) - min(incarnation.start for incarnation in started)


def _progress_bar(counts: RunCounts, width: int, glyphs: Glyphs) -> Text:
    total = count_tasks(counts) or 1
    count_of_style = {"green": counts.done + counts.reused, "red": counts.failed, "yellow": counts.cancelled}
    bar = Text()
    ended = 0
    for style, count in count_of_style.items():
        ended += count
        bar.append(glyphs.full * (width * ended // total - len(bar)), style)
    bar.append(glyphs.empty * (width - len(bar)), "dim")
    return bar.append(f" {100 * ended // total:>3}%")


def _long_lived(notes: LiveNotes, most: int) -> list[Text]:
    """Return a line for each warning, and for each actor and service. If they are too many, the busiest are shown."""
    statuses = notes.long_lived
    if len(statuses) > most:
        statuses = sorted(statuses, key=lambda status: (status.state == "serving", -status.busy))[: most - 1]
    lines = [Text(warning, "red") for warning in list(notes.warnings.values())[:1]]
    lines += [Text(show_long_lived(status), "" if status.state == "serving" else "yellow") for status in statuses]
    if len(notes.long_lived) > most:
        lines.append(Text(f"and {len(notes.long_lived) - len(statuses):,} more", "dim"))
    return lines


def _longest_running(timeline: Timeline, notes: LiveNotes) -> list[Text]:
    """Return a line for each of the tasks that have run longest. A replicated task is shown by its oldest copy."""
    long_lived = {status.id for status in notes.long_lived}
    running = [attempt for attempt in timeline.running() if attempt.first not in long_lived]
    copies_of_task = Counter(attempt.first for attempt in running)
    oldest_of_task = {attempt.first: attempt for attempt in reversed(running)}
    shown = sorted(oldest_of_task.values(), key=lambda attempt: attempt.start)[:_MOST_RUNNING]
    id_width = max((len(str(attempt.first)) for attempt in shown), default=0)
    node_width = max((len(attempt.incarnation.node) for attempt in shown), default=0)
    lines = []
    for attempt in shown:
        copies = copies_of_task[attempt.first]
        progress = notes.progress.get(attempt.first)
        line = Text.assemble(
            (f"{show_duration(round(attempt.ends[0] - attempt.start)):>8}", "dim"),
            f"  {attempt.first:>{id_width}}  {attempt.incarnation.node:<{node_width}}  ",
            (f"({copies:,} copies) " if copies > 1 else "", "dim"),
            clipped(timeline.name(attempt.first), 30 if progress else 300),
            (f"  {clipped(progress, 200)}" if progress else "", "cyan"),
        )
        lines.append(line)
    return lines


class _FailedTasks(NamedTuple):
    """One failure, of the tasks with ids from `first` up to `end`."""

    time: float
    first: int
    end: int
    failure: Failure
    copy: TimedAttempts | None = None  # This is the attempt, if only one copy of a replicated task has failed.


class _RecentFailures:
    """The latest failures on a timeline that is being refreshed, whether of attempts or of whole tasks."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._latest: list[_FailedTasks] = []  # The newest is first.
        self._attempts_seen = 0
        self._final_failures_seen = 0

    def refresh(self) -> None:
        timeline = self._timeline
        new = []
        for attempt in timeline.finished[self._attempts_seen :]:
            if attempt.failure:
                copy = attempt if attempt.copy else None
                new.append(_FailedTasks(attempt.ends[-1], attempt.first, attempt.end, attempt.failure, copy))
        for ended_at, ended in timeline.final_failures[self._final_failures_seen :]:
            # A failure that names a node is listed as its attempt's already, unless that attempt was only a copy.
            if ended.failure and (not ended.failure.node or ended.first in timeline.reader.copies):
                new.append(_FailedTasks(ended_at, ended.first, ended.end, ended.failure))
        self._attempts_seen = len(timeline.finished)
        self._final_failures_seen = len(timeline.final_failures)
        self._latest += [failed for failed in new if state_of(failed.failure) == "failed"]
        self._latest.sort(key=lambda failed: -failed.time)
        del self._latest[_MOST_FAILURES:]

    def lines(self, width: int) -> list[Text]:
        return [self._line(failed, width) for failed in self._latest]

    def _line(self, failed: _FailedTasks, width: int) -> Text:
        failure = failed.failure
        remark = ""
        if failed.copy:
            remark = f" in {self._timeline.describe_copy(failed.copy)}"
        elif self._was_retried(failed):
            remark = ", retried"
        detail = clipped(failure.detail, width)
        # An exception's detail is the last line of its stderr already.
        if failure.cause != "exception" and (last_line := "".join(last_lines(failure.stderr, 1))):
            detail += f" | {last_line}"
        name = clipped(self._timeline.name(failed.first), max(16, width // 5))
        return Text.assemble(
            (time.strftime("%H:%M:%S", time.localtime(failed.time)), "dim"),
            f"  {show_span(failed.first, failed.end)} {name}  ",
            (f"{failure.cause}{remark}", "yellow" if remark else "red"),
            f" on {failure.node}" if failure.node else "",
            f": {detail}",
        )

    def _was_retried(self, failed: _FailedTasks) -> bool:
        """Return whether the task has been queued again, and this is not the failure with which it ended."""
        replayed = self._timeline.replayed
        ended = replayed.ended.at(failed.first)
        is_final = ended is not None and ended.failure == failed.failure
        return bool(replayed.requeued.at(failed.first)) and not is_final
