"""What a volunteer reports is checked against what it was given. These tests need no process and no socket."""

import math
import time

import pytest

from covey.core.events import BatchProgressed, ResourceLease, StartBatch
from covey.model.task_spec import Block, Command, Context, Failure, Function, Template
from covey.model.value_refs import PlainValue, pack_value, parse_value
from covey.runtime.volunteers.protocol import UPLOADED, ProtocolViolation
from covey.runtime.volunteers.server.uploads import Uploads
from covey.runtime.volunteers.server.validation import RemoteBatch
from covey.runtime.volunteers.session import Session
from covey.store.run_directory import RunDir

PLAIN = pack_value(PlainValue(b"\x01"))
FUNCTION = Function(b"", "f")


@pytest.fixture
def uploads(tmp_path):
    return Uploads(RunDir(tmp_path), "v-lab")


def batch_of(uploads, count=1, work=FUNCTION, **options):
    block = Block(Template(work, collect=True, **options), 1, count)
    order = StartBatch(7, [block], ResourceLease((0,), (), 0, 0), Context("", b"", {}))
    return RemoteBatch(order, "v-lab", uploads)


def test_a_session_takes_only_its_own_next_message():
    session = Session(2)
    arrivals = [(2, 2), (1, 1), (2, 1), (2, 1), (2, 2)]
    assert [session.accept(*numbers) for numbers in arrivals] == [False, False, True, False, True]
    assert [session.next_number(), session.next_number()] == [1, 2]


@pytest.mark.parametrize(
    ("ends", "values", "failure", "then"),
    [
        ([1, 2, 3], [PLAIN] * 3, None, "over"),
        ([1, 2], [PLAIN] * 2, None, "running"),
        ([1, 2], [PLAIN], None, "over"),
        ([], None, Failure("crash"), "over"),
        ([1], None, Failure("crash"), "running"),
    ],
    ids=["too many", "none left to run", "a result missing", "a failure of nothing", "going on after a failure"],
)
def test_progress_that_the_batch_cannot_have_made_is_refused(uploads, ends, values, failure, then):
    with pytest.raises(ProtocolViolation, match="tasks that it does not have"):
        batch_of(uploads, count=2).check_progress(BatchProgressed(7, 0, ends, values, failure, then))


def test_the_volunteers_clock_is_not_trusted(uploads):
    before = time.time()
    reported = BatchProgressed(7, 5e9, [5e9 + 1000, -1, math.nan], [PLAIN] * 3, None, "over")
    event = batch_of(uploads, count=3).check_progress(reported)
    times = [before, event.start, *event.ends, time.time()]
    assert len(event.ends) == 3 and times == sorted(times)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_a_failure_keeps_only_what_an_executor_can_know(uploads, executor):
    claimed = Failure("cancelled", "a\x1b[2J", 1 << 40, node="n1", shared=True, blamed_task=3, could_not_start=True)
    event = batch_of(uploads, executor=executor).check_progress(BatchProgressed(7, 0, [1], None, claimed, "over"))
    assert event.failure == Failure("crash", "a [2J", shared=executor == "thread", could_not_start=True)


@pytest.mark.parametrize("value", [PLAIN, b"#1", b"@\x90", b"!\xc1", b""])
def test_a_command_is_answered_with_nothing_but_a_commands_result(uploads, value):
    with pytest.raises(ProtocolViolation, match="something else"):
        batch_of(uploads, work=Command()).check_progress(BatchProgressed(7, 0, [1], [value], None, "over"))


def test_an_upload_must_be_plain_data_and_what_is_not_claimed_is_deleted(uploads, tmp_path):
    for data, last in [
        (PLAIN, False),
        (b"more", True),
        (b"\x80\x05a pickle", True),
        (b"unclaimed", True),
        (b"", False),
    ]:
        uploads.add(data, last)
    kept = parse_value(uploads.accept_value(UPLOADED))
    assert (tmp_path / "values" / kept.file).read_bytes() == PLAIN + b"more"
    with pytest.raises(ProtocolViolation, match="not plain data"):
        uploads.accept_value(UPLOADED)
    uploads.close()
    assert not {b"unclaimed", b""} & {path.read_bytes() for path in (tmp_path / "values/v-lab").iterdir()}
