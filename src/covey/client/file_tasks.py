"""Submits the tasks of a Python program that have `inputs`, `outputs` or `cache`.

A task waits for the earlier ones that list its inputs as their outputs. A cached task is looked up here if all that it
depends on is known, and is then never sent to a node. Otherwise its node looks it up, once its inputs exist.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from covey.client.environment import working_directory
from covey.client.futures import TaskFuture
from covey.client.param_names import param_names_of
from covey.client.submissions import Label
from covey.client.submitter import Submitter
from covey.data.loader import CommandResult
from covey.executors.function.with_files import call_key, call_with_files
from covey.files.catalog import Catalog, key_of
from covey.files.fingerprints import fingerprint
from covey.files.first_fingerprints import first_fingerprint
from covey.files.outputs import is_intact
from covey.model import limits
from covey.model.commands import HIDDEN_FAILURES, name_of, pack_params, pack_params_and_file_ops
from covey.model.errors import InputError
from covey.model.file_ops import FileContext, InputFile, Program, RunProgram, SiteStorage
from covey.model.option_parsers import to_bytes
from covey.model.options import digest_extras
from covey.model.task_spec import Block, CommandWithFiles, FunctionWithFiles, Template, Work
from covey.model.value_refs import CommandValue, pack_value
from covey.store.hidden_failures import warning_about
from covey.store.nfs import exists_afresh, is_nfs_like
from covey.store.run_directory import RunDir

T = TypeVar("T")
_Futures = tuple[TaskFuture[Any], ...]

_producers: WeakKeyDictionary[Submitter, dict[bytes, TaskFuture[Any]]] = WeakKeyDictionary()
"""For each submitter, the last task that lists each absolute path as an output."""

_reused_results: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
"""The results of the futures that were found in the catalog. They are known before the root has answered."""


class FileOptions(msgspec.Struct, frozen=True):
    """An executor's `inputs`, `outputs` and `cache`, and the ways of submitting a task that has them."""

    inputs: tuple[bytes, ...] = ()
    outputs: tuple[bytes, ...] = ()
    cache: bool = False

    def submit_call(
        self, submitter: Submitter, template: Template, after: _Futures, fn: Callable[..., T], args: Any, kwargs: Any
    ) -> TaskFuture[T]:
        """Submit `fn(*args, **kwargs)`, wrapped in a call that sees to its files."""
        name = str(getattr(fn, "__qualname__", None) or type(fn).__qualname__)
        task = _FileTask(self, submitter, template, after)
        if (future := task.recall(fn, args, kwargs)) is not None:
            return future
        awaited: list[Any] = []  # The futures among its arguments.
        if self.cache:
            call = fn, args, sorted(kwargs.items())
            try:
                digest, awaited = fingerprint(call)
            except Exception:  # It cannot be pickled. Sent as a plain call, it fails with the reason.
                argument, inputs = submitter.pack_call(args, kwargs)
                return submitter.submit(template, argument, inputs, after, task.label)
            task.identify(digest)
            key, awaited = task.find_record(call, awaited)
            # Each rank of an MPI task has a record of its own, which only its worker looks up.
            if key and not template.needs.ranks and (result := task.look_up(key)):
                return task.reuse(replace(submitter.work_for(fn), name=name), result)
        wrapper = submitter.work_for(call_with_files)
        work = FunctionWithFiles(
            wrapper.code,
            name,
            wrapper.path,
            param_names=param_names_of(fn),
            file_context=task.file_context,
            file_op=task.file_op,
        )
        argument, inputs = submitter.pack_call((fn, args, kwargs, awaited), {})
        return task.submit(work, argument, inputs)

    def submit_command(
        self, submitter: Submitter, template: Template, after: _Futures, argv: list[bytes]
    ) -> TaskFuture[CommandResult]:
        from covey.formats.shell_watching import watched_patterns

        task = _FileTask(self, submitter, template, after)
        if (future := task.recall(None, submitter.command_as_arguments(template, argv), None)) is not None:
            return future
        label = os.fsencode(name_of(Block(template, 0, 1, [pack_params(argv)]), 0))
        patterns = tuple((argument,) for argument in argv)
        work = CommandWithFiles(patterns, label=(label,), file_context=task.file_context)
        file_op = task.file_op
        if self.cache:
            task.identify(key_of(argv))
            file_op = replace(task.file_op, key=key_of("command", task.file_op.command))
            if printed := task.look_up(file_op.key):
                streams = msgspec.msgpack.decode(printed, type=tuple[bytes, bytes])
                return task.reuse(work, pack_value(CommandValue(0, 0, "", streams)))
        if self.outputs:
            work = replace(work, argv=watched_patterns(patterns))
        future = task.submit(work, pack_params_and_file_ops([], [file_op]), ())
        if work.argv != patterns:
            future.add_done_callback(partial(_warn_of_hidden_failure, submitter.session.run, os.fsdecode(label)))
        return future

    def map(self, futures: Iterator[TaskFuture[T]], deadline: float | None, buffersize: int | None) -> Iterator[T]:
        """Return an iterator over the results of `futures`, which submits each task as it is asked for its future."""
        if self.outputs:
            raise InputError("outputs: every task of a map would write the same files; use submit for each")
        return _results_in_order(deque(islice(futures, buffersize)), futures, deadline)


