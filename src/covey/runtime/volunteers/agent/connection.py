"""A lent machine's end of the line. It connects outward, and joins again whenever the run has lost track of it."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import file_digest
from time import monotonic

import msgspec
import zmq

from covey.core.events import KillTask, SendSignal
from covey.model.errors import RunError
from covey.model.nodes import Hardware
from covey.runtime.volunteers import protocol as l
from covey.runtime.volunteers.agent.executors import VolunteerExecutors
from covey.runtime.volunteers.tickets import Ticket
from covey.store.run_directory import VERSIONS
from covey.system import processes
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import Socket, choose_address, curve_socket
from covey.system.speed import measure_speed

_WINDOW = 8  # pieces on their way
_GREETING = 10.0  # seconds in which a Join is answered
_decode = msgspec.msgpack.Decoder(l.ToVolunteer).decode


class _Session:
    def __init__(self, number: int) -> None:
        self.number = number
        self.sent = self.received = self.untaken = 0
        self.heard = monotonic()
        self.welcome: l.Welcome | None = None
        self.outbox: deque[Iterator[l.Inward]] = deque()
        self.inbox: deque[l.RunBatch | l.Response | KillTask | SendSignal] = (
            deque()
        )  # The first may wait for its blobs.
        self.fetching: l.Blob | None = None


class Volunteer:
    def __init__(
        self, ticket: Ticket, hardware: Hardware, cache: str, patience: float, say: Callable[[str], None]
    ) -> None:
        self._ticket, self._hardware, self._cache, self._patience, self._say = ticket, hardware, cache, patience, say
        self._loop, self._context = Loop(), zmq.Context()
        self._workshop = VolunteerExecutors(
            self._loop, cache, hardware, lambda report: self._session.outbox.append(report)
        )
        self._process = int.from_bytes(os.urandom(7))
        self._draft = os.path.join(cache, f"{self._process}.part")
        self._session = _Session(0)
        self._socket: Socket | None = None
        self._monitor: Socket | None = None
        self._reached = monotonic()  # when the run was last heard of
        self._ending: l.Disconnect | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.on_signal(number, lambda: self._end("it was interrupted", "leave"))

    def serve(self) -> str:
        """Give the reason for which it has left, or raise RunError if that is a fault."""
        try:
            self._beat()
            while not self._ending:
                self._pump()
                self._loop.turn(0 if self._ending else 3600)
            self._session.outbox.clear()
            self._send(l.Leave())
            self._hang_up(linger=500)
            self._context.term()
        finally:
            self._workshop.close()
            processes.kill_descendants()
            self._workshop.remove()
        if self._ending.then == "fail":
            raise RunError(f"this machine cannot be lent: {self._ending.reason}")
        return self._ending.reason

    def _end(self, reason: str, then: str) -> None:
        self._ending = self._ending or l.Disconnect(reason, then)

    # The line.

    def _beat(self) -> None:
        session, now = self._session, monotonic()
        if self._socket and now - session.heard > (session.welcome.lost_after if session.welcome else _GREETING):
            self._start_over("the run does not answer")
        if self._socket:
            self._send(None)
        elif now - self._reached > self._patience:
            self._end(f"the run has not answered at {self._ticket.addresses} for {self._patience:g} s", "fail")
        elif self._workshop.is_idle and (address := choose_address(self._ticket.addresses, near=False)):
            self._join(address)
        self._loop.later(self._session.welcome.beat if self._session.welcome else 0.2, self._beat)

    def _join(self, address: str) -> None:
        socket = self._socket = curve_socket(self._context, zmq.DEALER, self._ticket.secret)
        socket.curve_server, socket.curve_serverkey, socket.sndhwm = False, self._ticket.gate, 0
        self._monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        socket.connect(f"tcp://{address}")
        for each in (socket, self._monitor):
            self._loop.on_readable(each.fileno(), lambda: None)
        capacity = self._hardware.capacity
        self._session = _Session(self._session.number + 1)
        self._send(
            l.Join(VERSIONS, os.uname().nodename, capacity.cores, capacity.gpus, capacity.memory, measure_speed(0.05))
        )

    def _hang_up(self, linger: int) -> None:
        if self._socket:
            self._socket.disable_monitor()  # ZeroMQ's thread would block on an event that nobody can take.
        for socket in filter(None, (self._monitor, self._socket)):
            self._loop.forget(socket.fileno())
            socket.close(linger=linger)
        self._socket = self._monitor = None
        with suppress(FileNotFoundError):
            os.unlink(self._draft)

    def _start_over(self, reason: str) -> None:
        if self._session.welcome:
            self._say(f"{reason}; stopping its tasks and joining again")
        self._hang_up(linger=0)
        self._workshop.abandon()
        self._session = _Session(self._session.number)

    def _send(self, body: l.Inward | None) -> None:
        if self._socket:
            self._session.sent += 1
            letter = l.FromVolunteer(self._process, self._session.number, self._session.sent, body)
            with suppress(zmq.Again):  # A socket that has been refused has no queue, and would block for good.
                self._socket.send(encode(letter), zmq.DONTWAIT)

    def _pump(self) -> None:
        """Until there is nothing to read or send, since a ZeroMQ descriptor signals only changes."""
        while self._socket and self._monitor and not self._ending:
            session = self._session
            if self._monitor.poll(0):
                self._end("the run does not know its ticket, or has revoked it", "fail")
            elif self._socket.poll(0):
                self._receive(_decode(self._socket.recv()))
            elif not session.outbox or session.untaken >= _WINDOW:
                return
            elif (body := next(session.outbox[0], None)) is None:
                session.outbox.popleft()
            else:
                session.untaken += isinstance(body, l.UploadChunk)
                self._send(body)

    def _receive(self, letter: l.ToVolunteer) -> None:
        session, body = self._session, letter.body
        if isinstance(body, l.Disconnect) and letter.session in (0, session.number):
            self._start_over(body.reason) if body.then == "join" else self._end(body.reason, body.then)
        elif (letter.session, letter.number) != (session.number, session.received + 1):
            self._start_over("a letter from the run was lost")
        else:
            session.received, session.heard = letter.number, monotonic()
            self._reached = session.heard
            if isinstance(body, l.Welcome):
                session.welcome = body
                self._workshop.open(body.node)
                self._say(f"joined as {body.node}")
            elif isinstance(body, l.UploadAck):
                session.untaken -= 1
            elif isinstance(body, l.Chunk):
                self._on_chunk(body.data)
            elif body is not None and not isinstance(body, l.Disconnect):
                session.inbox.append(body)
            self._obey()

    # Orders, and the files that they need.

    def _obey(self) -> None:
        session = self._session
        while session.inbox and not session.fetching:
            body = session.inbox[0]
            blobs = [] if isinstance(body, KillTask | SendSignal) else body.values
            blobs = (
                blobs + [file.blob for file in (*body.modules, *body.files)] if isinstance(body, l.RunBatch) else blobs
            )
            session.fetching = next((blob for blob in blobs if not self._has(blob)), None)
            if session.fetching:
                self._send(l.Fetch(session.fetching.digest, 0))
            elif isinstance(body := session.inbox.popleft(), l.RunBatch):
                self._workshop.start(body)
            elif isinstance(body, l.Response):
                self._workshop.hatch.respond(body.respond)
            else:
                self._workshop.signal(body)

    def _has(self, blob: l.Blob) -> bool:
        try:
            os.utime(os.path.join(self._cache, blob.digest.hex()))
        except FileNotFoundError:
            return False
        return True

    def _on_chunk(self, data: bytes) -> None:
        blob = self._session.fetching
        assert blob
        with open(self._draft, "ab+") as file:
            file.write(data)
            if data and file.tell() < blob.size:
                self._send(l.Fetch(blob.digest, file.tell()))
                return
            file.seek(0)
            intact = file_digest(file, "sha256").digest() == blob.digest
        if intact:
            os.replace(self._draft, os.path.join(self._cache, blob.digest.hex()))
            self._session.fetching = None
        else:
            self._start_over("a file changed while it was being sent")
