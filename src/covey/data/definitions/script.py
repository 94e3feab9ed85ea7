"""A worker's copies of the submitter's script, one of which is its `__main__` at any time.

- Each submitted function has a `Script` of its own. That holds the script's globals as they were when the function was
  submitted, and then whatever its tasks make of them.
- The functions and classes in a task's arguments join that same `Script`, so all code of one task sees one set of
  globals. Whatever brings a name or a class first wins: the initializer, then the function, then each argument.
- A small definition among the arguments is a pickle of its own, called a part. If the next task brings an equal part,
  it is not loaded again, so what tasks have cached in its globals stays.
- A class exists once in a process. When another `Script` takes its turn, the class gets that one's methods back.
- A name that nothing has brought is looked up in an `Outline` of the script.

Outside a worker, each pickle gets a new `Script` that nothing else sees, so loading a result changes nothing.
"""

import builtins
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from covey.data.definitions.module_objects import ModuleObject
from covey.stored import stored_name

Outline = dict[str, tuple[bytes, tuple[str, ...]]]
"""Globals of a script, each as a pickle that only names the others, with the names that its functions use."""

_REMEMBERED_PARTS = 64
_IMMUTABLE = (int, float, str, bytes, tuple, frozenset, type(None))
_ABSENT = object()


class _Part(NamedTuple):
    value: Any
    keys: set[object]  # The names and the classes that it has.


class Script:
    """The globals and the classes' attributes that one submitted function and its arguments see."""

    def __init__(self, world: "World | None" = None) -> None:
        self.world = world
        self.namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": builtins}
        self.pickled_parts: dict[object, bytes] = {}  # A pickler of results keeps those of its classes here.
        self._fixed: set[object] = set()  # The names and classes that the function has brought.
        self._taken: set[object] = set()  # Those that the running task's arguments have brought.
        self._task: object = None
        self._is_of_actor = False
        self._is_loading_function = False
        self._is_loading_outline = False
        self._parts: dict[bytes, _Part] = {}
        self._loading_part: tuple[bytes, set[object]] | None = None
        self._sources: dict[object, bytes | None] = {}  # The part from which each name or class has its value.
        self._class_attributes: dict[type, dict[str, Any]] = {}
        self._outline: Outline | None = None  # The one that is being loaded from.
        self._unlinked: dict[str, ModuleObject] = {}
        if world:
            self.namespace |= world.module_attributes | world.kept_globals

    def is_settled(self, key: object) -> bool:
        """Tell whether the running task has this name or class already, so that another copy must be dropped."""
        self._follow_task()
        return key in self._fixed or key in self._taken or bool(self.world and key in self.world.kept_globals)

    def _follow_task(self) -> None:
        if self.world and (task := self.world.running_task()) != self._task:
            self._task = task
            self._taken.clear()

    def begin_call(self) -> None:
        """Let the next call of an actor bring its own globals. Those that came with the actor itself stay."""
        if not self._is_of_actor:
            self._is_of_actor = True
            self._follow_task()
            self._fixed |= self._taken
        self._taken.clear()

    def claim(self, key: object) -> bool:
        """Note that a name or class is being brought, and return whether that is the first time for this task."""
        source, keys = self._loading_part or (None, set())
        keys.add(key)
        if self.is_settled(key):
            return False
        if not self._is_loading_outline:  # What the outline has gives way to what is brought later.
            (self._fixed if self._is_loading_function else self._taken).add(key)
        self._sources[key] = source
        self.pickled_parts.clear()
        return True

    def bring(self, values: dict[str, Any]) -> None:
        """Set those of these globals that the running task does not have yet."""
        for name, value in values.items():
            if self.world:
                self.world.let_go_if_changed(None, name, value)
            if not self.claim(name):
                continue
            self._unlinked.pop(name, None)
            if type(value) is ModuleObject:
                self._unlinked[name] = value
                value = value.copy
            self.namespace[name] = value
        for name, module_object in list(self._unlinked.items()):
            if module_object.is_imported:
                del self._unlinked[name]
                if self.namespace.get(name) is module_object.copy:
                    self.namespace[name] = module_object.choose()

    def fill_class(self, cls: type, attributes: dict[str, Any]) -> None:
        """Give a class these attributes for as long as this script has its turn."""
        if self.world:
            for name, value in attributes.items():
                self.world.let_go_if_changed(cls, name, value)
            attributes |= self.world.kept_attributes.get(cls, {})
        self._class_attributes[cls] = attributes
        _set_attributes(cls, attributes)

    def load_part(self, data: bytes) -> Any:
        """Return what a part holds. It is loaded only if it is new, or if another has since replaced some of it."""
        part = self._parts.get(data)
        if part and all(self.is_settled(key) or self._sources.get(key) == data for key in part.keys):
            self._taken |= part.keys
            return part.value
        keys: set[object] = set()
        self._loading_part = data, keys
        try:
            value = pickle.loads(data)
        finally:
            self._loading_part = None
        if len(self._parts) >= _REMEMBERED_PARTS:
            self._parts.clear()
        self._parts[data] = _Part(value, keys)
        return value

    def load_outline(self, outline: Outline, names: Iterable[str]) -> None:
        """Set these globals, and those that they use, if the outline has them and this host can load them."""
        before = self._outline, self._is_loading_outline
        self._outline = outline.copy()
        self._is_loading_outline = True
        try:
            for name in names:
                self._fetch(name)
        finally:
            self._outline, self._is_loading_outline = before

    def look_up(self, name: str) -> Any:
        """Return a global, from the outline if need be. Raise AttributeError if there is none of this name."""
        if self._outline is not None:
            self._fetch(name)
        elif name not in self.namespace and self.world and not name.startswith("__"):
            outline = self.world.outline()
            self.load_outline({key: outline[key] for key in outline.keys() - self.namespace.keys()}, [name])
        if name not in self.namespace:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self.namespace[name]

    def _fetch(self, name: str) -> None:
        assert self._outline is not None
        if name not in self._outline or self.is_settled(name):
            return
        data, used = self._outline.pop(name)
        with suppress(Exception):  # It was sent in case it is needed. If it is, the task fails for the lack of it.
            self.bring({name: pickle.loads(data)})
        for each in used:
            self._fetch(each)

    def take_turn(self, previous: "Script | None") -> None:
        """Become the script whose methods the classes have, and take over the initializer's globals as they are now."""
        assert self.world
        if previous:
            for cls, attributes in previous._class_attributes.items():
                attributes.update((name, value) for name, value in vars(cls).items() if name in attributes)
                kept = self.world.kept_attributes.get(cls, {})
                kept.update((name, attributes[name]) for name in kept)
            kept = self.world.kept_globals
            kept.update((name, previous.namespace[name]) for name in kept if name in previous.namespace)
        self.namespace |= self.world.kept_globals
        for cls, attributes in self._class_attributes.items():
            _set_attributes(cls, attributes | self.world.kept_attributes.get(cls, {}))

    @contextmanager
    def loading_function(self) -> Iterator[None]:
        """Let what is loaded meanwhile hold for all of this script's tasks."""
        self._is_loading_function = True
        try:
            yield
        finally:
            self._is_loading_function = False


