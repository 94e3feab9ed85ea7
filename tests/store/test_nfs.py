"""What a reader on another host may meet on NFS, made to order. tests/cluster/test_nfs.py has whole runs."""

import errno
import itertools
import os
from pathlib import Path

import pytest

from covey.data.loader import Loader
from covey.data.value_files import ValueLost
from covey.model.errors import RunError
from covey.model.journal_records import Clock, Output
from covey.model.value_refs import CommandValue, pack_value
from covey.store import journal, nfs
from covey.store.frames import HEAD_BYTES
from covey.store.journal import JournalReader, JournalWriter
from covey.store.run_directory import RunConfig, RunDir

PAGE = 4096
FRAMES = [[Clock(frame + n / 7) for n in range(1, count)] for frame, count in enumerate((3, 700, 3, 150, 400))]


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A journal's path, its bytes, and where each of its frames begins."""
    monkeypatch.setattr(journal, "is_nfs_like", lambda folder: True)
    path = tmp_path / "n1.1"
    writer = JournalWriter(str(path))
    for records in FRAMES:
        for record in records:
            writer.append(record)
        writer.flush()
    writer.close()
    return path, path.read_bytes(), [offset for offset, _ in JournalReader(str(path)).advance()]


def overwrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)


def test_frames_whose_pages_come_in_any_order_are_each_read_once(written):
    path, whole, starts = written
    for first in (0, *starts, *(start + HEAD_BYTES for start in starts), *range(PAGE, len(whole), PAGE)):
        for end in (*range(first // PAGE * PAGE + PAGE, len(whole), PAGE), len(whole)):
            overwrite(path, whole[:first] + bytes(end - first) + whole[end:])
            reader = JournalReader(str(path))
            early = [records for _, records in reader.advance()]
            assert len(early) < len(FRAMES)
            overwrite(path, whole)
            assert early + [records for _, records in reader.advance()] == FRAMES, (first, end)


@pytest.mark.parametrize("stale_reads", [1, 3])
def test_a_read_that_ends_where_the_file_once_did_loses_nothing(written, monkeypatch, stale_reads):
    path, _, starts = written
    pread = os.pread
    reads = itertools.count(1)

    def short(fd, length, offset):
        is_stale = next(reads) % (stale_reads + 1)
        return pread(fd, max(0, min(length, old_size - offset)) if is_stale else length, offset)

    monkeypatch.setattr(os, "pread", short)
    for old_size in (0, *starts, *(start + HEAD_BYTES + 1 for start in starts)):
        assert [records for _, records in JournalReader(str(path)).advance()] == FRAMES, old_size
        assert [JournalReader(str(path)).records(start) for start in starts] == FRAMES, old_size


def test_a_frame_that_has_not_arrived_has_no_records(written):
    path, _, starts = written
    os.truncate(path, starts[2] + 3)
    reader = JournalReader(str(path))
    assert [records for _, records in reader.advance(starts[4])] == FRAMES[:2]
    assert reader.records(starts[2]) == reader.records(starts[3]) == []


def test_a_changed_byte_is_still_damage(written):
    path, whole, starts = written
    for offset in (starts[1] + 2, starts[1] + 900, starts[2] - 1):
        overwrite(path, whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
        with pytest.raises(RunError, match=f"damaged at offset {starts[1]}"):
            list(JournalReader(str(path)).advance())


def test_a_file_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    class ReplacedOnce(nfs.FileIO):
        def readall(self):
            if Path(self.name).read_text() == "[]":
                Path(self.name).write_text('["n1"]')
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return super().readall()

    run = RunDir(tmp_path)
    run.save("absent.json", [])
    monkeypatch.setattr(nfs, "FileIO", ReplacedOnce)
    assert run.absent_nodes() == ["n1"]


def test_output_that_the_journal_has_only_in_part_is_an_error(tmp_path):
    run = RunDir.create(tmp_path / "run", RunConfig())
    writer = JournalWriter(run / "journal/n1.1")
    for stream, data in ((1, b"out"), (2, b"err")):
        writer.append(Output(7, 0, stream, data))
    writer.flush()
    writer.close()
    assert Loader(run).load(pack_value(CommandValue(7, 0, "n1", size=6))).stdout == "out"
    with pytest.raises(ValueLost, match="task 7 printed 7 bytes, and the journal of n1 has 6"):
        print(Loader(run).load(pack_value(CommandValue(7, 0, "n1", size=7))).stdout)
