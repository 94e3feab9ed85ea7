"""Plain data: values that can be decoded without running anything, and whose encoding is the same wherever it is made.

They are None, booleans, numbers, text, bytes, and lists, tuples, sets and dicts of them; NumPy's arrays and scalars,
unless they hold objects; and errors, of which the name, the message and the traceback's text are kept.
"""

import builtins
import sys
from typing import Any

import msgspec

from covey.model import limits
from covey.model.value_refs import PlainValue, pack_value, parse_value
from covey.stored import stored_name

_ATOMS = frozenset({type(None), bool, float, str, bytes})
_SETS: dict[type, int] = {set: 1, frozenset: 2}
_TUPLE, _DICT, _LIST, _INT, _COMPLEX, _BYTEARRAY, _ARRAY, _SCALAR, _ERROR = range(3, 12)
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


@stored_name
class NotPlain(ValueError):
    pass


def dumps(value: object) -> bytes:
    try:
        return pack_value(PlainValue(_encode(_flatten(value, 0))))
    except UnicodeEncodeError as error:
        raise NotPlain(f"text with {error.object[error.start]!a} in it is not plain data") from None


def dump_error(error: BaseException, traceback: str) -> bytes:
    kind = type(error)
    ancestor = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    message = str(error) if kind is ancestor else f"{kind.__qualname__}: {error}"
    texts = [text.encode(errors="replace").decode() for text in (ancestor.__name__, message, traceback)]
    return pack_value(PlainValue(_encode([_ERROR, *texts])))


def loads(data: bytes) -> Any:
    try:
        ref = parse_value(data)
        if not isinstance(ref, PlainValue):
            raise ValueError("it is of another form")
        return _build(_decode(ref.body), 0)
    except (msgspec.DecodeError, TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise NotPlain(f"a value is not well-formed plain data: {error}") from None


def _flatten(value: Any, depth: int) -> Any:
    """Atoms stand for themselves. All else is a list that begins with the number of its kind."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is int:
        return (
            value if -(1 << 63) <= value < 1 << 63 else [_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        )
    if depth >= limits.NESTING:
        raise NotPlain(f"a value that is nested more than {limits.NESTING} deep is not plain data")
    if kind is list or kind is tuple:
        return [_LIST if kind is list else _TUPLE, *[_flatten(item, depth + 1) for item in value]]
    if kind is dict:
        return [_DICT, *[_flatten(part, depth + 1) for pair in value.items() for part in pair]]
    if kind in _SETS:
        return [_SETS[kind], *sorted((_flatten(item, depth + 1) for item in value), key=_encode)]
    if kind is complex:
        return [_COMPLEX, value.real, value.imag]
    if kind is bytearray:
        return [_BYTEARRAY, value]
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
        from numpy.lib.format import dtype_to_descr

        dtype = _flatten(dtype_to_descr(value.dtype), depth + 1)
        return [_ARRAY if kind is numpy.ndarray else _SCALAR, dtype, value.shape, numpy.asarray(value).tobytes()]
    raise NotPlain(f"{kind.__module__}.{kind.__qualname__} is not plain data")


def _build(item: Any, depth: int) -> Any:
    if type(item) is not list:
        if type(item) not in _ATOMS and type(item) is not int:
            raise ValueError(f"it holds a {type(item).__name__}")
        return item
    if depth > limits.NESTING:
        raise ValueError("it is nested too deeply")
    kind, *parts = item
    if kind in (_ARRAY, _SCALAR):
        import numpy
        from numpy.lib.format import descr_to_dtype

        # `frombuffer` refuses a type that holds objects.
        array = numpy.frombuffer(parts[2], descr_to_dtype(_build(parts[0], depth + 1))).reshape(parts[1]).copy()
        return array if kind == _ARRAY else array[()]
    if kind == _ERROR:
        return _error(*map(str, parts))
    parts = [_build(part, depth + 1) for part in parts]
    if kind == _DICT:
        return dict(zip(parts[::2], parts[1::2], strict=True))
    if kind == _INT:
        return int.from_bytes(memoryview(parts[0]), signed=True)
    if kind == _COMPLEX:
        return complex(*parts)
    if kind == _BYTEARRAY:
        return bytearray(memoryview(parts[0]))
    for collection, number in (*_SETS.items(), (list, _LIST), (tuple, _TUPLE)):
        if kind == number:
            return collection(parts)
    raise ValueError(f"it holds something of kind {kind!r}")


def _error(name: str, message: str, traceback: str) -> Exception:
    kind = getattr(builtins, name, None)
    try:
        error = kind(message) if isinstance(kind, type) and issubclass(kind, Exception) else None
    except TypeError:  # It is made of more than a message.
        error = None
    error = error or RuntimeError(f"{name}: {message}")
    error.add_note(traceback)
    return error
