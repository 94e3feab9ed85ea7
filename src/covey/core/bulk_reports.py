"""This module makes bulk reports, and takes them apart. They tell of starts and successes that are not urgent.

A report has bit masks for one page of ids, so it costs the same however many tasks it tells of, and in whatever order
those have ended. A child gathers them in a ReportBuffer. Its parent keeps the masks in manager/held_reports.py.
"""

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct

from covey.model import id_masks as masks
from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Block
from covey.model.tree_messages import BulkReport, Done, Started

V = TypeVar("V")


class ReportPart(Struct, gc=False):
    """What a bulk report says of the tasks from `first` up to `end`. Its masks begin at the id `page`."""

    page: int
    first: int
    end: int
    epoch: int
    started: int
    done: int
    values: bytes

    def as_messages(self) -> Iterator[Started | Done]:
        """Yield the same news span by span."""
        for first, end in masks.spans_in(self.page, self.started):
            yield Started(first, end, self.epoch)
        values = masks.decode_values(self.values) if self.values else None
        used = 0
        for first, end in masks.spans_in(self.page, self.done):
            yield Done(first, end, self.epoch, values and values[used : used + end - first])
            used += end - first


def split_report(report: BulkReport, spans: RangeMap[V]) -> Iterator[tuple[ReportPart, V]]:
    """Yield a part for each of these spans that the report tells of, with the span's value. Other ids are left out.

    The caller may change the spans meanwhile. Results are decoded only if they have to be divided.
    """
    offset = report.first % masks.PAGE_IDS
    page = report.first - offset
    started = masks.unpack_mask(report.started) << offset
    done = all_done = masks.unpack_mask(report.done) << offset
    decoded: list[bytes] = []
    while started or done:
        low = masks.lowest_bit(started | done)
        span = spans.span_at(page + low)
        first, end = (max(span[0], page), min(span[1], page + masks.PAGE_IDS)) if span else (page + low, page + low + 1)
        window = masks.mask_between(first - page, end - page)
        part = ReportPart(page, first, end, report.epoch, started & window, done & window, b"")
        if part.done == all_done:
            part.values = report.values
        elif part.done and report.values:
            decoded = decoded or masks.decode_values(report.values)
            used = len(decoded) - done.bit_count()
            part.values = masks.encode_values(decoded[used : used + part.done.bit_count()])
        started ^= part.started
        done ^= part.done
        if span:
            yield part, span[2]


class _Page(Struct, gc=False):
    started: int
    done: int
    values: dict[int, bytes]  # by id


class ReportBuffer:
    """Merges starts and successes until they are sent."""

    def __init__(self) -> None:
        # By first id, epoch, and whether the tasks have results: either all of a report's tasks do, or none.
        self._pages: dict[tuple[int, int, bool], _Page] = {}

    def add_started(self, block: Block, first: int, end: int) -> None:
        while first < end:
            low = first % masks.PAGE_IDS
            count = min(end - first, masks.PAGE_IDS - low)
            self._page(block, first - low).started |= ((1 << count) - 1) << low
            first += count

    def add_done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        while first < end:
            low = first % masks.PAGE_IDS
            count = min(end - first, masks.PAGE_IDS - low)
            page = self._page(block, first - low)
            page.done |= ((1 << count) - 1) << low
            if values:
                page.values.update(enumerate(values[:count], first))
                values = values[count:]
            first += count

    def add_part(self, block: Block, part: ReportPart) -> None:
        page = self._page(block, part.page)
        page.started |= part.started
        page.done |= part.done
        if part.values:
            page.values.update(zip(masks.ids_in(part.page, part.done), masks.decode_values(part.values), strict=True))

    def take(self) -> list[BulkReport]:
        """Return all that has been added, and forget it."""
        reports = []
        for (first, epoch, _), page in self._pages.items():
            skipped = masks.lowest_bit(page.started | page.done)
            started = masks.pack_mask((page.started & ~page.done) >> skipped)
            values = masks.encode_values(list(map(page.values.get, sorted(page.values)))) if page.values else b""
            reports.append(BulkReport(first + skipped, epoch, started, masks.pack_mask(page.done >> skipped), values))
        self._pages = {}
        return reports

    def _page(self, block: Block, first: int) -> _Page:
        key = first, block.epoch, block.template.collect
        page = self._pages.get(key)
        if page is None:
            page = self._pages[key] = _Page(0, 0, {})
        return page
