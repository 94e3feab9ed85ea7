"""What goes to a volunteer with its tasks: code, values, programs and files. The submitter's environment does not.

A volunteer can fetch only what has been offered to it, so it cannot ask for a file by name.
"""

import ast
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import file_digest
from pickle import PROTO

import msgspec
from msgspec.structs import replace

from covey.core.events import StartBatch
from covey.data.loader import Loader
from covey.data.value_files import ValueWriter
from covey.model.commands import SHELL, fill, values_of, words_of
from covey.model.journal_records import BY_ID, COMMAND, GATHERED, STORED, CommandValue
from covey.model.task_spec import Block, Command, Context, Function, Template
from covey.runtime.volunteers.protocol import BLOBS, CHUNK, PROGRAMS, Blob, File, RunBatch
from covey.store.run_directory import RunDir
from covey.system.channel import encode

_INSTALLED = (b"site-packages", b"dist-packages", b"lib-dynload")
_SYSTEM = tuple(
    os.fsencode(os.path.join(folder, "")) for folder in ("/usr", "/bin", "/sbin", sys.prefix, sys.base_prefix)
)
_STANDARD = os.fsencode(os.path.dirname(os.__file__) + "/")
_PYTHONS = os.fsencode(os.path.dirname(sys.executable) + "/")
_WORD = re.compile(rb"[A-Za-z_]\w*")
_SEARCHED = 1 << 20  # bytes at the start of a pickle, in which the names of modules are looked for


class Store:
    """What is known of the home's files, for all volunteers."""

    def __init__(self, run: RunDir) -> None:
        self.run, self.loader, self.values = run, Loader(run), ValueWriter(run, "root")
        self._blobs: dict[tuple[bytes, int, int], Blob] = {}
        self._imports: dict[Blob, set[bytes]] = {}

    def blob(self, path: bytes) -> Blob:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if (key := (path, status.st_mtime_ns, status.st_size)) not in self._blobs:
                self._blobs[key] = Blob(file_digest(file, "sha256").digest(), status.st_size)
        return self._blobs[key]

    def imports(self, path: bytes, blob: Blob) -> set[bytes]:
        if blob not in self._imports:
            names = self._imports[blob] = set()
            with suppress(SyntaxError, ValueError), open(path, "rb") as file:
                for node in ast.walk(ast.parse(file.read())):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        full = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module]
                        names.update(os.fsencode(name.partition(".")[0]) for name in full if name)
        return self._imports[blob]


