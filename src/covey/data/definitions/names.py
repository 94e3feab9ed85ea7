"""Finds the globals that a function or a class of the script needs: those it names, and those it may look up."""

import opcode
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, ForwardRef

_LOAD_GLOBAL = opcode.opmap["LOAD_GLOBAL"]  # The lowest bit of its argument is a flag.
_OTHER_USES = frozenset(opcode.opmap[name] for name in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"))
_LOOKUP_FUNCTIONS = frozenset({"globals", "eval", "exec"})
_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")


@lru_cache(1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals that some code uses, with those of the functions and classes nested in it."""
    names: dict[str, None] = {}
    high_bits = 0
    for operation, low_bits in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = high_bits | low_bits
        high_bits = argument << 8 if operation == opcode.EXTENDED_ARG else 0
        if operation == _LOAD_GLOBAL:
            names[code.co_names[argument >> 1]] = None
        elif operation in _OTHER_USES:
            names[code.co_names[argument]] = None
    for nested in _nested_code(code):
        names |= dict.fromkeys(global_names(nested))
    names.pop("__name__", None)  # Every namespace has its own.
    return tuple(names)


@lru_cache(1024)
def attribute_names(code: CodeType) -> frozenset[str]:
    """Return the names of all the globals, attributes and imports that some code mentions."""
    return frozenset(code.co_names).union(*map(attribute_names, _nested_code(code)))


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def looks_up_names(code: CodeType) -> bool:
    """Tell whether some code may use globals whose names it works out as it runs."""
    mentioned = attribute_names(code)
    return (
        bool(_LOOKUP_FUNCTIONS.intersection(global_names(code)))
        or "__main__" in mentioned
        or "__subclasses__" in mentioned
        or ("modules" in mentioned and ("__name__" in mentioned or "__main__" in code.co_consts))
    )


def names_in_strings(code: CodeType) -> set[str]:
    """Return the words in the strings of some code, among which are those of the globals that it looks up."""
    words = {word for text in code.co_consts if isinstance(text, str) for word in _IDENTIFIER.findall(text)}
    return words.union(*map(names_in_strings, _nested_code(code)))


def names_in_hints(hints: Iterable[Any]) -> Iterator[str]:
    """Yield the names in those of these type hints that are strings, or that hold strings."""
    for hint in hints:
        if isinstance(hint, ForwardRef):
            hint = hint.__forward_arg__
        if isinstance(hint, str):
            yield from _IDENTIFIER.findall(hint)
        elif not isinstance(hint, type) and isinstance(arguments := getattr(hint, "__args__", None), tuple):
            yield from names_in_hints(arguments)


def submodules_used(code: CodeType, values: Iterable[object]) -> list[ModuleType]:
    """Return the loaded modules that some code reaches as attributes of these packages, which may not import them."""
    found = [value for value in values if type(value) is ModuleType]
    packages = len(found)
    for package in found:  # The list grows while it is walked.
        submodules = (sys.modules.get(f"{package.__name__}.{name}") for name in sorted(attribute_names(code)))
        found += [each for each in submodules if type(each) is ModuleType and each not in found]
    return found[packages:]
