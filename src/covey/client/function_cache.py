"""Remembers the pickles of the functions that a program has submitted lately, within a bound in bytes."""

import sys
from time import perf_counter

from covey.client.pickling import PickledFunction
from covey.model.task_spec import Function
from covey.model.units import show_size

_REMEMBERED_FUNCTIONS = 256
_REMEMBERED_BYTES = 16 << 20  # The cache keeps each function alive, with all that it refers to.

_LARGE_BYTES = 1 << 20
_CHECKS_BEFORE_ADVICE = 5
_SECONDS_BEFORE_ADVICE = 0.25


class FunctionCache:
    """Gives the same work for a callable for as long as nothing that it takes along has changed."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[PickledFunction, Function]] = {}  # By the callable's identity, the oldest first.
        self._vain_checks = 0
        self._vain_seconds = 0.0
        self._has_advised = False

    def get(self, function: object) -> Function | None:
        if known := self._known.get(id(function)):
            pickled, work = known
            if pickled.is_current() if pickled.size < _LARGE_BYTES else self._check_large(pickled):
                return work
        return None

    def add(self, function: object, pickled: PickledFunction, work: Function) -> None:
        """Remember a function, however large it is, and as many earlier ones as fit beside it."""
        known = self._known.copy()  # Other threads may be looking.
        known.pop(id(function), None)
        room = _REMEMBERED_BYTES - sum([each.size for each, _ in known.values()])
        for key, (each, _) in list(known.items()):
            if room >= 0 and len(known) < _REMEMBERED_FUNCTIONS:
                break
            room += each.size
            del known[key]
        known[id(function)] = pickled, work
        self._known = known

    def _check_large(self, pickled: PickledFunction) -> bool:
        began = perf_counter()
        if not pickled.is_current():
            return False
        self.note_unchanged(pickled, perf_counter() - began)
        return True

    def note_unchanged(self, pickled: PickledFunction, seconds: float) -> None:
        """Note how long it took to find that a function had not changed, and say once if that is adding up."""
        if pickled.size < _LARGE_BYTES or self._has_advised:
            return
        self._vain_checks += 1
        self._vain_seconds += seconds
        if self._vain_checks >= _CHECKS_BEFORE_ADVICE and self._vain_seconds >= _SECONDS_BEFORE_ADVICE:
            self._has_advised = True
            print(
                f"covey: {pickled.name} takes {show_size(pickled.size)} of data along, and most of each submit goes on "
                "checking it for changes; to avoid that, share the data with ens.put() and pass the future",
                file=sys.stderr,
            )
