"""Gives each task's arguments and result as the cells of a table, for `covey tasks --params`.

Nothing that a pickle names is imported or run, so the table needs none of the user's modules. A value that does not
fit in a cell is named in angle brackets, and is never cut short.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgspec

from covey.data import plain_encoding
from covey.data.extents import unbundle
from covey.data.pickle_outline import Outline, outline_of
from covey.model import limits
from covey.model.commands import params_of
from covey.model.errors import RunError
from covey.model.task_spec import Block, Command, Function, FunctionWithFiles, Submission
from covey.model.units import show_size
from covey.model.value_refs import (
    CommandValue,
    Extent,
    GatheredValues,
    LargeValue,
    PickledValue,
    PlainValue,
    SplitValue,
    bytes_behind,
    parse_value,
)
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader, TaskRow
from covey.store.task_output import OutputIndex

Cells = dict[str, Any]

RESULT = "result"

_STDOUT = 1
_LONGEST_TEXT = 4096
_LONGEST_LIST = 16
_MOST_KEYS = 100
_DEEPEST = 3
_LONGEST_PICKLE = 4 << 20
_RESERVED = frozenset({*TaskRow.__struct_fields__, RESULT})


class ParamsReader:
    """Reads the cells of the tasks that a reader knows."""

    def __init__(self, run: RunDir, reader: RunReader) -> None:
        self._run = run
        self._reader = reader
        self._outputs = OutputIndex(run)
        self._outputs.refresh()

    def params(self, row: TaskRow) -> Cells:
        """Return a task's arguments by name. A name that the table has already gets `param.` before it."""
        block, submission = self._submitted(row.id)
        offset = row.id - block.first
        work = block.template.work
        if isinstance(work, Command):
            named = _command_params(work, block, offset)
        else:
            named = self._function_params(work, block, offset)
        cells: Cells = {}
        for name, value in named.items():
            is_taken = name.partition(".")[0] in _RESERVED
            cells.update(_flattened(f"param.{name}" if is_taken else name, value, submission))
        return cells

    def result(self, row: TaskRow) -> Cells:
        """Return a task's result, which for a command is what it has printed. A mapping has a cell for each key."""
        if row.state not in ("done", "reused"):
            return {}
        block, submission = self._submitted(row.id)
        try:
            if isinstance(block.template.work, Command) and not block.template.collect:
                value = self._printed(row.id) if row.state == "done" else None
            else:
                data = self._reader.value(row.id)
                value = self._outline(data, row.id) if data else None
        except RunError:  # This host does not see the launcher's record yet.
            value = "<not readable>"
        return dict(_flattened(RESULT, value, submission))

    def _submitted(self, id: int) -> tuple[Block, Submission]:
        submitted = self._reader.state.submitted.at(id)
        assert submitted
        return submitted

    def _function_params(self, work: Function, block: Block, offset: int) -> Cells:
        if block.template.reused:  # Its argument is its result.
            return {}
        if not block.args:
            start, step = block.index or (0, 1)
            return _by_name(work.param_names, (start + offset * step,))
        call = self._outline(block.args[offset], block.first + offset)
        if isinstance(call, str | Outline):  # It is too large, or could not be pickled.
            return {"args": call}
        if isinstance(work, FunctionWithFiles):
            _, args, kwargs, _ = call
        else:
            args, kwargs = call if type(call) is list else (call, {})
        return _by_name(work.param_names, args) | dict(kwargs)

    def _outline(self, data: bytes, id: int) -> Any:
        """Return the outline of a value in any form, or else its size in brackets."""
        with suppress(Exception):  # A pickle may need more of its classes than an outline has.
            match parse_value(data):
                case PickledValue():
                    return outline_of(data)
                case PlainValue():
                    return plain_encoding.loads(data)
                case GatheredValues(parts):
                    return [self._outline(part, id) for part in parts]
                case CommandValue(streams=(stdout, _)):
                    return _of_output(stdout, len(stdout))
                case CommandValue():
                    return self._printed(id)
                case SplitValue(pieces):
                    return outline_of(b"".join(map(self._read_piece, pieces)))
                case LargeValue(extent):  # Its pickle comes before its buffers, and is often short.
                    head = self._read(extent, min(extent.length, 2 * limits.INLINE_BYTES))
                    return outline_of(bytes(unbundle(memoryview(head))[0]))
        return f"<{show_size(bytes_behind(data))}>"

    def _read_piece(self, piece: bytes | Extent) -> bytes:
        if isinstance(piece, bytes):
            return piece
        if piece.length > _LONGEST_PICKLE:
            raise ValueError("it is too long to be read for a table")
        return self._read(piece, piece.length)

    def _read(self, extent: Extent, length: int) -> bytes:
        return self._run.read(f"values/{extent.file}", extent.offset, length)

    def _printed(self, id: int) -> object:
        printed, size = b"", 0
        for source in self._reader.sources(id):
            for part in self._outputs.read(source.id, source.epoch, source.node):
                if part.stream == _STDOUT:
                    size += len(part.data)
                    printed += part.data if size <= _LONGEST_TEXT else b""
        return _of_output(printed, size)


