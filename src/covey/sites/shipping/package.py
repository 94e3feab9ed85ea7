"""Packs this process's Python environment into one file, which any POSIX shell can unpack and start.

`sh PACKAGE ARG...` runs the packed Python with those arguments. Packages are kept in the user's cache folder.
"""

import gzip
import hashlib
import io
import os
import re
import shutil
import struct
import sys
import tarfile
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from shlex import quote
from typing import IO

from covey.model.errors import InputError, RunError
from covey.sites.shipping import unpack
from covey.sites.shipping.contents import INTERPRETER, Contents
from covey.sites.shipping.libraries import add_libraries
from covey.system import log
from covey.system.processes import SHIPPED_TO

HEADER_BYTES = 8192
"""The length of the shell script at the start of a package."""

COPIES = '"${COVEY_SHIP_DIR:-${TMPDIR:-/tmp}}/covey-env-$(id -u)"'
"""A shell word for the folder in which a host keeps the environments that it has unpacked."""

_DIGEST_CHARACTERS = 16
_KEPT_PACKAGES = 3
_ABANDONED_SECONDS = 24 * 3600
_SECTION_OF_NEEDED_VERSIONS = 0x6FFFFFFE
_BLOCK_BYTES = 4 << 20
_MOST_THREADS = 8  # This may be a login node.


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "covey")


def package_of_this_process() -> str:
    """Return the package that this process has first asked for, so that a run's pilots all get the same."""
    if not os.path.exists(_first_package()):
        _first_package.cache_clear()
    os.utime(_first_package())
    return _first_package()


@cache
def _first_package() -> str:
    return packed_environment()


def packed_environment() -> str:
    """Return the path of a package of this environment as it is now, which is made unless there is one.

    Raise InputError if it cannot be packed.
    """
    folder = os.path.join(cache_folder(), "packages")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        contents = None if SHIPPED_TO else Contents()
        path = os.path.join(folder, _fingerprint(contents) if contents else os.path.basename(SHIPPED_TO))
        if not os.path.exists(path):
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:
                draft = os.path.join(staging, "package")
                if contents:
                    add_libraries(contents, staging)
                    _write(contents, draft)
                else:
                    shutil.copyfile(f"{SHIPPED_TO}/package", draft)
                os.chmod(draft, 0o700)
                os.replace(draft, path)
            log.info(f"packed the environment into {path}, of {os.path.getsize(path) >> 20} MiB")
        os.utime(path)
        _trim(folder)
    except (OSError, RunError) as error:
        raise InputError(f"cannot pack the environment: {error}") from None
    return path


def digest_of(package: str) -> str:
    """Return the digest of a package's content, which is the name of its copy on a host."""
    with open(package, "rb") as file:
        [digest] = re.findall(r"(?m)^covey_copy=.*/(\w+)$", os.fsdecode(file.read(HEADER_BYTES)))
    return str(digest)


def _fingerprint(contents: Contents) -> str:
    """Return a name that changes when any of the files does. It is found without reading them."""
    digest = hashlib.sha256(repr((sorted(contents.links.items()), contents.texts)).encode())
    for name, source in sorted(contents.files.items()):
        status = os.stat(source)
        digest.update(repr((name, status.st_size, status.st_mtime_ns, status.st_ino, status.st_mode)).encode())
    return digest.hexdigest()[:_DIGEST_CHARACTERS]


def _trim(folder: str) -> None:
    """Remove all but the packages that were used last, and what a process that was killed has left of one."""
    with suppress(FileNotFoundError):  # Another process is doing the same.
        entries = sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime)
        for entry in [entry for entry in entries if entry.is_file()][_KEPT_PACKAGES:]:
            os.unlink(entry)
        for entry in entries:
            if entry.is_dir() and entry.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(entry)


def _write(contents: Contents, path: str) -> None:
    with open(path, "wb") as file, ThreadPoolExecutor(_MOST_THREADS) as threads:
        file.seek(HEADER_BYTES)
        compressor = _Compressor(file, threads)
        with tarfile.open(fileobj=compressor, mode="w", format=tarfile.GNU_FORMAT) as tar:
            archive = _Archive(tar)
            archive.add_all(contents)
        compressor.flush()
        package_bytes = file.tell()
        file.seek(0)
        file.write(_header(archive, package_bytes))