class Packer:
    """For one volunteer."""

    def __init__(self, store: Store) -> None:
        self._store, self.home = store, store.run.path
        self._offered: dict[bytes, tuple[bytes, int, int]] = {}  # by hash: a path, an offset and a length
        self._searched: set[object] = set()

    def read(self, digest: bytes, at: int) -> bytes | None:
        if digest not in self._offered or not 0 <= at <= self._offered[digest][2]:
            return None
        path, offset, length = self._offered[digest]
        with suppress(OSError), open(path, "rb") as file:
            return os.pread(file.fileno(), min(CHUNK, length - at), offset + at)
        return b""

    def pack(
        self,
        order: StartBatch,
        files: Iterable[File] = (),
        outputs: Iterable[bytes] = (),
        wrapper: Iterable[bytes] = (),
    ) -> RunBatch:
        """`wrapper` goes before a command's words. Raise RunError or OSError if something cannot be read."""
        context, values = order.context, list[Blob]()
        modules: list[File] = []
        programs = {file.name: file for file in files}
        blocks = []
        for block in order.blocks:
            work = block.template.work
            if isinstance(work, Function):
                modules += self._modules(context, work, [*(block.args or ()), *(block.inputs or ())])
                template = _bare(block.template, Function(self.value(work.code, values), work.name))
                args, inputs = (
                    part and [self.value(each, values) for each in part] for part in (block.args, block.inputs)
                )
                blocks.append(replace(block, template=template, args=args, inputs=inputs))
            else:
                blocks += [self._command(context, block, at, programs, wrapper) for at in range(block.count)]
        initializer = context.initializer and self.value(context.initializer, values)
        start = replace(order, blocks=blocks, context=Context(context.key, b"", {}, (), initializer))
        return RunBatch(start, list(dict.fromkeys(values)), modules, list(programs.values()), list(outputs))

    def value(self, data: bytes, blobs: list[Blob]) -> bytes:
        """As the volunteer can load it, once it has the blobs."""
        tag, loader = data[:1], self._store.loader
        if tag == STORED:
            name, offset, length, digest = msgspec.msgpack.decode(data[1:])
            self._offered[digest] = os.fsencode(self._store.run / f"values/{name}"), offset, length
            blobs.append(Blob(digest, length))
            return STORED + encode((f"{BLOBS}/{digest.hex()}", 0, length, digest))
        if tag == GATHERED:
            return GATHERED + encode([self.value(part, blobs) for part in msgspec.msgpack.decode(data[1:])])
        if tag == BY_ID:
            return self.value(loader.journalled(int(data[1:])), blobs)
        if tag == COMMAND and not (value := msgspec.msgpack.decode(data[1:], type=CommandValue)).streams:
            whole = COMMAND + encode(replace(value, streams=loader.streams(value)))
            return self.value(self._store.values.shrink(whole), blobs)
        return data

    def files(self, path: bytes, name: bytes) -> Iterator[File]:
        """A file, or all those in a folder."""
        if os.path.isdir(path):
            for entry in sorted(os.listdir(path)):
                yield from self.files(os.path.join(path, entry), os.path.join(name, entry))
        elif stat.S_ISREG(os.stat(path).st_mode):
            blob = self._store.blob(path)
            self._offered[blob.digest] = path, 0, blob.size
            yield File(name, blob, bool(os.stat(path).st_mode & 0o100))

    def _modules(self, context: Context, work: Function, args: list[bytes]) -> list[File]:
        """The user's own that the pickles name, and those that they import. Libraries are the volunteer's to have."""
        code = {(context.key, hash(data)): data for data in (work.code, context.initializer) if data}
        values = [*args, *(data for key, data in code.items() if key not in self._searched)]
        self._searched.update(code)
        folders = [
            folder
            for folder in (*work.path, *context.path)
            if not any(part in _INSTALLED for part in folder.split(b"/")) and not (folder + b"/").startswith(_STANDARD)
        ]
        names = [name for text in self._pickles(values) for name in set(_WORD.findall(text))]
        own = {} if not names else _own_modules(folders)
        found: list[File] = []
        for name in names:
            if name in own and (context.key, name) not in self._searched and name != b"covey":
                self._searched.add((context.key, name))
                for path, relative in _sources(*own[name]):
                    found += self.files(path, relative)
                    names += self._store.imports(path, found[-1].blob)
        return found

    def _pickles(self, values: list[bytes]) -> Iterator[bytes]:
        """Or their beginnings. Plain data is left out, so that a volunteer's result cannot ask for a module."""
        for data in values:
            if data[:1] == BY_ID:
                yield from self._pickles([self._store.loader.journalled(int(data[1:]))])
            elif data[:1] == GATHERED:
                yield from self._pickles(msgspec.msgpack.decode(data[1:]))
            elif data[:1] == STORED:
                name, offset, length, _ = msgspec.msgpack.decode(data[1:])
                yield from self._pickles([self._store.run.read(f"values/{name}", offset, min(length, _SEARCHED))])
            elif data[:1] == PROTO:
                yield data

    def _command(
        self, context: Context, block: Block, at: int, programs: dict[bytes, File], wrapper: Iterable[bytes]
    ) -> Block:
        values, work = values_of(block, at), block.template.work
        assert isinstance(work, Command)
        words, template = list(words_of(work, values)), block.template
        cwd = os.path.join(context.cwd, template.cwd or b"", fill(work.cwd, values))
        search = dict(template.env).get(b"PATH") or context.env.get(b"PATH", b"")
        if words[:2] == [SHELL, b"-c"] and len(words) > 2:
            for word in re.findall(rb"(?:^|[;&|(\n])\s*([\w./+-]+)", words[2]):
                if not word.startswith(b"/"):
                    self._program(word, cwd, search, programs)
        else:
            words[0] = self._program(words[0], cwd, search, programs)
        exports = tuple((name, (fill(pattern, values),)) for name, pattern in work.exports)
        template = _bare(template, Command(tuple((word,) for word in (*wrapper, *words)), exports))
        return Block(template, block.first + at, 1, epoch=block.epoch, attempt=block.attempt)

    def _program(self, word: bytes, cwd: bytes, search: bytes, programs: dict[bytes, File]) -> bytes:
        """Send it unless it is part of the system or of this Python. Give what the volunteer is to run."""
        folders = [b""] if b"/" in word else search.split(b":")
        paths = (os.path.normpath(os.path.join(cwd, folder, word)) for folder in folders)
        path = next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)
        if path is None or path.startswith(_SYSTEM):
            return os.path.basename(word) if path and path.startswith(_PYTHONS) else word
        in_place = b"/" in word and is_inside(word)
        name = os.path.normpath(word) if in_place else os.path.join(PROGRAMS, os.path.basename(word))
        programs.update((file.name, file) for file in self.files(path, name))
        return word if in_place or b"/" not in word else name


def is_inside(name: bytes) -> bool:
    """Whether it stays within the directory that it is relative to."""
    return (
        not os.path.isabs(name) and os.path.normpath(name).partition(b"/")[0] not in (b"..", b".") and b"\0" not in name
    )


def _bare(template: Template, work: Function | Command) -> Template:
    """With no more than an executor needs."""
    env = tuple(pair for pair in template.env if pair[0] not in template.ambient)
    keep = {name: getattr(template, name) for name in ("context", "needs", "collect", "level", "copies", "origin")}
    return Template(work, env=env, plain="only", **keep)


def _own_modules(folders: list[bytes]) -> dict[bytes, tuple[bytes, bytes]]:
    """Each name with its folder and its entry there. The first folder that has a name wins."""
    own = {}
    for folder in reversed(folders):
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(b".py") or os.path.isfile(os.path.join(folder, entry, b"__init__.py")):
                    own[entry.removesuffix(b".py")] = folder, entry
    return own


def _sources(folder: bytes, entry: bytes) -> list[tuple[bytes, bytes]]:
    top = os.path.join(folder, entry)
    paths = [os.path.join(root, name) for root, _, names in os.walk(top) for name in names if name.endswith(b".py")]
    return [(path, os.path.relpath(path, folder)) for path in paths or [top]]