def _set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    set_attribute: Any = imported_metaclass(type(cls)).__setattr__
    present = vars(cls)
    for name, value in attributes.items():
        is_final = name == "_fields_" and name in present  # A structure of ctypes takes these only once.
        if present.get(name, _ABSENT) is not value and not is_final:
            set_attribute(cls, name, value)


def imported_metaclass(metaclass: type) -> Any:
    """Return the nearest ancestor of a metaclass that is not the script's. The script's has done its work already."""
    return next(each for each in metaclass.__mro__ if each.__module__ != "__main__")


class _Turn(threading.local):
    """The scripts of the task that a thread runs. A thread that a task has started has those of the latest task."""

    script: Script | None = None
    for_arguments: Script | None = None


_turn = _Turn()


class World:
    """All the scripts of one worker. Making it puts them in the place of `__main__`.

    `running_task` returns something that differs from task to task. Every script begins with the `module_attributes`.
    In a worker that `has_threads`, tasks whose arguments differ run at once, so each thread has a script for those.
    """

    def __init__(
        self,
        running_task: Callable[[], object],
        module_attributes: dict[str, Any],
        outline: Callable[[], Outline],
        has_threads: bool,
    ) -> None:
        self.running_task = running_task
        self.module_attributes = module_attributes
        self.outline = outline
        self.kept_globals: dict[str, Any] = {}  # What the initializer has set up.
        self.kept_attributes: dict[object, dict[str, Any]] = {}  # Likewise, by class or by a function's name.
        # The digests of the kept values that the initializer has only read, by their class, or None, and their name.
        self._only_read: dict[tuple[object, str], bytes] = {}
        self._has_threads = has_threads
        self._lock = threading.RLock()
        self._latest: Script | None = None
        self._own_main = sys.modules["__main__"]  # Its frame is still running.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = _Main("__main__")
        self.enter(Script(self))

    def enter(self, script: Script) -> None:
        """Make this the `__main__` of the calling thread's next tasks."""
        if script is not self._latest:
            with self._lock:
                script.take_turn(self._latest)
                self._latest = _Turn.script = _Turn.for_arguments = script
        if self._has_threads and vars(_turn).get("script") is not script:
            _turn.script = script
            _turn.for_arguments = Script(self)

    def load_function(self, load: Callable[[], Any]) -> tuple[Any, Script]:
        """Return what `load` returns, with the new script that it has filled."""
        script = Script(self)
        with self._lock, script.loading_function():
            self.enter(script)
            if self._has_threads:
                _turn.for_arguments = script
            try:
                return load(), script
            finally:
                vars(_turn).clear()

    @contextmanager
    def keeping_changes(self, namespaces: list[dict[str, Any]]) -> Iterator[None]:
        """Keep for all scripts what the initializer sets meanwhile, or may change in place, in these globals."""
        assert self._latest
        classes = list(self._latest._class_attributes)
        functions = {name: each for name, each in self._latest.namespace.items() if type(each) is FunctionType}
        owners: dict[object, Any] = {**{cls: cls for cls in classes}, **functions}  # type: ignore[dict-item]
        globals_before = [namespace.copy() for namespace in namespaces]
        attributes_before = {key: dict(vars(owner)) for key, owner in owners.items()}
        received: dict[tuple[object, str], Any] = {(None, name): value for name, value in globals_before[0].items()}
        received |= {(cls, name): value for cls in classes for name, value in attributes_before[cls].items()}
        digests = _digests_of(received)
        yield
        for namespace, before in zip(namespaces, globals_before, strict=True):
            self.kept_globals |= _changes(namespace, before)
        for key, owner in owners.items():
            if changes := _changes(vars(owner), attributes_before[key]):
                self.kept_attributes[key] = changes
                self._latest._class_attributes.get(owner, {}).update(changes)
        still_bound = {key: value for key, value in received.items() if self._kept_by(key[0]).get(key[1]) is value}
        self._only_read = dict(digests.items() & _digests_of(still_bound).items())

    def let_go_if_changed(self, cls: type | None, name: str, value: object) -> None:
        """Stop keeping what the initializer has only read, if this new copy shows that the submitter has changed it."""
        key = cls, name
        if digest := self._only_read.get(key):
            copy = value.copy if type(value) is ModuleObject else value
            if _digests_of({key: copy}).get(key) != digest:
                with self._lock:
                    self._only_read.pop(key, None)
                    self._kept_by(cls).pop(name, None)

    def _kept_by(self, cls: object) -> dict[str, Any]:
        return self.kept_globals if cls is None else self.kept_attributes.get(cls, {})


