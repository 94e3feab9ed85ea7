"""Finds the user's own modules that a volunteer needs in order to load a function and its arguments.

A volunteer may not ask for a module by name, as a trusted host does. So the pickles that it is sent are searched for
the names of modules, and those modules for their imports. Libraries are the volunteer's to have.
"""

import ast
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pickle import PROTO

from covey.data.own_modules import is_own_path
from covey.model.task_spec import Context, Function
from covey.model.value_refs import (
    GatheredValues,
    LargeValue,
    PickledValue,
    ResultOf,
    SplitValue,
    StoredValue,
    is_pickle,
    parse_value,
)
from covey.runtime.volunteers.protocol import Blob, File
from covey.runtime.volunteers.server.blobs import OfferedBlobs, RunFiles

_IDENTIFIER = re.compile(rb"[A-Za-z_]\w*")

_SEARCHED_BYTES = 1 << 20
"""Only this much of the start of a large pickle is searched."""


class ModuleFinder:
    """Offers modules to one volunteer, each at most once for each submitter's context."""

    def __init__(self, files: RunFiles, offered: OfferedBlobs) -> None:
        self._files = files
        self._offered = offered
        self._searched_code: set[tuple[str, int]] = set()  # a context's key, and the hash of a pickled function
        self._sent: set[tuple[str, bytes]] = set()  # a context's key, and a module's name

    def new_modules(self, context: Context, work: Function, arguments: list[bytes]) -> list[File]:
        """Return the source files that these calls need, and that the volunteer has not been sent yet."""
        values = list(arguments)
        for code in (work.code, context.initializer):
            if code and (context.key, hash(code)) not in self._searched_code:
                self._searched_code.add((context.key, hash(code)))
                values.append(code)
        names = deque(name for pickle in self._pickles_in(values) for name in set(_IDENTIFIER.findall(pickle)))
        if not names:
            return []
        own_modules = _list_modules([folder for folder in (*work.path, *context.path) if is_own_path(folder)])
        own_modules.pop(b"covey", None)  # A checkout of covey looks like the user's own, but the volunteer has its own.
        found = []
        while names:
            name = names.popleft()
            if name not in own_modules or (context.key, name) in self._sent:
                continue
            self._sent.add((context.key, name))
            module = own_modules[name]
            for path in _source_files(module):
                for file in self._offered.offer_files(path, os.path.relpath(path, os.path.dirname(module))):
                    found.append(file)
                    names += _imports_of(path, file.blob)
        return found

    def _pickles_in(self, values: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the pickles that these values hold or refer to, and of a large one its beginning.

        Plain data is left out, so that a volunteer's own result cannot ask for a module.
        """
        for data in values:
            match parse_value(data):
                case ResultOf(task_id):
                    yield from self._pickles_in([self._files.loader.journalled(task_id)])
                case GatheredValues(parts):
                    yield from self._pickles_in(parts)
                case LargeValue(extent):
                    start = self._files.pickle_in(extent, _SEARCHED_BYTES)
                    yield from self._pickles_in(
                        [start if is_pickle(start) else self._files.pickle_in(extent, extent.length)]
                    )
                case SplitValue(pieces, buffers):
                    for piece in pieces:
                        yield piece if isinstance(piece, bytes) else self._files.start_of(piece, _SEARCHED_BYTES)
                    yield from self._pickles_in(each for each in buffers if isinstance(each, bytes))
                case StoredValue() as stored:
                    yield from self._pickles_in_file(stored)
                case PickledValue() if data.startswith(PROTO):
                    yield data

    def _pickles_in_file(self, stored: StoredValue) -> Iterator[bytes]:
        start = self._files.run.read(f"values/{stored.file}", stored.offset, min(stored.length, _SEARCHED_BYTES))
        if start.startswith(PROTO):
            yield start
        elif len(start) == stored.length:  # Any other form can be parsed only as a whole.
            yield from self._pickles_in([start])


def _list_modules(folders: list[bytes]) -> dict[bytes, bytes]:
    """Return the path of each module and package in these folders, by name. The first folder that has a name wins."""
    modules = {}
    for folder in reversed(folders):
        with suppress(OSError):
            for entry in os.listdir(folder):
                path = os.path.join(folder, entry)
                if entry.endswith(b".py") or os.path.isfile(os.path.join(path, b"__init__.py")):
                    modules[entry.removesuffix(b".py")] = path
    return modules


def _source_files(module: bytes) -> list[bytes]:
    """Return the paths of all Python files in a package, or that of a module that is one file."""
    if not os.path.isdir(module):
        return [module]
    return [
        os.path.join(folder, name) for folder, _, names in os.walk(module) for name in names if name.endswith(b".py")
    ]


@cache
def _imports_of(path: bytes, blob: Blob) -> set[bytes]:
    """Return the top-level names that a source file imports. `blob` keeps the versions of a file apart in the cache."""
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (SyntaxError, ValueError):
        return set()
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported.append(node.module)
    return {os.fsencode(name.partition(".")[0]) for name in imported}
