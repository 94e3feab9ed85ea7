"""Values kept by id range, so that a hundred million tasks cost no more than one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from covey.model.task_spec import Span

V = TypeVar("V")
_PAGE = 256


class RangeMap(Generic[V]):
    """Disjoint spans of ids, each with a value. Neighbours that hold the very same object merge.

    The spans are sorted, in pages, so that no change moves more than a page of them.
    """

    __slots__ = ("_bounds", "_pages", "size")

    def __init__(self) -> None:
        self._pages: list[list[tuple[int, int, V]]] = [[]]
        self._bounds: list[int] = []  # page n + 1 holds the spans that start at or after _bounds[n]
        self.size = 0  # ids, not spans

    def __bool__(self) -> bool:
        return self.size > 0

    def __iter__(self) -> Iterator[tuple[int, int, V]]:
        for page in self._pages:
            yield from page

    def put(self, first: int, end: int, value: V) -> None:
        """Add a span, none of whose ids may be present."""
        self.size += end - first
        number = bisect_right(self._bounds, first)
        page = self._pages[number]
        low = high = len(page) if page and page[-1][0] < first else bisect_left(page, (first,))  # Most come in order.
        if high < len(page) and page[high][0] == end and page[high][2] is value:
            end = page[high][1]
            high += 1
        if low and page[low - 1][1] == first and page[low - 1][2] is value:
            low -= 1
            first = page[low][0]
        page[low:high] = [(first, end, value)]
        if len(page) > 2 * _PAGE:
            self._pages.insert(number + 1, page[_PAGE:])
            self._bounds.insert(number, page[_PAGE][0])
            del page[_PAGE:]

    def assign(self, first: int, end: int, value: V) -> None:
        self.take(first, end)
        self.put(first, end, value)

    def get(self, first: int, end: int) -> list[tuple[int, int, V]]:
        """The spans that lie between two ids, cut to fit."""
        found: list[tuple[int, int, V]] = []
        number, at = self._seek(first)
        while number < len(self._pages):
            page = self._pages[number]
            while at < len(page):
                low, high, value = page[at]
                if low >= end:
                    return found
                if high > first:
                    found.append((low if low > first else first, high if high < end else end, value))
                at += 1
            number, at = number + 1, 0
        return found

    def at(self, id: int) -> V | None:
        found = self.get(id, id + 1)
        return found[0][2] if found else None

    def take(self, first: int, end: int) -> list[tuple[int, int, V]]:
        """Remove and return what `get` would."""
        if not self.size:
            return []
        found = []
        rest = None
        number, at = self._seek(first)
        while number < len(self._pages):
            page = self._pages[number]
            while at < len(page) and page[at][0] < end:
                low, high, value = page[at]
                if high <= first:
                    at += 1
                    continue
                if low < first:
                    page[at] = (low, first, value)
                    low, at = first, at + 1
                else:
                    del page[at]
                self.size -= high - low
                if high > end:
                    rest, high = (end, high, value), end
                found.append((low, high, value))
            if at < len(page):
                break
            if page or not self._bounds:
                number += 1
            else:
                del self._pages[number], self._bounds[max(number - 1, 0)]
            at = 0
        if rest:
            self.put(*rest)
        return found

    def gaps(self, first: int, end: int) -> list[Span]:
        """The spans between two ids that are absent."""
        missing = []
        for low, high, _ in self.get(first, end):
            if low > first:
                missing.append((first, low))
            first = high
        if first < end:
            missing.append((first, end))
        return missing

    def _seek(self, id: int) -> tuple[int, int]:
        """The place of the last span that starts at or before `id`, or else of the first span."""
        number = bisect_right(self._bounds, id)
        page = self._pages[number]
        if page and page[0][0] == id:  # Most leave in order.
            return number, 0
        at = bisect_left(page, (id + 1,))
        if at:
            return number, at - 1
        return (number - 1, len(self._pages[number - 1]) - 1) if number else (0, 0)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """The same ids, as the fewest spans, in order."""
    merged: list[Span] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((first, end))
    return merged
