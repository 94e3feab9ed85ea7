"""Reads what a pickle holds without importing or running anything that it names.

Plain data, paths, and NumPy's numbers and short vectors come back as values. Any other object becomes an `Outline`.
"""

import io
import pickle
import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

_LONGEST_VECTOR = 16
_STRUCT_CODES = dict(
    zip(["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"], "?bhiqBHIQefd", strict=True)
)


class Outline:
    """Stands for an object. Its class has the name of the class or function that would have made the object."""

    fields: tuple[str, ...] = ()  # A named tuple has these, if its class is in the pickle too.
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Outline":
        outline = super().__new__(cls)
        outline.arguments = arguments
        return outline

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "Outline":
        return self

    def _ignore(self, *_: Any) -> None:
        """Take the items of a subclass of list, set or dict."""

    append = extend = add = __setitem__ = _ignore


def outline_of(data: bytes) -> Any:
    """Return the outline of a pickle. Its out-of-band buffers are not needed."""
    return _Unpickler(io.BytesIO(data), buffers=repeat(b"")).load()


@lru_cache(1024)
def _class_named(name: str) -> type[Outline]:
    return type(name, (Outline,), {})


def _new_class(_metaclass: object, name: str, *_: object) -> type[Outline]:
    return type(name, (Outline,), {})


def _set_class_state(kind: type[Outline], state: tuple[dict[str, Any], Any]) -> None:
    attributes, _ = state
    kind.fields = attributes.get("_fields", ())


def _make_class(_id: str, _metaclass: object, _bases: object, attributes: dict[str, Any], *_: object) -> type[Outline]:
    return type(attributes["__name__"], (Outline,), {})


def _fill_class(kind: type[Outline], state: tuple[Any, ...]) -> None:
    _, attributes, *_ = state
    kind.fields = attributes.get("_fields", ())


_outline_of_part = lru_cache(256)(outline_of)  # Task after task has the same classes.


def _numbers(dtype: Outline, data: bytes) -> list[Any] | None:
    """Return the numbers in a NumPy buffer, or None if they are of a rarer type."""
    code = _STRUCT_CODES.get(dtype.arguments[0])
    if code is None:
        return None
    byte_order = ">" if dtype.state[1] == ">" else "<"
    return [number for (number,) in struct.iter_unpack(byte_order + code, data)]


def _numpy_scalar(dtype: Outline, data: bytes) -> object:
    if dtype.arguments[0].startswith("U"):
        return data.decode("utf-32-le").rstrip("\0")
    numbers = _numbers(dtype, data)
    return numbers[0] if numbers else _class_named("NumPy scalar")()


def _numpy_array(data: bytes, dtype: Outline, shape: tuple[int, ...], *_: object) -> object:
    is_short_vector = len(shape) == 1 and shape[0] <= _LONGEST_VECTOR
    numbers = _numbers(dtype, data) if is_short_vector else None
    return numbers or _class_named(f"array {'x'.join(map(str, shape))}")()


def _path(*parts: str) -> str:
    return str(PurePosixPath(*parts))


# These are keyed by a package and a name. None of them does more than build a value from its arguments.
_READERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "complex"): complex,
    ("builtins", "range"): range,
    ("collections", "OrderedDict"): dict,
    ("collections", "defaultdict"): lambda *_: {},
    ("types", "SimpleNamespace"): SimpleNamespace,
    ("decimal", "Decimal"): str,
    ("pathlib", "PosixPath"): _path,
    ("pathlib", "PurePosixPath"): _path,
    ("numpy", "scalar"): _numpy_scalar,
    ("numpy", "_frombuffer"): _numpy_array,
    ("numpy", "_reconstruct"): _class_named("array"),
    ("covey", "load_part"): lambda data, *_: _outline_of_part(data),
    ("covey", "make_class"): _make_class,
    ("covey", "fill_class"): _fill_class,
    ("covey", "make_function"): _class_named("function"),
    ("cloudpickle", "_make_skeleton_class"): _new_class,
    ("cloudpickle", "_make_skeleton_enum"): _new_class,
    ("cloudpickle", "_class_setstate"): _set_class_state,
    ("cloudpickle", "_make_function"): _class_named("function"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _READERS.get((module.partition(".")[0], name)) or _class_named(name)
