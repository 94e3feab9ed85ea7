"""Digests of functions and values that are the same in every process.

The user's own functions and classes count with their code, and with all that it names. Those of installed packages
count by name. Comments and line numbers do not count.
"""

import dis
import hashlib
import pickle
import sys
import sysconfig
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from covey.stored import first_name

_PLAIN = frozenset({int, float, bytes, bool, type(None), tuple, list, dict})
_OF_ANY_CLASS = frozenset({"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"})


def fingerprint(value: object) -> tuple[str, list[Future[Any]]]:
    """With the futures in it, which count only by their place."""
    hasher = _Hasher([], [])
    return hasher.digest(value), hasher.futures


@cache
def _is_users(module: str) -> bool:
    if module.partition(".")[0] == "covey" or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    return _is_own_file(getattr(sys.modules.get(module), "__file__", None) or "")


def _is_own_file(file: str) -> bool:
    return "-packages/" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


@lru_cache(1024)
def _imported(code: CodeType) -> list[ModuleType]:
    """The user's modules that a function imports by itself. They are loaded here, to be looked at."""
    found = [module for each in code.co_consts if isinstance(each, CodeType) for module in _imported(each)]
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            with suppress(Exception):
                top = find_spec(step.argval.partition(".")[0])
                if top and top.has_location and _is_own_file(top.origin or ""):
                    found += [import_module(top.name), import_module(step.argval)]
    return found


class _Hasher(pickle.Pickler):
    def __init__(self, seen: list[object], futures: list[Future[Any]]) -> None:
        self._hash, self._seen, self.futures = hashlib.sha256(), seen, futures
        super().__init__(SimpleNamespace(write=self._hash.update), 5)

    def digest(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()

    def _apart(self, value: object) -> str:
        """What cannot be pickled, such as a lock among a module's globals, counts by its type."""
        try:
            return _Hasher(self._seen, self.futures).digest(value)
        except Exception:
            return type(value).__qualname__

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return None
        if kind is str:  # Pickle would tell equal strings from identical ones.
            return value.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return 0, sorted(_Hasher(self._seen.copy(), self.futures).digest(each) for each in value)
        if isinstance(value, Future):
            self.futures.append(value)
            return (1,)
        if isinstance(value, Executor):
            return (2,)
        if kind is ModuleType:
            return 3, value.__name__
        if kind is CodeType:
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_exceptiontable
            return 4, value.co_code, value.co_consts, value.co_names, value.co_varnames, shape
        if kind in (staticmethod, classmethod, property) or kind.__name__ in ("_lru_cache_wrapper", "cached_property"):
            return 5, [getattr(value, name, None) for name in ("__wrapped__", "fget", "fset", "func")]
        if kind is FunctionType or isinstance(value, type):
            return self._definition(value)
        return None

    def _definition(self, value: Any) -> Any:
        name = first_name(value.__module__, value.__qualname__)
        if any(each is value for each in self._seen):
            return 6, name
        self._seen.append(value)
        if isinstance(value, type):
            if not _is_users(str(name[0])):
                return 6, name
            members = {key: self._apart(each) for key, each in vars(value).items() if key not in _OF_ANY_CLASS}
            return 7, name, value.__bases__, members
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        if not _is_users(str(value.__globals__.get("__name__"))):  # A decorator's wrapper holds the user's function.
            return 6, name, [self._apart(each) for each in cells]
        code = value.__code__
        used = sorted(cloudpickle.cloudpickle._extract_code_globals(value.__code__).keys() & value.__globals__.keys())
        held = [*cells, *(value.__globals__[key] for key in used)]
        held += self._attributes([*held, *_imported(code)], sorted(_names(code)), set())
        return 8, code, value.__defaults__, value.__kwdefaults__, [self._apart(each) for each in held]

    def _attributes(self, values: list[Any], names: list[str], visited: set[str]) -> list[Any]:
        """Those of the user's modules that a function may mean."""
        found: list[Any] = []
        for module in values:
            if type(module) is ModuleType and module.__name__ not in visited and _is_users(module.__name__):
                visited.add(module.__name__)
                own = [vars(module)[name] for name in names if name in vars(module)]
                found += [*own, *self._attributes(own, names, visited)]
        return found
