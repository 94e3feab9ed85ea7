"""What a volunteer reports, made safe to act on. Nothing that it says reaches a launcher unchecked.

- It may speak only of the tasks that it has been given, in their order.
- Every value must be plain data, so that no worker and no client ever unpickles it.
- Its clock is not trusted. Only the lengths of its tasks are taken from it.
"""

import math
import os
from collections import deque
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate, pairwise
from time import time
from typing import IO

import msgspec

from covey.core.events import BatchProgressed, DataspaceCalled, OutputWritten, StartBatch, UsageSampled
from covey.executors.function.protocol import TAIL
from covey.model import limits
from covey.model.dataspace_calls import DataspaceCall
from covey.model.journal_records import COMMAND, PLAIN, STORED, CommandValue
from covey.model.task_spec import Block, Command, Failure
from covey.store.run_directory import RunDir
from covey.system.channel import encode

_CAUSES = ("exception", "exit", "crash", "output", "lost")
_UPLOADS = 4096  # that are whole and have not been named
_YEAR = 3.2e7


class ProtocolViolation(Exception):
    """No covey would have said that."""


class Uploads:
    """Each is a file of its own among the node's values."""

    def __init__(self, run: RunDir, node: str) -> None:
        self._run, self._node = run, node
        self._whole: deque[tuple[str, int, bytes]] = deque()
        self._file: IO[bytes] | None = None
        self._name, self._hash, self._unclaimed = "", sha256(), 0

    def add(self, data: bytes, last: bool) -> None:
        self._unclaimed += len(data)
        if self._unclaimed > limits.LENT_BYTES or len(self._whole) >= _UPLOADS:
            raise ProtocolViolation(f"it sends more than {limits.LENT_BYTES:,} bytes at once, which is the limit")
        if not self._file:
            self._name, self._hash = f"{self._node}/{os.urandom(8).hex()}", sha256()
            os.makedirs(self._run / f"values/{self._node}", exist_ok=True)
            self._file = open(self._run / f"values/{self._name}", "xb")  # noqa: SIM115
        self._file.write(data)
        self._hash.update(data)
        if last:
            self._whole.append((self._name, self._file.tell(), self._hash.digest()))
            self._file.close()
            self._file = None

    def take(self) -> tuple[str, int, bytes]:
        """Its name under `values`, its size and its hash."""
        if not self._whole:
            raise ProtocolViolation("it names a value that it has not sent")
        self._unclaimed -= self._whole[0][1]
        return self._whole.popleft()

    def value(self, data: bytes) -> bytes:
        if data == STORED:
            name, size, digest = self.take()
            data, reference = self._run.read(f"values/{name}", 0, 1), STORED + encode((name, 0, size, digest))
        else:
            reference = data
        if data[:1] != PLAIN or len(data) > limits.INLINE_BYTES:
            raise ProtocolViolation("it sends a value that is not plain data")
        return reference

    def close(self) -> None:
        names = [name for name, _, _ in self._whole]
        if self._file:
            self._file.close()
            names.append(self._name)
        for name in names:
            with suppress(OSError):
                os.unlink(self._run / f"values/{name}")


class RemoteBatch:
    """The tasks of one slot that the volunteer has yet to answer for."""

    def __init__(self, order: StartBatch, node: str, uploads: Uploads) -> None:
        self._node, self._uploads = node, uploads
        self._left = deque((block, id) for block in order.blocks for id in range(block.first, block.end))
        self._start = time()
        self._stdout: dict[int, "sha256"] = {}  # type: ignore[valid-type]  # noqa: UP037

    def block_of(self, id: int) -> Block | None:
        return next((block for block, each in self._left if each == id), None)

    def wrote(self, event: OutputWritten) -> OutputWritten:
        if not (block := self.block_of(event.id)) or event.stream not in (1, 2):
            raise ProtocolViolation("it sends the output of a task that it does not have")
        if event.stream == 1 and block.template.origin:
            self._stdout.setdefault(event.id, sha256()).update(event.data)  # type: ignore[attr-defined]
        return event

    def sampled(self, event: UsageSampled) -> UsageSampled:
        return UsageSampled(event.slot, min(max(event.memory, 0), 1 << 60), event.progressed)

    def ran(self, event: BatchProgressed) -> BatchProgressed:
        count, failure, values = len(event.ends), event.failure, event.values or []
        good, over = count - (failure is not None), event.then == "over"
        if count + (not over) > len(self._left) or good < 0 or (failure and not over) or len(values) < good:
            raise ProtocolViolation("it answers for tasks that it does not have")
        ended = [self._left.popleft() for _ in range(count)]
        if not over:
            self._left = deque([self._left[0]])
        lengths = [b - a if 0 <= b - a < _YEAR else 0.0 for a, b in pairwise([event.start, *event.ends])]
        start = max(self._start, time() - sum(lengths)) if count else self._start
        ends = [min(end, time()) for end in accumulate(lengths, initial=start)][1:]
        self._start = ends[-1] if ends else start
        usage = [
            each if each and 0 <= each[0] < math.inf and 0 <= each[1] < 1 << 60 else None for each in event.usage or ()
        ]
        return BatchProgressed(
            event.slot,
            start,
            ends,
            [self._value(*task, value) for task, value in zip(ended[:good], values, strict=False)],
            failure and self._failure(failure),
            event.then,
            usage if len(usage) == count else None,
        )

    def _value(self, block: Block, id: int, value: bytes) -> bytes:
        if not isinstance(block.template.work, Command):
            return self._uploads.value(value)
        if not block.template.collect:
            return b""
        try:
            streams = msgspec.msgpack.decode(value[1:], type=CommandValue).streams
        except (ValueError, RecursionError):
            raise ProtocolViolation("it answers for a command with something else") from None
        digest = sha256(streams[0]) if streams else self._stdout.get(id, sha256())
        return COMMAND + encode(CommandValue(id, block.epoch, self._node, streams, digest.digest()))

    def _failure(self, failure: Failure) -> Failure:
        cause = failure.cause if failure.cause in _CAUSES else "crash"
        returncode = failure.returncode if failure.returncode and abs(failure.returncode) < 1 << 16 else None
        detail = "".join(each if each.isprintable() else " " for each in failure.detail[:300])
        exception = self._uploads.value(failure.exception) if failure.exception else None
        return Failure(cause, detail, returncode, exception, failure.stderr[-TAIL:])


def check_call(event: DataspaceCalled, uploads: Uploads) -> DataspaceCalled:
    call = event.call
    if len(call.tag) > limits.TAG_LENGTH or not call.tag.isprintable() or not 0 <= (call.timeout or 0) < math.inf:
        raise ProtocolViolation("it makes a call that no program can")
    value = uploads.value(call.value) if call.verb in ("put", "checkpoint") else b""
    digest = msgspec.msgpack.decode(value[1:])[3] if value[:1] == STORED else sha256(value).digest()
    return DataspaceCalled(
        event.id, DataspaceCall(call.verb, call.tag, value, digest[:16] * (call.verb == "put"), call.timeout)
    )
