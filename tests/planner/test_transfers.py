import os

import fsspec
import pytest
from flows import job, pegasus, reasons, replica, run, sha256, write
from support import covey, lines

from covey.files import transfers
from covey.files.catalog import Catalog
from covey.files.errors import StagingError

DATA = b"some data\n"


@pytest.fixture
def fetch(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(transfers.time, "sleep", pauses.append)
    server.files |= {"/a": DATA, "/b": DATA}

    def fetch(*names, digest=sha256(DATA)):  # noqa: B008
        sources = [f"{server.url}/{name}" for name in names]
        return transfers.transfer(sources, os.path.abspath("to/f"), digest, Catalog(b"none"), os.environb)

    fetch.pauses = pauses
    return fetch


def test_a_transfer_backs_off_then_takes_safer_settings_then_another_replica(server, fetch):
    server.faults["/a"] = ["busy", "corrupt", "cut"]
    assert fetch("absent", "a", "b") == sha256(DATA) and lines("to/f") == ["some data"] and os.listdir("to") == ["f"]
    assert [name for name, _ in server.requests if name != "/absent"] == ["/a", "/a", "/a", "/b"]
    assert [safe for name, safe in server.requests if name == "/a"] == [None, None, "no-cache"]
    assert 0 < fetch.pauses[2] < fetch.pauses[3]


def test_a_cut_transfer_is_caught_without_a_checksum(server, fetch):
    server.faults["/a"] = ["cut"]
    assert fetch("a", digest="") == sha256(DATA)


def test_a_file_that_never_matches_leaves_nothing(fetch):
    with pytest.raises(StagingError, match=r"corrupted: its SHA-256 is \w+, and should be 0+$"):
        fetch("a", digest="0" * 64)
    assert os.listdir("to") == []


def test_a_password_is_not_shown(server, capfd):
    url = server.url.replace("//", "//me:secret@")
    with pytest.raises(StagingError) as error:
        transfers.transfer([f"{url}/absent"], os.path.abspath("f"), "", Catalog(b"none"), os.environb)
    assert "me:***@" in str(error.value) and "secret" not in str(error.value) + capfd.readouterr().err


def test_inputs_come_over_http_and_are_fetched_again_when_they_change(server):
    server.files |= {"/a": DATA, "/b": b"b\n"}
    server.faults["/a"] = ["corrupt"]
    inputs = [replica("a", f"{server.url}/a", checksum={"sha256": sha256(DATA)}), replica("b", f"{server.url}/b")]
    pegasus([job("j", "a b", "out")], inputs)
    covey("plan", "flow.yml"), covey("run", "flow.yml", "--replay=0")
    assert server.requests == []
    assert run("run", "flow.yml") == ["j"] and lines("output/out") == ["some data", "b", "j"]
    assert "the copy is corrupted" in covey("logs", 2).stderr and reasons("flow.yml") == {}
    server.files["/b"] = b"c\n"
    assert reasons("flow.yml") == {"j": "its input b has changed"}


def test_a_name_in_an_object_store_is_no_pattern():
    store, folder = fsspec.filesystem("memory"), "memory://run[1]"
    store.pipe({"/run[1]/a*": b"old", "/run[1]/ab": b"other"})
    source = str(write("source", "new"))
    transfers.transfer([source], f"{folder}/a*", "", Catalog(b"none"), os.environb, f"{folder}/spare")
    found = {os.path.basename(path): store.cat_file(path) for path in store.find("/run[1]")}
    assert found == {"a*": b"new", "ab": b"other", "spare": b"old"}


def test_files_come_from_and_go_to_s3(server, monkeypatch):
    settings = {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "mock", "SECRET_ACCESS_KEY": "mock"}
    settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "CONFIG_FILE": str(write("none", ""))}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.files |= {"/bucket": b"", "/bucket/in": DATA}
    covey("run", pegasus([job("j", "a", "out")], [replica("a", "s3://bucket/in")]), "--output-dir=s3://bucket/results")
    assert server.files == {"/bucket": b"", "/bucket/in": DATA, "/bucket/results/out": DATA + b"j\n"}
    assert run("run", "flow.yml") == [] and lines("output/out") == ["some data", "j"]
