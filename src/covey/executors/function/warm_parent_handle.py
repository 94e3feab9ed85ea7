"""The launcher's side of its warm parents, from which it has workers and spawners forked. See forking.py."""

import os
import socket
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from covey.executors.function.protocol import Fork, Forked, ForkRefused
from covey.system.channel import Channel
from covey.system.launch_spec import LaunchSpec, spawn
from covey.system.loop import Loop

if TYPE_CHECKING:
    from covey.system.launch_spec import Wrapper

_MOST_AVOIDED = 2  # After so many libraries have spoilt a parent, the next imports nothing.
_decode_answer = msgspec.msgpack.Decoder(Forked | ForkRefused).decode


class _Request(NamedTuple):
    order: Fork
    on_forked: Callable[[int | None], None]


class WarmParent:
    """One warm parent. Its process is started when a worker is wanted, and again whenever it has ended."""

    def __init__(self, loop: Loop, spec: LaunchSpec, wrappers: "list[Wrapper]", keeps_stderr: bool = False) -> None:
        self.pid = 0
        self._loop = loop
        self._spec = spec
        self._wrappers = wrappers
        self._keeps_stderr = keeps_stderr
        self._channel: Channel | None = None
        self._requests: deque[_Request] = deque()  # Those without an answer, the oldest first.
        self._avoided: list[str] = []  # The libraries after which a process could not fork.
        self._has_refused = False

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def fork(self, order: Fork, on_forked: Callable[[int | None], None]) -> None:
        """Have a worker forked, and call back with its pid, or with None if the parent has died over it.

        Raise OSError if the parent cannot be started.
        """
        if not self._channel:
            self._channel = self._start()
        self._requests.append(_Request(order, on_forked))
        if order.preload and self._avoided:
            preload = replace(order.preload, avoided=self._avoided)
            order = replace(order, preload=preload if len(self._avoided) <= _MOST_AVOIDED else None)
        self._channel.send(order)

    def close(self) -> None:
        """Let the process exit. Its workers do not need it."""
        if self._channel:
            self._channel.close()
            self._channel = None

    def _start(self) -> Channel:
        ours, theirs = socket.socketpair()
        with ours, theirs, open(os.devnull, "wb") as null:
            stderr = None if self._keeps_stderr else null.fileno()
            spec = self._spec.replace(streams=(theirs.fileno(), null.fileno(), stderr))
            self.pid = spawn(spec, self._wrappers)
            fd = ours.detach()
        self._loop.children[self.pid] = lambda status: None
        self._has_refused = False
        return Channel(self._loop, fd, fd, self._on_answer, self._on_end)

    def _on_answer(self, data: bytes) -> None:
        answer = _decode_answer(data)
        if isinstance(answer, Forked):
            self._requests.popleft().on_forked(answer.pid)
            return
        self._avoided.append(answer.library)
        self._has_refused = True
        self.close()
        self._on_end()

    def _on_end(self) -> None:
        """Put the open requests to a new process if this one has refused them, and otherwise give them up."""
        self._channel = None
        self.pid = 0
        requests, self._requests = self._requests, deque()
        should_retry = self._has_refused
        for order, on_forked in requests:
            try:
                if should_retry:
                    self.fork(order, on_forked)
                    continue
            except OSError:
                pass
            on_forked(None)
