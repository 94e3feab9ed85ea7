"""Lets a library load without a slow module that it imports, but that covey's use of it does not need.

Only a process that has just started, and so has no other thread, may do this.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def import_without(library: str, postponed: dict[str, dict[str, object]]) -> None:
    """Import a library, and give it a stand-in for each of the postponed modules that is not loaded yet.

    A stand-in has the attributes that are listed for it, and loads the real module when it is asked for any other.
    Whoever imports one of these modules afterwards gets the real one.
    """
    stand_ins = [_stand_in(name, attributes) for name, attributes in postponed.items() if name not in sys.modules]
    sys.modules.update({each.__name__: each for each in stand_ins})
    try:
        __import__(library)
    finally:
        for each in stand_ins:
            _withdraw(each)


def _stand_in(name: str, attributes: dict[str, object]) -> "ModuleType":
    def look_up(attribute: str) -> object:
        _withdraw(module)
        return getattr(__import__(name), attribute)

    module = type(sys)(name)
    vars(module).update(attributes, __getattr__=look_up)
    return module


def _withdraw(stand_in: "ModuleType") -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
