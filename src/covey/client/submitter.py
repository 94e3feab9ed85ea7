"""Turns calls and commands into tasks, as seen from where the program stands."""

import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from covey.client.environment import EnvironmentTracker, code_edition, nesting_level, search_path, take_context
from covey.client.futures import FutureSubmission, TaskFuture
from covey.client.map_results import MapResults, MapSubmission
from covey.client.pickling import ATOMS, Pickled, pickle_call
from covey.client.session import TASK_BYTES, Session
from covey.client.submissions import PendingSubmission
from covey.data.value_files import ValueWriter
from covey.executors.task_context import current, template_of
from covey.model import limits
from covey.model.client_messages import DefineContext
from covey.model.id_ranges import merge_spans
from covey.model.nodes import ROOT
from covey.model.task_spec import Function, Template
from covey.model.tree_messages import LEND, Mark

Futures = Sequence[TaskFuture[Any]]
_FUNCTIONS = 256  # whose pickles are kept


class Submitter:
    def __init__(self, session: Session, initializer: bytes | None) -> None:
        self.session = session
        self._values = ValueWriter(session.run, ROOT)
        self._initializer = initializer and self._values.shrink(initializer)
        self._functions: dict[int, tuple[Pickled, Function]] = {}
        self._last: Function | None = None
        self._nested = os.environ.get("COVEY_DIR") == session.run.path
        self._surroundings: EnvironmentTracker | None = None
        self._lender = 0

    def base(self) -> Template:
        """What every task that is submitted now starts from. The same object for as long as that is the same."""
        if self._nested:
            self._lend()
        if self._surroundings is None:
            with self.session.lock:
                edition = None if self.session.owner else code_edition()  # An owner's workers are all new.
                context = take_context(search_path(), self._initializer, edition)
                self.session.send(DefineContext(context))
                base = Template(context=context.key, collect=True, level=nesting_level() if self._nested else 0)
                self._surroundings = EnvironmentTracker(base, context.path)
        return self._surroundings.refresh()

    def _lend(self) -> None:
        """A task that submits tasks is going to wait for them, so they may use its cores."""
        task = current()
        id = task.id if task else int(os.environ.get("COVEY_TASK_ID", 0))
        if id and id != self._lender:
            self._lender = id
            self.session.send(Mark([(id, id + 1)], LEND))
            if task:  # In its own context, they share its warm workers.
                own = template_of(task)
                base = Template(context=own.context, collect=True, level=own.level + 1, env=own.env, cwd=own.cwd)
                self._surroundings = EnvironmentTracker(base, ())

    def work(self, function: Callable[..., Any]) -> Function:
        """The same object for as long as the function is the same, so that its tasks form one block."""
        known = self._functions.get(id(function))
        if known and known[0].is_current():
            return known[1]
        if isinstance(function, str | list):
            raise TypeError(f"expected a function, got {function!r}; run a program with command()")
        assert self._surroundings
        pickled = Pickled(function)
        path = tuple(entry for entry in search_path() if entry not in self._surroundings.path)
        work = Function(self._values.shrink(pickled.code), pickled.name, path)
        work = self._last = self._last if self._last and work == self._last else work
        if len(self._functions) >= _FUNCTIONS:
            self._functions.clear()
        if pickled.is_reusable:
            self._functions[id(function)] = pickled, work
        return work

    def pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bytes, Futures]:
        inputs: Futures = ()
        if ATOMS.issuperset(map(type, args)) and (not kwargs or ATOMS.issuperset(map(type, kwargs.values()))):
            data = pickle.dumps([args, kwargs] if kwargs else args, 5)
        else:
            data, inputs = pickle_call(args, kwargs, self.session.run.path)
        return data if len(data) <= limits.INLINE_BYTES else self._values.store(data), inputs

    def submit(self, template: Template, data: bytes, inputs: Futures, after: Futures) -> TaskFuture[Any]:
        """Tasks with the very same template have the same `after` too."""
        session = self.session
        with session.lock:
            session.admit()
            bundle = session.open
            if inputs or type(bundle) is not FutureSubmission or bundle.template is not template:
                bundle = FutureSubmission(session, template)
                self._begin(bundle, inputs, after)
            future: TaskFuture[Any] = TaskFuture(bundle, len(bundle.args))
            bundle.futures.append(future)
            bundle.args.append(data)
            session.grown(TASK_BYTES + len(data))
        return future

    def extend(
        self, stream: MapResults, template: Template, args: list[bytes], inputs: Futures, after: Futures
    ) -> None:
        session = self.session
        with session.lock:
            session.admit()
            bundle = session.open
            if inputs or type(bundle) is not MapSubmission or bundle.stream is not stream:
                bundle = MapSubmission(stream, template)
                self._begin(bundle, inputs, after)
            bundle.args += args
            stream.size += len(args)
            session.grown(TASK_BYTES * len(args) + sum(map(len, args)))

    def extend_by_range(self, stream: MapResults, template: Template, indices: range, after: Futures) -> None:
        """As one block, which costs the same whatever its length."""
        with self.session.lock:
            self.session.admit()
            bundle = MapSubmission(stream, template)
            bundle.index, bundle.count = (indices.start, indices.step), len(indices)
            self._begin(bundle, (), after)
            stream.size += len(indices)
            self.session.grown(TASK_BYTES)

    def _begin(self, bundle: PendingSubmission, inputs: Futures, after: Futures) -> None:
        name = self.session.reference
        if inputs:
            bundle.inputs = tuple([(name(f), f._value if f._exception is None else None) for f in inputs])
        if after:
            ids = [name(future) for future in after]
            spans = merge_spans((id, id + 1) for id in ids if id > 0)
            own = merge_spans((-id, 1 - id) for id in ids if id < 0)
            bundle.after = (
                *((first, end - first) for first, end in spans),
                *((-first, end - first) for first, end in own),
            )
        self.session.add(bundle)
