"""The ZeroMQ links of one process: up to its parent, and down to its children.

Both ends prove that they hold the run's key, with CURVE, before a byte is decoded. Heartbeats leave from a thread,
so that a main loop which waits for the file system does not look dead.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import msgspec
import zmq

from covey.core.events import ChildSent, Event, ParentSent, SendDown
from covey.model.tree_messages import Packet
from covey.store.run_directory import RunDir
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import Socket, bind, check_keys, choose_address, curve_socket, open_guard, public_key

_decode = msgspec.msgpack.Decoder(Packet).decode
# As plain numbers, because arithmetic on enums is slow.
_EVENTS, _IN, _NOW, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_QUEUE = 10_000  # packets. Beyond that they are dropped, and the gap leads to an audit.


class Links:
    def __init__(self, loop: Loop, run: RunDir, beat: float, post: Callable[[Event], None]) -> None:
        self._loop, self._post = loop, post
        self._context = zmq.Context()
        self._parent_key, self._child_key = run.secret("parent"), run.secret("child")
        self._lock = threading.Lock()
        self._up: Socket | None = None
        self._down: Socket | None = None
        self._last_up: Packet | None = None
        self._last_down: dict[str, Packet] = {}
        self.parent_address = ""
        self.has_heard = self._answered = False  # from any parent, and from the present one
        self._tries, self._chosen = 0, ""
        threading.Thread(target=self._keep_beating, args=(beat,), daemon=True).start()

    def _watch(self, socket: Socket) -> Socket:
        socket.sndhwm = socket.rcvhwm = _QUEUE
        self._loop.on_readable(socket.fileno(), self.poll)
        return socket

    def listen(self, public: bool) -> str:
        """Give the addresses at which children can connect."""
        with self._lock:
            if not self._down:
                self._down = self._watch(self._server())
                self._down.router_handover = True
            return bind(self._down, public)

    def open_depot(self, earlier: str) -> tuple[Socket, str]:
        listener = self._server()
        return listener, bind(listener, True, earlier)

    def _server(self) -> Socket:
        self._guard  # noqa: B018
        return curve_socket(self._context, zmq.ROUTER, self._parent_key)

    @cached_property
    def _guard(self) -> Socket:
        guard, known = open_guard(self._context), [public_key(self._child_key)]
        self._loop.on_readable(guard.fileno(), lambda: check_keys(guard, known))
        check_keys(guard, known)
        return guard

    def connect(self, addresses: str, near: bool, node: str, epoch: int) -> None:
        """Leave the present parent, if any, with all that it has not taken. Or try another of its addresses."""
        known = addresses == self.parent_address
        if known and (self._answered or near):
            return
        self._tries = self._tries + 1 if known else 0
        self.parent_address, self._answered = addresses, False
        address = choose_address(addresses, near, self._tries // 5)
        if address is None or (known and address == self._chosen):
            return
        self._chosen = address
        with self._lock:
            if self._up:
                self._loop.forget(self._up.fileno())
                self._up.close(linger=0)
            self._up = self._watch(curve_socket(self._context, zmq.DEALER, self._child_key, self._parent_key))
            self._up.routing_id = _route(node, epoch)
            self._up.connect(f"tcp://{address}")
        if self._last_up:
            self.send_up(_heartbeat(self._last_up))

    def send_up(self, packet: Packet) -> None:
        with self._lock:
            self._last_up = packet
            self._send_up(packet)

    def send_down(self, action: SendDown) -> None:
        with self._lock:
            if action.packet.sequence:
                self._last_down[action.packet.node] = _heartbeat(action.packet)
            self._send_down(action.packet)

    def _send_up(self, packet: Packet) -> None:
        if self._up:
            with suppress(zmq.Again):
                self._up.send(encode(packet), _NOW)

    def _send_down(self, packet: Packet) -> None:
        if self._down:
            self._down.send(_route(packet.node, packet.epoch), _MORE)
            self._down.send(encode(packet), _NOW)

    def poll(self) -> None:
        """A socket's descriptor signals only changes, and a send can swallow one. So call this after every turn."""
        with self._lock:
            for _ in range(1000):
                up, down = self._up and _readable(self._up), self._down and _readable(self._down)
                if up and self._up:
                    self.has_heard = self._answered = True
                    self._post(ParentSent(_decode(self._up.recv())))
                if down and self._down:
                    self._down.recv()
                    self._post(ChildSent(_decode(self._down.recv())))
                if not up and not down:
                    return

    def _keep_beating(self, beat: float) -> None:
        while True:
            time.sleep(beat)
            with self._lock:
                if self._last_up:
                    self._send_up(_heartbeat(self._last_up))
                for packet in self._last_down.values():
                    self._send_down(packet)
            self._loop.wake()

    def close(self) -> None:
        """Give the last packets to children a moment to leave."""
        with self._lock:
            if self._down:
                self._loop.forget(self._down.fileno())
                self._down.close(linger=500)
            for socket in filter(None, [self._up, vars(self).get("_guard")]):
                self._loop.forget(socket.fileno())
                socket.close(linger=0)
            self._up = self._down = None
            self._context.term()


def _readable(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _IN)  # type: ignore[operator]


def _route(node: str, epoch: int) -> bytes:
    return f"{node}.{epoch}".encode()


def _heartbeat(last: Packet) -> Packet:
    return Packet(last.node, last.epoch, last.session, last.sequence, [])