def _warn_of_hidden_failure(run: RunDir, name: str, future: Any) -> None:
    if run.has(f"{HIDDEN_FAILURES}/{future.id}") and _is_known(future):
        print(warning_about(run, {future.id: name}), file=sys.stderr)


def with_file_option(files: FileOptions | None, name: str, value: object) -> FileOptions | None:
    """Return these options with one of them set to what a user gave, or None if all then have their defaults."""
    parsed = _parse_switch(value) if name == "cache" else _parse_paths(value)
    changed = replace(files or FileOptions(), **{name: parsed})
    return None if changed == FileOptions() else changed


def _parse_paths(value: object) -> tuple[bytes, ...]:
    if value is None:
        return ()
    items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    paths = tuple(map(to_bytes, items))
    if not all(paths):
        raise InputError("a path is empty")
    return paths


def _parse_switch(value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"expected True or False, got {value!r}")
    return bool(value)


def _results_in_order(
    submitted: deque[TaskFuture[T]], more: Iterator[TaskFuture[T]], deadline: float | None
) -> Iterator[T]:
    """Yield each result, and submit one more task for each. Cancel those that are left when the iteration ends."""
    try:
        while submitted:
            submitted.extend(islice(more, 1))
            result = submitted[0].result(None if deadline is None else deadline - monotonic())
            submitted.popleft()
            yield result
    finally:
        for future in reversed(submitted):
            future.cancel()


def _is_known(future: Any) -> bool:
    """Return whether a task has succeeded, or is sure to because it is reused."""
    return future in _reused_results or (future.done() and not future.cancelled() and future.exception() is None)


def _known_result(submitter: Submitter, future: Any) -> Any:
    return future.result() if future.done() else submitter.session.loader.load(_reused_results[future])


