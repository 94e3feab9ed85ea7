"""This module unpacks release-0.1.0.tar.gz into a test's own folder, and reads journals without covey's help.

Stored data is full of absolute paths: the run directory, each submitter's folder, the Python that made it. So the
archive was made with all of these under `PLACEHOLDER`. A test unpacks it into a folder whose path has the same length,
where replacing one path with the other leaves every pickle and every MessagePack string valid.
"""

import base64
import json
import shlex
import struct
import sys
import tarfile
from pathlib import Path
from zlib import crc32

import msgspec

ARCHIVE = Path(__file__).with_name("release-0.1.0.tar.gz")
PLACEHOLDER = "/tmp/covey-release-".ljust(200, "_")
PYTHON = "python/bin/python"
"""Where the release's Python was, below `PLACEHOLDER`."""

HAS_SAME_PYTHON = sys.version_info[:2] == (3, 11)
"""Whether this Python can run the bytecode in the archive."""

_JOURNAL_HEADER_BYTES = 16
_FRAME_HEAD = struct.Struct("<IQII")  # It has the payload's length, a task's id, and two checksums.


def unpack(name, parent):
    """Unpack one folder of the archive somewhere below `parent`, and return its path.

    The present Python, and with it the present covey, takes the place of the release's, as after an upgrade.
    """
    padding = len(PLACEHOLDER) - len(bytes(parent)) - 1
    assert padding > 0, f"{parent} is too long a path; give pytest a shorter --basetemp"
    home = parent / ("_" * padding)
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(home, [member for member in archive if Path(member.name).parts[0] == name])
    for path in home.rglob("*"):
        if path.is_file():
            _relocate(path, bytes(home))
    python = home / PYTHON
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    return home / name


def _relocate(path, home):
    def moved(data):
        return data.replace(PLACEHOLDER.encode(), home)

    old = path.read_bytes()
    if path.parent.name == "journal":
        new = old[:_JOURNAL_HEADER_BYTES] + b"".join(_frame(task, moved(payload)) for task, payload in _frames(old))
    elif path.name == "run.json":
        setup = json.loads(old)
        for policy in filter(None, [setup["routing"], setup["order"]]):
            policy["path"] = [base64.b64encode(moved(base64.b64decode(entry))).decode() for entry in policy["path"]]
        new = json.dumps(setup).encode()
    else:
        new = moved(old)
    if new != old:  # Other files keep their old times, by which covey tells that no root lives.
        path.write_bytes(new)


def _frames(journal):
    offset = _JOURNAL_HEADER_BYTES
    while offset < len(journal):
        length, task, _, _ = _FRAME_HEAD.unpack_from(journal, offset)
        offset += _FRAME_HEAD.size
        yield task, journal[offset : offset + length]
        offset += length


def _frame(task, payload):
    head = struct.pack("<IQI", len(payload), task, crc32(payload))
    return head + struct.pack("<I", crc32(head)) + payload


def records_in(journal):
    """Return the records of a journal file as plain lists, following docs/journal.md."""
    return [record for _, payload in _frames(journal.read_bytes()) for record in msgspec.msgpack.decode(payload)]
