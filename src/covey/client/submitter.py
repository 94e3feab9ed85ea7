"""Turns a program's calls and commands into tasks, and puts them in its session's outbox.

`base_template`, `work_for`, `pack_call` and `submit` run once for every task, so they are kept short.
"""

import os
import pickle
from collections.abc import Callable, Sequence
from threading import get_ident
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from covey.client.earlier_calls import EarlierCalls
from covey.client.environment import EnvironmentTracker, nesting_level, search_path, take_program_context
from covey.client.function_cache import FunctionCache
from covey.client.futures import FutureSubmission, TaskFuture
from covey.client.map_results import MapResults, MapSubmission
from covey.client.param_names import param_names_of
from covey.client.pickling import ATOMS, PickledFunction, ValuePacker, by_reference_if_shared
from covey.client.program import describe_program
from covey.client.session import TASK_BYTES, Session
from covey.client.submissions import Label, PendingCalls, PendingSubmission
from covey.client.worker_options import WorkerOptions
from covey.executors.task_context import current, template_of
from covey.model import limits
from covey.model.client_messages import DefineContext
from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Function, Needs, Template, Work
from covey.model.tree_messages import ReleaseCores
from covey.model.value_refs import is_pickle
from covey.model.volunteer_nodes import VOLUNTEER

Futures = Sequence[TaskFuture[Any]]

_EXISTING = Template(collect=True)
_EXISTING_ITEMS = Template(collect=True, bulk=True)


