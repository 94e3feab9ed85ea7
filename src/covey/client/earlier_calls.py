"""What the parts that submit tasks need of a resumed driver. client/resume/campaign.py describes each method."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from covey.client.futures import TaskFuture
from covey.client.map_results import MapResults
from covey.client.submissions import Label
from covey.model.task_spec import Template

_Futures = Sequence[TaskFuture[Any]]
_Calls = list[tuple[Any, ...]]


class EarlierCalls(Protocol):
    """Finds the tasks that earlier drivers have submitted for the same calls."""

    def call(
        self,
        template: Template,
        after: _Futures,
        function: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        outputs: tuple[bytes, ...] = (),
    ) -> TaskFuture[Any] | Label: ...

    def split_items(
        self, results: MapResults, template: Template, after: _Futures, function: object, calls: _Calls
    ) -> Iterator[tuple[_Calls, Label]]: ...

    def split_range(
        self, results: MapResults, template: Template, after: _Futures, function: object, indices: range
    ) -> Iterator[tuple[range, Label]]: ...

    def writer_of(self, path: bytes) -> TaskFuture[Any] | None: ...

    def is_late_input(self, path: bytes) -> bool: ...

    def require_intact(self, path: bytes, writer: TaskFuture[Any]) -> None: ...

    def variables_of_command(self, template: Template, argv: Sequence[bytes]) -> tuple[object, ...]: ...
