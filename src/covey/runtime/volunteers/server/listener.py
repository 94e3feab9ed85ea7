"""The port at which volunteers connect to the root, and the session with each of them.

It has its own socket and keys, so that a ticket opens no link of the tree. Any number of machines may share
a ticket that a user has made, and only one at a time has a pilot's.
"""

import math
import re
from collections import deque
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import NamedTuple

import msgspec
import zmq
from msgspec.structs import replace

from covey.core.events import ClockJumped, Event, NodeJoined, ParentSent, TicketsChanged
from covey.model.journal_records import PilotStateChanged, TreeConfig
from covey.model.nodes import ROOT, Node
from covey.model.pilots import margin
from covey.model.tree_messages import Packet
from covey.model.volunteer_nodes import VOLUNTEER, volunteer_capacity
from covey.runtime.machine_driver import HostedMachine, now
from covey.runtime.process_setup import share_one_heap
from covey.runtime.volunteers import tickets
from covey.runtime.volunteers.protocol import (
    MESSAGE_BYTES,
    Disconnect,
    FromVolunteer,
    Join,
    Leave,
    ProtocolViolation,
    RunMessage,
    ToVolunteer,
    Welcome,
)
from covey.runtime.volunteers.server.blobs import RunFiles
from covey.runtime.volunteers.server.validation import check_join
from covey.runtime.volunteers.server.volunteer_node import ServerContext, VolunteerNode
from covey.runtime.volunteers.session import Session
from covey.store.run_directory import VERSIONS, RunDir
from covey.system import log
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import Socket, check_keys, curve_socket, open_zap_handler, public_key

MAX_VOLUNTEERS = 1000

_MESSAGES_PER_POLL = 200
_LINGER_MS = 500
_HOST_NAME_LENGTH = 40

_MISSED_BEATS = 2
"""A volunteer that has missed so many may be suspended, so the time does not count against its tasks' limits."""

_REFUSAL_LOG_INTERVAL = 10.0
"""One refusal of a ticket is logged in this many seconds, so that its holder cannot flood the log."""

_GIVEN_UP = Disconnect("the run has given it up", "join")
_LOST_TRACK = Disconnect("the run has lost track of it", "join")
_REVOKED = Disconnect("its ticket has been revoked", "fail")
_UNREADABLE = Disconnect(f"its messages cannot be read; the run speaks {VERSIONS}", "fail")
_RUN_ENDED = Disconnect("the run has ended", "leave")
_PILOT_ENDED = Disconnect("its pilot has ended", "leave")
_DISPLACED = Disconnect("its pilot has started anew elsewhere", "leave")
_decode = msgspec.msgpack.Decoder(FromVolunteer).decode


class _Peer(NamedTuple):
    """Names one `covey join`. CURVE has proved the key, so no holder of another ticket can pose as it."""

    ticket_key: bytes
    process: int


class _Link:
    """The way to one volunteer, for the length of one session."""

    def __init__(self, socket: Socket, route: bytes, session: int) -> None:
        self._socket = socket
        self.route = route  # ZeroMQ's name for the connection, which changes if it reconnects
        self.session = Session(session)

    def send(self, body: RunMessage | None) -> None:
        message = ToVolunteer(self.session.id, self.session.next_number(), body)
        self._socket.send_multipart([self.route, encode(message)], zmq.DONTWAIT)


class _Volunteer(NamedTuple):
    """A volunteer that has joined."""

    link: _Link
    node: VolunteerNode