def _of_output(printed: bytes, size: int) -> object:
    """Return what a command has printed: as a mapping if it is a JSON object, and otherwise as text."""
    if size > _LONGEST_TEXT:
        return f"<{show_size(size)}>"
    text = printed.decode(errors="replace").strip()
    if text.startswith("{"):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text)
    return text or None


def _command_params(work: Command, block: Block, offset: int) -> Cells:
    params = params_of(block, offset)
    if block.index:
        return {"i": int(params[0])}
    texts = tuple(param.decode(errors="replace") for param in params)
    if work.param_names:
        return _by_name(work.param_names, texts[: len(work.param_names)])  # The words of lists follow those.
    # Otherwise the params are its argv or its name, unless it is from a release that stored no names.
    has_placeholders = work.label not in ((), (0,))
    return _by_name((), texts) if has_placeholders else {}


def _by_name(names: tuple[str, ...], args: tuple[Any, ...]) -> Cells:
    return {names[n] if n < len(names) else f"arg{n + 1}": value for n, value in enumerate(args)}


def _flattened(name: str, value: Any, submission: Submission, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the column and the cell of a value, or of each part of a mapping or of an object that is plain data."""
    parts = _parts_of(value) if depth < _DEEPEST else None
    if not parts:
        yield name, _cell(value, submission)
        return
    for key, part in parts.items():
        yield from _flattened(f"{name}.{key}", part, submission, depth + 1)


def _parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    elif isinstance(value, Outline) and value.fields:
        value = dict(zip(value.fields, value.arguments, strict=False))
    elif isinstance(value, Outline) and not value.arguments:
        has_slots = type(value.state) is tuple and len(value.state) == 2 and value.state[0] is None
        value = value.state[1] if has_slots else value.state
        if type(value) is dict and any(str(key).startswith("_") for key in value):  # It is more than a record.
            return None
    if type(value) is dict and len(value) <= _MOST_KEYS and all(type(key) is str for key in value):
        return value
    return None


def _cell(value: Any, submission: Submission, depth: int = 0) -> Any:
    """Return a value as JSON can hold it."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode() if len(value) <= _LONGEST_TEXT else "<long text>"
    if isinstance(value, complex | range):
        return str(value)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST and depth < _DEEPEST:
        return [_cell(item, submission, depth + 1) for item in value]
    if isinstance(value, list | tuple | dict | set | frozenset | bytes | bytearray):
        return f"<{type(value).__name__} of {len(value):,}>"
    kind = value.__name__ if isinstance(value, type) else type(value).__name__
    if kind == "take_input" and value.arguments[0] < len(submission.inputs):
        task_id, _ = submission.inputs[value.arguments[0]]
        return f"<task {task_id}>"
    return "<shared value>" if kind == "take_shared" else f"<{kind}>"
