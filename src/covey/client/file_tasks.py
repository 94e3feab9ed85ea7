"""Tasks that have `inputs`, `outputs` or `cache`.

A cached call is looked up here if all that it depends on is known, and is then never sent to a node. Otherwise its
node looks it up, once its inputs exist.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from covey.client.environment import working_directory
from covey.client.futures import TaskFuture
from covey.client.submitter import Submitter
from covey.data.loader import CommandResult
from covey.executors.function import with_files as functions
from covey.files.catalog import Catalog, key_of
from covey.files.fingerprints import fingerprint
from covey.files.outputs import is_intact
from covey.model import limits
from covey.model.commands import name_of, pack_params, pack_params_and_file_ops
from covey.model.errors import InputError
from covey.model.file_ops import FileContext, InputFile, Program, RunProgram, SiteStorage
from covey.model.option_parsers import to_bytes
from covey.model.options import digest_extras
from covey.model.task_spec import Block, CommandWithFiles, FunctionWithFiles, Template
from covey.model.value_refs import CommandValue, pack_value

T = TypeVar("T")
_After = tuple[TaskFuture[Any], ...]
_producers: WeakKeyDictionary[Submitter, dict[bytes, TaskFuture[Any]]] = WeakKeyDictionary()
_reused: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()  # with each one's result, as a run holds it


def _paths(value: Any) -> tuple[bytes, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    paths = tuple(map(to_bytes, value if several else [] if value is None else [value]))
    if not all(paths):
        raise InputError("a path is empty")
    return paths


def _flag(value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"expected True or False, got {value!r}")
    return bool(value)


def with_files(files: "Files | None", key: str, value: object) -> "Files | None":
    changed = replace(files or Files(), **{key: _flag(value) if key == "cache" else _paths(value)})
    return None if changed == Files() else changed


class Files(msgspec.Struct, frozen=True):
    inputs: tuple[bytes, ...] = ()
    outputs: tuple[bytes, ...] = ()
    cache: bool = False

    def call(
        self, submitter: Submitter, template: Template, after: _After, fn: Callable[..., T], args: Any, kwargs: Any
    ) -> TaskFuture[T] | None:
        """None if it cannot be pickled: sent as a plain call, it will fail with the reason."""
        name = str(getattr(fn, "__qualname__", None) or type(fn).__qualname__)
        task = _FileTask(self, submitter, replace(template, work=replace(submitter.work(fn), name=name)), after)
        awaited: list[Any] = []
        if self.cache:
            try:
                digest, awaited = fingerprint((fn, args, sorted(kwargs.items())))
            except Exception:
                return None
            task.identify(digest)
            if all(map(_is_known, awaited)) and not template.needs.ranks:
                load = submitter.session.loader.load
                values = [future.result() if future.done() else load(_reused[future]) for future in awaited]
                if result := task.look_up(functions.call_key(task.chore.command, values)):
                    return task.reuse(result)
        wrapper = submitter.work(functions.call_with_files)
        work = FunctionWithFiles(wrapper.code, name, wrapper.path, file_context=task.setting, file_op=task.chore)
        data, inputs = submitter.pack((fn, args, kwargs, awaited), {})
        return task.note(submitter.submit(replace(template, work=work), data, inputs, task.after))

    def command(
        self, submitter: Submitter, template: Template, after: _After, words: list[bytes]
    ) -> TaskFuture[CommandResult]:
        task = _FileTask(self, submitter, template, after)
        label = os.fsencode(name_of(Block(template, 0, 1, [pack_params(words)]), 0))
        work = CommandWithFiles(tuple((word,) for word in words), label=(label,), file_context=task.setting)
        task.template = replace(template, work=work)
        if self.cache:
            task.identify(key_of(words))
            task.chore = replace(task.chore, key=key_of("command", task.chore.command))
            if result := task.look_up(task.chore.key):
                streams = msgspec.msgpack.decode(result, type=tuple[bytes, bytes])
                return task.reuse(pack_value(CommandValue(0, 0, "", streams)))
        return task.note(submitter.submit(task.template, pack_params_and_file_ops([], [task.chore]), (), task.after))

    def map(self, calls: Iterator[TaskFuture[T]], deadline: float | None, buffersize: int | None) -> Iterator[T]:
        if self.outputs:
            raise InputError("outputs: every task of a map would write the same files; use submit for each")
        return _results(deque(islice(calls, buffersize)), calls, deadline)


def _results(futures: deque[TaskFuture[T]], more: Iterator[TaskFuture[T]], deadline: float | None) -> Iterator[T]:
    try:
        while futures:
            futures.extend(islice(more, 1))
            value = futures[0].result(deadline and deadline - monotonic())
            futures.popleft()
            yield value
    finally:
        for future in reversed(futures):
            future.cancel()


def _is_known(future: Any) -> bool:
    return future in _reused or (future.done() and not future.cancelled() and future.exception() is None)


class _FileTask:
    """One task's files."""

    def __init__(self, files: Files, submitter: Submitter, template: Template, after: _After) -> None:
        self.template, self._submitter = template, submitter
        here = working_directory()
        folder = os.path.normpath(os.path.join(here, template.cwd or b""))
        self._path = partial(_absolute, folder)
        self._producers = _producers.setdefault(self._submitter, {})
        self._catalog = Catalog.beside(here)
        self.setting = FileContext(self._catalog.folder, 0, (SiteStorage("", folder),))
        inputs, outputs = list(dict.fromkeys(files.inputs)), list(dict.fromkeys(files.outputs))
        if template.copies and (outputs or files.cache):
            raise InputError("copies of a task would write the same files, so it cannot have outputs or cache")
        self.chore = RunProgram(
            "", "", "", 0, list(map(InputFile, inputs)), outputs, {"": Program()}, cached=files.cache
        )
        if template.signal:  # Its next attempt goes on from what it has written.
            self.chore = replace(self.chore, checkpoints=tuple(outputs), warning=template.signal[0])
        makers = {name: self._producers.get(self._path(name)) for name in inputs}
        self.after = (*after, *dict.fromkeys(filter(None, makers.values())))
        missing = [name for name, maker in makers.items() if not maker and not os.path.exists(self._path(name))]
        if missing and not after and not template.when:
            names = ", ".join(map(os.fsdecode, missing))
            raise InputError(f"inputs: these do not exist, and no earlier task lists them as outputs: {names}")
        for name in outputs:
            other = self._producers.get(self._path(name))
            if other and not other.done() and other not in _reused and other not in self.after:
                raise InputError(
                    f'outputs: "{os.fsdecode(name)}" is an output of task {other.id} too, which has not ended'
                )

    def identify(self, work: str) -> None:
        template, chore = self.template, self.chore
        files = [file.name for file in chore.inputs], chore.outputs
        digest = key_of(
            work, files, self.setting.places[0].folder, template.env, template.needs.ranks, *digest_extras(template)
        )
        self.chore = replace(chore, command=digest)

    def look_up(self, key: str) -> bytes | None:
        if self.template.when or not all(map(_is_known, self.after)):
            return None
        record = self._catalog.get(key)
        if not record or not record.command or len(record.result) > limits.INLINE_BYTES:
            return None
        same = all(self._catalog.digest(self._path(name)) == digest for name, digest in record.inputs.items())
        return record.result if same and is_intact(record, self._catalog) else None

    def reuse(self, result: bytes) -> TaskFuture[Any]:
        future = self._submitter.submit(replace(self.template, reused=True), result, (), ())
        _reused[future] = result
        return self.note(future)

    def note(self, future: TaskFuture[Any]) -> TaskFuture[Any]:
        self._producers.update((self._path(name), future) for name in self.chore.outputs)
        return future


def _absolute(folder: bytes, name: bytes) -> bytes:
    return os.path.normpath(os.path.join(folder, name))
