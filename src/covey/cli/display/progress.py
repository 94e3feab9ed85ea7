"""A run's progress: a bar on a terminal, and now and then a line in a batch log."""

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from covey.cli.terminal import is_terminal, say
from covey.model.journal_records import RunCounts
from covey.model.nodes import ROOT
from covey.model.units import show_duration
from covey.report.counts import by_interest, count_tasks, show_counts, show_pilot
from covey.store.run_directory import RunDir

if TYPE_CHECKING:
    from rich.live import Live

__all__ = ["Pace", "Progress", "show_counts"]
_REDRAW = 0.25
_FIRST_LINE, _SLOWEST_LINES = 2.0, 60.0


class Pace:
    """The recent rate. Its window is a number of changes, so it suits tasks of a millisecond and of a day."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, int]] = deque(maxlen=120)

    def show(self, tally: RunCounts, now: float) -> str:
        """Empty until a task has been seen to end."""
        ended = tally.done + tally.failed
        if not self._changes or ended != self._changes[-1][1]:
            self._changes.append((now, ended))
        then, before = self._changes[0]
        if ended <= before:
            return ""
        rate = (ended - before) / (now - then)
        amount, unit = (rate, "s") if rate >= 1 else (rate * 60, "min") if rate >= 1 / 60 else (rate * 3600, "h")
        left = show_duration(round((tally.waiting + tally.running) / rate))
        return f"{amount:,.{0 if amount >= 10 else 1}f}/{unit}, {left} left"


class Progress:
    """Shows nothing in the first moments, so that a short run does not pay for it."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._incarnation = run, run.latest(ROOT)[0]
        self._pace = Pace()
        self._on_terminal = is_terminal(2)
        self._start = monotonic()
        self._due = self._start + (_REDRAW if self._on_terminal else _FIRST_LINE)
        self._logged: tuple[RunCounts, str] | None = None
        self._live: Live | None = None

    def tick(self) -> float:
        """Tell how soon to call again."""
        now = monotonic()
        if tally := self._run.tally(self._incarnation):
            pace, queued = self._pace.show(tally, now), self._queued() if now >= self._due and not tally.running else ""
            text = "; ".join(filter(None, (show_counts(tally, waiting=False), queued or pace)))
            if now >= self._due and self._on_terminal:
                self._draw(tally, text)
            elif now >= self._due and (tally, queued) != self._logged:
                say(f"[{show_duration(round(now - self._start))}] {text}")
                self._logged, self._due = (tally, queued), now + min(now - self._start, _SLOWEST_LINES)
        return _REDRAW

    def _queued(self) -> str:
        """A batch system may hold a job for ever, and only its reason tells."""
        pilots = by_interest(self._run.pilots())
        if any(pilot.state == "running" for pilot in pilots):
            return ""
        return next((f"pilot {show_pilot(pilot)}" for pilot in pilots if pilot.state == "queued"), "")

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _draw(self, tally: RunCounts, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
            self._live.console.show_cursor()  # or SIGKILL would leave it hidden
        total = count_tasks(tally)
        bar = ProgressBar(total, total - tally.waiting - tally.running, width=min(40, self._live.console.width // 5))
        line = Table.grid(Column(), Column(no_wrap=True), padding=(0, 1))
        line.add_row(bar, Text(text))
        self._live.update(line, refresh=True)
