"""The executor interface: `submit`, `map`, `command` and `options`."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain, islice, repeat
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from covey.client.futures import TaskFuture
from covey.client.map_results import MapResults
from covey.data.loader import CommandResult
from covey.model import limits
from covey.model.commands import pack_params, shell_argv
from covey.model.errors import InputError, unknown
from covey.model.option_parsers import to_bytes
from covey.model.options import OPTIONS, check_options, with_option
from covey.model.start_conditions import with_after, with_change
from covey.model.task_spec import Command, Function, Template, WhenUpdate

if TYPE_CHECKING:
    from covey.client.file_tasks import Files
    from covey.client.submitter import Submitter

T = TypeVar("T")
_COMMAND = Command()
_OF_FILES = ("inputs", "outputs", "cache")
_SLICE = 2048  # items of a sequence that are pickled in one go
_NUMBERS = frozenset({int, float, bool})


def _words_to_run(command: str | Sequence[object]) -> list[bytes]:
    if isinstance(command, str | bytes):
        words = shell_argv(to_bytes(command))
    else:
        items = [command] if isinstance(command, os.PathLike) else list(command)
        if any(isinstance(item, TaskFuture) for item in items):
            raise InputError("a future cannot be a word of a command; give its result(), or wait with options(after=)")
        words = list(map(to_bytes, items))
    if not words or not words[0]:
        raise InputError("a command needs a program to run")
    return words


class OptionsExecutor(Executor):
    """Submits to a run with a set of options."""

    def __init__(
        self,
        submitter: "Submitter",
        options: Template,
        after: tuple[TaskFuture[Any], ...],
        parent: "OptionsExecutor | None",
    ) -> None:
        self._submitter, self._options, self._after = submitter, options, after
        self._parent = parent  # An ensemble that nobody holds is shut down.
        self._files: Files | None = None
        self._base: Template | None = None
        self._templates: dict[int, Template] = {}

    def options(self, **options: Any) -> "OptionsExecutor":
        """A view whose tasks have these options too. None restores a default; `env` and `after` add up."""
        template, after, files = self._options, self._after, self._files
        for key, value in options.items():
            if key != "after" and key not in OPTIONS and key not in _OF_FILES:
                raise InputError(unknown("option", key, [*OPTIONS, "after", *_OF_FILES]))
            try:
                if key == "after" and value is None:
                    template, after = with_change(template, WhenUpdate(())), ()
                elif key == "after":
                    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                    after += self._futures([item for item in items if not isinstance(item, str)])
                    for text in (item for item in items if isinstance(item, str)):
                        template = with_after(template, text)
                elif key in _OF_FILES:
                    from covey.client.file_tasks import with_files

                    files = with_files(files, key, value)
                else:
                    template = with_option(template, key, value)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
        view = OptionsExecutor(self._submitter, template, after, self)
        view._files = files
        return view

    def _futures(self, futures: Sequence[Any]) -> tuple[TaskFuture[Any], ...]:
        for future in futures:
            if (
                not isinstance(future, TaskFuture)
                or future._bundle.session.run.path != self._submitter.session.run.path
            ):
                raise InputError(f"expected futures of this run, got {future!r}")
        return tuple(futures)

    def _template(self, base: Template, work: Function | Command) -> Template:
        if base is not self._base or len(self._templates) > 256:
            self._base, self._templates = base, {}
        template = self._templates.get(id(work))
        if template is None:
            own = self._options
            env = tuple(dict(base.env + own.env).items())
            cwd = os.path.join(base.cwd, own.cwd) if base.cwd and own.cwd else own.cwd or base.cwd
            template = replace(own, work=work, context=base.context, collect=True, level=base.level, env=env, cwd=cwd)
            if base.env:
                template = replace(template, ambient=tuple(dict(base.env).keys() - dict(own.env).keys()))
            check_options(template)
            self._templates[id(work)] = template
        return template

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        """Run `fn(*args, **kwargs)`. Futures among the arguments are waited for, and replaced by their results."""
        submitter = self._submitter
        template = self._template(submitter.base(), submitter.work(fn))
        if self._files and (future := self._files.call(submitter, template, self._after, fn, args, kwargs)):
            return future
        data, inputs = submitter.pack(args, kwargs)
        return submitter.submit(template, data, inputs, self._after)

    def command(self, command: str | Sequence[object]) -> TaskFuture[CommandResult]:
        """Run a program: a list as it is, a string in a shell."""
        words = _words_to_run(command)
        template = self._template(self._submitter.base(), _COMMAND)
        if self._files:
            return self._files.command(self._submitter, template, self._after, words)
        return self._submitter.submit(template, pack_params(words), (), self._after)

    def group(self, fn: Callable[..., T], /, size: int, *args: Any, **kwargs: Any) -> TaskFuture[list[T]]:
        """Run `fn(space, *args, **kwargs)` as `size` processes that share a dataspace. The result lists theirs."""
        from covey.client.pickling import Call
        from covey.executors.dataspace_client import open_space

        return self.options(size=size).submit(fn, Call(open_space), *args, **kwargs)  # type: ignore[arg-type]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the standard `map`, with one task for each item.

        With `buffersize`, at most that many items are taken ahead of the results. `chunksize` changes nothing,
        because covey batches tasks by how long they take.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else monotonic() + timeout
        if self._files:
            calls = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
            return self._files.map(calls, deadline, buffersize)
        template = self._template(self._submitter.base(), self._submitter.work(fn))
        stream = MapResults(self._submitter.session)
        if iterables and all(type(each) is range and each[:buffersize][limits.ARRAY_TASKS :] for each in iterables):
            raise InputError(f"this range has too many tasks; the limit is {limits.ARRAY_TASKS:,}")
        feed = self._feeder(stream, template, iterables)
        feed(buffersize)
        if buffersize is None:
            return stream.results(deadline, None, 1 << 30)
        return stream.results(deadline, feed, max(1, buffersize // 4))

    def _feeder(
        self, stream: MapResults, template: Template, iterables: tuple[Iterable[Any], ...]
    ) -> Callable[[int | None], None]:
        """What submits the next items, or with None all that are left."""
        only = iterables[0] if len(iterables) == 1 else None
        calls = zip(*iterables, strict=False)

        def by_range(count: int | None) -> None:
            assert isinstance(only, range)
            if indices := only[stream.size :][:count]:
                self._submitter.extend_by_range(stream, template, indices, self._after)

        def by_item(count: int | None) -> None:
            # A generator may take its time over the next item, so each of its items is submitted as it comes.
            size = _SLICE if all(isinstance(each, list | tuple | range) for each in iterables) else 1
            items = islice(calls, count)
            while part := list(islice(items, size)):
                if _NUMBERS.issuperset(map(type, chain.from_iterable(part))):
                    self._submitter.extend(stream, template, list(map(pickle.dumps, part, repeat(5))), (), self._after)
                    continue
                for args in part:
                    data, inputs = self._submitter.pack(args, {})
                    self._submitter.extend(stream, template, [data], inputs, self._after)

        small = isinstance(only, range) and max(map(abs, (only.start, only.stop, only.step))) < 1 << 62
        return by_range if small else by_item

    def joblib(self) -> Any:
        """A back end for `joblib.parallel_config`, whose calls run as tasks with these options."""
        from covey.client.joblib_backend import Backend

        return Backend(self)

    @property
    def _max_workers(self) -> int:
        """Dask reads this of any executor."""
        from covey.client.concurrency import count_width

        return count_width(self._submitter.session, self._options.needs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """A view has nothing of its own to shut down, so `with ens.options(...)` leaves the run going."""
