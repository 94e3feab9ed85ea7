"""Finds the user's own code that a function reaches, which is what a fingerprint of that function must count."""

import dis
import sys
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

from covey.data.own_modules import is_own_path


@cache
def is_own_module(name: str) -> bool:
    """Return whether a module is the user's, and not part of Python, of covey or of an installed package."""
    package = name.partition(".")[0]
    if package == "covey" or package in sys.stdlib_module_names:
        return False
    return is_own_path(getattr(sys.modules.get(name), "__file__", None) or "")


def _nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def names_in(code: CodeType) -> set[str]:
    """Return the names of all the globals and attributes that some code mentions."""
    names = set(code.co_names)
    for nested in _nested_code(code):
        names |= names_in(nested)
    return names


@lru_cache(1024)
def own_imports(code: CodeType) -> list[ModuleType]:
    """Return the user's modules that a function imports by itself. They are loaded here, to be looked at."""
    modules = [module for nested in _nested_code(code) for module in own_imports(nested)]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            with suppress(Exception):
                package = find_spec(instruction.argval.partition(".")[0])
                if package and package.has_location and is_own_path(package.origin or ""):
                    modules += [import_module(package.name), import_module(instruction.argval)]
    return modules


def module_attributes(values: list[Any], names: list[str], visited: set[str]) -> list[Any]:
    """Return the attributes with these names of the user's modules among the values, and so on within those."""
    found: list[Any] = []
    for module in values:
        if type(module) is ModuleType and module.__name__ not in visited and is_own_module(module.__name__):
            visited.add(module.__name__)
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            found += attributes
            found += module_attributes(attributes, names, visited)
    return found
