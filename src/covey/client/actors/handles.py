"""The handle through which a program or a task calls the methods of an actor."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from covey.client.actors.call_futures import CallFuture
from covey.client.actors.caller import TaskAddress, caller_for
from covey.client.actors.instances import PendingCall
from covey.client.actors.pools import Pool
from covey.client.actors.services import LongLivedFuture
from covey.client.futures import TaskFuture
from covey.executors.actor.methods import MethodKind
from covey.executors.task_context import thread_state
from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.stored import stored_name

_ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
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
        takes: list[TaskFuture[Any]] = []
        if not kwargs and _ATOMS.issuperset(map(type, args)):
            arguments = pickle.dumps(args, 5)
        else:
            arguments, takes = _pickle_arguments(args, kwargs, pool.caller.run.path)
        if len(arguments) > _LARGEST_ARGUMENTS:
            raise InputError(f"a call's arguments may have {_LARGEST_ARGUMENTS:,} bytes; share these with put()")
        future: CallFuture[Any] = CallFuture(pool.origin)
        pool.submit(PendingCall(future, self._name, arguments, takes))
        if runner := thread_state.runner:
            runner.before_end(pool.wait_until_sent)
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._handle, self._name)

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"


def _pickle_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], run_path: str) -> tuple[bytes, list[Any]]:
    """Return one whole pickle, since a call leaves nothing on any disk, and the futures that were in it."""
    from covey.client.code_pickler import CodePickler

    pickler = CodePickler(run_path)
    return pickler.dumps([args, kwargs] if kwargs else args), pickler.futures
