"""Takes a pickle in pieces, with its large buffers apart, and loads one from such parts. Nothing large is copied."""

import copyreg
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from covey.data.torch_storage import storage_reducers
from covey.model import limits

Bytes = bytes | bytearray | memoryview


class NestedValue(bytes):
    """The bytes of a value that a pickle holds without loading it.

    They travel beside the pickle, so that what they refer to can be seen, and sent along to a volunteer.
    """

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return bytes, (pickle.PickleBuffer(self),)


class PickleParts:
    """The file and the `buffer_callback` of a pickler. Its buffers are views of the objects, so use them at once."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []  # A pickler writes each long string of bytes by itself, as the object that it is.
        self.buffers: list[memoryview] = []
        self.write = self.pieces.append

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Set a buffer apart if it is large, and otherwise return True, which leaves it in the pickle."""
        view = buffer.raw()
        if len(view) <= limits.INLINE_BYTES and type(view.obj) is not NestedValue:
            return True
        self.buffers.append(view)
        return False

    def dump(self, value: object) -> None:
        """Take the parts of a value from the standard pickler."""
        pickler = pickle.Pickler(self, 5, buffer_callback=self.take_buffer)
        if reducers := storage_reducers():
            pickler.dispatch_table = copyreg.dispatch_table | reducers
        pickler.dump(value)

    def dumps(self, value: object, protocol: int, buffer_callback: object = None) -> bytes:
        """Do as `pickle.dumps` does with `take_buffer` for its callback, and set the memory of tensors apart too."""
        try:
            self.dump(value)
            return b"".join(self.views())
        finally:
            self.pieces.clear()

    def views(self) -> list[Bytes]:
        """Return the pieces, each as plain bytes whose length is its size."""
        return [piece if type(piece) is bytes else pickle.PickleBuffer(piece).raw() for piece in self.pieces]

    def whole(self, longest: int) -> bytes | None:
        """Return the pickle, if it needs no buffer and is no longer than this."""
        if self.buffers:
            return None
        pieces = self.views()
        return b"".join(pieces) if sum(map(len, pieces)) <= longest else None


def unpickle(pieces: Sequence[Bytes], buffers: Sequence[Bytes], read_only: bool = False) -> Any:
    """Return the object that a pickle in pieces stands for. With `read_only`, its NumPy arrays refuse changes."""
    if read_only:
        return _ReadOnlyUnpickler(io.BufferedReader(_JoinedPieces(pieces)), buffers=buffers).load()
    if len(pieces) == 1:
        return pickle.loads(pieces[0], buffers=buffers)
    return pickle.load(io.BufferedReader(_JoinedPieces(pieces)), buffers=buffers)


class _JoinedPieces(io.RawIOBase):
    """Reads several pieces of memory as one file."""

    def __init__(self, pieces: Sequence[Bytes]) -> None:
        self._left = [memoryview(piece) for piece in reversed(pieces) if len(piece)]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._left:
            return 0
        piece = self._left.pop()
        count = min(len(piece), len(target))
        target[:count] = piece[:count]
        if count < len(piece):
            self._left.append(piece[count:])
        return count


class _ReadOnlyUnpickler(pickle.Unpickler):
    """Makes the arrays that NumPy builds on a buffer read-only, whether the buffer was set apart or not."""

    def find_class(self, module: str, name: str) -> Any:
        found: Callable[..., Any] = super().find_class(module, name)
        if name != "_frombuffer" or not module.startswith("numpy."):
            return found
        return lambda buffer, *layout: found(memoryview(buffer).toreadonly(), *layout)
