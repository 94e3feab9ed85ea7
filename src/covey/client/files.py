"""Views whose tasks have `inputs`, `outputs` or `cache`.

A cached call is looked up here if all that it depends on is known, and is then never sent to a node. Otherwise its
node looks it up, once its inputs exist.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from covey.client.contexts import working_directory
from covey.client.futures import TaskFuture
from covey.client.submitter import Submitter
from covey.client.views import View, words_to_run
from covey.executors.files import functions
from covey.executors.files.fingerprints import fingerprint
from covey.executors.files.work import is_intact
from covey.model import limits
from covey.model.chores import Input, Place, Program, Run, Setting
from covey.model.commands import name_of, pack_values
from covey.model.errors import InputError
from covey.model.options import to_bytes
from covey.model.records import COMMAND, CommandValue
from covey.model.tasks import Block, Command, Template
from covey.store.catalog import Catalog, key_of
from covey.store.results import CommandResult
from covey.system.channel import encode

T = TypeVar("T")
_producers: WeakKeyDictionary[Submitter, dict[bytes, TaskFuture[Any]]] = WeakKeyDictionary()
_reused: WeakKeyDictionary[TaskFuture[Any], bytes] = WeakKeyDictionary()  # with each one's result, as a run holds it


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


_PARSERS: dict[str, Callable[[object], Any]] = {"inputs": _paths, "outputs": _paths, "cache": _flag}


class FileView(View):
    def __init__(self, plain: View, files: dict[str, Any] | None = None) -> None:
        super().__init__(plain._submitter, plain._options, plain._after, plain)
        self._plain, self._files = plain, files or {key: parse(None) for key, parse in _PARSERS.items()}

    def options(self, **options: Any) -> View:
        files = self._files.copy()
        for key in _PARSERS.keys() & options.keys():
            try:
                files[key] = _PARSERS[key](options.pop(key))
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
        plain = self._plain.options(**options)
        return FileView(plain, files) if any(files.values()) else plain

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        submitter, base = self._submitter, self._submitter.base()
        name = str(getattr(fn, "__qualname__", None) or type(fn).__qualname__)
        task = _Filing(self, replace(self._template(base, Command()), work=replace(submitter.work(fn), name=name)))
        awaited: list[Any] = []
        if task.cached:
            try:
                digest, awaited = fingerprint((fn, args, sorted(kwargs.items())))
            except Exception:  # It cannot be sent either, and will fail with the reason.
                return self._plain.submit(fn, *args, **kwargs)
            task.identify(digest)
            if all(map(_is_known, awaited)) and not task.template.needs.ranks:
                key = functions.call_key(task.chore.command, [self._value(future) for future in awaited])
                if result := task.look_up(key):
                    return task.reuse(result)
        files = encode((task.setting, task.chore))
        template = replace(task.template, work=replace(submitter.work(functions.call), name=name, files=files))
        data, inputs = submitter.pack((fn, args, kwargs, awaited), {})
        return task.note(submitter.submit(template, data, inputs, task.after))

    def _value(self, future: Any) -> Any:
        return future.result() if future.done() else self._submitter.session.loader.load(_reused[future])

    def command(self, command: str | Sequence[object]) -> TaskFuture[CommandResult]:
        words = words_to_run(command)
        task = _Filing(self, self._template(self._submitter.base(), Command()))
        label = os.fsencode(name_of(Block(task.template, 0, 1, [pack_values(words)]), 0))
        work = Command(tuple((word,) for word in words), label=(label,), setting=encode(task.setting))
        task.template = replace(task.template, work=work)
        if task.cached:
            task.identify(key_of(words))
            task.chore = replace(task.chore, key=key_of("command", task.chore.command))
            if result := task.look_up(task.chore.key):
                streams = msgspec.msgpack.decode(result, type=tuple[bytes, bytes])
                return task.reuse(COMMAND + encode(CommandValue(0, 0, "", streams)))
        return task.note(self._submitter.submit(task.template, pack_values([encode([task.chore])]), (), task.after))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        if self._files["outputs"]:
            raise InputError("outputs: every task of a map would write the same files; use submit for each")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else monotonic() + timeout
        calls = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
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


class _Filing:
    """One task's files."""

    def __init__(self, view: FileView, template: Template) -> None:
        self.template, self.cached, self._submitter = template, view._files["cache"], view._submitter
        here = working_directory()
        folder = os.path.normpath(os.path.join(here, template.cwd or b""))
        self._path = partial(_absolute, folder)
        self._producers = _producers.setdefault(self._submitter, {})
        self._catalog = Catalog.beside(here)
        self.setting = Setting(self._catalog.folder, 0, (Place("", folder),))
        inputs, outputs = (list(dict.fromkeys(view._files[key])) for key in ("inputs", "outputs"))
        if template.copies and (outputs or self.cached):
            raise InputError("copies of a task would write the same files, so it cannot have outputs or cache")
        self.chore = Run("", "", "", 0, list(map(Input, inputs)), outputs, {"": Program()}, cached=self.cached)
        if template.signal:  # Its next attempt goes on from what it has written.
            self.chore = replace(self.chore, checkpoints=tuple(outputs), warning=template.signal[0])
        makers = {name: self._producers.get(self._path(name)) for name in inputs}
        self.after = (*view._after, *dict.fromkeys(filter(None, makers.values())))
        missing = [name for name, maker in makers.items() if not maker and not os.path.exists(self._path(name))]
        if missing and not view._after and not template.when:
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
        digest = key_of(work, files, self.setting.places[0].folder, template.env, template.needs.ranks)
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
