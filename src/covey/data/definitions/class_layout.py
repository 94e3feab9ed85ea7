"""Takes a class apart into what is needed to make it empty, and what is put into it afterwards."""

import typing
from enum import Enum, EnumMeta
from typing import Any, NamedTuple

_OF_EVERY_MEMBER = ("_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_")


class ClassLayout(NamedTuple):
    """A class, as `make_class` and `fill_class` in rebuild.py take it."""

    bases: tuple[Any, ...]
    first_attributes: dict[str, Any]  # The class cannot be made without these.
    members: dict[str, Any] | None  # An enumeration's values, by name.
    attributes: dict[str, Any]
    member_attributes: dict[str, dict[str, Any]]
    virtual_subclasses: Any


def layout_of(cls: Any, own_attributes: dict[str, Any]) -> ClassLayout:
    """Return the layout of a class, given the attributes that it does not inherit."""
    attributes = own_attributes.copy()
    virtual_subclasses = attributes.pop("_abc_impl", ())
    first_attributes = {"__name__": cls.__name__, "__qualname__": cls.__qualname__, "__module__": cls.__module__}
    if isinstance(vars(cls).get("__dict__"), property):
        first_attributes["__dict__"] = vars(cls)["__dict__"]
    if "__slots__" in attributes and type(cls).__module__ in ("builtins", "abc"):
        first_attributes["__slots__"] = attributes.pop("__slots__")
    members: dict[str, Enum] = dict(cls.__members__) if isinstance(cls, EnumMeta) else {}
    attributes = {
        name: value
        for name, value in attributes.items()
        if name not in members and name != "__slotnames__" and type(value).__name__ != "CField"
    }
    return ClassLayout(
        _bases_of(cls),
        first_attributes,
        {name: member._value_ for name, member in members.items()} if isinstance(cls, EnumMeta) else None,
        attributes,
        {name: attributes_of_member(member) for name, member in members.items()},
        virtual_subclasses,
    )


def attributes_of_member(member: Enum) -> dict[str, Any]:
    """Return what the member of an enumeration has besides its name and its value."""
    return {name: value for name, value in vars(member).items() if name not in _OF_EVERY_MEMBER}


def _bases_of(cls: Any) -> tuple[Any, ...]:
    if not issubclass(cls, tuple):
        return tuple(vars(cls).get("__orig_bases__", cls.__bases__))
    if typing.Generic not in cls.__bases__:  # A named tuple's original base is a function.
        return tuple(cls.__bases__)
    generic = typing.Generic[cls.__parameters__]  # type: ignore[index]
    return (*(base for base in cls.__bases__ if base is not typing.Generic), generic)
