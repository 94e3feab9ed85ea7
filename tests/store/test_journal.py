import errno
import os
import re
import struct
from pathlib import Path
from zlib import crc32

import msgspec
import pytest

from covey.model.errors import RunError
from covey.model.journal_records import Ended, Finished, Output
from covey.store.frames import pack_frame, unpack_frame
from covey.store.journal import JournalReader, JournalWriter
from covey.store.journal_file import JournalFile

RECORDS = [Finished(id, 0, 1, 1.5, [2.5], [b"value %d" % id]) for id in range(1, 6)]


def read(path, reader=None, output=False):
    reader = reader or JournalReader(path)
    if output:
        return [record for offset, _ in reader.scan_output() for record in reader.records(offset)]
    return [record for _, records in reader.advance() for record in records]


@pytest.fixture
def frames(journal):
    """A journal with a frame for each of RECORDS: its path, its bytes, and the bounds of its frames."""
    path = Path(journal("n1.1", []))
    bounds = [path.stat().st_size]
    for record in RECORDS:
        journal("n1.1", [record])
        bounds.append(path.stat().st_size)
    return path, path.read_bytes(), bounds


def test_the_bytes_are_as_documented(journal):
    data = Path(journal("n1.1", [Ended(1, 3, 7), Output(9, 7, 2, b"hi")])).read_bytes()
    assert data[:16] == b"covey-j\n\x02\0\0\0" + struct.pack("<I", crc32(data[:12]))
    at, found = 16, []
    while at < len(data):
        length, task, of_payload, of_head = struct.unpack_from("<IQII", data, at)
        payload = data[at + 20 : at + 20 + length]
        assert (of_payload, of_head) == (crc32(payload), crc32(data[at : at + 16]))
        found.append((task, msgspec.msgpack.decode(payload)))
        at += 20 + length
    assert found == [(9, [["output", 9, 7, 2, b"hi"]]), (0, [["ended", 1, 3, 7, None]])]


def test_output_and_other_records_are_read_apart(journal):
    many = [Ended(id, id + 1, 0) for id in range(1, 10_000)]
    output = [Output(10**10, 0, 1, b"\xff\0"), Output(2, 0, 2, b"")]
    path = journal("n1.1", [output[0], *many, output[1]])
    assert read(path) == many
    assert read(path, output=True) == output


def test_a_reader_follows_a_file_that_grows_byte_by_byte(frames):
    path, data, _ = frames
    with path.open("wb", buffering=0) as file:
        reader, found = JournalReader(path), []
        for byte in data:
            found += read(path, reader)
            file.write(bytes([byte]))
    assert found + read(path, reader) == RECORDS


def test_a_first_write_during_a_scan_is_not_damage(frames, monkeypatch):
    path, data, _ = frames
    path.write_bytes(b"")
    pread = os.pread

    def overtaken(*args):
        found = pread(*args)
        path.write_bytes(data)
        return found

    monkeypatch.setattr(os, "pread", overtaken)
    assert read(path) in ([], RECORDS)


@pytest.mark.parametrize("zeros", [0, 3, 5000])
def test_a_cut_at_any_byte_drops_only_the_torn_frame(frames, zeros):
    path, data, bounds = frames
    for cut in range(len(data) + 1):
        torn = data[:cut] + bytes(zeros)
        path.write_bytes(torn)
        assert read(path) == RECORDS[: sum(torn[:end] == data[:end] for end in bounds[1:])], cut


def test_a_flipped_bit_is_reported_with_file_and_offset_unless_it_is_in_the_last_payload(frames):
    path, data, bounds = frames
    for at in range(len(data)):
        for bit in (0x01, 0x80):
            path.write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
            if at >= bounds[-2] + 20:
                assert read(path) == RECORDS[:-1]
                continue
            offset = max(start for start in (0, *bounds) if start <= at)
            with pytest.raises(RunError, match=re.escape(f"{path} is damaged at offset {offset}:")):
                read(path)


def test_a_hole_of_zeros_is_damage(frames):
    path, data, bounds = frames
    path.write_bytes(data[: bounds[1]] + bytes(3 << 20) + data[bounds[3] :])
    with pytest.raises(RunError, match=f"damaged at offset {bounds[1]}:"):
        read(path)


def test_a_newer_format_is_refused_by_name(frames):
    path, data, _ = frames
    header = b"covey-j\n" + struct.pack("<I", 3)
    path.write_bytes(header + struct.pack("<I", crc32(header)) + data[16:])
    with pytest.raises(RunError, match=re.escape(f"{path} is in format 3, and this covey reads format 2")):
        read(path)


def test_an_unknown_record_is_refused_and_an_unknown_field_ignored(frames):
    path, data, _ = frames
    path.write_bytes(data[:16] + pack_frame(msgspec.msgpack.encode([["ended", 1, 2, 0, None, "later"]])))
    assert read(path) == [Ended(1, 2, 0)]
    path.write_bytes(data[:16] + pack_frame(msgspec.msgpack.encode([["later", 1]])))
    with pytest.raises(RunError, match="the frame at offset 16 cannot be read"):
        read(path)


def test_a_file_has_one_writer(journal):
    with pytest.raises(FileExistsError):
        JournalWriter(journal("n1.1", []))


def test_after_a_full_disk_nothing_is_written_behind_the_torn_frame(journal, monkeypatch):
    path, write, room = journal("n1.1", RECORDS[:1]), os.write, [10, 15]

    def filling(fd, data):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[: room.pop()])

    with monkeypatch.context() as patch, pytest.raises(OSError, match=re.escape(f"No space left on device: '{path}'")):
        patch.setattr(os, "write", filling)
        journal("n1.1", RECORDS[1:2])
    with pytest.raises(OSError, match="No space left"):
        journal("n1.1", RECORDS[2:])
    assert read(path) == RECORDS[:1]


def test_a_failed_sync_fails_the_next_flush(tmp_path, monkeypatch):
    def over_quota(fd):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    writer = JournalWriter(str(tmp_path / "n1.1"))
    writer.flush()
    monkeypatch.setattr(os, "fdatasync", over_quota)
    writer.sync()
    with pytest.raises(OSError, match="Disk quota exceeded"):
        writer.flush()


def test_a_lone_frame_is_taken_only_if_whole():
    frame = pack_frame(b"payload")
    assert unpack_frame(frame + b"left from a longer one") == b"payload"
    assert {unpack_frame(frame[:cut]) for cut in range(len(frame))} == {None}


def test_a_root_reads_any_number_of_journals_with_a_few_descriptors(journal, monkeypatch):
    monkeypatch.setattr(JournalFile, "_open_or_reuse", None)
    JournalFile.keep_few_open()
    paths = [journal(f"n{number}.1", RECORDS[:2]) for number in range(50)]
    before = len(os.listdir("/proc/self/fd"))
    readers = [JournalReader(path) for path in paths]
    assert [read(None, reader) for reader in readers] == [RECORDS[:2]] * 50
    journal("n0.1", RECORDS[2:])
    assert read(None, readers[0]) == RECORDS[2:]
    assert len(os.listdir("/proc/self/fd")) < before + 20
    os.unlink(readers[1].path)
    with pytest.raises(RunError, match=r"n1\.1 cannot be read: No such file"):
        read(None, readers[1])
