"""Starts a service, which is a command that listens on a port, and reports when it does. This runs in a spawner."""

import os
import socket
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from covey.executors.command.starter import BatchContext, CommandStarter
from covey.executors.function.protocol import STDERR_TAIL_BYTES
from covey.executors.reachability import may_have_other_hosts
from covey.model.commands import PORT_PLACEHOLDER
from covey.model.task_notes import LOAD_INTERVAL, Load, Note, Serving
from covey.model.task_spec import Block, Failure
from covey.store.run_directory import RunDir
from covey.system.launch_spec import LaunchSpec
from covey.system.loop import Loop, Timer
from covey.system.ports import ReservedPort, count_connections

_LOOPBACKS = {"127.0.0.1": "127.0.0.1", "::1": "localhost"}  # Each address, and how clients should write it.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_CONNECT_TIMEOUT = 0.2
_ONLY_LOOPBACK = b"covey: this service listens only on loopback, so tasks on other hosts cannot reach it\n"


class ServiceStarter(CommandStarter):
    """Puts a free port in place of `{port}`, tries that port until it answers, and then counts its connections."""

    def __init__(self, block: Block, batch: BatchContext, loop: Loop, note: Callable[[Note], None]) -> None:
        super().__init__(block, batch)
        self._loop = loop
        self._note = note
        self._port: ReservedPort | None = None
        self._timer: Timer | None = None
        self._own_address = ""  # Other hosts reach this one there, if the run may have any.
        self._is_serving = False
        self._last_output = b""

    def start(self, offset: int) -> int:
        if may_have_other_hosts(RunDir(os.fsdecode(self._batch.node.dir))):
            from covey.system.network import own_hosts

            self._own_address = own_hosts()[0]
        self._port = ReservedPort()
        self._timer = self._loop.later(_FIRST_PAUSE, partial(self._probe, self._port.number, _FIRST_PAUSE))
        return super().start(offset)

    def note_output(self, data: bytes) -> None:
        self._last_output = (self._last_output + data[-STDERR_TAIL_BYTES:])[-STDERR_TAIL_BYTES:]

    def has_failed(self, status: int) -> bool:
        return bool(status) or not self._is_serving

    def failure(self, status: int, stderr: bytes) -> Failure:
        """Return the failure with the last output of both streams, since many servers log to standard output."""
        failure = super().failure(status, self._last_output)
        if self._is_serving:
            return failure
        detail = f"{failure.detail} before it accepted a connection"
        if not status:
            return replace(failure, cause="exit", detail=f"{detail}; a service must stay in the foreground")
        return replace(failure, detail=detail)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._port:
            self._port.release()

    def _spec(self, offset: int, params: list[bytes]) -> LaunchSpec:
        assert self._port
        port = b"%d" % self._port.number
        spec = super()._spec(offset, params)
        own_variables = {name: value for name, value in self.block.template.env if value}
        env = spec.env | {name: value.replace(PORT_PLACEHOLDER, port) for name, value in own_variables.items()}
        return spec.replace(argv=[word.replace(PORT_PLACEHOLDER, port) for word in spec.argv], env=env)

    def _probe(self, port: int, pause: float) -> None:
        host = self._answering_host(port)
        if host is None:
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            self._timer = self._loop.later(pause, partial(self._probe, port, pause))
            return
        self._is_serving = True
        self._note(Serving(f"{host}:{port}"))
        self._timer = self._loop.later(LOAD_INTERVAL, partial(self._count_callers, port, 0))

    def _answering_host(self, port: int) -> str | None:
        loopback = next((name for address, name in _LOOPBACKS.items() if _accepts(address, port)), None)
        if self._own_address and _accepts(self._own_address, port):
            return self._own_address
        if loopback and self._own_address and self._batch.streams[2] is not None:
            os.write(self._batch.streams[2], _ONLY_LOOPBACK)
        return loopback

    def _count_callers(self, port: int, before: int) -> None:
        callers = count_connections(port)
        if callers != before:
            self._note(Load(callers))
        self._timer = self._loop.later(LOAD_INTERVAL, partial(self._count_callers, port, callers))


def _accepts(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT):
            return True
    except OSError:
        return False