class _FileTask:
    """One task on its way to being submitted or reused: its file operation, and the tasks that it waits for."""

    def __init__(self, files: FileOptions, submitter: Submitter, template: Template, after: _Futures) -> None:
        self._submitter = submitter
        self._template = template
        self._producers = _producers.setdefault(submitter, {})
        here = working_directory()
        self._folder = os.path.normpath(os.path.join(here, template.cwd or b""))
        self._catalog = Catalog.beside(here)
        self.file_context = FileContext(self._catalog.folder, 0, (SiteStorage("", self._folder),))
        self.file_op = _file_op(files, template)

        self._made_by = {file.name: self._producer_of(self._path(file.name)) for file in self.file_op.inputs}
        self._given_after = after
        self._after = (*after, *dict.fromkeys(filter(None, self._made_by.values())))
        self.label: Label | None = None

    def _producer_of(self, path: bytes) -> TaskFuture[Any] | None:
        campaign = self._submitter.campaign
        return self._producers.get(path) or (campaign.writer_of(path) if campaign else None)

    def recall(self, function: object, args: Any, kwargs: Any) -> TaskFuture[Any] | None:
        """Return a future of the task that this call has already, if it has.

        Otherwise raise InputError if an input will never exist, or if another task may write an output meanwhile.
        """
        must_exist = not self._given_after and not self._template.when  # Any other dependency might yet write them.
        outputs = tuple(map(self._path, self.file_op.outputs))
        late_inputs: list[bytes] = []
        if campaign := self._submitter.campaign:  # An input counts by the task that writes it, or else by its content.
            sources: dict[bytes, object] = dict(self._made_by)
            for name, producer in self._made_by.items():
                if producer or self._path(name) in outputs:
                    continue
                if not must_exist and campaign.is_late_input(self._path(name)):
                    late_inputs.append(self._path(name))
                else:
                    sources[name] = self._digest(name)
            args = (args, sources, self.file_op.outputs)
        found = self._submitter.recall(self._template, self._given_after, function, args, kwargs, outputs)
        if isinstance(found, TaskFuture):
            self._note_outputs(found)
            return found
        if campaign and found:
            kind, digests, replaced, files = found
            self.label = kind, digests, replaced, files._replace(late_inputs=tuple(late_inputs))
            for name, producer in self._made_by.items():
                if producer:
                    campaign.require_intact(self._path(name), producer)
        if must_exist:
            self._require_to_exist([name for name, producer in self._made_by.items() if not producer])
        for name in self.file_op.outputs:
            self._require_no_other_writer(name)
        return None

    def _digest(self, name: bytes) -> str | None:
        return self._catalog.digest(self._path(name))

    def _path(self, name: bytes) -> bytes:
        return os.path.normpath(os.path.join(self._folder, name))

    def _require_to_exist(self, inputs: list[bytes]) -> None:
        if missing := [os.fsdecode(name) for name in inputs if not exists_afresh(self._path(name), self._folder)]:
            names = ", ".join(missing)
            raise InputError(f"inputs: these do not exist, and no earlier task lists them as outputs: {names}")

    def _require_no_other_writer(self, output: bytes) -> None:
        other = self._producers.get(self._path(output))
        if other and not other.done() and other not in _reused_results and other not in self._after:
            name = os.fsdecode(output)
            raise InputError(f'outputs: "{name}" is an output of task {other.id} too, which has not ended')

    def identify(self, work_digest: str) -> None:
        """Give the file operation its digest. Catalogs hold these, so what is hashed must not change."""
        template = self._template
        files = [file.name for file in self.file_op.inputs], self.file_op.outputs
        digest = key_of(work_digest, files, self._folder, template.env, template.needs.ranks, *digest_extras(template))
        self.file_op = replace(self.file_op, command=digest)

    def find_record(self, call: object, awaited: list[Any]) -> tuple[str, list[Any]]:
        """Return a call's key in the catalog, or "" if it has no record so far, and the futures that its worker hashes.

        If only release 0.1.0 has left a record, the call is identified as that release did it.
        """
        if key := self._recorded_key(awaited):
            return key, awaited
        file_op = self.file_op
        if self._catalog.may_have_first_fingerprints and all(map(_is_known, awaited)):
            with suppress(Exception):  # That release could not hash all that can be hashed now.
                first_digest, first_awaited = first_fingerprint(call)
                self.identify(first_digest)
                if key := self._recorded_key(first_awaited):
                    return key, first_awaited
        self.file_op = file_op
        return "", awaited

    def _recorded_key(self, awaited: list[Any]) -> str:
        if not all(map(_is_known, awaited)):
            return ""
        results = [_known_result(self._submitter, future) for future in awaited]
        key = call_key(self._catalog, self.file_op.command, results)
        return key if self._catalog.has(key) else ""

    def look_up(self, key: str) -> bytes | None:
        """Return the result in the catalog's record, if it can be told by now that the record is up to date."""
        if self._template.when or not all(map(_is_known, self._after)):
            return None
        record = self._catalog.get(key)
        if not record or not record.command or len(record.result) > limits.INLINE_BYTES:
            return None
        if any(self._catalog.digest(self._path(name)) != digest for name, digest in record.inputs.items()):
            return None
        return record.result if is_intact(record, self._catalog) else None

    def submit(self, work: Work, argument: bytes, inputs: Iterable[TaskFuture[Any]]) -> TaskFuture[Any]:
        future = self._submitter.submit(
            replace(self._template, work=work), argument, tuple(inputs), self._after, self.label
        )
        if is_nfs_like(self._folder):
            future._submission.output_folders = {os.path.dirname(self._path(name)) for name in self.file_op.outputs}
        self._note_outputs(future)
        return future

    def reuse(self, work: Work, result: bytes) -> TaskFuture[Any]:
        """Submit a task that the root only records as done, with this result."""
        future = self._submitter.submit(replace(self._template, work=work, reused=True), result, (), (), self.label)
        _reused_results[future] = result
        self._note_outputs(future)
        return future

    def _note_outputs(self, future: TaskFuture[Any]) -> None:
        for name in self.file_op.outputs:
            self._producers[self._path(name)] = future


def _file_op(files: FileOptions, template: Template) -> RunProgram:
    """Return the operation that runs a task with these files. It has no key or digest yet."""
    if template.replication and (files.outputs or files.cache):
        raise InputError("copies of a task would write the same files, so it cannot have outputs or cache")
    inputs = [InputFile(name) for name in dict.fromkeys(files.inputs)]
    outputs = list(dict.fromkeys(files.outputs))
    file_op = RunProgram(
        label="",
        key="",
        command="",
        since=0,
        inputs=inputs,
        outputs=outputs,
        programs={"": Program()},
        cached=files.cache,
    )
    if template.signal:  # Once it has been warned, its next attempt goes on from what it has written.
        signal_number, _ = template.signal
        file_op = replace(file_op, checkpoints=tuple(outputs), warning=signal_number)
    return file_op
