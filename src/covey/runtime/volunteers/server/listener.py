"""Where volunteers connect. It has its own socket and keys, so that a ticket opens no link of the tree."""

import re
from collections import deque
from collections.abc import Callable
from time import monotonic

import msgspec
import zmq
from msgspec.structs import replace

from covey.core.events import Event, ParentSent, TicketsChanged
from covey.model import limits
from covey.model.journal_records import TreeConfig
from covey.model.nodes import ROOT, VOLUNTEER, Capacity, Node
from covey.model.tree_messages import Packet
from covey.runtime.machine_driver import HostedMachine
from covey.runtime.volunteers import tickets
from covey.runtime.volunteers.protocol import LETTER_BYTES, Disconnect, FromVolunteer, Join, Leave, ToVolunteer, Welcome
from covey.runtime.volunteers.server.proxy import ServerContext, VolunteerProxy
from covey.runtime.volunteers.server.validation import ProtocolViolation
from covey.store.run_directory import VERSIONS, RunDir
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import Socket, check_keys, curve_socket, open_guard

GUESTS = 1000
"""Volunteers at one time."""

_GIVEN_UP = Disconnect("the run has given it up", "join")
_REVOKED = Disconnect("its ticket has been revoked", "fail")
_decode = msgspec.msgpack.Decoder(FromVolunteer).decode


class _Line:
    """One session with one volunteer."""

    def __init__(self, socket: Socket, route: bytes, ticket: str, session: int) -> None:
        self.socket, self.route, self.ticket, self.session = socket, route, ticket, session
        self.sent = self.received = 0
        self.heard = monotonic()
        self.guest: VolunteerProxy

    def send(self, body: object) -> None:
        self.sent += 1
        self.socket.send_multipart([self.route, encode((self.session, self.sent, body))], zmq.DONTWAIT)


