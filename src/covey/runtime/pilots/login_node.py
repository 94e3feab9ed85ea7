"""The process on the login node of a pilot with `via`. It submits the pilot's jobs, and relays their links to the root.

SSH starts it, and forwards two Unix sockets to the root's ports. It has a folder that the cluster's nodes share, in
place of the run directory. via.py is the other end.
"""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from time import monotonic

import msgspec
import zmq
from msgspec.structs import replace

from covey.core.events import Action, PilotsPolled, PilotSubmitted
from covey.model.base_struct import Data
from covey.model.errors import InputError, RunError
from covey.runtime.node_config import NodeConfig, check_protocol
from covey.runtime.pilots.submitter import PilotOrder, Submitter
from covey.sites.shipping.package import cache_folder
from covey.store.run_directory import NodeRecord, RunDir
from covey.system import log, network, processes
from covey.system.channel import receive_blocking, send_blocking
from covey.system.network import Socket

READY = b"covey: the login node is ready\n"
"""All that comes before this line on standard output is the login shell's."""

_RECORD = "relay.json"
_SILENT_PILOT_SECONDS = 600.0
_LOG_BYTES = 1 << 20


class Opening(Data):
    """The first message to the login node."""

    config: NodeConfig
    folder: str  # Its name, which is the same whenever this run submits this spec.
    via: str
    ports: str
    sockets: tuple[str, str]  # These lead to the root's port for children, and to its data server.


class Leave(Action):
    """Remove the folder, since no pilot is left."""


class Reply(Data):
    """The answer to every order."""

    event: PilotSubmitted | PilotsPolled | None
    logs: dict[str, bytes]  # The end of each pilot's log that has changed, by the file's name.


class _Relay:
    """Stands in for the root's two ports, and admits the same peers. It runs in a thread of its own."""

    def __init__(self, run: RunDir, opening: Opening, earlier: NodeRecord | None) -> None:
        self._run = run
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._root_tree, root_data = opening.sockets
        self._keys = network.open_zap_handler(self._context)
        self._poller.register(self._keys, zmq.POLLIN)
        self._tree, self._data = self._open(zmq.ROUTER), self._open(zmq.ROUTER)
        self._tree.router_handover = True
        self._to_data_server = self._open(zmq.DEALER)
        self._to_data_server.connect(f"ipc://{root_data}")
        # The root knows a child by the name of its socket, so each pilot has one of its own.
        self._to_root: dict[bytes, Socket] = {}
        self._last_heard: dict[bytes, float] = {}
        self.record = NodeRecord(
            processes.identify(os.getpid()),
            address=network.bind(self._tree, True, earlier.address if earlier else "", opening.ports),
            data_address=network.bind(self._data, True, earlier.data_address if earlier else "", opening.ports),
        )
        threading.Thread(target=self._serve, daemon=True).start()

    def _open(self, kind: int) -> Socket:
        parent, child = self._run.secret("parent"), self._run.secret("child")
        keys = (parent,) if kind == zmq.ROUTER else (child, parent)
        socket = network.curve_socket(self._context, kind, *keys)
        socket.hwm = socket.linger = 0
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _serve(self) -> None:
        admitted = [network.public_key(self._run.secret("child"))]
        while True:
            for socket, _ in self._poller.poll():
                if socket is self._keys:
                    network.check_keys(socket, admitted)
                elif socket is self._data:
                    self._to_data_server.send_multipart(socket.recv_multipart(copy=False), copy=False)
                elif socket is self._to_data_server:
                    self._data.send_multipart(socket.recv_multipart(copy=False), copy=False)
                elif socket is self._tree:
                    pilot, packet = socket.recv_multipart()
                    self._socket_of(pilot).send(packet)
                elif not socket.closed:
                    self._tree.send_multipart([socket.routing_id, socket.recv()])

    def _socket_of(self, pilot: bytes) -> Socket:
        now = self._last_heard[pilot] = monotonic()
        if pilot not in self._to_root:
            for gone in [each for each, time in self._last_heard.items() if time < now - _SILENT_PILOT_SECONDS]:
                self._poller.unregister(self._to_root[gone])
                self._to_root.pop(gone).close()
                del self._last_heard[gone]
            socket = self._to_root[pilot] = self._open(zmq.DEALER)
            socket.routing_id = pilot
            socket.connect(f"ipc://{self._root_tree}")
        return self._to_root[pilot]


def _start_relay(run: RunDir, opening: Opening) -> NodeRecord:
    """Take over the ports of the last process that served this folder, which may not know yet that SSH has gone."""
    earlier = run.load(_RECORD, NodeRecord)
    if earlier and earlier.process.is_on_this_host and earlier.process.is_alive:
        processes.send_signal(earlier.process.pid, signal.SIGTERM)
        processes.wait_until(lambda: not earlier.process.is_alive, 5 * processes.GRACE)
    record = _Relay(run, opening, earlier).record
    run.save(_RECORD, record)
    return record


def _changed_logs(run: RunDir, sizes: dict[str, int]) -> dict[str, bytes]:
    logs = {}
    for entry in os.scandir(run / "pilots"):
        if entry.name.endswith(".log") and (size := entry.stat().st_size) != sizes.get(entry.name):
            sizes[entry.name] = size
            logs[entry.name] = run.read(f"pilots/{entry.name}", max(0, size - _LOG_BYTES), _LOG_BYTES)
    return logs


def _serve(opening: Opening) -> None:
    run = RunDir(os.path.join(cache_folder(), "via", opening.folder))
    os.makedirs(run.path, mode=0o700, exist_ok=True)
    os.makedirs(run / "pilots", exist_ok=True)
    run.write("key", 0, [opening.config.key])
    relay = _start_relay(run, opening)
    variables = ((network.VIA, opening.via),)
    submitter = Submitter(
        replace(
            opening.config, dir=run.path, relay=relay.address, data_addresses=relay.data_address, variables=variables
        )
    )
    os.write(sys.stdout.fileno(), READY)
    decode = msgspec.msgpack.Decoder(PilotOrder | Leave).decode
    log_sizes: dict[str, int] = {}
    while data := receive_blocking(sys.stdin.buffer):
        order = decode(data)
        event = None if isinstance(order, Leave) else submitter.perform(order)
        reply = Reply(event, _changed_logs(run, log_sizes))
        if isinstance(order, Leave):
            shutil.rmtree(run.path, ignore_errors=True)
        send_blocking(sys.stdout.fileno(), reply)


def main() -> None:
    check_protocol(sys.argv[1])
    log.begin(f"submitter@{os.uname().nodename}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    opening = msgspec.msgpack.decode(receive_blocking(sys.stdin.buffer) or b"", type=Opening)
    try:
        _serve(opening)
    except (InputError, RunError, OSError) as error:
        sys.exit(f"covey: {error}")
    finally:
        for path in opening.sockets:
            with suppress(OSError):
                os.unlink(path)
