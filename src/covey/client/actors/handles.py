"""The handle through which a program or a task calls the methods of an actor."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from covey.client.actors.call_futures import CallFuture
from covey.client.actors.caller import Caller, TaskAddress, caller_for
from covey.client.actors.instances import PendingCall
from covey.client.actors.pools import Pool
from covey.client.actors.services import LongLivedFuture
from covey.client.futures import TaskFuture
from covey.executors.actor.large_values import CallParts, is_small_data
from covey.executors.actor.methods import MethodKind
from covey.executors.task_context import thread_state
from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.stored import stored_name

_LARGEST_ARGUMENTS = limits.MESSAGE_BYTES // 2


@stored_name
class ActorHandle:
    """Has an actor's public methods. Calling one returns a future at once. It can be passed to tasks and to actors.

    It has no public attribute of its own, so that none can hide a method.
    """

    def __init__(
        self,
        name: str,
        tasks: Sequence[TaskAddress | LongLivedFuture[Any]],
        methods: dict[str, tuple[int, bool]],
        retries: int,
    ) -> None:
        self._name = name
        self._tasks = tuple(tasks)  # They are futures only in the program that has submitted them.
        self._addresses = [task._address if isinstance(task, LongLivedFuture) else task for task in tasks]
        self._methods = methods
        self._retries = retries
        self._pool: Pool | None = None
        self._keep_alive: object = None

    def __getattr__(self, name: str) -> Callable[..., TaskFuture[Any]]:
        if name.startswith("_"):
            raise AttributeError(f"a handle has no attribute {name!r}; it offers only an actor's public methods")
        if name not in self._methods:
            raise AttributeError(f"{self._name}: {unknown('method', name, self._methods)}")
        return _Method(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        if "__call__" not in self._methods:
            raise TypeError(f"{self._name} has no __call__; call one of its methods")
        return _Method(self, "__call__")(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return list(self._methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._name, self._tasks, self._methods, self._retries)

    def __repr__(self) -> str:
        return f"<actor {self._name}, task {', '.join(str(address.id) for address in self._addresses)}>"

    def _open_pool(self) -> Pool:
        """Return the pool of this process's calls, which all copies of the handle share, to keep one order."""
        caller = caller_for(self._addresses[0])
        ids = tuple(address.id for address in self._addresses)
        with caller.lock:
            pool = caller.followers.get(ids)
            if not isinstance(pool, Pool):
                methods = {name: MethodKind(*kind) for name, kind in self._methods.items()}
                pool = Pool(caller, ids, methods, self._retries)
                caller.add(ids, pool)
        self._pool = pool
        return pool


class _Method:
    """One method of a handle."""

    __slots__ = ("_handle", "_name")

    def __init__(self, handle: ActorHandle, name: str) -> None:
        self._handle = handle
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        handle = self._handle
        pool = handle._pool
        if pool is None or pool.caller.closed_because:
            pool = handle._open_pool()
        batch_size, _ = handle._methods[self._name]
        if batch_size and (len(args) != 1 or kwargs):
            raise TypeError(f"{handle._name}.{self._name} is batched, so each call passes one item, by position")
        future: CallFuture[Any] = CallFuture(pool.origin)
        call = PendingCall(future, self._name)
        if not kwargs and (not args or all(map(is_small_data, args))):
            call.arguments = pickle.dumps(args, 5)
        if not 0 < len(call.arguments) <= limits.CALL_INLINE_BYTES:
            _pack_arguments(call, args, kwargs, pool.caller)
        pool.submit(call)
        if runner := thread_state.runner:
            runner.before_end(pool.wait_until_sent)
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._handle, self._name)

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"


def _pack_arguments(call: PendingCall, args: tuple[Any, ...], kwargs: dict[str, Any], caller: Caller) -> None:
    """Give a call its arguments as a value, and the futures that were among them."""
    from covey.client.code_pickler import CodePickler
    from covey.client.pickling import by_reference_if_shared

    if thread_state.runner:
        args = tuple(map(by_reference_if_shared, args))
        kwargs = {name: by_reference_if_shared(value) for name, value in kwargs.items()}
    parts = CallParts()
    pickler = CodePickler(caller.run.path, parts if caller.large_values else None)
    arguments = [args, kwargs] if kwargs else args
    if caller.large_values:
        pickler.dump(arguments)
    else:
        call.arguments = pickler.dumps(arguments)
    call.takes = pickler.futures
    if not caller.large_values:
        if len(call.arguments) > _LARGEST_ARGUMENTS:
            raise InputError(f"a call from a rank or a command may have {_LARGEST_ARGUMENTS:,} bytes of arguments")
    elif whole := parts.whole(limits.CALL_INLINE_BYTES):
        call.arguments = whole
    else:
        call.arguments = caller.large_values.write(parts.views(), parts.buffers)
        call.stored = (call.arguments,)
