"""Where covey listens, and how many journals it may open."""

import socket
import subprocess
import sys

import psutil
import pytest
import zmq
from support import covey

from covey.model.errors import RunError
from covey.system.network import bind


def test_a_listener_keeps_to_the_chosen_address_and_ports(monkeypatch):
    monkeypatch.setenv("COVEY_ADDRESS", "127.0.0.2")
    with socket.create_server(("127.0.0.2", 0)) as taken, zmq.Context() as context, context.socket(zmq.ROUTER) as one:
        first = taken.getsockname()[1] - 20
        monkeypatch.setenv("COVEY_PORTS", f"{first}-{first + 20}")
        host, port = bind(one, public=True, earlier="127.0.0.2:1025").split(":")
        listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == int(port)}
        assert first <= int(port) < first + 20 and listening == {host, "127.0.0.1"}
        with pytest.raises(RunError, match=f"no port from {first} to {first + 20} is free"):
            for _ in range(20):
                bind(one, public=True)


def test_a_login_node_that_cannot_be_used_fails_the_tasks_with_the_reason(workdir, monkeypatch):
    (workdir / "ssh").write_text("#!/bin/sh\necho 'Permission denied (publickey).' >&2; exit 255\n")
    (workdir / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(workdir), prepend=":")
    said = covey("run", "--pilot", "slurm:via=login1", "--", "true", status=1).stderr
    assert "the login node login1" in said and "Permission denied (publickey)" in said


def test_a_program_opens_more_journals_than_its_soft_limit(workdir):
    code = """if True:
        import resource
        from covey.store.journal import JournalReader
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        readers = [JournalReader("/dev/null") for _ in range(500)]
    """
    subprocess.run([sys.executable, "-c", code], check=True)