class _Compressor(io.BytesIO):
    """Writes what it is given as a series of gzip members, so that several threads can compress."""

    def __init__(self, file: IO[bytes], threads: ThreadPoolExecutor) -> None:
        self._file = file
        self._threads = threads
        self._members: deque[Future[bytes]] = deque()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        super().write(data)
        if self.tell() >= _BLOCK_BYTES:
            self._end_member(unwritten=_MOST_THREADS)
        return len(data)

    def flush(self) -> None:
        self._end_member(unwritten=0)

    def _end_member(self, unwritten: int) -> None:
        self._members.append(self._threads.submit(gzip.compress, self.getvalue(), compresslevel=1, mtime=0))
        self.seek(0)
        self.truncate()
        while len(self._members) > unwritten:
            self._file.write(self._members.popleft().result())


class _Archive:
    """Adds files to a tar archive, and notes their digest and the newest C library that any of them needs."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self.digest = hashlib.sha256()
        self.glibc = 0, INTERPRETER  # Its minor version, and the file that needs it.

    def add_all(self, contents: Contents) -> None:
        prefix = os.fsencode(sys.prefix)
        for name, source in sorted(contents.files.items()):
            data = self._add_file(name, source)
            self.digest.update(repr((name, len(data), os.access(source, os.X_OK))).encode())
            self.digest.update(data)
            if "/sysroot/" not in name and (minor := _glibc_needed(data)) > self.glibc[0]:  # That is a compiler's.
                self.glibc = minor, name
            if contents.may_name_prefix(name) and prefix in data:
                contents.mentions.setdefault(name, []).append(sys.prefix)
        for name in contents.compiled():
            self._add_file(name, name)
        for name, target in sorted(contents.links.items()):
            link = tarfile.TarInfo(name[1:])
            link.type = tarfile.SYMTYPE
            link.linkname = os.path.relpath(target, os.path.dirname(name))
            self._tar.addfile(link)
            self.digest.update(repr((name, target)).encode())
        for name, text in (contents.texts | {f"/{unpack.MANIFEST}": contents.manifest()}).items():
            self._add(name, os.fsencode(text), 0o644, 1)
            self.digest.update(repr((name, text)).encode())

    def _add_file(self, name: str, source: str) -> bytes:
        with open(source, "rb") as file:
            status = os.fstat(file.fileno())
            data = file.read()
        self._add(name, data, status.st_mode & 0o777 | 0o600, int(status.st_mtime))  # Bytecode has its source's time.
        return data

    def _add(self, name: str, data: bytes, mode: int, mtime: int) -> None:
        member = tarfile.TarInfo(name[1:])
        member.size, member.mode, member.mtime = len(data), mode, mtime
        self._tar.addfile(member, io.BytesIO(data))


def _glibc_needed(data: bytes) -> int:
    """Return the minor version of the newest glibc whose symbols a 64-bit ELF file takes, or 0 for any other file."""
    if not data.startswith(b"\x7fELF\x02"):
        return 0
    with suppress(struct.error, IndexError):
        table, entry_bytes, count = struct.unpack_from("=Q10xHH", data, 0x28)
        sections = [struct.unpack_from("=4xI16xQQI", data, table + number * entry_bytes) for number in range(count)]
        for kind, _, _, link in sections:
            if kind == _SECTION_OF_NEEDED_VERSIONS:
                _, start, size, _ = sections[link]  # This one has their names.
                return max(map(int, re.findall(rb"GLIBC_2\.(\d+)", data[start : start + size])), default=0)
    return 0


def _header(archive: _Archive, package_bytes: int) -> bytes:
    values = {
        "machine": os.uname().machine,
        "glibc": str(archive.glibc[0]),
        "glibc_reason": quote(f"the environment's {os.path.basename(archive.glibc[1])}"),
        "package_bytes": str(package_bytes),
        "archive_start": str(HEADER_BYTES + 1),
        "interpreter": quote(INTERPRETER),
        "unpack": quote(os.path.abspath(unpack.__file__)),
        "python": quote(sys.executable),
        "copies": COPIES,
        "digest": archive.digest.hexdigest()[:_DIGEST_CHARACTERS],
    }
    with open(os.path.join(os.path.dirname(__file__), "header.sh")) as file:
        script = re.sub(r"@(\w+)@", lambda match: values[match[1]], file.read())
    return os.fsencode(script).ljust(HEADER_BYTES - 1, b"#") + b"\n"
