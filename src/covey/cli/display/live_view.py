"""The live view. Every frame is made anew, to fit the terminal as it is then."""

import os
import sys
import time
from collections import Counter
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from covey.cli.display.node_tree import Glyphs, draw_tree
from covey.cli.display.progress import Pace
from covey.cli.terminal import show_path
from covey.model.display_text import clipped, last_lines, printable
from covey.model.journal_records import RunCounts, state_of
from covey.model.task_ids import show_span
from covey.model.task_spec import Failure
from covey.model.units import show_duration
from covey.report.counts import by_interest, count_tasks, read_nodes, show_counts, show_pilot
from covey.report.loads import Loads
from covey.report.timeline import TimedAttempts, Timeline
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_tally

_REDRAW = 0.5
_KEPT = 12  # failures
_STYLES = {"running": "cyan", "done": "green", "failed": "red", "stopped": "yellow"}
_PILOT_STYLES = {"failed": "red", "ended": "dim"}


def watch(run: RunDir) -> None:
    """Until the run has ended. Its last frame stays on the screen."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    console, view = Console(), View(run)
    with Live(console=console, screen=True, auto_refresh=False) as live, suppress(FileNotFoundError):
        while view.tally.state == "running":
            live.update(view.frame(console), refresh=True)
            time.sleep(view.pause)
            view.refresh()
    if os.path.isdir(run.path):
        view.refresh()
        console.print(view.frame(console))
    else:
        console.print(Text(f"{show_path(run.path)} has been removed, as a run with no `dir` is once it has succeeded."))


class View:
    """Its first frame needs no journal, so that it shows at once however large the run is."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self.tally = read_tally(run)
        self.pause = 0.0
        self._pace = Pace()
        self._chronicle: Timeline | None = None
        self._loads: Loads | None = None
        self._failures: list[tuple[float, int, int, Failure, TimedAttempts | None]] = []
        self._seen = 0, 0

    def refresh(self) -> None:
        start = time.monotonic()
        self.tally = read_tally(self._run)
        if chronicle := self._chronicle:
            chronicle.refresh()
            self.pause = max(_REDRAW, 4 * (time.monotonic() - start))  # It may share a login node.
        else:
            chronicle = self._chronicle = Timeline(self._run)
            self._loads, self.pause = Loads(chronicle), _REDRAW
        attempts, verdicts = chronicle.finished[self._seen[0] :], chronicle.verdicts[self._seen[1] :]
        self._seen = len(chronicle.finished), len(chronicle.verdicts)
        new = [
            (each.ends[-1], each.first, each.end, each.failure, each if each.copy else None)
            for each in attempts
            if each.failure
        ]
        new += [
            (at, r.first, r.end, r.failure, None)
            for at, r in verdicts
            if r.failure and (not r.failure.node or r.first in chronicle.archive.lineups)
        ]
        failed = (each for each in new if state_of(each[3]) == "failed")
        self._failures = sorted([*self._failures, *failed], key=lambda each: -each[0])[:_KEPT]

    def frame(self, console: Console) -> Group:
        width, height = console.width, console.height - 1
        glyphs = Glyphs(console.options.ascii_only)
        lines = self._header(width, glyphs)
        lines += self._pilots(max(2, height // 7))
        share = max(2, (height - len(lines)) // 5)
        failures, running = self._recent_failures(width), self._running()
        loads = self._loads.read() if self._loads else {}
        room = height - len(lines) - sum(min(share, len(each)) + 2 for each in (failures, running) if each) - 1
        lines += [Text(), *draw_tree(read_nodes(self._run, self.tally), loads, width, max(2, room), glyphs)]
        left = height - len(lines) - 2 * (bool(failures) + bool(running))
        failures = failures[: max(0, left - min(share, len(running)))]
        for title, part in ("Recent failures", failures), ("Running longest", running[: max(0, left - len(failures))]):
            if part:
                lines += [Text(), Text(title, "bold"), *part]
        for line in lines:
            line.truncate(width, overflow="crop" if glyphs.plain else "ellipsis")
        return Group(*lines[:height])

    def _header(self, width: int, glyphs: Glyphs) -> list[Text]:
        tally, title = self.tally, Text(printable(show_path(self._run.path))[-(width - 30) :], "bold")
        title = Text.assemble(title, "  ", (tally.state, _STYLES[tally.state]))
        if self._chronicle and (lives := [life for life in self._chronicle.lives.values() if life.start]):
            seconds = max(life.end for life in lives) - min(life.start for life in lives)
            title.append(f" {'for' if tally.state == 'running' else 'after'} {show_duration(round(seconds))}")
        pace = self._pace.show(tally, time.monotonic()) if tally.state == "running" else ""
        return [title, _bar(tally, width - 36, glyphs).append(f"  {pace}"), Text(show_counts(tally))]

    def _pilots(self, room: int) -> list[Text]:
        pilots = by_interest(self._run.pilots())
        lines = [Text(f"Pilot {show_pilot(pilot)}", _PILOT_STYLES.get(pilot.state, "")) for pilot in pilots[:room]]
        if awaited := self._chronicle and self._chronicle.awaited():
            lines.append(Text(f"Waiting for {printable(awaited)}"))
        elif len(pilots) > room:
            counts = Counter(pilot.state for pilot in pilots[room - 1 :])
            lines[-1] = Text(f"Other pilots: {', '.join(f'{n:,} {state}' for state, n in counts.items())}", "dim")
        return [Text(), *lines] if lines else []

    def _recent_failures(self, width: int) -> list[Text]:
        lines, chronicle = [], self._chronicle
        for at, first, end, failure, copy in self._failures:
            assert chronicle
            retried = chronicle.history.requeued.at(first) and not (
                (ended := chronicle.history.ended.at(first)) and ended.failure == failure
            )
            remark = f" in {chronicle.role(copy)}" if copy else ", retried" if retried else ""
            said = "".join(last_lines(failure.stderr, 1)) if failure.cause != "exception" else ""
            lines.append(
                Text.assemble(
                    (time.strftime("%H:%M:%S", time.localtime(at)), "dim"),
                    f"  {show_span(first, end)} {clipped(chronicle.name(first), max(16, width // 5))}  ",
                    (f"{failure.cause}{remark}", "yellow" if remark else "red"),
                    f" on {failure.node}" if failure.node else "",
                    f": {clipped(failure.detail, width)}{' | ' if said else ''}{said}",
                )
            )
        return lines

    def _running(self) -> list[Text]:
        if not (chronicle := self._chronicle):
            return []
        running = chronicle.running()
        counts = Counter(each.first for each in running)
        oldest = sorted({each.first: each for each in reversed(running)}.values(), key=lambda each: each.start)[:_KEPT]
        ids = max((len(str(each.first)) for each in oldest), default=0)
        nodes = max((len(each.life.node) for each in oldest), default=0)
        return [
            Text.assemble(
                (f"{show_duration(round(each.ends[0] - each.start)):>8}", "dim"),
                f"  {each.first:>{ids}}  {each.life.node:<{nodes}}  ",
                (f"({counts[each.first]:,} copies) " if counts[each.first] > 1 else "", "dim"),
                clipped(chronicle.name(each.first), 300),
            )
            for each in oldest
        ]


def _bar(tally: RunCounts, width: int, glyphs: Glyphs) -> Text:
    total, width = count_tasks(tally), max(10, width)
    parts = (tally.done + tally.reused, "green"), (tally.failed, "red"), (tally.cancelled, "yellow")
    bar, ended = Text(), 0
    for count, style in parts:
        ended += count
        bar.append(glyphs.full * (width * ended // (total or 1) - len(bar)), style)
    return bar.append(glyphs.empty * (width - len(bar)), "dim").append(f" {100 * ended // (total or 1):>3}%")
