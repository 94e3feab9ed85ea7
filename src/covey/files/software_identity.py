"""Works out what a task's software is made of when it is submitted, so that a change to it counts as another task.

An environment file counts by its content, an image by its header, and an environment by the packages installed in it.
What the submitter cannot see counts only by the option's text.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from glob import escape, glob

from msgspec.structs import replace
from xxhash import xxh3_128

from covey.model.task_spec import Software, Template

_HEADER_BYTES = 1 << 20  # Every format of image has the time of its making in these, and SIF has a unique id too.
_PACKAGE_RECORDS = (b"conda-meta/*.json", b"lib*/python3*/*-packages/*.*-info")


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
        yield _start_of(os.path.join(container, b".singularity.d/labels.json"))
    elif container and not is_url(container):
        yield _start_of(container)
    if is_conda_file(conda):
        yield _start_of(conda)
    elif conda:
        known = _start_of(os.path.expanduser(b"~/.conda/environments.txt")).splitlines()
        for prefix in [conda] if b"/" in conda else [each for each in known if os.path.basename(each) == conda]:
            yield from _packages_in(prefix)
    if os.path.isdir(python):
        yield from _packages_in(python)
    elif python and not container and (interpreter := shutil.which(python)):
        yield from _packages_in(os.path.dirname(os.path.dirname(os.path.abspath(interpreter))))


def _start_of(path: bytes) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return b"%d\n%b" % (os.fstat(file.fileno()).st_size, file.read(_HEADER_BYTES))
    return b""


def _packages_in(prefix: bytes) -> list[bytes]:
    """Return the names of the records that installers have left, each of which has a package's name and version."""
    paths = (path for pattern in _PACKAGE_RECORDS for path in glob(os.path.join(escape(prefix), pattern)))
    return sorted(set(map(os.path.basename, paths)))
