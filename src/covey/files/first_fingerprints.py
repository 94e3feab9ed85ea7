"""Computes fingerprints as release 0.1.0 did, so that the cached calls in its catalogs are still found.

These digests depend on how a value happens to be pickled, so new records are kept under those of fingerprints.py.
What is hashed here must never change.
"""

import dis
import hashlib
import pickle
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from covey.data.cloudpickle_internals import global_names
from covey.data.own_modules import is_own_path
from covey.files.own_code import is_own_module, names_in, nested_code
from covey.stored import first_name

_PICKLED_AS_USUAL = frozenset({int, float, bytes, bool, type(None), tuple, list, dict})
_IN_EVERY_CLASS = frozenset({"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"})

# What is hashed in place of a value starts with one of these tags.
_SET, _FUTURE, _EXECUTOR, _MODULE, _CODE, _DECORATED, _BY_NAME, _OWN_CLASS, _OWN_FUNCTION = range(9)
# Pickle writes a tuple that it has met before as a reference, so these must be the same object each time.
_ANY_FUTURE = (_FUTURE,)
_ANY_EXECUTOR = (_EXECUTOR,)


def first_fingerprint(value: object) -> tuple[str, list[Future[Any]]]:
    """Return a value's digest, and the futures within it, which count only by their place."""
    hasher = _Hasher(seen=[], futures=[])
    return hasher.digest(value), hasher.futures


class _Hasher(pickle.Pickler):
    """Pickles a value into a hash. `persistent_id` replaces whatever pickle would not write the same way twice."""

    def __init__(self, seen: list[object], futures: list[Future[Any]]) -> None:
        self._hash = hashlib.sha256()
        self._seen = seen  # The functions and classes that have been hashed in full.
        self.futures = futures
        super().__init__(SimpleNamespace(write=self._hash.update), 5)

    def digest(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """Return what to hash in place of a value, or None to have it pickled as usual."""
        kind = type(value)
        if kind in _PICKLED_AS_USUAL:
            return None
        if kind is str:  # Pickle would tell equal strings from identical ones.
            return value.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return _SET, sorted(_Hasher(self._seen.copy(), self.futures).digest(item) for item in value)
        if isinstance(value, Future):
            self.futures.append(value)
            return _ANY_FUTURE
        if isinstance(value, Executor):
            return _ANY_EXECUTOR
        if kind is ModuleType:
            return _MODULE, value.__name__
        if kind is CodeType:
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_exceptiontable
            return _CODE, value.co_code, value.co_consts, value.co_names, value.co_varnames, shape
        if kind in (staticmethod, classmethod, property) or kind.__name__ in ("_lru_cache_wrapper", "cached_property"):
            return _DECORATED, [getattr(value, name, None) for name in ("__wrapped__", "fget", "fset", "func")]
        if kind is FunctionType or isinstance(value, type):
            return self._definition(value)
        return None

    def _definition(self, value: FunctionType | type) -> Any:
        name = first_name(value.__module__, value.__qualname__)
        if any(each is value for each in self._seen):
            return _BY_NAME, name
        self._seen.append(value)
        if isinstance(value, type):
            return self._class(value, name)
        return self._function(value, name)

    def _class(self, cls: type, name: tuple[str, str]) -> Any:
        module, _ = name
        if not is_own_module(str(module)):
            return _BY_NAME, name
        members = {key: self._digest_apart(each) for key, each in vars(cls).items() if key not in _IN_EVERY_CLASS}
        return _OWN_CLASS, name, cls.__bases__, members

    def _function(self, function: FunctionType, name: tuple[str, str]) -> Any:
        used = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                used.append(cell.cell_contents)
        if not is_own_module(str(function.__globals__.get("__name__"))):
            # A library's decorator holds the user's function in its closure.
            return _BY_NAME, name, [self._digest_apart(each) for each in used]
        code = function.__code__
        used += [function.__globals__[key] for key in sorted(global_names(code) & function.__globals__.keys())]
        used += _module_attributes([*used, *_own_imports(code)], sorted(names_in(code)), visited=set())
        digests = [self._digest_apart(each) for each in used]
        return _OWN_FUNCTION, code, function.__defaults__, function.__kwdefaults__, digests

    def _digest_apart(self, value: object) -> str:
        """Return a value's own digest. What cannot be pickled, such as a lock among globals, counts by its type."""
        try:
            return _Hasher(self._seen, self.futures).digest(value)
        except Exception:
            return type(value).__qualname__


@lru_cache(1024)
def _own_imports(code: CodeType) -> list[ModuleType]:
    """Return the user's modules that a function imports by itself. They are loaded here, to be looked at."""
    modules = [module for nested in nested_code(code) for module in _own_imports(nested)]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            with suppress(Exception):
                package = find_spec(instruction.argval.partition(".")[0])
                if package and package.has_location and is_own_path(package.origin or ""):
                    modules += [import_module(package.name), import_module(instruction.argval)]
    return modules


def _module_attributes(values: list[Any], names: list[str], visited: set[str]) -> list[Any]:
    """Return the attributes with these names of the user's modules among the values, and so on within those."""
    found: list[Any] = []
    for module in values:
        if type(module) is ModuleType and module.__name__ not in visited and is_own_module(module.__name__):
            visited.add(module.__name__)
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            found += attributes
            found += _module_attributes(attributes, names, visited)
    return found