class VolunteerListener:
    """Admits the holders of tickets, gives each a launcher among the root's `machines`, and passes messages on."""

    def __init__(
        self, loop: Loop, run: RunDir, tree: TreeConfig, machines: list[HostedMachine], post: Callable[[Event], None]
    ) -> None:
        self._loop = loop
        self._run = run
        self._tree = tree
        self._machines = machines
        self._post = post
        self._callbacks: deque[Callable[[], object]] = deque()
        self._context = ServerContext(loop, run, tree, RunFiles(run), post, self._call_in_loop)
        self._ticket_names: dict[bytes, str] = {}  # of the valid tickets, by their public keys
        self._pilots: dict[bytes, PilotStateChanged] = {}  # those among them that are pilots'
        self._volunteers: dict[_Peer, _Volunteer] = {}
        self._nodes: dict[str, VolunteerNode] = {}  # the same, by name
        self._names_ever_used: set[str] = set()
        self._refusal_logged: dict[bytes, float] = {}  # when, by ticket key

        share_one_heap()
        self._zmq = zmq.Context()
        self._authenticator = open_zap_handler(self._zmq)
        self._socket = curve_socket(self._zmq, zmq.ROUTER, run.secret("gate"))
        self._socket.maxmsgsize = MESSAGE_BYTES
        self._socket.rcvhwm = 16  # Few messages of that size may wait in memory for each volunteer.
        self._socket.sndhwm = 100_000
        self._is_bound = False
        for socket in (self._authenticator, self._socket):
            loop.on_readable(socket.fileno(), self.poll)
        self._last_beat = monotonic()
        self._keep_beating()

    def read_tickets(self) -> None:
        """Read the run's tickets anew, disconnect the holders of revoked ones, and open the port if it is not open."""
        records = tickets.read_records(self._run)
        self._ticket_names = {record.key.encode(): name for name, record in records.items() if not record.revoked}
        any_valid = bool(self._ticket_names)
        self._ticket_names |= {key: pilot.name for key, pilot in self._pilots.items()}
        for peer in list(self._volunteers):
            if peer.ticket_key not in self._ticket_names:
                self._disconnect(peer, _REVOKED)
        if not self._is_bound:
            self._bind()
        self._post(TicketsChanged(any_valid))

    def admit_pilot(self, pilot: PilotStateChanged) -> str:
        """Take a pilot's ticket from now on, and open the port if it is not open. Return why that failed, if it did."""
        key = public_key(tickets.secret_of_pilot(self._run, pilot.name))
        self._pilots[key] = pilot
        self._ticket_names[key] = pilot.name
        return "" if self._is_bound else self._bind()

    def revoke_pilot(self, name: str) -> None:
        key = public_key(tickets.secret_of_pilot(self._run, name))
        self._disconnect_holders(key, _PILOT_ENDED)
        self._pilots.pop(key, None)
        self._ticket_names.pop(key, None)

    def knows(self, node: str) -> bool:
        """Return whether this is the name of a volunteer, present or past."""
        return node in self._names_ever_used

    def deliver(self, packet: Packet) -> None:
        """Give the root's packet to a volunteer's launcher, unless that volunteer has left."""
        if node := self._nodes.get(packet.node):
            node.hosted.post(ParentSent(packet))

    def poll(self) -> None:
        """Handle the messages that have come. Call this after every turn, as with the tree's links."""
        while self._callbacks:
            callback = self._callbacks.popleft()
            callback()
        check_keys(self._authenticator, self._ticket_names)
        for _ in range(_MESSAGES_PER_POLL):
            if not self._socket.poll(0):
                break
            route, frame, *_ = self._socket.recv_multipart(copy=False)
            self._receive(route.bytes, str(frame["User-Id"]).encode(), frame.bytes)
        else:
            self._loop.wake()  # More may be waiting, and the descriptor will not say so again.
        for node in self._nodes.values():
            node.journal.flush()

    def show_journals(self) -> None:
        for node in self._nodes.values():
            node.journal.show()

    def close(self) -> None:
        """Tell the volunteers that the run has ended, and close the port."""
        for peer in list(self._volunteers):
            link, _ = self._remove(peer)
            self._send_disconnect(link.route, link.session.id, _RUN_ENDED)
        for socket in (self._authenticator, self._socket):
            self._loop.forget(socket.fileno())
            socket.close(linger=_LINGER_MS)
        self._zmq.term()

    def _bind(self) -> str:
        """Listen where gate.json says. Write back the port, or else the problem, which is also returned."""
        address = tickets.read_listen_address(self._run)
        if not address:
            return ""
        try:
            self._socket.bind(f"tcp://{address.host}:{address.port or '*'}")
        except zmq.ZMQError as error:
            address = replace(address, problem=f"cannot listen on {address.host}:{address.port}: {error.strerror}")
            log.error(address.problem)
        else:
            port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
            address = replace(address, port=int(port), problem="")
            self._is_bound = True
        self._run.save("gate.json", address)
        return address.problem

    def _call_in_loop(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        self._loop.wake()

    def _keep_beating(self) -> None:
        """Send each volunteer a heartbeat, and give up those that have been silent for too long."""
        beat = monotonic()
        for peer, (link, node) in list(self._volunteers.items()):
            link.session.allow_for_pause(self._last_beat, beat, self._tree.heartbeat_seconds)
            if link.session.is_silent_for(self._tree.lost_after):
                self._disconnect(peer, _GIVEN_UP)
                continue
            link.send(None)
            if link.session.is_silent_for(_MISSED_BEATS * self._tree.heartbeat_seconds):
                node.hosted.post(ClockJumped(paused=beat - self._last_beat, lag=0))
        self._last_beat = beat
        self._loop.later(self._tree.heartbeat_seconds, self._keep_beating)

    # Messages.

    def _receive(self, route: bytes, ticket_key: bytes, data: bytes) -> None:
        try:
            message = _decode(data)
        except (ValueError, RecursionError):
            self._refuse(route, ticket_key, 0, _UNREADABLE)
            return
        if ticket_key not in self._ticket_names:
            self._send_disconnect(route, message.session, _REVOKED)
            return
        peer = _Peer(ticket_key, message.process)
        volunteer = self._volunteers.get(peer)
        if volunteer is None:
            if isinstance(message.body, Join):
                self._admit(peer, route, message, message.body)
            elif not isinstance(message.body, Leave):
                self._send_disconnect(route, message.session, _LOST_TRACK)
        elif message.session >= volunteer.link.session.id:  # A late message of an earlier session means nothing.
            self._receive_from(peer, volunteer, route, message)

    def _receive_from(self, peer: _Peer, volunteer: _Volunteer, route: bytes, message: FromVolunteer) -> None:
        link, node = volunteer
        if isinstance(message.body, Join) and message.session > link.session.id:
            log.warning(f"{node.name} has begun a new session, and dropped its tasks")
            self._remove(peer)
            self._admit(peer, route, message, message.body)
        elif isinstance(message.body, Leave):
            log.info(f"{node.name} has left")
            self._remove(peer)
        elif not link.session.accept(message.session, message.number):
            log.warning(f"{node.name} is turned away: one of its messages was lost")
            self._remove(peer)
            self._send_disconnect(route, message.session, _LOST_TRACK)
        else:
            link.route = route
            try:
                node.receive(message.body)
            except ProtocolViolation as violation:
                self._disconnect(peer, Disconnect(str(violation), "fail"))

    # Joining and leaving.

    def _admit(self, peer: _Peer, route: bytes, message: FromVolunteer, join: Join) -> None:
        try:
            check_join(join)
            if len(self._volunteers) >= MAX_VOLUNTEERS:
                raise ProtocolViolation(f"the run has {MAX_VOLUNTEERS:,} volunteers, which is the limit")
        except ProtocolViolation as refusal:
            self._refuse(route, peer.ticket_key, message.session, Disconnect(str(refusal), "fail"))
            return
        pilot = self._pilots.get(peer.ticket_key)
        if pilot:
            self._disconnect_holders(peer.ticket_key, _DISPLACED)
        description = self._describe_node(peer, join, pilot)
        link = _Link(self._socket, route, message.session)
        link.session.accept(message.session, 1)  # A `Join` is the first message of its session.
        link.send(Welcome(description.name, self._tree.heartbeat_seconds, self._tree.lost_after))
        node = VolunteerNode(self._context, description, link.send, on_exit=lambda: self._disconnect(peer, _GIVEN_UP))
        self._post(NodeJoined(description, pilot.name if pilot else ""))
        self._volunteers[peer] = _Volunteer(link, node)
        self._nodes[node.name] = node
        self._names_ever_used.add(node.name)
        self._machines.append(node.hosted)

    def _describe_node(self, peer: _Peer, join: Join, pilot: PilotStateChanged | None) -> Node:
        """Return the node for a volunteer. It is called PILOT-HOST, or v-TICKET-HOST with a number if that is taken."""
        short_host = join.host.partition(".")[0]
        host = re.sub(r"[^A-Za-z0-9_-]", "_", short_host)[:_HOST_NAME_LENGTH] or "host"
        name = f"{pilot.name}-{host}" if pilot else f"v-{self._ticket_names[peer.ticket_key]}-{host}"
        if name in self._nodes:
            name = next(f"{name}-{number}" for number in count(2) if f"{name}-{number}" not in self._nodes)
        capacity = volunteer_capacity(join.cores, join.gpus, join.memory, pilot.site if pilot else VOLUNTEER)
        left = join.seconds_left
        ends = None if left is None else now() + left - margin(left)
        return Node(name, "launcher", host, None, ROOT, "up", capacity, ends, join.speed)

    def _refuse(self, route: bytes, ticket_key: bytes, session: int, why: Disconnect) -> None:
        """Turn away a machine that has no session here, or whose message does not say which."""
        if monotonic() - self._refusal_logged.get(ticket_key, -math.inf) > _REFUSAL_LOG_INTERVAL:
            self._refusal_logged[ticket_key] = monotonic()
            ticket = self._ticket_names.get(ticket_key, "(revoked)")
            log.warning(f"a volunteer with ticket {ticket} is refused: {why.reason}")
        self._send_disconnect(route, session, why)

    def _disconnect(self, peer: _Peer, why: Disconnect) -> None:
        """End a volunteer's session, and tell it why."""
        link, node = self._remove(peer)
        log.warning(f"{node.name} is turned away: {why.reason}")
        self._send_disconnect(link.route, link.session.id, why)

    def _disconnect_holders(self, ticket_key: bytes, why: Disconnect) -> None:
        for peer in [peer for peer in self._volunteers if peer.ticket_key == ticket_key]:
            link, _ = self._remove(peer)
            self._send_disconnect(link.route, link.session.id, why)

    def _remove(self, peer: _Peer) -> _Volunteer:
        """Close a volunteer's launcher, so that the root gives its tasks to others, and forget the volunteer."""
        volunteer = self._volunteers.pop(peer)
        del self._nodes[volunteer.node.name]
        self._machines.remove(volunteer.node.hosted)
        volunteer.node.close()
        return volunteer

    def _send_disconnect(self, route: bytes, session: int, why: Disconnect) -> None:
        self._socket.send_multipart([route, encode(ToVolunteer(session, 0, why))], zmq.DONTWAIT)
