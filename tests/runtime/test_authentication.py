"""Nobody gets in without the run's key."""

import os
import socket
import stat

import msgspec
import psutil
import pytest
import zmq
from support import processes_of_test
from zmq.utils import z85

import covey
from covey.model.client_messages import Closed, Refused, Reply
from covey.model.tree_messages import Hello, Packet
from covey.store.run_directory import RunDir
from covey.system.channel import encode, frame, receive_blocking


@pytest.fixture
def tree(workdir):
    with covey.Ensemble(1, depth=2, dir="run") as ens:
        assert ens.submit(int).result() == 0
        yield RunDir("run")
        assert ens.submit(int, "7").result() == 7
    assert RunDir("run").latest("n1")[0] == RunDir("run").latest("m1")[0] == 1


@pytest.mark.parametrize("parent", ["root", "m1"])
@pytest.mark.parametrize("key", ["none", "another"])
def test_a_peer_without_the_key_is_refused_before_anything_is_decoded(tree, parent, key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer, peer.get_monitor_socket() as monitor:
        peer.linger, monitor.rcvtimeo = 0, 30_000
        if key == "another":  # It even knows the server's public key.
            peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
            peer.curve_serverkey = zmq.curve_public(z85.encode(tree.secret("parent")))
        peer.connect(f"tcp://{tree.latest(parent)[1].address}")
        peer.send(b"\xc1 would crash a decoder")
        peer.send(encode(Packet("n1", 99, 1, 1, [Hello()])))
        events = []
        while zmq.EVENT_DISCONNECTED not in events:
            events.append(int.from_bytes(monitor.recv_multipart()[0][:2], "little"))
        assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in events


def test_a_client_without_the_token_is_disconnected(tree):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + tree.latest("root")[1].client_socket)
        connection.sendall(frame(b"not the token") + frame([["Close", False]]))
        with connection.makefile("rb") as replies:
            refusal = msgspec.msgpack.decode(receive_blocking(replies), type=list[Reply])
            assert [type(reply) for reply in refusal] == [Refused, Closed] and replies.read() == b""
    assert tree.live_root()[1] and not tree.has_ended()


def test_no_outside_port_is_open_and_the_key_stays_in_the_directory(tree):
    listening = [c for p in processes_of_test() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"] * 2
    assert stat.S_IMODE(os.stat("run").st_mode) == 0o700 and stat.S_IMODE(os.stat("run/key").st_mode) == 0o600
