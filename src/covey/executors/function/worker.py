"""A process that runs Python functions for a launcher: on its main thread, on many threads, or as an MPI rank."""

import os
import pickle
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from time import time
from typing import Any

import msgspec

from covey.data.loader import Loader
from covey.data.value_files import Unstorable, ValueWriter
from covey.executors import task_context as calls
from covey.executors.environment import overlay
from covey.executors.function.protocol import (
    CURRENT,
    DATA,
    FINISHED,
    FULL,
    HALT,
    PROGRESS,
    TAIL,
    AddThread,
    Batch,
    Init,
    Ready,
    ResultBuffer,
    Stopped,
    task_at,
)
from covey.model import limits
from covey.model.errors import RunError
from covey.model.task_spec import Block, Failure, Function, Template
from covey.store.run_directory import RunDir
from covey.system.channel import receive_blocking, send_blocking
from covey.system.usage import WORTH_METERING, OwnMeter

decode_order = msgspec.msgpack.Decoder(Init | Batch | AddThread).decode
_IMMUTABLE = (int, float, str, bytes, tuple, frozenset, type(None))
_NONE = pickle.dumps(None, 5)
_FRAMES = 100  # of a traceback, the innermost, that travel. Pickle recurses into each.


class Worker:
    """What all the tasks in a process share."""

    def __init__(self, greeting: Init) -> None:
        self.greeting = greeting
        run = RunDir(greeting.dir)
        self.loader, self.values = Loader(run), ValueWriter(run, greeting.node)
        if not greeting.shared:
            from covey.data.remote_import import install_remote_importer

            self.loader = install_remote_importer(greeting.dir)
        self.function = lru_cache(256)(self._function)
        self._initialized: dict[str, Any] = {}
        self._broken: BaseException | None = None
        self._cpus: tuple[int, ...] = ()
        for stream in (sys.stdout, sys.stderr, sys.stdout.buffer, sys.stderr.buffer):
            stream.close = stream.flush  # type: ignore[method-assign]  # The next task needs it too.
        sys.path[:] = dict.fromkeys([*map(os.fsdecode, greeting.path), *sys.path])
        try:
            os.chdir(greeting.cwd)
            if greeting.initializer:
                self._initialize(greeting.initializer)
        except BaseException as error:
            self._broken = error

    def _initialize(self, data: bytes) -> None:
        initializer, args = self.loader.load(data)
        namespaces = [(namespace, namespace.copy()) for namespace in calls.here.namespaces]
        calls.here.namespaces.clear()
        initializer(*args)
        self.greeting = msgspec.structs.replace(self.greeting, cwd=os.getcwdb())
        # Each pickled function brings its own copy of __main__. They must all see what the initializer has set up.
        for namespace, before in namespaces:
            for name, value in namespace.items():
                rebound = name not in before or before[name] is not value
                if rebound or not (isinstance(value, _IMMUTABLE) or callable(value)):
                    self._initialized[name] = value

    def _function(self, work: Function) -> Callable[..., Any]:
        if self._broken:
            raise RunError(f"the worker's initializer failed: {self._broken!r}") from self._broken
        sys.path[:0] = [path for path in map(os.fsdecode, work.path) if path not in sys.path]
        function: Callable[..., Any] = self.load(work.code)
        return function

    def load(self, data: bytes) -> Any:
        value = self.loader.load(data)
        self.share_globals()
        return value

    def share_globals(self) -> None:
        while calls.here.namespaces:
            calls.here.namespaces.pop().update(self._initialized)

    def dump(self, value: object) -> bytes:
        try:
            data = pickle.dumps(value, 5)
        except (pickle.PicklingError, AttributeError, TypeError):
            import cloudpickle

            data = cloudpickle.dumps(value, 5)
        return self.values.shrink(data)

    def describe(self, error: BaseException, plainly: bool = False) -> Failure:
        import traceback

        from tblib import pickling_support

        from covey.files.errors import StagingError

        if isinstance(error, StagingError):
            return error.failure
        if isinstance(error, Unstorable):
            return Failure("lost", str(error))
        while error.__traceback__ and error.__traceback__.tb_next and _is_ours(error.__traceback__.tb_frame):
            error.__traceback__ = error.__traceback__.tb_next
        text = "".join(traceback.format_exception(error)).encode(errors="replace")
        detail = traceback.format_exception_only(error)[0].strip().encode(errors="replace")[:300]
        for _ in list(traceback.walk_tb(error.__traceback__))[_FRAMES:]:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        try:
            pickling_support.install(error)
            data = self.values.shrink(_plain().dump_error(error, text.decode())) if plainly else self.dump(error)
        except Exception as problem:
            stand_in = pickle.PicklingError(f"the task raised {error!r}, which cannot be pickled: {problem}")
            stand_in.add_note(text.decode())
            data = self.dump(stand_in)
        return Failure("exception", detail.decode(errors="ignore"), exception=data, stderr=text[-TAIL:])

    def pin(self, cpus: tuple[int, ...]) -> None:
        """Libraries' threads stay alive between tasks, so each has to be moved."""
        if cpus != self._cpus:
            self._cpus = cpus
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cpus)

    @contextmanager
    def surroundings(self, template: Template) -> Iterator[None]:
        """The task's own `env` and `cwd`, for as long as it runs."""
        before = tuple((name, os.environb.get(name)) for name, _ in template.env)
        try:
            overlay(os.environb, template.env)
            os.chdir(template.cwd or b".")
            yield
        finally:
            overlay(os.environb, before)
            os.chdir(self.greeting.cwd)


def _plain() -> Any:
    from covey.data import plain_encoding as plain

    return plain


