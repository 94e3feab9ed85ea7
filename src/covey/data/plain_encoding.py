"""Encodes plain data: values that can be decoded without running anything, and whose bytes are the same everywhere.

Results from untrusted hosts must be plain, and those of copies are so that they can be compared. Plain values are None,
booleans, numbers, text, bytes, and lists, tuples, sets and dicts of them; NumPy's arrays and scalars, unless they hold
objects; and errors, of which the name, the message and the traceback's text are kept.

The encoding is MessagePack. An atom stands for itself. All else is a list that begins with the number of its kind.
"""

import builtins
import sys
from contextlib import suppress
from typing import Any

import msgspec

from covey.model import limits
from covey.model.value_refs import PlainValue, pack_value, parse_value
from covey.stored import stored_name

# Journals hold these numbers.
_SET, _FROZENSET, _TUPLE, _DICT, _LIST, _BIG_INT, _COMPLEX, _BYTEARRAY, _ARRAY, _SCALAR, _ERROR = range(1, 12)

_ATOMS = frozenset({type(None), bool, float, str, bytes})
_SEQUENCES: dict[type, int] = {list: _LIST, tuple: _TUPLE}
_SETS: dict[type, int] = {set: _SET, frozenset: _FROZENSET}
_COLLECTION_TYPES = {number: collection for collection, number in (_SEQUENCES | _SETS).items()}
_INT64_END = 1 << 63

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode


@stored_name
class NotPlain(ValueError):
    """A value is not plain data, or some bytes are not the encoding of any."""


def dumps(value: object) -> bytes:
    """Return a value's bytes, in the form that `Loader.load` takes. Raise NotPlain if it is not plain."""
    try:
        return pack_value(PlainValue(_encode(_flatten(value, 0))))
    except UnicodeEncodeError as error:
        raise NotPlain(f"text with {error.object[error.start]!a} in it is not plain data") from None


def dump_error(error: BaseException, traceback: str) -> bytes:
    """Return the bytes of an error. It will load as the nearest of its ancestors that is built into Python."""
    kind = type(error)
    ancestor = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    message = str(error) if kind is ancestor else f"{kind.__qualname__}: {error}"
    texts = [text.encode(errors="replace").decode() for text in (ancestor.__name__, message, traceback)]
    return pack_value(PlainValue(_encode([_ERROR, *texts])))


def loads(data: bytes) -> Any:
    """Return the value that some bytes encode. They may be hostile: whatever is wrong with them, NotPlain is raised."""
    try:
        ref = parse_value(data)
        if not isinstance(ref, PlainValue):
            raise ValueError("it is of another form")
        return _build(_decode(ref.body), 0)
    except (TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise NotPlain(f"a value is not well-formed plain data: {error}") from None


def _flatten(value: Any, depth: int) -> Any:
    """Return a value as atoms and lists. Subclasses are not plain, since they would lose their type."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is int:
        if -_INT64_END <= value < _INT64_END:
            return value
        return [_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
    if depth >= limits.NESTING:
        raise NotPlain(f"a value that is nested more than {limits.NESTING} deep is not plain data")
    if kind in _SEQUENCES:
        return [_SEQUENCES[kind], *[_flatten(item, depth + 1) for item in value]]
    if kind is dict:
        return [_DICT, *[_flatten(part, depth + 1) for pair in value.items() for part in pair]]
    if kind in _SETS:  # They are sorted, because the order of a set differs from process to process.
        return [_SETS[kind], *sorted((_flatten(item, depth + 1) for item in value), key=_encode)]
    if kind is complex:
        return [_COMPLEX, value.real, value.imag]
    if kind is bytearray:
        return [_BYTEARRAY, value]
    numpy = sys.modules.get("numpy")  # Unless it is loaded, the value is none of its.
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
        from numpy.lib.format import dtype_to_descr

        dtype = _flatten(dtype_to_descr(value.dtype), depth + 1)
        return [_ARRAY if kind is numpy.ndarray else _SCALAR, dtype, value.shape, numpy.asarray(value).tobytes()]
    raise NotPlain(f"{kind.__module__}.{kind.__qualname__} is not plain data")


def _build(item: Any, depth: int) -> Any:
    """Return the value that `_flatten` made this of."""
    if type(item) is not list:
        if type(item) not in _ATOMS and type(item) is not int:
            raise ValueError(f"it holds a {type(item).__name__}")
        return item
    if depth > limits.NESTING:
        raise ValueError("it is nested too deeply")
    kind, *parts = item
    if kind in (_ARRAY, _SCALAR):
        dtype, shape, contents = parts
        array = _build_array(_build(dtype, depth + 1), shape, contents)
        return array if kind == _ARRAY else array[()]
    if kind == _ERROR:
        return _build_error(*map(str, parts))
    parts = [_build(part, depth + 1) for part in parts]
    if kind == _DICT:
        return dict(zip(parts[::2], parts[1::2], strict=True))
    # A memoryview takes only bytes. Given a number, `bytearray` would allocate that much.
    if kind == _BIG_INT:
        return int.from_bytes(memoryview(parts[0]), signed=True)
    if kind == _BYTEARRAY:
        return bytearray(memoryview(parts[0]))
    if kind == _COMPLEX:
        return complex(*parts)
    if kind in _COLLECTION_TYPES:
        return _COLLECTION_TYPES[kind](parts)
    raise ValueError(f"it holds something of kind {kind!r}")


def _build_array(dtype: Any, shape: Any, contents: Any) -> Any:
    import numpy
    from numpy.lib.format import descr_to_dtype

    # `frombuffer` refuses a type that holds objects.
    return numpy.frombuffer(contents, descr_to_dtype(dtype)).reshape(shape).copy()


def _build_error(name: str, message: str, traceback: str) -> Exception:
    """Return the built-in exception of this name, or a RuntimeError if there is none that takes just a message."""
    kind = getattr(builtins, name, None)
    error: Exception = RuntimeError(f"{name}: {message}")
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):
            error = kind(message)
    error.add_note(traceback)
    return error
