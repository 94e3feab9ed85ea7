"""The pickler of what a client submits. It adds futures to what data/definitions/pickler.py can take."""

import pickle
from collections.abc import Sequence
from typing import Any

from covey.client.futures import TaskFuture
from covey.client.part_cache import Part, PartCache
from covey.data.definitions.pickler import DefinitionPickler
from covey.data.loader import take_shared
from covey.data.pickle_parts import NestedValue, PickleParts
from covey.executors.task_context import take_input


class CodePickler(DefinitionPickler):
    """Pickles one value, and notes the futures in it."""

    def __init__(
        self,
        run_path: str | None,
        parts: PickleParts | None = None,
        futures: Sequence[TaskFuture[Any]] = (),
        known_parts: PartCache | None = None,
    ) -> None:
        """With a `run_path`, futures of that run may be among what is pickled. They are noted after `futures`.

        With `parts`, `dump` leaves the pickle there, with its large buffers apart. Otherwise `dumps` returns it whole.
        """
        super().__init__(parts)
        self._run_path = run_path
        self._known_parts = known_parts
        self.futures = list(futures)
        self._input_count = sum([future._has_task for future in futures]) if futures else 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, TaskFuture) and self._run_path:
            return self._reduce_future(value)
        return super().reducer_override(value)

    def _make_part(self, value: object) -> tuple[bytes, DefinitionPickler]:
        if not self._known_parts or self._extra_reducer or not self._is_of_script(value):
            return super()._make_part(value)
        part = self._known_parts.get(value)
        if part is None:
            part = Part(*super()._make_part(value))
            self._known_parts.add(value, part)
        return part

    def _reduce_future(self, future: TaskFuture[Any]) -> tuple[Any, ...]:
        if future._submission.session.run.path != self._run_path:
            raise pickle.PicklingError("a future of another run cannot be an argument; pass its result")
        self.futures.append(future)
        if not future._has_task and not future._shared:  # It stands for an actor or a service.
            return future.__reduce__()
        if not future._has_task:
            return take_shared, (future._shared.key, NestedValue(future._value or b""))
        position = self._input_count
        self._input_count += 1
        return take_input, ((position, future._shared.key) if future._shared else (position,))
