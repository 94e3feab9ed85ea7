"""This module keeps what bulk reports have said of placed tasks, as the bit masks in which it came.

Tasks of uneven length end out of order. Tables of spans would break into a span for each task, only to merge again a
moment later. So such tasks keep their place in those tables, and are merely marked here, until they form long spans or
somebody asks about them. They are then released.
"""

from collections.abc import Iterator

from covey.core.bulk_reports import ReportPart
from covey.model import id_masks
from covey.model.id_masks import count_spans, lowest_bit, mask_between, spans_in
from covey.model.task_spec import Span

LONG_SPAN = 512  # Successes are released once their spans have this many tasks on average.


class HeldReports:
    """The tasks that are known to be running, or to have succeeded, while the tables still have them as handed out."""

    def __init__(self) -> None:
        self.running_count = 0
        self.done_count = 0
        self.pages: dict[int, tuple[int, int]] = {}  # by first id, the masks of the running and the done

    def repeats(self, part: ReportPart) -> bool:
        """Tell whether this is about any task that is known to have succeeded."""
        _, done = self.pages.get(part.page, (0, 0))
        return bool(done & (part.started | part.done))

    def add(self, part: ReportPart) -> bool:
        """Hold a report, and tell whether the successes among its span of tasks are worth releasing now."""
        running, done = self.pages.get(part.page, (0, 0))
        done |= part.done
        self._set(part.page, (running | part.started) & ~done, done)
        done &= mask_between(part.first - part.page, part.end - part.page)
        count = done.bit_count()
        return count == part.end - part.first or (count >= LONG_SPAN and count >= LONG_SPAN * count_spans(done))

    def take_running(self, first: int, end: int) -> list[Span]:
        """Forget and return those of these tasks that are running."""
        taken = []
        for page, low, high in self._pages_between(first, end):
            running, done = self.pages[page]
            if found := running & mask_between(low, high):
                self._set(page, running ^ found, done)
                taken += spans_in(page, found)
        return taken

    def take_done(self, first: int, end: int) -> list[Span]:
        """Forget and return those of these tasks that have succeeded, with the successes that adjoin them.

        Those might otherwise be all that is left of their block, so that no later report would release them.
        """
        taken = []
        for page, low, high in self._pages_between(first, end):
            running, done = self.pages[page]
            low = (~done & mask_between(0, low)).bit_length()
            high += lowest_bit(~done >> high)
            if found := done & mask_between(low, high):
                self._set(page, running, done ^ found)
                taken += spans_in(page, found)
        return taken

    def count_done(self, first: int, end: int) -> int:
        pages = self._pages_between(first, end)
        return sum((self.pages[page][1] & mask_between(low, high)).bit_count() for page, low, high in pages)

    def _pages_between(self, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield each page that is held and has any of these ids, with their bounds in its masks."""
        pages = range(first - first % id_masks.PAGE_IDS, end, id_masks.PAGE_IDS)
        for page in pages if len(pages) <= len(self.pages) else sorted(filter(pages.__contains__, self.pages)):
            if page in self.pages:
                yield page, max(first - page, 0), min(end - page, id_masks.PAGE_IDS)

    def _set(self, page: int, running: int, done: int) -> None:
        was_running, was_done = self.pages.pop(page, (0, 0))
        self.running_count += running.bit_count() - was_running.bit_count()
        self.done_count += done.bit_count() - was_done.bit_count()
        if running or done:
            self.pages[page] = running, done
