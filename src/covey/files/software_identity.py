"""Works out what a task's software is made of when it is submitted, so that a change to it counts as another task.

An environment file counts by its content, an image by its header, and an environment by the packages installed in it.
What the submitter cannot see counts only by the option's text.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from glob import escape, glob

from msgspec.structs import replace
from xxhash import xxh3_128

from covey.model.task_spec import Software, Template

_HEADER_BYTES = 1 << 20  # Every format of image has the time of its making in these, and SIF has a unique id too.


def is_url(container: bytes) -> bool:
    return bool(re.match(rb"[a-z][a-z-]+:", container))


def is_conda_file(conda: bytes) -> bool:
    return conda.endswith((b".yml", b".yaml", b".txt"))


def identify_software(template: Template) -> Template:
    """Return a template whose software has its `folder` and its `digest`. Call it after setting any of its options."""
    software = template.needs.software
    if not software:
        return template
    identified = Software(software.setup) if software.setup else None
    if software.has_own_python:
        digest = xxh3_128(b"\0".join(_contents(software))).hexdigest()
        identified = replace(software, folder=os.getcwdb(), digest=digest)
    return replace(template, needs=replace(template.needs, software=identified))


def _contents(software: Software) -> Iterator[bytes]:
    python, conda, container = map(os.path.expanduser, (software.python, software.conda, software.container))
    if os.path.isdir(container):  # It is a sandbox, whose labels say when it was built.
        yield _digest(os.path.join(container, b".singularity.d/labels.json"))
    elif container and not is_url(container):
        yield _digest(container)
    if is_conda_file(conda):
        yield _digest(conda)
    elif conda:
        for prefix in [conda] if b"/" in conda else _conda_prefixes_named(conda):
            yield from _packages_in(prefix)
    if os.path.isdir(python):
        yield from _packages_in(python)
    elif python and not container and (interpreter := shutil.which(python)):
        yield from _packages_in(os.path.dirname(os.path.dirname(os.path.abspath(interpreter))))


def _conda_prefixes_named(name: bytes) -> list[bytes]:
    with suppress(OSError), open(os.path.expanduser("~/.conda/environments.txt"), "rb") as known:
        return [prefix for prefix in known.read().splitlines() if os.path.basename(prefix) == name]
    return []


def _packages_in(prefix: bytes) -> Iterator[bytes]:
    folders = glob(os.path.join(escape(prefix), b"lib/python3*/site-packages"))
    return map(_digest, [os.path.join(prefix, b"conda-meta"), *sorted(folders)])


def _digest(path: bytes) -> bytes:
    """Return a digest of a file's start, or of the packages in a folder. A program may ask for it with every task."""
    try:
        status = os.stat(path)
        return _digest_of_version(path, status.st_size, status.st_ino, status.st_ctime_ns)
    except OSError:
        return b""


@lru_cache(256)
def _digest_of_version(path: bytes, size: int, *_: int) -> bytes:
    if os.path.isdir(path):  # Installers leave a record that has the package's name and version in its name.
        records = [name for name in os.listdir(path) if name.endswith((b".json", b"-info"))]
        return xxh3_128(b" ".join(sorted(records))).digest()
    with open(path, "rb") as file:
        return xxh3_128(b"%d %b" % (size, file.read(_HEADER_BYTES))).digest()
