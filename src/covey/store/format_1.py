"""Converts between today's structures and the way in which journals of format 1 lay them out.

Format 1 differs in two ways, and no other module knows of either.

- It has only two kinds of work. What `FunctionWithFiles`, `CommandWithFiles` and `SlurmScript` add is kept as encoded
  bytes in trailing fields of a function or a command. Templates appear only in `Submitted` records.
- Release 0.1.0 wrote no `Failure.blamed_task` or `Failure.could_not_start`, and left those facts in the message.

Plain functions and commands are written as they are, since the format lets trailing fields be left out. `Function` and
`Command` forbid unknown fields, so the decoder of today's structures rejects just the frames that have those trailing
fields, and only they are converted. If either class gains a field, it must go after them, and so be converted too.
"""

import re
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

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
    Pattern,
    SlurmScript,
    Submission,
    Template,
    Work,
)


class _StoredFunction(Data, tag="function"):
    """A function as format 1 has it."""

    code: bytes
    name: str
    path: tuple[bytes, ...] = ()
    files: bytes = b""  # An encoded FileContext and RunProgram.


class _StoredCommand(Data, tag="command"):
    """A command as format 1 has it."""

    argv: tuple[Pattern, ...] = ()
    exports: tuple[tuple[bytes, Pattern], ...] = ()
    label: Pattern = ()
    cwd: Pattern = ()
    file_context: bytes = b""  # An encoded FileContext.
    slurm_job: bytes = b""  # An encoded SlurmJob.


_encode = msgspec.msgpack.Encoder().encode
_decode_as_is = msgspec.msgpack.Decoder(list[Record]).decode
_NEED_NO_CONVERSION = (Function, Command)


# Writing.


def to_stored(record: Submitted) -> Submitted:
    """Return a record that encodes as format 1 requires. It is fit only for being encoded."""
    for submission in record.tasks:
        if type(submission.template.work) not in _NEED_NO_CONVERSION:
            return replace(record, tasks=[_with_work(each, _stored_work(each.template.work)) for each in record.tasks])
    return record


def _stored_work(work: Work) -> Work | _StoredFunction | _StoredCommand:
    match work:
        case FunctionWithFiles():
            return _StoredFunction(work.code, work.name, work.path, _encode((work.file_context, work.file_op)))
        case CommandWithFiles():
            file_context = _encode(work.file_context)
            return _StoredCommand(work.words, work.exports, work.label, work.cwd, file_context=file_context)
        case SlurmScript():
            return _StoredCommand(work.words, work.exports, work.label, work.cwd, slurm_job=_encode(work.slurm_job))
    return work


def _with_work(submission: Submission, work: Any) -> Submission:
    return replace(submission, template=replace(submission.template, work=work))


# Reading.


def decode_records(payload: bytes) -> list[Record]:
    """Return the records in a frame as today's structures. Raise msgspec.DecodeError if it holds anything else."""
    try:
        records = _decode_as_is(payload)
        if any(type(r) is Submitted for r in records):  # TRANSITIONAL
            records = [_from_stored(record) for record in _stored_decoder().decode(payload)]
    except msgspec.ValidationError:
        records = [_from_stored(record) for record in _stored_decoder().decode(payload)]
    # Searching the bytes costs far less than looking at each record.
    if b"dependency" in payload or b"cannot " in payload:
        return [_with_failure_fields(record) for record in records]
    return records


@cache
def _stored_decoder() -> "msgspec.msgpack.Decoder[list[Any]]":
    """Return a decoder of records whose work is as format 1 has it. Most processes never need one."""

    def with_field(base: type[Data], name: str, annotation: object, *default: object) -> Any:
        # A subclass's field replaces its parent's in place, and every other field is inherited.
        tag = base.__struct_config__.tag
        return msgspec.defstruct(base.__name__, [(name, annotation, *default)], bases=(base,), tag=tag)  # type: ignore[list-item]

    template = with_field(Template, "work", _StoredFunction | _StoredCommand, _StoredCommand())
    submission = with_field(Submission, "template", template)
    records = with_field(Submitted, "tasks", list[submission])  # type: ignore[valid-type]
    for other in Record.__args__:
        if other is not Submitted:
            records |= other
    return msgspec.msgpack.Decoder(list[records])  # type: ignore[valid-type]


def _from_stored(record: Record) -> Record:
    if not isinstance(record, Submitted):
        return record
    submissions = []
    for stored in record.tasks:
        stored_work, *template_fields = msgspec.structs.astuple(stored.template)
        _, *submission_fields = msgspec.structs.astuple(stored)
        submissions.append(Submission(Template(_work_from(stored_work), *template_fields), *submission_fields))
    return replace(Submitted(*msgspec.structs.astuple(record)), tasks=submissions)


def _work_from(stored: _StoredFunction | _StoredCommand) -> Work:
    decode = msgspec.msgpack.decode
    if isinstance(stored, _StoredFunction):
        if not stored.files:
            return Function(stored.code, stored.name, stored.path)
        file_context, file_op = decode(stored.files, type=tuple[FileContext, RunProgram])
        return FunctionWithFiles(stored.code, stored.name, stored.path, file_context=file_context, file_op=file_op)
    patterns = stored.argv, stored.exports, stored.label, stored.cwd
    if stored.slurm_job:
        return SlurmScript(*patterns, slurm_job=decode(stored.slurm_job, type=SlurmJob))
    if stored.file_context:
        return CommandWithFiles(*patterns, file_context=decode(stored.file_context, type=FileContext))
    return Command(*patterns)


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


_COULD_NOT_START = ("cannot run ", "cannot enter ", "cannot start a worker")
