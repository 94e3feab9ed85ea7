"""Results that a client has heard of, but fetches only when the program asks for them."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from covey.client.submissions import Failed
from covey.data.loader import Loader
from covey.data.value_files import ValueLost
from covey.model import limits
from covey.model.nodes import LOSSES
from covey.model.value_refs import Extent, bytes_behind, extent_of

_NOT_LOADED = object()
_OPEN_FILES = 256  # After the run, at most so many files stay open for results that have not been read.

Remake = Callable[[int, bytes], Any]
"""Has the task with this id give a result in place of this lost one. It returns the outcome, or None if it cannot."""


class LargeResult:
    """Takes the place of a result among outcomes. Its node may free it once this object has gone."""

    def __init__(self, results: "LargeResults", id: int, value: bytes, extent: Extent | None) -> None:
        self.id = id
        self.value = value
        self.is_kept = extent is None or bool(extent.digest)
        self.is_held = bool(id and extent and extent.is_freed_when_unused)
        self.is_shared = False
        self._results = results
        self._outcome: Any = _NOT_LOADED
        self._lock = threading.RLock()

    def __del__(self) -> None:
        if self.is_held:
            self._results.release(self.id)

    @property
    def is_loaded(self) -> bool:
        return self._outcome is not _NOT_LOADED

    def load(self) -> Any:
        """Return the result, or else a `Failed`. If it has been lost, this waits until it has been made again."""
        for _ in range(LOSSES):
            lost_value = self.value
            try:
                return self.load_present()
            except ValueLost as error:
                if not self.id:
                    return Failed(error)
                problem = error
            outcome = self._results.remake(self.id, lost_value)
            if outcome is None:
                break
            if not isinstance(outcome, LargeResult):
                self._outcome = outcome
                return outcome
            self.value = outcome.value
        advice = "`covey resume` makes it again" if self.is_kept else "read it while the run lasts"
        return Failed(ValueLost(f"the result of task {self.id} cannot be loaded: {problem}; {advice}"))

    def load_present(self) -> Any:
        """Return the outcome, loading it if need be. Raise ValueLost if its bytes cannot be had."""
        with self._lock:
            if self._outcome is _NOT_LOADED:
                try:
                    self._outcome = self._results.loader.load(self.value)
                except ValueLost:
                    raise
                except Exception as error:
                    error.add_note("This happened while the task's result was being unpickled.")
                    self._outcome = Failed(error)
            return self._outcome


STAND_INS = frozenset({Failed, LargeResult})
"""The types of the outcomes that are not the result itself."""


class LargeResults:
    """The large results of one session that the program still refers to."""

    def __init__(self, loader: Loader, remake: Remake, on_release: Callable[[], None]) -> None:
        """`on_release` may be called by the garbage collector, in the middle of anything."""
        self.loader = loader
        self.remake = remake
        self._on_release = on_release
        self._live: WeakSet[LargeResult] = WeakSet()
        self._holds: Counter[int] = Counter()  # By task id, how many of the objects hold its result.
        self._released: deque[int] = deque()

    def defer(self, id: int, value: bytes) -> LargeResult | None:
        """Return what stands for a result until it is asked for, or None if it is small enough to load now."""
        extent = extent_of(value)
        if extent is None and bytes_behind(value) <= limits.INLINE_BYTES:
            return None
        result = LargeResult(self, id, value, extent)
        if result.is_held:
            self._holds[id] += 1
        self._live.add(result)
        return result

    def defer_stored(self, value: bytes) -> LargeResult:
        """Return what stands for a value that the program itself has stored."""
        result = LargeResult(self, 0, value, None)
        self._live.add(result)
        return result

    def release(self, id: int) -> None:
        self._released.append(id)
        self._on_release()

    def take_released(self) -> list[int]:
        """Return the tasks whose results the program has let go of since the last call."""
        ids = []
        while self._released:
            id = self._released.popleft()
            self._holds[id] -= 1
            if not self._holds[id]:
                del self._holds[id]
                ids.append(id)
        return ids

    def _unread(self) -> list[LargeResult]:
        return sorted((each for each in self._live if not each.is_loaded), key=lambda each: -each.id)

    def fetch_unkept(self) -> None:
        """Load the newest of the results that are about to go with their nodes, up to a limit."""
        room = limits.LAST_FETCH_BYTES
        for result in self._unread():
            size = bytes_behind(result.value)
            if not result.is_kept and not result.is_shared and size <= room:
                room -= size
                with suppress(ValueLost):
                    result.load_present()

    def outlive_run(self) -> None:
        """Make sure that the kept results can still be read once the run directory has been deleted."""
        open_files: set[str] = set()
        for result in self._unread():
            extent = extent_of(result.value)
            with suppress(ValueLost, OSError):
                if extent and result.is_kept and (extent.file in open_files or len(open_files) < _OPEN_FILES):
                    self.loader.extents.hold_open(extent.file)
                    open_files.add(extent.file)
                elif result.is_kept:
                    result.load_present()
