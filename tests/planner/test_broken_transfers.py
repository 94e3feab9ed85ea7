"""Transfers whose connections break, whose processes are killed, and whose servers are odd."""

import gzip
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from flows import job, pegasus, reasons, replica, run, sha256, write
from support import wait_for

from covey.files import transfers
from covey.files.catalog import Catalog
from covey.files.errors import StagingError
from covey.files.staging import _remove_remote

MIB = 1 << 20
DATA = random.Random(1).randbytes(10 * MIB)
SFTP_SERVER = "/usr/lib/openssh/sftp-server"


class Handler(BaseHTTPRequestHandler):
    """Serves each of `versions` once and the last for good, and ends every reply after `most` bytes."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        server = self.server
        data = server.versions[0]
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")) if server.has_ranges else None
        start = int(asked[1]) if asked else 0
        self.send_response(200 if not asked else 206 if start < len(data) else 416)
        headers = {"Content-Length": max(0, len(data) - start), **server.headers}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if server.has_etag:
            headers["ETag"] = f'"{sha256(data)}"'
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return data, start

    def do_GET(self):
        server = self.server
        data, start = self.do_HEAD()
        server.requests.append((self.path, start))
        server.versions[:] = server.versions[1:] or server.versions
        self.wfile.write(data[start : start + server.most])
        server.may_hang_up.wait()


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(transfers, "_PAUSES", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.versions, server.most, server.headers, server.requests = [DATA], len(DATA), {}, []
        server.has_ranges = server.has_etag = True
        server.may_hang_up = threading.Event()
        server.may_hang_up.set()
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/f"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.may_hang_up.set()
        server.shutdown()


def copy(source, target="to/f"):
    target = target if "://" in target else os.path.abspath(target)
    return transfers.transfer([source], target, "", Catalog(b"none"), os.environb)


def delivered():
    assert os.listdir("to") == ["f"]
    return Path("to/f").read_bytes()


@pytest.mark.parametrize("has_etag", [True, False])
def test_a_download_goes_on_for_as_long_as_it_gets_further(web, has_etag):
    web.most, web.has_etag = 2 * MIB, has_etag
    assert copy(web.url) == sha256(DATA) and delivered() == DATA
    starts = [start for _, start in web.requests]
    assert len(starts) > 5 and starts == sorted(set(starts))


@pytest.mark.parametrize(
    ("has_etag", "second"),
    [(True, b"x" + DATA[1:]), (False, DATA[::-1]), (False, DATA + b"more"), (False, DATA[:MIB])],
    ids=["etag", "content", "longer", "shorter"],
)
def test_a_file_that_changes_meanwhile_is_not_spliced(web, has_etag, second):
    web.versions, web.most, web.has_etag = [DATA, second], 6 * MIB, has_etag
    assert copy(web.url) == sha256(second) and delivered() == second


def test_a_server_that_cannot_go_on_is_given_up(web):
    web.most, web.has_ranges = 3 * MIB, False
    with pytest.raises(StagingError, match="cannot copy"):
        copy(web.url)
    assert os.listdir("to") == []


def test_the_bytes_that_were_served_arrive_from_the_url_as_it_was_written(web):
    web.versions, web.headers = [packed := gzip.compress(b"ACGT" * 1000)], {"Content-Encoding": "gzip"}
    copy(f"{web.url}%3Ab/é 100%?sig=x%2Fy")
    assert delivered() == packed and web.requests == [("/f%3Ab/%C3%A9%20100%25?sig=x%2Fy", 0)]


def test_a_file_without_a_version_is_known_by_its_content(web):
    web.versions, web.has_etag = [b"one\n"], False
    assert run("run", pegasus([job("j", "a", "out")], [replica("a", web.url)])) == ["j"]
    assert reasons("flow.yml") == {}
    web.versions = [b"two\n"]
    assert reasons("flow.yml") == {"j": "its input a has changed"}


def test_a_host_that_takes_no_connection_is_asked_once(monkeypatch):
    monkeypatch.setattr(transfers, "_silent_hosts", set())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = "{}:{}".format(*closed.getsockname())
        assert transfers.version_of(f"http://{host}/f", os.environb) == "" and transfers._silent_hosts == {host}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_draft_goes_when_its_process_is_ended_or_else_with_the_next_delivery(web, number):
    web.most = MIB
    web.may_hang_up.clear()
    code = f"from covey.files.transfers import *; transfer([{web.url!r}], './to/f', '', None, os.environb)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        wait_for(lambda: list(Path("to").glob(".*/*")))
        process.send_signal(number)
    assert process.returncode == -number and len(os.listdir("to")) == (number == signal.SIGKILL)
    copy(str(write("source", "whole")))
    assert delivered() == b"whole"


def test_many_may_deliver_one_file_at_once():
    Path("source").write_bytes(DATA[:MIB])
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(copy, ["source"] * 40)) == {sha256(DATA[:MIB])}
    assert delivered() == DATA[:MIB]


@pytest.fixture
def dropping_ssh(monkeypatch):
    """Makes an `ssh` that is OpenSSH's SFTP server, and whose first connections end after 3 MB in one direction."""
    if not os.path.exists(SFTP_SERVER):
        pytest.skip("needs Debian's openssh-sftp-server")
    monkeypatch.setattr(transfers, "_PAUSES", (0, 0, 0))
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")

    def make(direction, drops):
        cut = "stdbuf -o0 head -c 3000000"
        dropping = f"{cut} | {SFTP_SERVER}" if direction == "up" else f"exec {SFTP_SERVER} > >({cut}; kill $$)"
        script = f"for n in $(seq {drops}); do mkdir drop$n 2>/dev/null || continue; {dropping}; exit; done"
        write("bin/ssh", f"#!/bin/bash\n{script}\nexec {SFTP_SERVER}\n", 0o755)
        Path("source").write_bytes(DATA)
        return f"sftp://127.0.0.1{os.getcwd()}"

    yield make
    transfers._forget_connections()


@pytest.mark.parametrize("drops", [1, 2])
def test_an_upload_recovers_from_a_dropped_connection(dropping_ssh, drops):
    assert copy("source", f"{dropping_ssh('up', drops)}/to/f") == sha256(DATA) and delivered() == DATA
    assert os.path.isdir(f"drop{drops}")


def test_an_upload_that_fails_for_good_leaves_nothing(dropping_ssh):
    with pytest.raises(StagingError):
        copy("source", f"{dropping_ssh('up', 99)}/to/f")
    assert os.listdir("to") == []


def test_a_download_by_sftp_goes_on_too(dropping_ssh):
    assert copy(f"{dropping_ssh('down', 99)}/source") == sha256(DATA) and delivered() == DATA


def test_a_name_that_is_removed_is_no_pattern():
    store = fsspec.filesystem("memory")
    store.pipe({"/removal/a*": b"", "/removal/ab": b""})
    workdir = SimpleNamespace(catalog=Catalog(b"none"), env=os.environb, context=SimpleNamespace(plan=1))
    _remove_remote("memory://removal/a*", workdir)
    assert store.find("/removal") == ["/removal/ab"]
