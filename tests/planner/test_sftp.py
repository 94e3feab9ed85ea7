"""SFTP with a password, against paramiko's server on loopback. tests/cluster has OpenSSH's, with keys."""

import os
import socketserver
import threading

import paramiko
import pytest
from flows import job, pegasus, replica, run, write
from support import covey, lines


class Gate(paramiko.ServerInterface):
    def __init__(self, passwords):
        self.passwords = passwords

    def check_auth_password(self, user, password):
        self.passwords.append(password)
        return paramiko.AUTH_SUCCESSFUL if (user, password) == ("me", "p@ss") else paramiko.AUTH_FAILED

    def check_channel_request(self, *_):
        return paramiko.OPEN_SUCCEEDED


def served(call):
    def method(_, *args):
        try:
            return call(*args) or paramiko.SFTP_OK
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    return method


def open_file(path, flags, _):
    handle = paramiko.SFTPHandle(flags)
    handle.readfile = handle.writefile = os.fdopen(os.open(path, flags), "wb" if flags & os.O_WRONLY else "rb")
    handle.stat = lambda: paramiko.SFTPAttributes.from_stat(os.stat(path))
    return handle


class Files(paramiko.SFTPServerInterface):
    open = served(open_file)
    stat = lstat = served(lambda path: paramiko.SFTPAttributes.from_stat(os.stat(path)))
    mkdir = served(lambda path, _: os.mkdir(path))
    posix_rename, remove, rmdir = served(os.rename), served(os.remove), served(os.rmdir)


class Session(socketserver.BaseRequestHandler):
    def handle(self):
        with paramiko.Transport(self.request) as transport:
            transport.add_server_key(self.server.key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
            transport.start_server(threading.Event(), Gate(self.server.passwords))
            transport.join()


@pytest.fixture
def sftp(workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Session) as server:
        server.key, server.passwords, port = paramiko.ECDSAKey.generate(), [], server.server_address[1]
        server.url = f"sftp://me:p%40ss@127.0.0.1:{port}{workdir}/far"
        server.known_host = f"[127.0.0.1]:{port} {server.key.get_name()} {server.key.get_base64()}\n"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_files_come_and_go_once_the_host_is_known(sftp):
    write("far/in", "x\n"), write("far/results/out", "mine")
    pegasus([job("j", "a", "out"), job("k", "", "new/one")], [replica("a", f"{sftp.url}/in")])
    said = covey("run", "flow.yml", status=1).stderr
    assert "not found in known_hosts" in said and "p%40ss" not in said and sftp.passwords == []
    write(".ssh/known_hosts", sftp.known_host)
    assert run("run", "flow.yml", f"--output-dir={sftp.url}/results") == ["j"]
    assert lines("far/results/out") == ["x", "j"] and lines("far/results/new/one") == ["k"]
    assert sorted(os.listdir("far/results")) == ["new", "out", "out.~1~"] and lines("far/results/out.~1~") == ["mine"]
    assert "0 to run, 2 reused\n" in covey("plan", "flow.yml", f"--output-dir={sftp.url}/results").stdout
