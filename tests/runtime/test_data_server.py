"""A host that does not share the run directory reaches it through the root's data server, here on loopback."""

import os
import re
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import zmq
from support import run_script, wait_for

import covey
from covey.data.client import RemoteRun
from covey.data.extent_reader import ExtentReader
from covey.data.server import DataServer, RunService
from covey.model.errors import RunError
from covey.runtime.tree_links import TreeLinks
from covey.store.run_directory import NodeRecord, RunConfig, RunDir
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import bind, check_keys, curve_socket, open_zap_handler, public_key
from covey.system.processes import identify


@pytest.fixture
def remote(workdir):
    """Return the view from a scratch folder of a run that has ended, with one function and one command."""
    with covey.Ensemble(1, dir="run") as ens:
        ens.submit(bytes, 5 << 20).result()
        ens.command("seq 50000").result()
    run = RunDir("run")
    context = zmq.Context()
    authenticator = open_zap_handler(context)
    listener = curve_socket(context, zmq.ROUTER, run.secret("parent"))
    for folder in ("journal", "values/n7"):
        os.makedirs(f"scratch/{folder}")
    Path("scratch/key").write_bytes(run.key())
    Path("scratch/depot").write_text(bind(listener, public=False))
    DataServer(listener, RunService(run).methods)

    def admit():
        with suppress(zmq.ContextTerminated), authenticator:
            while authenticator.poll():
                check_keys(authenticator, [public_key(run.secret("child"))])

    threading.Thread(target=admit).start()
    yield RemoteRun("scratch", timeout=60)
    context.term()


def test_a_server_probes_its_idle_peers_so_that_it_keeps_no_connection_to_a_dead_host(remote):
    remote.latest("root")
    port = Path("scratch/depot").read_text().rpartition(":")[2]
    # State 01 is an established connection, and timer 02 is that of keep-alive.
    wait_for(lambda: re.search(rf":{int(port):04X} \S+ 01 \S+ 02:", Path("/proc/net/tcp").read_text()))


def test_a_remote_node_claims_its_name_and_uploads_what_it_writes(remote):
    record = NodeRecord(identify(os.getpid()))
    assert remote.claim("n7", 1, record) and not remote.claim("n7", 1, record)
    assert remote.latest("n7") == (1, record) and remote.has_ended()
    large = os.urandom(5 << 20)
    Path("scratch/values/n7/a").write_bytes(large)
    for journal in (b"first", b"first and second"):
        Path("scratch/journal/n7.1").write_bytes(journal)
        remote.upload_files_of("n7")
        assert Path("run/journal/n7.1").read_bytes() == journal
    RemoteRun("scratch", timeout=60).upload_files_of("n7")  # A new incarnation sends everything again.
    assert Path("run/journal/n7.1").read_bytes() == journal and Path("run/values/n7/a").read_bytes() == large
    os.unlink("scratch/values/n7/a")
    assert remote.read("values/n7/a", 3, len(large) - 3) == large[3:]
    with pytest.raises(RunError, match="No such file"):
        remote.read("values/absent", 0, 1)


def test_a_remote_worker_loads_results_and_imports_the_users_modules(remote):
    os.makedirs("code/space")
    Path("code/space/physics.py").write_text("C = 3\n")
    source = """
        import os, sys
        from covey.data.remote_import import install_remote_importer
        from covey.model.value_refs import result_of
        loader = install_remote_importer("scratch", None)
        print(len(loader.load(result_of(1))), loader.load(result_of(2)).stdout.split()[-1])
        sys.path.append(os.path.abspath("code"))
        for folder in (sys.path[-1], sys.path[-1] + "/space"):
            sys.path_importer_cache[folder] = None  # This process cannot see into them.
        import space.physics
        print(space.physics.C, type(space.physics.__loader__).__module__)
    """
    assert run_script(source) == f"{5 << 20} 50000\n3 covey.data.remote_import\n"


def test_no_answer_is_dropped_while_a_relay_for_thousands_is_slow_to_read(workdir):
    """Beyond ZeroMQ's default limit, a ROUTER socket drops messages without a word."""
    os.mkdir("run")
    Path("run/key").write_bytes(os.urandom(32))
    run, loop, asked, count = RunDir("run"), Loop(owns_process=False), [], 3000
    links = TreeLinks(loop, run, 86_400, print)  # No heartbeat may come once the loop is closed.
    listener = links.server_socket()
    address = bind(listener, public=False)
    DataServer(listener, {"fill": lambda: asked.append(1) or bytes(8192)})
    with (
        zmq.Context() as context,
        curve_socket(context, zmq.DEALER, run.secret("child"), run.secret("parent")) as relay,
    ):
        relay.rcvhwm, relay.sndhwm, relay.linger = 1, 0, 0
        relay.connect(f"tcp://{address}")
        for _ in range(count):
            relay.send(encode(["fill"]))
        wait_for(lambda: loop.turn(0) or len(asked) == count)
        assert all(relay.poll(30_000) and relay.recv() for _ in range(count))
    links.close()
    loop.close()


def test_a_reader_drops_its_links_to_nodes_that_it_no_longer_asks(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("covey.data.extent_reader.monotonic", lambda: clock[0])
    reader = ExtentReader(RunDir.create(tmp_path / "run", RunConfig()))  # A link connects only when it is used.
    gone = weakref.ref(reader._link_to("127.0.0.1:1", "n1"))
    used = reader._link_to("127.0.0.1:2", "n2")
    for _ in range(3):
        assert gone()
        clock[0] += 12
        assert reader._link_to("127.0.0.1:2", "n2") is used
    assert not gone()
