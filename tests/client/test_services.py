"""Services on one machine, and the values that tasks publish with `progress`."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from support import hold, holders, is_alive, status_of, wait_for

import covey

SERVER = """
import os, socket, sys, time
while not os.path.exists("may-listen"):
    time.sleep(0.01)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with server.accept()[0] as client:
        client.sendall(str(os.getpid()).encode())
"""
COMMAND = [sys.executable, "-c", SERVER, "{port}"]


def ask(address):
    host, port = address.split(":")
    with socket.create_connection((host, port)) as connection:
        return int(connection.recv(100))


def test_a_service_gives_its_address_once_it_listens_and_its_end_is_no_failure(workdir):
    with covey.Ensemble(3, dir="run") as ens:
        first = ens.service(COMMAND)
        second = ens.options(env={"CODE": SERVER, "PORT": "{port}"}).service(f'exec {sys.executable} -c "$CODE" $PORT')
        user, later = ens.submit(ask, first), ens.options(after=second).command("test -e may-listen")
        assert ens.submit(abs, -1).result() == 1 and not any(each.done() for each in (first, second, user, later))
        Path("may-listen").touch()
        pids = [ask(first.result()), ask(second.result())]
        assert user.result() == pids[0] != pids[1] and later.result().returncode == 0
        ens.cancel(first)
        assert not is_alive(pids[0]) and is_alive(pids[1])
        assert ens.submit(ask, first).exception().cause == "cancelled"
    assert not is_alive(pids[1])
    assert status_of("run")["tasks"]["failed"] == 1


@pytest.mark.parametrize(
    ("line", "cause", "said"),
    [
        ("echo no room on {port}; exit 4", "exit", "status 4 before it accepted a connection"),
        ("echo no room on {port}", "exit", "must stay in the foreground"),
        ("echo no room on {port}; sleep 600", "timeout", "accepted no connection within its timeout"),
    ],
)
def test_a_service_that_never_listens_fails_with_its_last_output(ens, line, cause, said):
    service = ens.options(timeout=2 if cause == "timeout" else None).service(line)
    user = ens.submit(ask, service)
    error = service.exception()
    assert error.cause == cause and said in str(error) and "no room on 2" in str(error).replace("on 3", "on 2")
    assert user.exception().cause == "dependency"


def test_a_service_must_be_told_its_port(ens):
    with pytest.raises(covey.InputError, match=r"write \{port\}"):
        ens.service("redis-server")


def test_after_a_crash_its_future_and_new_tasks_have_the_new_address(ens):
    Path("may-listen").touch()
    service = ens.options(timeout=30).service(COMMAND)
    old_address = service.result()
    old_pid = ask(old_address)
    os.kill(old_pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(old_pid))
    new_pid = ens.submit(ask, service).result()
    assert new_pid != old_pid
    assert ask(wait_for(lambda: service.result() != old_address and service.result())) == new_pid


@pytest.mark.parametrize("options", [{}, {"executor": "thread"}, {"ranks": 2}, {"ranks": 2, "mpi": "none"}])
def test_a_future_has_the_latest_progress(ens, options):
    def train():
        for step in range(10_000):
            covey.current().progress({"step": step})
        hold("gate")
        covey.current().progress("almost")
        covey.current().progress(list(range(5000)))

    future = ens.options(**options).submit(train)
    wait_for(lambda: holders("gate") and future.progress == {"step": 9999})
    Path("gate").touch()
    future.result()
    assert future.progress == list(range(5000))


def test_each_of_many_quick_tasks_has_its_own_last_progress(ens):
    def count(last):
        for value in range(last + 1):
            covey.current().progress(value)

    futures = [ens.submit(count, n % 5) for n in range(500)]
    assert [(future.result(), future.progress) for future in futures] == [(None, n % 5) for n in range(500)]
    assert ens.submit(abs, 1).progress is None
