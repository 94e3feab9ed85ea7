"""The executor that users call: `submit`, `map`, `command`, `group` and `options`."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain, islice, repeat
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec.structs import replace

from covey.client.futures import TaskFuture
from covey.client.map_results import ItemGatherer, MapResults
from covey.client.submissions import Label, label_at
from covey.data.loader import CommandResult
from covey.model import limits
from covey.model.commands import pack_params
from covey.model.errors import InputError, unknown
from covey.model.option_parsers import to_bytes
from covey.model.options import OPTIONS, SOFTWARE_OPTIONS, check_options, with_option
from covey.model.start_conditions import with_after, with_change
from covey.model.task_spec import Command, Function, Template, WhenUpdate, Work
from covey.model.units import show_size

if TYPE_CHECKING:
    from covey.client.file_tasks import FileOptions
    from covey.client.submitter import Futures, Submitter

T = TypeVar("T")

_COMMAND = Command()
_FILE_OPTIONS = ("inputs", "outputs", "cache")
_KEYWORDS = (*OPTIONS, "after", *_FILE_OPTIONS)
_REMEMBERED_TEMPLATES = 256
_ITEMS_AT_ONCE = 2048  # The items of a sequence that `map` pickles in one go.
_NUMBERS = frozenset({int, float, bool})
_LARGEST_INDEX = 1 << 62  # A range with larger numbers does not fit into a message, and is sent item by item.
_REFILLS_PER_BUFFER = 4


class OptionsExecutor(Executor):
    """An executor that submits to a run with one set of options. `Ensemble.options` returns these."""

    def __init__(
        self,
        submitter: "Submitter",
        options: Template,
        after: tuple[TaskFuture[Any], ...],
        parent: "OptionsExecutor | None",
    ) -> None:
        self._submitter = submitter
        self._options = options
        self._after = after
        self._files: FileOptions | None = None
        self._parent = parent  # This keeps the Ensemble alive, since one that nobody refers to is shut down.
        self._base: Template | None = None
        self._templates: dict[int, Template] = {}  # Those made from `_base`, by their work's id, negated for a map.

    def options(self, **options: Any) -> "OptionsExecutor":
        """Return an executor whose tasks have these options too. None restores a default; `env` and `after` add up."""
        executor = OptionsExecutor(self._submitter, self._options, self._after, self)
        executor._files = self._files
        for name, value in options.items():
            if name not in _KEYWORDS:
                raise InputError(unknown("option", name, _KEYWORDS))
            try:
                executor._set_option(name, value)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        if not SOFTWARE_OPTIONS.isdisjoint(options):
            from covey.files.software_identity import identify_software

            executor._options = identify_software(executor._options)
        return executor

    def _set_option(self, name: str, value: object) -> None:
        if name in OPTIONS:
            self._options = with_option(self._options, name, value)
        elif name in _FILE_OPTIONS:
            from covey.client.file_tasks import with_file_option

            self._files = with_file_option(self._files, name, value)
        elif value is None:
            self._options = with_change(self._options, WhenUpdate(clauses=()))
            self._after = ()
        else:
            self._add_dependencies(value)

    def _add_dependencies(self, after: object) -> None:
        """Add futures, or dependencies in Slurm's syntax: one, or a collection of them."""
        items = list(after) if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        self._after += self._checked_futures([item for item in items if not isinstance(item, str)])
        for item in items:
            if isinstance(item, str):
                self._options = with_after(self._options, item)

    def _checked_futures(self, futures: Sequence[Any]) -> tuple[TaskFuture[Any], ...]:
        run_path = self._submitter.session.run.path
        for future in futures:
            if not isinstance(future, TaskFuture) or future._submission.session.run.path != run_path:
                raise InputError(f"expected futures of this run, got {future!r}")
        return tuple(futures)

    def _template(self, base: Template, work: Work, bulk: bool = False) -> Template:
        """Return the template for some work. It is the same object for the same two, so that tasks form one block."""
        if base is not self._base or len(self._templates) > _REMEMBERED_TEMPLATES:
            self._base = base
            self._templates = {}
        key = -id(work) if bulk else id(work)
        template = self._templates.get(key)
        if template is None:
            template = self._templates[key] = replace(_combine(base, self._options, work), bulk=bulk)
        return template

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        """Run `fn(*args, **kwargs)`. Futures among the arguments are waited for, and replaced by their results."""
        submitter = self._submitter
        template = self._template(submitter.base_template(), submitter.work_for(fn))
        inputs = submitter.take_inputs_of(template.work) if submitter.sharing_work else ()
        if self._files:
            return self._files.submit_call(submitter, template, self._after, fn, args, kwargs)
        label = None
        if submitter.campaign or template.key:
            found = submitter.recall(template, self._after, fn, args, kwargs)
            if isinstance(found, TaskFuture):
                return found
            label = found
        argument, inputs = submitter.pack_call(args, kwargs, inputs)
        return submitter.submit(template, argument, inputs, self._after, label)

    @overload
    def put(self, value: TaskFuture[T]) -> TaskFuture[T]: ...
    @overload
    def put(self, value: T) -> TaskFuture[T]: ...
    def put(self, value: Any) -> TaskFuture[Any]:
        """Share a value, or a future's result, among tasks: each worker loads it once, so they must not change it.

        Pass the future that this returns in place of the value. Workers drop the value once nothing refers to that.
        """
        from covey.client.shared_futures import SharedResult, SharedValue

        session = self._submitter.session
        if not isinstance(value, TaskFuture):
            with session.lock:
                session.admit()
            return SharedValue(self._submitter.packer.pack_shared(value), session)
        [future] = self._checked_futures([value])
        return future if future._shared or not future._has_task else SharedResult(future, session)

    def command(self, command: str | Sequence[object]) -> TaskFuture[CommandResult]:
        """Run a program. A list is its argv, and a string is a line for the shell."""
        argv = _argv_of(command, self._options)
        template = self._template(self._submitter.base_template(), _COMMAND)
        if self._files:
            return self._files.submit_command(self._submitter, template, self._after, argv)
        args = self._submitter.command_as_arguments(template, argv)
        label = self._submitter.recall(template, self._after, None, args, None)
        if isinstance(label, TaskFuture):
            return label
        return self._submitter.submit(template, pack_params(argv), (), self._after, label)

    def actor(self, cls: type, /, *args: Any, count: int = 1, **kwargs: Any) -> Any:
        """Keep `count` instances of `cls(*args, **kwargs)` alive in workers, and return one handle for them.

        Calling a public method of the handle returns a future. The instances end with the run, or on `cancel`.
        """
        from covey.client.actors.lifetimes import start_actor
        from covey.executors.actor.server import serve_actor

        def submit(options: Template) -> TaskFuture[Any]:
            return self._long_lived(options).submit(serve_actor, cls, *args, **kwargs)

        return start_actor(self._submitter.session, self._options, cls, count, submit, self)

    def service(self, command: str | Sequence[object]) -> TaskFuture[str]:
        """Keep a program running, with a free port in place of `{port}`. The future gives its `host:port`.

        That is done once the port accepts connections. The program ends with the run, or on `cancel`.
        """
        from covey.client.actors.lifetimes import start_service

        def submit(options: Template) -> TaskFuture[Any]:
            return self._long_lived(options).command(command)

        return start_service(self._options, _argv_of(command, self._options), submit, self)

    def _long_lived(self, options: Template) -> "OptionsExecutor":
        if self._files:
            raise InputError("an actor or a service never succeeds, so it cannot have inputs, outputs or cache")
        return OptionsExecutor(self._submitter, options, self._after, self)

    def group(self, fn: Callable[..., T], /, size: int, *args: Any, **kwargs: Any) -> TaskFuture[list[T]]:
        """Run `fn(space, *args, **kwargs)` as `size` processes that share a dataspace. The result lists theirs."""
        from covey.data.definitions.pickler import DeferredCall
        from covey.executors.dataspace_client import open_space

        return self.options(size=size).submit(fn, DeferredCall(open_space), *args, **kwargs)  # type: ignore[arg-type]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Run a task for each item, and return an iterator over their results in order, as the standard `map` does.

        With `buffersize`, at most that many items are taken ahead of the results. `chunksize` changes nothing,
        because covey batches tasks by how long they take.
        """
        _check_sizes(chunksize, buffersize)
        if self._options.key:
            raise InputError("key: a key names one task, and a map has many; use submit for each")
        deadline = None if timeout is None else monotonic() + timeout
        if self._files:
            futures = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
            return self._files.map(futures, deadline, buffersize)
        bulk = buffersize is None  # With a buffer, each result lets another task be submitted, and so is urgent.
        template = self._template(self._submitter.base_template(), self._submitter.work_for(fn), bulk)
        if iterables and all(_is_overlong_range(each, buffersize) for each in iterables):
            raise InputError(f"this range has too many tasks; the limit is {limits.ARRAY_TASKS:,}")
        results = MapResults(self._submitter.session)
        submit_next = self._map_feeder(results, template, fn, iterables)
        submit_next(buffersize)
        if buffersize is None:
            return results.iterator(deadline, refill=None, step=limits.ARRAY_TASKS)
        return results.iterator(deadline, refill=submit_next, step=max(1, buffersize // _REFILLS_PER_BUFFER))

    def _map_feeder(
        self, results: MapResults, template: Template, fn: object, iterables: tuple[Iterable[Any], ...]
    ) -> Callable[[int | None], None]:
        """Return a function that submits so many more of a map's items, or with None all that are left."""
        submitter, after, campaign = self._submitter, self._after, self._submitter.campaign

        shared = submitter.take_inputs_of(template.work)

        if whole_range := _sole_range(iterables):

            def submit_indices(count: int | None) -> None:
                if indices := whole_range[results.size :][:count]:
                    parts = (
                        campaign.split_range(results, template, after, fn, indices) if campaign else [(indices, None)]
                    )
                    for part, label in parts:
                        submitter.extend_map_by_range(results, template, part, shared, after, label)

            return submit_indices

        calls = zip(*iterables, strict=False)
        # A generator may take its time over the next item, so each of its items is submitted as it comes.
        at_once = _ITEMS_AT_ONCE if all(isinstance(each, list | tuple | range) for each in iterables) else 1

        gatherer = ItemGatherer(lambda args: submitter.extend_map(results, template, args, shared, after))

        def submit_args(args: list[bytes], inputs: "Futures", label: Label | None) -> None:
            if at_once > 1 and not campaign and len(inputs) == len(shared):
                gatherer.add(args)
            else:
                gatherer.flush()
                submitter.extend_map(results, template, args, inputs, after, label)

        def submit_part(part: list[tuple[Any, ...]], label: Label | None) -> None:
            if _NUMBERS.issuperset(map(type, chain.from_iterable(part))):  # These are pickled with no Python loop.
                submit_args(list(map(pickle.dumps, part, repeat(5))), shared, label)
                return
            for position, args in enumerate(part):
                argument, inputs = submitter.pack_call(args, {}, shared)
                submit_args([argument], inputs, label and label_at(label, position))

        def submit_items(count: int | None) -> None:
            wanted = islice(calls, count)
            while part := list(islice(wanted, at_once)):
                for new, label in (
                    campaign.split_items(results, template, after, fn, part) if campaign else [(part, None)]
                ):
                    submit_part(new, label)
            gatherer.flush()

        return submit_items

    def joblib(self) -> Any:
        """Return a back end for `joblib.parallel_config`, whose calls run as tasks with these options."""
        from covey.client.joblib_backend import Backend

        return Backend(self, self._submitter.session, self._options)

    def parsl(self, label: str = "covey") -> Any:
        """Return an executor for Parsl's `Config`, whose apps run as tasks with these options."""
        from covey.client.parsl_executor import Executor

        return Executor(self, label)

    def __call__(self, graph: Any, keys: Any, **settings: Any) -> Any:
        """Compute these keys of a Dask graph. Dask calls this when the executor is given as its `scheduler`."""
        from covey.client.dask_scheduler import compute

        return compute(self, self._submitter.session, self._options, graph, keys, **settings)

    @property
    def _max_workers(self) -> int:
        """How many of these tasks the run can hold at once. Dask reads this attribute of its `pool`."""
        from covey.client.concurrency import count_concurrent

        return count_concurrent(self._submitter.session, self._options.needs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Do nothing, so that `with ens.options(...)` leaves the run going. Only the Ensemble itself shuts down."""


def _combine(base: Template, options: Template, work: Work) -> Template:
    """Return the template for some work, with a user's options on top of the submitter's own state."""
    env = tuple(dict(base.env + options.env).items())
    cwd = options.cwd or base.cwd
    if base.cwd and options.cwd:
        cwd = os.path.join(base.cwd, options.cwd)
    software = options.needs.software or base.needs.software  # A task's own tasks inherit its software.
    needs = replace(options.needs, software=software, is_function=isinstance(work, Function))
    template = replace(
        options, work=work, context=base.context, needs=needs, collect=True, level=base.level, env=env, cwd=cwd
    )
    if base.env:
        template = replace(template, ambient=tuple(dict(base.env).keys() - dict(options.env).keys()))
    check_options(template)
    return template


def _argv_of(command: str | Sequence[object], options: Template) -> list[bytes]:
    if isinstance(command, str | bytes):
        from covey.formats.shell_lines import ShellChoice

        argv = ShellChoice(options).argv(to_bytes(command))
    else:
        items = [command] if isinstance(command, os.PathLike) else list(command)
        if any(isinstance(item, TaskFuture) for item in items):
            raise InputError("a future cannot be a word of a command; give its result(), or wait with options(after=)")
        argv = list(map(to_bytes, items))
    if not argv or not argv[0]:
        raise InputError("a command needs a program to run")
    if sum(map(len, argv)) > limits.CARRIED_BYTES:
        raise InputError(f"this command has more than {show_size(limits.CARRIED_BYTES)} of words; put them in a file")
    return argv


def _check_sizes(chunksize: int, buffersize: int | None) -> None:
    """Raise the errors that the standard executors raise."""
    if chunksize < 1:
        raise ValueError("chunksize must be >= 1.")
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")


def _is_overlong_range(items: Iterable[Any], buffersize: int | None) -> bool:
    # `len` would overflow on the longest ranges, and slices do not.
    return type(items) is range and bool(items[:buffersize][limits.ARRAY_TASKS :])


def _sole_range(iterables: tuple[Iterable[Any], ...]) -> range | None:
    """Return a map's only iterable, if it is a range that can travel as a first index and a step."""
    match iterables:
        case [range() as items] if max(abs(items.start), abs(items.stop), abs(items.step)) < _LARGEST_INDEX:
            return items
    return None
