"""Converts between today's structures and the way in which journals of format 1 lay them out.

Format 1 differs in two ways, and no other module knows of either.

- It has only two kinds of work. What `FunctionWithFiles`, `CommandWithFiles` and `SlurmScript` add is kept as encoded
  bytes in trailing fields of a function or a command. Templates appear only in `Submitted` records.
- Release 0.1.0 wrote no `Failure.blamed_task` or `Failure.could_not_start`, and left those facts in the message.

Plain functions and commands have those fields too, always empty, and so are never converted. The decoder of today's
structures rejects a frame in which one is not empty, and only such a frame takes the slower way.
"""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from covey.model.base_struct import Data
from covey.model.file_ops import FileContext, RunProgram
from covey.model.journal_records import CopyEnded, Ended, Finished, Record, Submitted
from covey.model.slurm_job import SlurmJob
from covey.model.task_spec import (
    Command,
    CommandWithFiles,
    Failure,
    Function,
    FunctionWithFiles,
    SlurmScript,
    Submission,
    Template,
    Work,
)

S = TypeVar("S", bound=Data)


# A subclass's field replaces its parent's in place, and every other field is inherited.


class _StoredFunction(Function, tag="function"):
    """A function of any kind, as format 1 has it."""

    journal_files: bytes = b""  # An encoded FileContext and RunProgram.


class _StoredCommand(Command, tag="command"):
    """A command of any kind, as format 1 has it."""

    journal_file_context: bytes = b""  # An encoded FileContext.
    journal_slurm_job: bytes = b""  # An encoded SlurmJob.


_encode = msgspec.msgpack.Encoder().encode
_NEED_NO_CONVERSION = (Function, Command)
_COULD_NOT_START = ("cannot run ", "cannot enter ", "cannot start a worker")


def _copy_as(kind: type[S], source: Data, **changes: object) -> S:
    """Return a structure of a related class that has the same fields, apart from these changes."""
    shared = {name: value for name, value in asdict(source).items() if name in kind.__struct_fields__}
    return kind(**shared | changes)


# Writing.


def to_stored(record: Submitted) -> Submitted:
    """Return a record that encodes as format 1 requires. It is fit only for being encoded."""
    for submission in record.submissions:
        if type(submission.template.work) not in _NEED_NO_CONVERSION:
            return replace(record, submissions=list(map(_stored_submission, record.submissions)))
    return record


def _stored_submission(submission: Submission) -> Submission:
    template = submission.template
    return replace(submission, template=replace(template, work=_stored_work(template.work)))


def _stored_work(work: Work) -> Work:
    match work:
        case FunctionWithFiles():
            return _copy_as(_StoredFunction, work, journal_files=_encode((work.file_context, work.file_op)))
        case CommandWithFiles():
            return _copy_as(_StoredCommand, work, journal_file_context=_encode(work.file_context))
        case SlurmScript():
            return _copy_as(_StoredCommand, work, journal_slurm_job=_encode(work.slurm_job))
    return work


# Reading.


def decode_records(payload: bytes) -> list[Record]:
    """Return the records in a frame as today's structures. Raise msgspec.DecodeError if it holds anything else."""
    try:
        records = _decoder().decode(payload)
    except msgspec.ValidationError:
        records = [_from_stored(record) for record in _stored_decoder().decode(payload)]
    # Searching the bytes costs far less than looking at each record.
    if b"dependency" in payload or b"cannot " in payload:
        return [_with_failure_fields(record) for record in records]
    return records


@cache
def _decoder() -> "msgspec.msgpack.Decoder[list[Record]]":
    """Return a decoder of today's records. It takes a while to build, and a new run never reads a journal."""
    return msgspec.msgpack.Decoder(list[Record])


@cache
def _stored_decoder() -> "msgspec.msgpack.Decoder[list[Any]]":
    """Return a decoder of records whose work is as format 1 has it. Most processes never need one."""

    def with_field(base: type[Data], name: str, annotation: object, *default: object) -> Any:
        tag = base.__struct_config__.tag
        return msgspec.defstruct(base.__name__, [(name, annotation, *default)], bases=(base,), tag=tag)  # type: ignore[list-item]

    template = with_field(Template, "work", _StoredFunction | _StoredCommand, _StoredCommand())
    submission = with_field(Submission, "template", template)
    records = with_field(Submitted, "submissions", list[submission])  # type: ignore[valid-type]
    for other in Record.__args__:
        if other is not Submitted:
            records |= other
    return msgspec.msgpack.Decoder(list[records])  # type: ignore[valid-type]


def _from_stored(record: Record) -> Record:
    if not isinstance(record, Submitted):
        return record
    submissions = []
    for stored in record.submissions:
        template = _copy_as(Template, stored.template, work=_work_from(stored.template.work))
        submissions.append(_copy_as(Submission, stored, template=template))
    return _copy_as(Submitted, record, submissions=submissions)


def _work_from(stored: Function | Command) -> Work:
    """Return the kind of work that a `_StoredFunction` or a `_StoredCommand` stands for."""
    decode = msgspec.msgpack.decode
    if isinstance(stored, Function):
        function = _copy_as(Function, stored, journal_files=b"")
        if not stored.journal_files:
            return function
        file_context, file_op = decode(stored.journal_files, type=tuple[FileContext, RunProgram])
        return _copy_as(FunctionWithFiles, function, file_context=file_context, file_op=file_op)
    command = _copy_as(Command, stored, journal_file_context=b"", journal_slurm_job=b"")
    if stored.journal_slurm_job:
        return _copy_as(SlurmScript, command, slurm_job=decode(stored.journal_slurm_job, type=SlurmJob))
    if stored.journal_file_context:
        return _copy_as(CommandWithFiles, command, file_context=decode(stored.journal_file_context, type=FileContext))
    return command


def command_from_old_pickle(*fields: Any) -> Work:
    """Return the work that release 0.1.0 pickled as a `Command` with six fields. stored.py leads such pickles here."""
    return _work_from(_StoredCommand(*fields))


def _with_failure_fields(record: Record) -> Record:
    if isinstance(record, Ended | Finished | CopyEnded) and record.failure:
        return replace(record, failure=_filled_in(record.failure))
    return record


def _filled_in(failure: Failure) -> Failure:
    """Return a failure with the fields that release 0.1.0 lacked, read from that release's fixed messages."""
    if failure.cause == "dependency" and not failure.blamed_task:
        if match := re.fullmatch(r"task (\d+) (failed|was cancelled)", failure.detail):
            return replace(failure, blamed_task=int(match[1]))
    elif failure.cause in ("exit", "crash") and failure.detail.startswith(_COULD_NOT_START):
        return replace(failure, could_not_start=True)
    return failure
