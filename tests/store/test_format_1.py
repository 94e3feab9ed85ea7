import pickle

import pytest
from msgspec import msgpack

from covey.model.file_ops import FileContext, RunProgram
from covey.model.journal_records import Ended, Finished, Submitted
from covey.model.slurm_job import JobPart, SlurmJob
from covey.model.task_spec import (
    Command,
    CommandWithFiles,
    Failure,
    Function,
    FunctionWithFiles,
    SlurmScript,
    Submission,
    Template,
)
from covey.store.format_1 import decode_records, to_stored

FILES = FileContext(b"catalog", 0, ())
RUN = RunProgram("label", "key", "digest", 0, [], [b"out"], {})
JOB = SlurmJob("batch", b"job", (JobPart(),))
ARGV = ((b"sim",),)

LAYOUTS = [
    (Function(b"code", "f"), ["function", b"code", "f"]),
    (Command(ARGV), ["command", [[b"sim"]]]),
    (
        FunctionWithFiles(b"code", "f", file_context=FILES, file_op=RUN),
        ["function", b"code", "f", [], msgpack.encode((FILES, RUN))],
    ),
    (CommandWithFiles(ARGV, file_context=FILES), ["command", [[b"sim"]], [], [], [], msgpack.encode(FILES)]),
    (SlurmScript(ARGV, slurm_job=JOB), ["command", [[b"sim"]], [], [], [], b"", msgpack.encode(JOB)]),
]


@pytest.mark.parametrize(("work", "layout"), LAYOUTS)
def test_each_kind_of_work_is_journalled_as_the_first_release_did(work, layout):
    records = [
        Submitted(1, 0, [Submission(Template(work, retries=2), 1), Submission(Template(), 1)], 3),
        Ended(1, 2, 0),
    ]
    payload = msgpack.encode([to_stored(records[0]), records[1]])
    _, _, _, submissions, _ = msgpack.decode(payload)[0]
    written = submissions[0][0][0]
    assert written[: len(layout)] == layout
    assert not any(written[len(layout) :])  # Trailing fields that are empty may be written or left out.
    assert decode_records(payload) == records
    assert {records[0].submissions[0].template} == {Template(work, retries=2)}  # Workers key their caches by these.


def test_plain_work_is_read_with_the_empty_fields_that_the_first_release_wrote():
    works = ["function", b"code", "f", [], b""], ["command", [[b"sim"]], [], [], [], b"", b""]
    [record] = decode_records(msgpack.encode([["submitted", 1, 0, [[[work], 1] for work in works]]]))
    assert [each.template for each in record.submissions] == [Template(Function(b"code", "f")), Template(Command(ARGV))]


def test_plain_work_is_not_copied_for_the_journal():
    record = Submitted(1, 0, [Submission(Template(Function(b"", "f")), 1), Submission(Template(), 1)])
    assert to_stored(record) is record


def test_a_command_that_the_first_release_pickled_with_six_fields_loads():
    fields = pickle.dumps((ARGV, (), (), (), msgpack.encode(FILES), b""), 2)[2:-1]
    old = b"ccovey.model.tasks\nCommand\n" + fields + b"R."
    assert pickle.loads(old) == CommandWithFiles(ARGV, file_context=FILES)


@pytest.mark.parametrize(
    ("cause", "detail", "fields"),
    [
        ("dependency", "task 7 failed", {"blamed_task": 7}),
        ("dependency", "task 7 was cancelled", {"blamed_task": 7}),
        ("dependency", "can never start: it is held", {}),
        ("exit", "cannot run 'sim': No such file or directory", {"could_not_start": True}),
        ("exit", 'cannot read its input "a"', {}),
        ("exception", "cannot run away", {}),
    ],
)
def test_an_old_failure_gets_the_fields_that_its_message_implies(cause, detail, fields):
    old = Failure(cause, detail)
    payload = msgpack.encode([Ended(1, 2, 0, old), Finished(1, 0, 1, 0.0, [1.0], failure=old)])
    assert [record.failure for record in decode_records(payload)] == [Failure(cause, detail, **fields)] * 2
