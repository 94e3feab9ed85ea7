"""Replies of a bounded size, whatever the run's. Each says where the next page begins."""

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
from covey.store.task_output import Outputs

PAGE_BYTES = 16_000
Reply = dict[str, Any]


def page_of(key: str, items: Iterable[Reply], limit: int) -> Reply:
    """`cursor` is the id of the first item that did not fit."""
    page: list[Reply] = []
    size = 0
    for item in items:
        size += len(msgspec.json.encode(item))
        if page and (len(page) == limit or size > PAGE_BYTES):
            return {key: page, "cursor": item["id"]}
        page.append(item)
    return {key: page, "cursor": None}


def describe_task(row: TaskRow) -> Reply:
    return msgspec.structs.asdict(row) | {"name": row.name[:500]}


def describe_outcomes(chronicle: Timeline, rows: Iterable[TaskRow], offset: int) -> Iterator[Reply]:
    loader = Loader(chronicle.run)
    for row in rows:
        reply: Reply = {"id": row.id, "state": row.state}
        if (ended := chronicle.history.ended.at(row.id)) and (failure := ended.failure):
            stderr = "\n".join(last_lines(failure.stderr, 10))
            reply |= {"cause": failure.cause, "detail": failure.detail[:2000], "stderr": stderr}
        elif row.state == "done":
            reply |= _value(loader, row.id, offset)
        yield reply


def _value(loader: Loader, id: int, offset: int) -> Reply:
    try:
        value = loader.load(result_of(id))
        if isinstance(value, CommandResult):
            return {"returncode": value.returncode}
        text = to_json(value, fallback=_plain, bytes_mode="base64", inf_nan_mode="strings").decode()
    except Exception as error:  # Unpickling may raise anything, and the other results on the page still count.
        return {"unreadable": f"{type(error).__name__}: {error}"[:2000]}
    if len(text) <= PAGE_BYTES:
        return {"value": msgspec.json.decode(text)}
    end = offset + PAGE_BYTES
    return {"json": text[offset:end], "size": len(text), "offset": end if end < len(text) else None}


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def read_output(chronicle: Timeline, id: int, stream: int, offset: int) -> Reply:
    existing([(id, id + 1)], chronicle.history.next_id)
    outputs, sources = Outputs(chronicle.run), chronicle.archive.sources(id)
    for node in {source.node for source in sources}:
        outputs.refresh(node)

    def parts() -> Iterator[bytes]:
        return (part.data for each in sources for part in outputs.read(each.id, each.epoch) if part.stream == stream)

    size = sum(map(len, parts()))
    start = max(0, size + offset) if offset < 0 else offset
    data, at = b"", 0
    for part in parts():
        data += part[max(0, start - at) : max(0, start + PAGE_BYTES + 1 - at)]
        if (at := at + len(part)) > start + PAGE_BYTES:
            break
    end = min(len(data), PAGE_BYTES)
    while PAGE_BYTES - 3 < end < len(data) and data[end] & 0xC0 == 0x80:  # not in the middle of a character
        end -= 1
    return {
        "text": data[:end].decode(errors="replace"),
        "size": size,
        "offset": start + end if end < len(data) else None,
    }