class Submitter:
    """Submits to one session. An Ensemble and all the executors that its `options` makes share one."""

    def __init__(self, session: Session, workers: WorkerOptions) -> None:
        self.session = session
        self.packer = ValuePacker(session.run)
        self._workers = workers
        self._initializer = workers.initializer
        if self._initializer and len(self._initializer) > limits.INLINE_BYTES:
            self._initializer = self.packer.store(self._initializer)
        self._functions = FunctionCache()
        # For each thread, the work that it has just been given and the futures from `put` in it, if it has any.
        self.sharing_work: dict[int, tuple[Function, Futures]] = {}
        self._last_work: Function | None = None
        self._environment: EnvironmentTracker | None = None
        self._is_nested = os.environ.get("COVEY_DIR") == session.run.path  # This process runs tasks of the same run.
        self._parent_task = 0  # The last of those tasks that has submitted any.
        self.campaign: EarlierCalls | None = None  # A driver that can be resumed asks this about every call first.
        self._keyed: dict[str, PendingSubmission] = {}  # Each has the one task with that key.
        # A session can wait for a task only once. These are the futures that may be asked for again, by key or by id.
        self._shared: WeakValueDictionary[str | int, TaskFuture[Any]] = WeakValueDictionary()

    def base_template(self) -> Template:
        """Return what every task submitted now starts from. It is the same object for as long as nothing changes."""
        if self._is_nested:
            self._note_parent_task()
        if self._environment is None:
            self._environment = self._define_context()
        return self._environment.refresh()

    def _define_context(self) -> EnvironmentTracker:
        """Tell the root this program's directory, environment, module path and settings."""
        with self.session.lock:
            context = take_program_context(self._initializer, describe_program(self._workers, self.packer.shrink))
            self.session.send(DefineContext(context))
            level = nesting_level() if self._is_nested else 0
            return EnvironmentTracker(Template(context=context.key, collect=True, level=level), context.path)

    def _note_parent_task(self) -> None:
        """Release the cores of the task that is submitting, since it is going to wait for what it submits."""
        task = current()
        id = task.id if task else int(os.environ.get("COVEY_TASK_ID", 0))
        if not id or id == self._parent_task:
            return
        self._parent_task = id
        self.session.send(ReleaseCores([(id, id + 1)]))
        if task:  # In the parent's own context, its tasks share its warm workers.
            parent = template_of(task)
            needs = Needs(software=parent.needs.software)
            base = Template(
                context=parent.context,
                needs=needs,
                collect=True,
                level=parent.level + 1,
                env=parent.env,
                cwd=parent.cwd,
            )
            self._environment = EnvironmentTracker(base, ())

    def work_for(self, function: Callable[..., Any]) -> Function:
        """Return a callable as work. It is the same object while the callable is unchanged, so tasks form one block."""
        if known := self._functions.get(function):
            return known
        if isinstance(function, str | list):
            raise TypeError(f"expected a function, got {function!r}; run a program with command()")
        assert self._environment
        began = perf_counter()
        pickled = PickledFunction(function, self.packer)
        added_path = tuple(entry for entry in search_path() if entry not in self._environment.path)
        work = Function(pickled.code, pickled.name, added_path, param_names=param_names_of(function))
        if self._last_work and work == self._last_work:  # A lambda in a loop is a new object with the same pickle.
            work = self._last_work
            self._functions.note_unchanged(pickled, perf_counter() - began)
        self._last_work = work
        if pickled.is_reusable:
            self._functions.add(function, pickled, work)
        if pickled.inputs:
            self.sharing_work[get_ident()] = work, pickled.inputs
        return work

    def take_inputs_of(self, work: Work) -> Futures:
        """Return the futures from `put` in the work that this thread has just been given. Its tasks take them."""
        given, inputs = self.sharing_work.pop(get_ident(), (None, ()))
        return inputs if given == work else ()

    def pack_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Futures = ()) -> tuple[bytes, Futures]:
        """Return a call's arguments as a value, and its function's `inputs` followed by the futures among them."""
        if ATOMS.issuperset(map(type, args)) and (not kwargs or ATOMS.issuperset(map(type, kwargs.values()))):
            data = pickle.dumps([args, kwargs] if kwargs else args, 5)
            if len(data) <= limits.INLINE_BYTES:
                return data, inputs
        elif self._is_nested:
            args = tuple(map(by_reference_if_shared, args))
            kwargs = {name: by_reference_if_shared(value) for name, value in kwargs.items()}
        data, inputs = self.packer.pack_call(args, kwargs, inputs)
        if not is_pickle(data):
            with self.session.lock:
                self.session.tasks.note_stored(data)
        return data, inputs

    def submit(
        self, template: Template, argument: bytes, inputs: Futures, after: Futures, label: Label | None = None
    ) -> TaskFuture[Any]:
        """Submit one task, which takes the results of `inputs` and also waits for `after`.

        Tasks with the very same template object must have the same `after`, since they may join one submission.
        """
        session = self.session
        if (inputs or after) and (held := self._hold_for_calls(template, argument, inputs, after)):
            return held
        with session.lock:
            session.admit()
            if template.key and (known := self.future_with(template.key)):
                return known
            submission = session.growing
            if (
                type(submission) is not FutureSubmission
                or submission.template is not template
                or submission.takes != inputs
            ):
                submission = FutureSubmission(session, template)
                self._begin(submission, inputs, after)
            future: TaskFuture[Any] = TaskFuture(submission, len(submission.args))
            submission.futures.append(future)
            submission.args.append(argument)
            if label:
                self._label(submission, label, 1)
            if template.key:
                self._keyed[template.key] = submission
                self._shared[template.key] = future
            session.note_growth(TASK_BYTES + len(argument))
        return future

    def _hold_for_calls(
        self, template: Template, argument: bytes, inputs: Futures, after: Futures
    ) -> TaskFuture[Any] | None:
        """Return the future of a task that must wait here for method calls, or None if it can be submitted now."""
        _refuse_for_volunteers(template, inputs)
        calls = [future for future in (*inputs, *after) if not future._is_known_to_root]
        if not calls:
            return None
        from covey.client.actors.held_tasks import HeldFuture, have_succeeded, wait_for_success

        def submit(submission: FutureSubmission) -> None:
            self._begin(submission, inputs, after)
            submission.args.append(argument)
            self.session.note_growth(TASK_BYTES + len(argument))

        if have_succeeded(calls):
            return None
        if template.key:  # The next call with this key must find its task.
            wait_for_success(calls)
            return None
        with self.session.lock:
            self.session.admit()
        return HeldFuture(self.session, template, calls, submit)

    def _wait_for_calls(self, futures: Futures) -> None:
        if calls := [future for future in futures if not future._is_known_to_root]:
            from covey.client.actors.held_tasks import wait_for_success

            wait_for_success(calls)

    def recall(
        self,
        template: Template,
        after: Futures,
        function: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        outputs: tuple[bytes, ...] = (),
    ) -> TaskFuture[Any] | Label | None:
        """Return a future of the task that a call has already, if it has. Otherwise return the label for a new one."""
        if template.key and (known := self.future_with(template.key)):
            return known
        return self.campaign.call(template, after, function, args, kwargs, outputs) if self.campaign else None

    def command_as_arguments(self, template: Template, argv: list[bytes]) -> tuple[object, ...]:
        """Return what `recall` takes as the arguments of a command."""
        return (*argv, *self.campaign.variables_of_command(template, argv)) if self.campaign else ()

    def future_with(self, key: str) -> TaskFuture[Any] | None:
        """Return a future of the task that this session has submitted with a key, if it has."""
        with self.session.lock:
            if key not in self._keyed:
                return None
            if (future := self._shared.get(key)) is None:  # It has ended, and nothing has kept its result.
                future = self.rejoin(self._keyed[key].first, self._keyed[key].serial)
            return future

    def rejoin(self, id: int, serial: int = 0, long_lived: Needs | None = None) -> TaskFuture[Any]:
        """Return a future of a task that exists, without waiting for the root.

        An actor or a service must come with its needs, from which the session knows not to wait for its end.
        """
        session = self.session
        template = Template(collect=True, needs=long_lived) if long_lived else _EXISTING
        with session.lock:
            session.admit()
            if (known := self._shared.get(id)) is not None:
                return known
            submission = session.growing
            if (
                type(submission) is not FutureSubmission
                or submission.template is not template
                or submission.existing + submission.count != id
                or serial
                or submission.serial
            ):
                submission = FutureSubmission(session, template)
                submission.existing = submission.first = id
                submission.serial = serial
                session.add(submission)
            future: TaskFuture[Any] = TaskFuture(submission, submission.count)
            submission.futures.append(future)
            submission.count += 1
            self._shared[id] = future
            session.note_growth(TASK_BYTES)
        return future

    def extend_map_by_existing(self, results: MapResults, first: int, count: int) -> None:
        """Make tasks that exist the next ones of a map."""
        with self.session.lock:
            submission = MapSubmission(results, _EXISTING_ITEMS)
            submission.existing = first
            submission.count = count
            self.session.add(submission)
            self.session.growing = None
            results.size += count
            self.session.note_growth(TASK_BYTES)

    def extend_map(
        self,
        results: MapResults,
        template: Template,
        args: list[bytes],
        inputs: Futures,
        after: Futures,
        label: Label | None = None,
    ) -> None:
        """Submit the next tasks of a map, one for each of `args`."""
        if inputs or after:
            _refuse_for_volunteers(template, inputs)
            self._wait_for_calls((*inputs, *after))
        session = self.session
        with session.lock:
            session.admit()
            submission = session.growing
            if type(submission) is not MapSubmission or submission.results is not results or submission.takes != inputs:
                submission = MapSubmission(results, template)
                self._begin(submission, inputs, after)
            submission.args += args
            results.size += len(args)
            if label:
                self._label(submission, label, len(args))
            session.note_growth(TASK_BYTES * len(args) + sum(map(len, args)))

    def extend_map_by_range(
        self,
        results: MapResults,
        template: Template,
        indices: range,
        inputs: Futures,
        after: Futures,
        label: Label | None = None,
    ) -> None:
        """Submit the next tasks of a map over a range, as one block that costs the same whatever its length."""
        _refuse_for_volunteers(template, inputs)
        self._wait_for_calls((*inputs, *after))
        with self.session.lock:
            self.session.admit()
            submission = MapSubmission(results, template)
            submission.index = indices.start, indices.step
            submission.count = len(indices)
            self._begin(submission, inputs, after)
            results.size += len(indices)
            if label:
                self._label(submission, label, len(indices))
            self.session.note_growth(TASK_BYTES)

    def _label(self, submission: PendingSubmission, label: Label, count: int) -> None:
        """Say which calls the newest tasks of a submission stand for."""
        if submission.calls is None:
            submission.calls = PendingCalls(label)
            submission.serial = self.session.serial_base + submission.number
        submission.calls.add(label, count)

    def _begin(self, submission: PendingSubmission, inputs: Futures, after: Futures) -> None:
        """Give a new submission its dependencies, and put it in the outbox."""
        reference_to = self.session.reference_to
        if inputs:
            submission.takes = tuple(inputs)
            submission.shared_keys = [future._shared for future in inputs if future._shared] or None
            submission.inputs = self._as_inputs([future for future in inputs if future._has_task])
        awaited = [future for future in after if future._has_task and future._is_known_to_root] if after else []
        awaited += [future for future in (*inputs, *after) if future._is_awaited]
        if awaited:
            submission.after = _as_runs([reference_to(future) for future in awaited])
        if not submission.template.keep:
            self.session.has_unkept_results = True
        self.session.add(submission)

    def _as_inputs(self, futures: Futures) -> tuple[tuple[int, bytes | None], ...]:
        """Name each task, with a short value for its result if that is here. It spares the root looking for it."""
        inputs = []
        room = limits.CARRIED_BYTES
        for future in futures:
            is_carried = room > 0 or not future._is_known_to_root
            value = future._value if future._exception is None and is_carried else None
            if value and len(value) > limits.REFERENCE_BYTES:
                value = future._reference = future._reference or self.packer.store(value)
            room -= len(value or b"")
            inputs.append((self.session.reference_to(future), value))
        return tuple(inputs)


def _refuse_for_volunteers(template: Template, inputs: Futures) -> None:
    if template.needs.site == VOLUNTEER and any(future._is_awaited for future in inputs):
        raise InputError("volunteers cannot reach an actor or a service, so a task for their site cannot be given one")


def _as_runs(references: list[int]) -> tuple[tuple[int, int], ...]:
    """Return the first and the count of each run of consecutive ids, and likewise of negated numbers."""
    ids = merge_spans((id, id + 1) for id in references if id > 0)
    numbers = merge_spans((-negated, -negated + 1) for negated in references if negated < 0)
    return (*((first, end - first) for first, end in ids), *((-first, end - first) for first, end in numbers))
