"""Finds the globals of a script that are an importable module's own objects, as after `from module import name`.

A copy of such an object would be cut off from the module's code in the worker. But the module's own object there
lacks what the submitter has changed in it. So it travels by name if it is as the worker has it too, or if a copy is
never what was meant: a random generator, a part of the interpreter, or something that cannot be pickled.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import BuiltinMethodType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

from covey.data.own_modules import loaded_modules
from covey.model import limits
from covey.stored import stored_name

_GENERATORS = frozenset({"Random", "SystemRandom", "RandomState", "Generator"})
_NAME_ENCODING = "utf-16"  # A module whose name shows in a pickle is sent to volunteers, and a copy does not need it.


class Home(NamedTuple):
    """The module that has an object, and the object's name there."""

    module: str
    name: str


class TooLarge(Exception):
    """A pickle has passed the size up to which it was wanted."""


class SmallFile(io.BytesIO):
    """A file for a pickler, which stops it once the pickle is too large to travel inside a message."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > limits.INLINE_BYTES:
            raise TooLarge
        return super().write(data)


def refuse_if_large(value: Any) -> None:
    """Raise TooLarge for a large array or tensor, which may copy itself before a pickler writes any of it."""
    if hasattr(type(value), "nbytes") and isinstance(size := value.nbytes, int) and size > limits.INLINE_BYTES:
        raise TooLarge


class _StatePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        refuse_if_large(value)
        return NotImplemented


def _state_of(value: object) -> bytes:
    """Return a pickle that is equal for objects that hold the same, whichever of their strings are one object."""
    file = SmallFile()
    pickler = _StatePickler(file, 5)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


@stored_name
class ModuleObject:
    """The copy of a module's object, or of its method, with the means to tell whether the module's own will do."""

    def __init__(self, copy: Any, module: bytes, name: str, state: bytes, method: str | None) -> None:
        self.copy = copy
        self._home = Home(module.decode(_NAME_ENCODING), name)
        self._state = state
        self._method = method

    @property
    def is_imported(self) -> bool:
        """Whether the module is loaded here. While it is not, none of its code can miss the object."""
        return self._home.module in sys.modules

    def choose(self) -> Any:
        """Return the module's own object or its method, unless the submitter has changed its one."""
        try:
            own = getattr(sys.modules[self._home.module], self._home.name)
            if self._method:
                return getattr(own, self._method) if self._is_unchanged(own, self.copy.__self__) else self.copy
            return own if self._is_unchanged(own, self.copy) else self.copy
        except Exception:  # The module is not the same here.
            return self.copy

    def _is_unchanged(self, own: object, copy: object) -> bool:
        if type(own) is not type(copy):
            return False
        # An initializer or an earlier task may have filled a container that starts empty, or counted with a counter.
        if (isinstance(copy, dict | list | set) and not copy) or _found_equal.get(self._home) == self._state:
            return True
        if _state_of(own) != self._state:
            return False
        _found_equal[self._home] = self._state
        return True


_found_equal: dict[Home, bytes] = {}


@stored_name
def module_attribute(module: str, *names: str) -> Any:
    """Return an attribute of a module, or an attribute of that."""
    __import__(module)
    found: Any = sys.modules[module]
    for name in names:
        found = getattr(found, name)
    return found


def is_method_of_object(value: object) -> bool:
    is_method = isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType)
    return is_method and not isinstance(value.__self__, ModuleType | type | None)  # type: ignore[attr-defined]


def reduce_exported_method(method: Any) -> Any:
    """Reduce a method by name if a library offers it as a function, as `random.random` is. Otherwise return None."""
    for module in _modules_of_type(method.__self__):
        exported = vars(module).get(method.__name__)
        if is_method_of_object(exported) and exported.__self__ is method.__self__:  # type: ignore[union-attr]
            return module_attribute, (module.__name__, method.__name__)
    return None


def reduce_global(name: str, value: Any) -> Any:
    """Reduce the value of a script's global if it belongs to a module, and otherwise return None."""
    method = value.__name__ if is_method_of_object(value) else None
    if method and reduce_exported_method(value):
        return None
    subject = value.__self__ if method else value
    home = _find_home(subject, None if method else name)
    if home is None:
        return None
    by_name = module_attribute, (*home, method) if method else tuple(home)
    if type(subject).__name__ in _GENERATORS or home.module.partition(".")[0] in sys.stdlib_module_names:
        return by_name
    if isinstance(subject, dict | list | set) and not subject and _starts_filled(home):
        return None  # The submitter has emptied it.
    try:
        state = _state_of(subject)
    except TypeError:  # It holds something like a lock or a connection.
        return by_name
    except Exception:
        return None
    return ModuleObject, (value, home.module.encode(_NAME_ENCODING), home.name, state, method)


@lru_cache(None)
def _starts_filled(home: Home) -> bool:
    """Tell whether the module's source gives this container any items where it creates it."""
    import ast
    import inspect

    try:
        statements = ast.parse(inspect.getsource(sys.modules[home.module])).body
    except (OSError, TypeError, SyntaxError):
        return False
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(home.name)], value) | ast.AnnAssign(ast.Name(home.name), _, ast.expr() as value):
                if isinstance(value, ast.Call):
                    return ast.unparse(value.func) in ("dict", "list", "set") and bool(value.args or value.keywords)
                return ast.unparse(value) not in ("{}", "[]")
    return False


def _find_home(value: object, name: str | None) -> Home | None:
    """Return where a module has this object: under this name, or with None under any."""
    for module in (sys, *_modules_of_type(value), *_own_modules(len(sys.modules))):
        attributes = object.__getattribute__(module, "__dict__")
        names = list(attributes) if name is None else [name]
        for each in names:
            if attributes.get(each) is value and not each.startswith(("__", "last_")):
                return Home(attributes["__name__"], each)
    return None


def _modules_of_type(value: object) -> Iterator[ModuleType]:
    """Yield the module that defines an object's type, and the packages above it, if a worker can import them."""
    name = str(type(value).__module__)
    while name and name not in ("__main__", "builtins"):
        if (module := sys.modules.get(name)) and is_importable_module(name):
            yield module
        name = name.rpartition(".")[0]


@lru_cache(1)
def _own_modules(loaded_count: int) -> list[ModuleType]:
    _, own = loaded_modules()
    return [module for name, module in own.items() if is_importable_module(name)]


@lru_cache(None)
def is_importable_module(name: str) -> bool:
    """Tell whether importing this name would give the module that has it here. One loaded from a path may not."""
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    package, _, rest = name.partition(".")
    if package == "__main__" or not file:
        return True
    is_named_as_loaded = getattr(getattr(module, "__spec__", None), "name", None) == name
    if rest and is_named_as_loaded and not hasattr(sys.modules.get(name.rpartition(".")[0]), "__path__"):
        return False
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    return bool(spec) and not (spec and not rest and spec.has_location and spec.origin != file)