class VolunteerListener:
    def __init__(
        self, loop: Loop, run: RunDir, settings: TreeConfig, seats: list[HostedMachine], post: Callable[[Event], None]
    ) -> None:
        self._loop, self._run, self._settings, self._seats, self._post = loop, run, settings, seats, post
        self._chores: deque[Callable[[], object]] = deque()
        self._home = ServerContext(run, settings, post, self._soon)
        self._lines: dict[tuple[bytes, int], _Line] = {}  # by the ticket's key and the process
        self._guests: dict[str, VolunteerProxy] = {}
        self._names: dict[bytes, str] = {}  # of the tickets, by their keys
        self._context = zmq.Context()
        self._guard = open_guard(self._context)
        self._socket = curve_socket(self._context, zmq.ROUTER, run.secret("gate"))
        self._socket.maxmsgsize, self._socket.rcvhwm, self._socket.sndhwm = LETTER_BYTES, 16, 100_000
        self._bound = False
        for socket in (self._guard, self._socket):
            loop.on_readable(socket.fileno(), self.poll)
        self._beat()

    def read_tickets(self) -> None:
        self._names = {stub.key.encode(): name for name, stub in tickets.stubs(self._run).items() if not stub.revoked}
        for key in [key for key in self._lines if key[0] not in self._names]:
            self._dismiss(key, _REVOKED)
        if not self._bound and (doorway := self._run.load("gate.json", tickets.ListenAddress)):
            try:
                self._socket.bind(f"tcp://{doorway.host}:{doorway.port or '*'}")
                port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                self._bound, doorway = True, replace(doorway, port=port, problem="")
            except zmq.ZMQError as error:
                doorway = replace(doorway, problem=f"cannot listen on {doorway.host}:{doorway.port}: {error.strerror}")
                print(doorway.problem)
            self._run.save("gate.json", doorway)
        self._post(TicketsChanged(bool(self._names)))

    def deliver(self, packet: Packet) -> bool:
        """Tell whether it was for a volunteer's launcher."""
        if guest := self._guests.get(packet.node):
            guest.seat.post(ParentSent(packet))
        return guest is not None or packet.node in self._home.known

    def poll(self) -> None:
        """Call this after every turn, as with the tree's links."""
        while self._chores:
            self._chores.popleft()()
        check_keys(self._guard, self._names)
        for _ in range(200):
            if not self._socket.poll(0):
                break
            route, letter, *_ = self._socket.recv_multipart(copy=False)
            self._receive(route.bytes, str(letter["User-Id"]).encode(), letter.bytes)
        else:
            self._loop.wake()
        for guest in self._guests.values():
            guest.scribe.flush()

    def close(self) -> None:
        for key in list(self._lines):
            self._dismiss(key, Disconnect("the run has ended", "leave"))
        for socket in (self._guard, self._socket):
            self._loop.forget(socket.fileno())
            socket.close(linger=500)
        self._context.term()

    def _soon(self, chore: Callable[[], object]) -> None:
        """From any thread."""
        self._chores.append(chore)
        self._loop.wake()

    def _receive(self, route: bytes, ticket: bytes, data: bytes) -> None:
        try:
            letter = _decode(data)
        except (ValueError, RecursionError):
            self._turn_away(route, 0, Disconnect(f"its letters cannot be read; the run speaks {VERSIONS}", "fail"))
            return
        key = ticket, letter.process
        line = self._lines.get(key)
        if ticket not in self._names:
            self._turn_away(route, letter.session, _REVOKED)
        elif line and letter.session < line.session:
            pass
        elif isinstance(letter.body, Join) and (not line or letter.session > line.session):
            self._dismiss(key, None)
            self._admit(key, _Line(self._socket, route, self._names[ticket], letter.session), letter.body)
        elif isinstance(letter.body, Leave):
            self._dismiss(key, None)
        elif not line or (letter.session, letter.number) != (line.session, line.received + 1):
            self._dismiss(key, None)
            self._turn_away(route, letter.session, Disconnect("the run has lost track of it", "join"))
        else:
            line.route, line.received, line.heard = route, letter.number, monotonic()
            try:
                line.guest.receive(letter.body)
            except ProtocolViolation as breach:
                print(f"{line.guest.name} is turned away: {breach}")
                self._dismiss(key, Disconnect(str(breach), "fail"))

    def _admit(self, key: tuple[bytes, int], line: _Line, join: Join) -> None:
        sound = 0 < join.cores <= limits.CORES and 0 <= join.gpus <= 1024 and 0 < join.memory < 1 << 50
        if join.versions != VERSIONS:
            refusal = f"the run has {VERSIONS}, and this machine {join.versions[:80]}"
        elif len(self._lines) >= GUESTS:
            refusal = f"the run has {GUESTS:,} volunteers, which is the limit"
        else:
            refusal = "" if sound and 0 < join.speed < 1e4 else "no machine has what it offers"
        if refusal:
            self._turn_away(line.route, line.session, Disconnect(refusal, "fail"))
            return
        host = re.sub(r"[^A-Za-z0-9_-]", "_", join.host.partition(".")[0])[:40] or "host"
        names = (f"v-{line.ticket}-{host}" + f"-{n}" * (n > 1) for n in range(1, GUESTS + 2))
        name = next(name for name in names if name not in self._guests)
        capacity = Capacity(join.cores, join.gpus, join.memory, site=VOLUNTEER)
        node = Node(name, "launcher", host, None, ROOT, "up", capacity, speed=join.speed)
        line.received = 1
        line.send(Welcome(name, self._settings.beat, self._settings.lost_after))

        def give_up() -> None:
            if self._lines.get(key) is line:
                self._dismiss(key, _GIVEN_UP)

        line.guest = VolunteerProxy(self._home, node, line.send, give_up)
        self._lines[key], self._guests[name] = line, line.guest
        self._seats.append(line.guest.seat)

    def _dismiss(self, key: tuple[bytes, int], farewell: Disconnect | None) -> None:
        if line := self._lines.pop(key, None):
            del self._guests[line.guest.name]
            self._seats.remove(line.guest.seat)
            line.guest.close()
            if farewell:
                self._turn_away(line.route, line.session, farewell)

    def _turn_away(self, route: bytes, session: int, farewell: Disconnect) -> None:
        self._socket.send_multipart([route, encode(ToVolunteer(session, 0, farewell))], zmq.DONTWAIT)

    def _beat(self, last: float = 0.0) -> None:
        """Time in which this process did not run says nothing of the volunteers."""
        now, beat = monotonic(), self._settings.beat
        for key, line in list(self._lines.items()):
            line.heard = min(now, line.heard + max(0.0, now - last - 2 * beat))
            if now - line.heard > self._settings.lost_after:
                self._dismiss(key, _GIVEN_UP)
            else:
                line.send(None)
        self._loop.later(beat, lambda: self._beat(now))