def _digests_of(values: dict[Any, Any]) -> dict[Any, bytes]:
    """Return a digest of each of these values that could be changed in place, and that can be pickled."""
    from covey.data.definitions.content_digest import content_digest

    mutable = {key: value for key, value in values.items() if _is_mutable_data(value) and not key[1].startswith("__")}
    return {key: digest for key, value in mutable.items() if (digest := content_digest(value))}


def _changes(now: Any, before: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that are new, and those that may have been changed in place."""
    return {
        name: value
        for name, value in now.items()
        if not name.startswith("__") and (before.get(name, _ABSENT) is not value or _is_mutable_data(value))
    }


def _is_mutable_data(value: object) -> bool:
    is_code = isinstance(value, type) or hasattr(type(value), "__get__")
    return (
        not is_code and not isinstance(value, _IMMUTABLE) and type(value).__name__ not in ("_abc_data", "mappingproxy")
    )


@stored_name
def current_script() -> Script:
    """Return the script that the definitions in a pickle join."""
    return _turn.for_arguments or Script()


def running_script() -> Script | None:
    """Return the script of the running task, or None outside a worker."""
    return _turn.script


def _is_for_covey() -> bool:
    """Tell whether covey's own code is asking a module for an attribute, which it does only through `pickle.dumps`.

    That must fail, so that the value is pickled again with its class. Another process could not load it by name.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("covey.")


class _Main(ModuleType):
    """The `__main__` of a worker, whose attributes are the globals of the running task's script."""

    def __getattribute__(self, name: str) -> Any:
        script, for_arguments = _turn.script, _turn.for_arguments
        assert script and for_arguments
        if name == "__dict__":
            return script.namespace
        if name.startswith("__"):
            return script.namespace[name] if name in script.namespace else super().__getattribute__(name)
        if _is_for_covey():
            raise AttributeError(f"{name!r} of the script travels by value")
        return script.namespace[name] if name in script.namespace else for_arguments.look_up(name)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        del vars(self)[name]


class _ModuleByPath(ModuleType):
    """Stands for a module that the submitter has loaded from a path. It has the definitions that came by value.

    For any other name, the module's file is run.
    """

    def __init__(self, name: str, file: str) -> None:
        super().__init__(name)
        self.__file__ = file
        self.__definitions__: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or _is_for_covey():
            raise AttributeError(name)
        if name not in self.__definitions__ and "__name__" not in self.__definitions__:
            self.__definitions__ = self._run_file() | self.__definitions__
        if name not in self.__definitions__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return self.__definitions__[name]

    def _run_file(self) -> dict[str, Any]:
        assert self.__file__
        namespace = {"__name__": self.__name__, "__file__": self.__file__}
        if os.path.isfile(self.__file__):
            with open(self.__file__, "rb") as file:
                exec(compile(file.read(), self.__file__, "exec"), namespace)
        return namespace


def add_to_module_by_path(module_name: str, file: str, name: str, definition: object) -> None:
    """In a worker, let `pickle` find a definition that has come by value from a module which cannot be imported."""
    if running_script():
        module = sys.modules.setdefault(module_name, _ModuleByPath(module_name, file))
        if type(module) is _ModuleByPath:
            module.__definitions__[name] = definition
