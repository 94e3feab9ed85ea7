"""Turns the events of a volunteer's executor into messages for the run, with the uploads that must go before them.

These are generators, so a file is read only as fast as the run takes its chunks.
"""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from covey.core.events import BatchProgressed, DataspaceCalled
from covey.model.value_refs import StoredValue, parse_value
from covey.runtime.volunteers.protocol import CHUNK_BYTES, UPLOADED, OutputFile, Report, UploadChunk
from covey.store.run_directory import RunDir


def report_call(scratch: RunDir, event: DataspaceCalled) -> Iterator[Report]:
    yield from _upload_if_large(scratch, event.call.value)
    yield replace(event, call=replace(event.call, value=_as_reported(event.call.value)))


def report_progress(scratch: RunDir, event: BatchProgressed) -> Iterator[Report]:
    if event.values:
        for value in event.values:
            yield from _upload_if_large(scratch, value)
        event = replace(event, values=[_as_reported(value) for value in event.values])
    if event.failure and event.failure.exception:
        exception = event.failure.exception
        yield from _upload_if_large(scratch, exception)
        event = replace(event, failure=replace(event.failure, exception=_as_reported(exception)))
    yield event


def report_outputs(slot: int, workdir: bytes, outputs: list[bytes]) -> Iterator[Report]:
    """Upload each declared output that a task has made, and of a folder every file below it."""
    for name in outputs:
        for path in _files_at(os.path.join(workdir, name)):
            yield from _upload(path, 0, os.path.getsize(path))
            yield OutputFile(slot, os.path.relpath(path, workdir), os.access(path, os.X_OK))


def _files_at(path: bytes) -> list[bytes]:
    if os.path.isdir(path):
        paths = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    else:
        paths = [path]
    return list(filter(os.path.isfile, paths))


def _as_reported(value: bytes) -> bytes:
    return UPLOADED if isinstance(parse_value(value), StoredValue) else value


def _upload_if_large(scratch: RunDir, value: bytes) -> Iterator[UploadChunk]:
    stored = parse_value(value)
    if isinstance(stored, StoredValue):
        yield from _upload(os.fsencode(scratch / f"values/{stored.file}"), stored.offset, stored.length)


def _upload(path: bytes, offset: int, length: int) -> Iterator[UploadChunk]:
    with open(path, "rb") as file:
        file.seek(offset)
        while length > CHUNK_BYTES:
            yield UploadChunk(file.read(CHUNK_BYTES), last=False)
            length -= CHUNK_BYTES
        yield UploadChunk(file.read(length), last=True)