def _plain_dumper(only: bool) -> Callable[[object, int], bytes]:
    plain = _plain()

    def dumps(value: object, protocol: int) -> bytes:
        try:
            return bytes(plain.dumps(value))
        except plain.NotPlain as error:
            if only:
                raise TypeError(f"its result cannot leave a volunteer: {error}") from None
        return pickle.dumps(value, protocol)

    return dumps


def _is_ours(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("covey.executors.")


class BatchRunner:
    """Runs the batches that come down one pipe, one task at a time."""

    comm: Any = None

    def __init__(self, files: list[str]) -> None:
        self.orders = open(files[0], "rb")  # noqa: SIM115
        self.reports = os.open(files[1], os.O_WRONLY)
        self.slate = ResultBuffer(os.open(files[2], os.O_RDWR))
        self.blocks: list[Block] = []
        self.worker: Worker
        self.meter = OwnMeter()
        self._unread: Callable[[int, int], object] = lambda *_: None
        self._pid = os.getpid()
        self._write: Callable[[bytes], int] = self.slate.memory.write
        # Asking for the pid after every task would be slower.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_write", lambda _: sys.exit()))

    def end_if_forked(self, error: BaseException | None = None) -> None:
        """A process that a task has forked, and that comes out of the task, must not go on as a second worker."""
        if os.getpid() != self._pid:
            status = error.code if isinstance(error, SystemExit) else error
            if error is None or isinstance(status, int | None):
                os._exit(status if isinstance(status, int) else 0)
            sys.__excepthook__(type(error), error, error.__traceback__)
            os._exit(1)

    def receive(self) -> Any:
        data = receive_blocking(self.orders)
        return data and decode_order(data)

    def watch_output(self) -> None:
        """This is asked after every task, and epoll answers with the least work."""
        streams = select.epoll()
        for stream in (1, 2):
            streams.register(os.open(f"/proc/self/fd/{stream}", os.O_RDONLY | os.O_NONBLOCK), select.EPOLLIN)
        self._unread = streams.poll

    def serve(self) -> None:
        send_blocking(self.reports, Ready())
        times = self.slate.times
        while batch := self.receive():
            times[0] = time()
            self.meter.start()
            self.blocks = batch.blocks
            stopped = self.run(batch)
            self.blocks = []
            if times[stopped.count] - (began := times[stopped.count - 1]) >= WORTH_METERING:
                stopped = Stopped(stopped.count, stopped.failure, self.meter.read(began - times[0]))
            send_blocking(self.reports, stopped)

    def current(self) -> calls.CurrentTask | None:
        if not self.blocks:
            return None
        block, id = task_at(self.blocks, self.slate.control[CURRENT])
        id = block.template.origin.id if block.template.origin else id
        greeting = self.worker.greeting
        hosts = tuple(member.host for member in block.team.members) if block.team else (os.uname().nodename,)
        return calls.CurrentTask(
            id, block.attempt, greeting.node, greeting.dir, self.comm, block.template, self._tick, hosts
        )

    def input(self, position: int) -> Any:
        inputs = task_at(self.blocks, self.slate.control[CURRENT])[0].inputs
        assert inputs
        return self.worker.loader.load(inputs[position])

    def load(self, data: bytes) -> Any:
        return self.worker.load(data)

    def _tick(self) -> None:
        self.slate.control[PROGRESS] += 1

    def enter(self, batch: Batch, template: Template) -> Any:
        self.worker.pin(batch.cpus)
        os.chdir(self.worker.greeting.cwd)  # The last task may have left it.
        return self.worker.surroundings(template) if template.env or template.cwd else nullcontext()

    def run(self, batch: Batch) -> Stopped:
        control = self.slate.control
        self.slate.memory.seek(DATA)
        try:
            for block in batch.blocks:
                control[CURRENT] = control[FINISHED]
                with self.enter(batch, block.template):
                    if not self._run_block(block):
                        break
        except BaseException as error:
            self.end_if_forked(error)
            self.slate.times[control[FINISHED] + 1] = time()
            return Stopped(control[FINISHED] + 1, self.worker.describe(error, batch.blocks[0].template.plain == "only"))
        return Stopped(control[FINISHED])

    def _run_block(self, block: Block) -> bool:
        """The loop that every function call goes through. Tell whether the batch may go on."""
        worker, slate = self.worker, self.slate
        control, times, ends = slate.control, slate.times, slate.ends
        loads, dumps, unread, namespaces = pickle.loads, pickle.dumps, self._unread, calls.here.namespaces
        none, plain = _NONE, block.template.plain
        if plain:
            none = (dumps := _plain_dumper(plain == "only"))(None, 5)  # type: ignore[assignment]
        inline = limits.INLINE_BYTES
        function = worker.function(block.template.work)
        count = control[FINISHED]
        used = ends[count]
        indexed = not block.args
        start, step = block.index or (0, 1)
        item: Any
        for item in block.args or range(start, start + step * block.count, step):
            control[CURRENT] = count
            if indexed:
                value = function(item)
            else:
                call = loads(item) if item[0] == 0x80 else worker.loader.load(item)
                if namespaces:
                    worker.share_globals()
                value = function(*call) if type(call) is tuple else function(*call[0], **call[1])
            try:
                data = none if value is None else dumps(value, 5)
            except (pickle.PicklingError, AttributeError, TypeError):
                if plain == "only":
                    raise
                data = worker.dump(value)
            used += self._write(data if len(data) <= inline else worker.values.shrink(data))
            count += 1
            ends[count] = used
            times[count] = time()
            control[FINISHED] = count
            if unread(0, 1) or control[HALT] or used > FULL:
                return False
        return True


def serve_process(files: list[str]) -> None:
    lane = type(calls.here).caller = BatchRunner(files)
    if greeting := lane.receive():
        lane.watch_output()
        lane.worker = Worker(greeting)
        lane.serve()
