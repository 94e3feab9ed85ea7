"""Shows a run's progress while a command waits: as a bar on a terminal, and now and then as a line in a batch log."""

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from covey.cli.terminal import STDERR, is_terminal, print_message
from covey.model.journal_records import RunCounts
from covey.model.nodes import ROOT
from covey.model.units import show_duration
from covey.report.run_status import active_pilots_first, count_tasks, show_counts, show_pilot
from covey.store.run_directory import RunDir

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW_SECONDS = 0.25
# In a log, the gap between lines doubles from the first of these until it reaches the second.
_FIRST_LINE_SECONDS = 2.0
_LONGEST_LINE_GAP = 60.0
_RATE_WINDOW = 120


class RateMeter:
    """Measures the recent rate at which tasks end.

    Its window is a number of changes and not a time, so it suits tasks of a millisecond and of a day.
    """

    def __init__(self) -> None:
        self._changes: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW)  # Each has a time and the tasks ended.
        self._ended: int | None = None

    def show(self, counts: RunCounts, now: float) -> str:
        """Take in the counts, and return the rate and the time left. That is "" until a task has been seen to end."""
        ended = counts.done + counts.failed
        if ended != self._ended:
            self._ended = ended
            self._changes.append((now, ended))
        window_start, ended_before = self._changes[0]
        if ended <= ended_before:
            return ""
        per_second = (ended - ended_before) / (now - window_start)
        time_left = show_duration(round((counts.waiting + counts.running) / per_second))
        return f"{_show_rate(per_second)}, {time_left} left"


def _show_rate(per_second: float) -> str:
    if per_second >= 1:
        rate, unit = per_second, "s"
    elif per_second >= 1 / 60:
        rate, unit = per_second * 60, "min"
    else:
        rate, unit = per_second * 3600, "h"
    decimals = 0 if rate >= 10 else 1
    return f"{rate:,.{decimals}f}/{unit}"


class Progress:
    """Shows on stderr the counts that the root publishes. It waits a moment first, so that a short run pays nothing."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._incarnation, _ = run.latest(ROOT)
        self._rate = RateMeter()
        self._on_terminal = is_terminal(STDERR)
        self._start = monotonic()
        self._due = self._start + (_REDRAW_SECONDS if self._on_terminal else _FIRST_LINE_SECONDS)
        self._last_logged: tuple[RunCounts, str] | None = None  # It has the counts and the queued pilot.
        self._live: Live | None = None

    def tick(self) -> float:
        """Show the progress if that is due, and return the seconds after which to call again."""
        if counts := self._run.counts(self._incarnation):
            self._show(counts, monotonic())
        return _REDRAW_SECONDS

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _show(self, counts: RunCounts, now: float) -> None:
        rate = self._rate.show(counts, now)
        if now < self._due:
            return
        queued_pilot = "" if counts.running else self._describe_queued_pilot()
        text = show_counts(counts, with_waiting=False)
        if remark := queued_pilot or rate:
            text += f"; {remark}"
        if self._on_terminal:
            self._draw_bar(counts, text)
        elif (counts, queued_pilot) != self._last_logged:
            elapsed = now - self._start
            print_message(f"[{show_duration(round(elapsed))}] {text}")
            self._last_logged = counts, queued_pilot
            self._due = now + min(elapsed, _LONGEST_LINE_GAP)

    def _describe_queued_pilot(self) -> str:
        """Describe a queued pilot, unless one runs. A job may stay queued for ever, and only its reason tells."""
        pilots = active_pilots_first(self._run.pilots())
        if any(pilot.state == "running" for pilot in pilots):
            return ""
        return next((f"pilot {show_pilot(pilot)}" for pilot in pilots if pilot.state == "queued"), "")

    def _draw_bar(self, counts: RunCounts, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
            self._live.console.show_cursor()  # Otherwise a SIGKILL would leave it hidden.
        total = count_tasks(counts)
        bar = ProgressBar(total, total - counts.waiting - counts.running, width=min(40, self._live.console.width // 5))
        line = Table.grid(Column(), Column(no_wrap=True), padding=(0, 1))
        line.add_row(bar, Text(text))
        self._live.update(line, refresh=True)
