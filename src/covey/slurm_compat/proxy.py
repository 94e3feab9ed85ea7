"""Carries stand-ins' lines from other hosts to the desk.

A launcher on such a host starts a branch, which listens where the desk would. The desk's gateway opens a line to the
desk for each of the branch's. Between them a message is a line's number and its next bytes, or none at its end.
"""

import itertools
import os
import socket
import sys
import threading
import time
from contextlib import suppress

import zmq

from covey.slurm_compat.install import ShimFolder
from covey.store.run_directory import RunDir
from covey.system.network import Socket, bind, check_keys, choose_address, curve_socket, open_guard, public_key
from covey.system.peers import peer_of

_Key = tuple[bytes, ...]  # the frames that go before the bytes


class _Lines:
    def __init__(self, link: Socket) -> None:
        link.sndhwm = link.rcvhwm = 0
        self.link, self.poller = link, zmq.Poller()
        self.poller.register(link, zmq.POLLIN)
        self.by_key: dict[_Key, socket.socket] = {}
        self._keys: dict[int, _Key] = {}
        self._unsent: dict[_Key, bytearray] = {}

    def add(self, key: _Key, line: socket.socket) -> None:
        line.setblocking(False)
        self.by_key[key], self._keys[line.fileno()], self._unsent[key] = line, key, bytearray()
        self.poller.register(line.fileno(), zmq.POLLIN)

    def drop(self, key: _Key) -> None:
        with self.by_key.pop(key) as line:
            self.poller.unregister(line.fileno())
            del self._keys[line.fileno()], self._unsent[key]

    def deliver(self, key: _Key, data: bytes) -> None:
        if key in self.by_key and data:
            self._unsent[key] += data
            self.poller.modify(self.by_key[key].fileno(), zmq.POLLIN | zmq.POLLOUT)
        elif key in self.by_key:
            self.drop(key)

    def serve(self, fd: int, events: int) -> None:
        if (key := self._keys.get(fd)) is None:
            return
        line, unsent = self.by_key[key], self._unsent[key]
        with suppress(BlockingIOError):
            try:
                if unsent and events == zmq.POLLOUT:
                    del unsent[: line.send(unsent, socket.MSG_NOSIGNAL)]
                    self.poller.modify(fd, zmq.POLLIN | (zmq.POLLOUT if unsent else 0))
                    return
                data = line.recv(1 << 16)
            except ConnectionError:
                data = b""
            self.link.send_multipart([*key, data])
            if not data:
                self.drop(key)


def open_gateway(run: RunDir) -> None:
    context, folder = zmq.Context(), ShimFolder(run)
    guard = open_guard(context)
    lines = _Lines(curve_socket(context, zmq.ROUTER, run.secret("gateway")))
    lines.poller.register(guard, zmq.POLLIN)
    known = [public_key(run.secret("branch"))]
    folder.write("gateway", bind(lines.link, public=True).encode())

    def serve() -> None:
        while True:
            for source, events in lines.poller.poll():
                if source is guard:
                    check_keys(guard, known)
                elif source is not lines.link:
                    lines.serve(source, events)
                elif len(frames := lines.link.recv_multipart()) == 2:  # A new line.
                    (line := socket.socket(socket.AF_UNIX)).connect("\0" + folder.door)
                    lines.add(tuple(frames), line)
                else:
                    lines.deliver(tuple(frames[:2]), frames[2])

    threading.Thread(target=serve, daemon=True).start()


def _gateway(folder: ShimFolder) -> str:
    with suppress(OSError), open(folder / "gateway") as file:
        return file.read()
    return ""


def main() -> None:
    """It ends with its launcher."""
    run = RunDir(sys.argv[1])
    folder, context, numbers = ShimFolder(run), zmq.Context(), itertools.count()
    listener = socket.socket(socket.AF_UNIX)
    while True:
        with suppress(OSError):  # Another launcher on this host has one, for now.
            listener.bind("\0" + folder.door)
            break
        time.sleep(1)
    listener.listen(4096)
    while True:  # A resumed run has a new gateway.
        addresses = _gateway(folder)
        if not addresses or not (address := choose_address(addresses, near=False)):
            time.sleep(0.05)
            continue
        lines = _Lines(curve_socket(context, zmq.DEALER, run.secret("branch"), run.secret("gateway")))
        lines.link.connect(f"tcp://{address}")
        lines.poller.register(listener.fileno(), zmq.POLLIN)
        while (ready := lines.poller.poll(2000)) or _gateway(folder) == addresses:
            for source, events in ready:
                if source is lines.link:
                    number, data = lines.link.recv_multipart()
                    lines.deliver((number,), data)
                elif source != listener.fileno():
                    lines.serve(source, events)
                else:
                    line, _ = listener.accept()
                    if peer_of(line)[1] == os.geteuid():
                        key: _Key = (b"%d" % next(numbers),)
                        lines.add(key, line)
                        lines.link.send_multipart(key)
                    else:
                        line.close()
        for key in list(lines.by_key):
            lines.drop(key)
        lines.link.close(linger=0)
