"""Builds the MCP server's replies in pages of a bounded size. Each page says where the next one begins."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from pydantic_core import to_json

from covey.data.loader import CommandResult, Loader
from covey.model.display_text import last_lines
from covey.model.task_ids import existing
from covey.model.value_refs import result_of
from covey.report.timeline import Timeline
from covey.store.run_reader import TaskRow
from covey.store.task_output import OutputIndex

_PAGE_BYTES = 16_000
_LONGEST_NAME = 500
_LONGEST_ERROR = 2000
_STDERR_LINES = 10

Reply = dict[str, Any]


def page_of(key: str, items: Iterable[Reply], limit: int) -> Reply:
    """Return the first items under `key`, and as `cursor` the id of the first that did not fit. One always fits."""
    page: list[Reply] = []
    size = 0
    for item in items:
        size += len(msgspec.json.encode(item))
        if page and (len(page) == limit or size > _PAGE_BYTES):
            return {key: page, "cursor": item["id"]}
        page.append(item)
    return {key: page, "cursor": None}


def describe_task(row: TaskRow) -> Reply:
    return msgspec.structs.asdict(row) | {"name": row.name[:_LONGEST_NAME]}


def describe_outcomes(timeline: Timeline, rows: Iterable[TaskRow], offset: int) -> Iterator[Reply]:
    """Yield each task's state, with its failure or its result. A long result is given from `offset` on."""
    loader = Loader(timeline.run)
    for row in rows:
        reply: Reply = {"id": row.id, "state": row.state}
        ended = timeline.replayed.ended.at(row.id)
        if ended and ended.failure:
            reply["cause"] = ended.failure.cause
            reply["detail"] = ended.failure.detail[:_LONGEST_ERROR]
            reply["stderr"] = "\n".join(last_lines(ended.failure.stderr, _STDERR_LINES))
        elif row.state == "done":
            reply |= _describe_result(loader, row.id, offset)
        yield reply


def _describe_result(loader: Loader, id: int, offset: int) -> Reply:
    """Return a result as a value if it fits a page, and else a page of its JSON text."""
    try:
        result = loader.load(result_of(id))
        if isinstance(result, CommandResult):
            return {"returncode": result.returncode}
        text = to_json(result, fallback=_as_list_or_text, bytes_mode="base64", inf_nan_mode="strings").decode()
    except Exception as error:  # Unpickling may raise anything, and the other results on the page still count.
        return {"unreadable": f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]}
    if len(text) <= _PAGE_BYTES:
        return {"value": msgspec.json.decode(text)}
    end = offset + _PAGE_BYTES
    return {"json": text[offset:end], "size": len(text), "offset": end if end < len(text) else None}


def _as_list_or_text(value: Any) -> object:
    """Return what stands in JSON for a value that it has no type for: a list for an array, and else the `repr`."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def page_of_output(timeline: Timeline, id: int, stream: int, offset: int) -> Reply:
    """Return a page of a task's stdout (1) or stderr (2), from a byte offset. A negative one counts from the end."""
    existing([(id, id + 1)], timeline.replayed.next_id)
    sources = timeline.reader.sources(id)
    outputs = OutputIndex(timeline.run)
    for node in {source.node for source in sources}:
        outputs.refresh(node)

    def chunks() -> Iterator[bytes]:
        for source in sources:
            yield from (
                output.data for output in outputs.read(source.id, source.epoch, source.node) if output.stream == stream
            )

    size = sum(map(len, chunks()))
    start = max(0, size + offset) if offset < 0 else offset
    data = _slice(chunks(), start, start + _PAGE_BYTES + 1)  # The extra byte shows whether and how the text goes on.
    if len(data) <= _PAGE_BYTES:
        return {"text": data.decode(errors="replace"), "size": size, "offset": None}
    length = _start_of_character(data, _PAGE_BYTES)
    return {"text": data[:length].decode(errors="replace"), "size": size, "offset": start + length}


def _slice(chunks: Iterable[bytes], start: int, end: int) -> bytes:
    """Return the bytes from `start` up to `end` of the chunks put together, without keeping the others."""
    data = b""
    position = 0
    for chunk in chunks:
        data += chunk[max(0, start - position) : end - position]
        position += len(chunk)
        if position >= end:
            break
    return data


def _start_of_character(data: bytes, index: int) -> int:
    """Return where the UTF-8 character that has the byte at `index` begins."""
    earliest = index - 3  # A character has at most four bytes, and all but the first have the form 10xxxxxx.
    while index > earliest and data[index] & 0xC0 == 0x80:
        index -= 1
    return index
