"""Makes a package's files work where they have been unpacked. header.sh runs this as a script, with no covey at hand.

Its arguments are the folder that has the files, and the name that it is to have once they are ready.
"""

import json
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from glob import glob

MANIFEST = "covey-manifest.json"

_SPARE_COPIES = 1  # So many are kept besides the new one and those that are in use.
_RECENT_SECONDS = 600  # A copy that was started so lately may be waiting for its nodes to start.
_ABANDONED_SECONDS = 24 * 3600
_ROOM_FOR_PREFIX = 255  # conda builds programs under a path of this length, and fills up with zeros what it shortens.


def relocated(data: bytes, paths: list[bytes], copy: bytes) -> bytes:
    """Return a file's content with `copy` put before each of these paths. A binary file keeps its length."""
    any_path = b"|".join(map(re.escape, paths))
    start_of_path = re.compile(rb"(?:(?<![\w./-])|(?<=-[IL]))(?=(?:%s)(?![\w.-]))" % any_path)
    if b"\0" not in data:
        return start_of_path.sub(copy, data)

    def in_padding(match: re.Match[bytes]) -> bytes:
        text, count = start_of_path.subn(copy, match[1])
        room = count * (_ROOM_FOR_PREFIX - len(paths[0]))
        return text.ljust(len(match[0]), b"\0") if count * len(copy) <= room < len(match[2]) else match[0]

    return re.sub(rb"((?:%s)[^\0]*+)(\0+)" % any_path, in_padding, data)


def _mend(path: str, paths: list[str], copy: str) -> None:
    """Replace a file, and do not write into it, since it may be the program that is running."""
    status = os.stat(path)
    with open(path, "rb") as file:
        data = relocated(file.read(), list(map(os.fsencode, paths)), os.fsencode(copy))
    os.unlink(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, status.st_mode), "wb") as file:
        file.write(data)


def _remove_old_copies(copies: str) -> None:
    programs = []
    for link in glob("/proc/[0-9]*/exe"):
        with suppress(OSError):
            programs.append(os.readlink(link))
    spare = 0
    for entry in sorted(os.scandir(os.path.realpath(copies)), key=lambda entry: -entry.stat().st_mtime):
        is_draft = "." in entry.name
        is_recent = time.time() - entry.stat().st_mtime < (_ABANDONED_SECONDS if is_draft else _RECENT_SECONDS)
        if is_recent or any(program.startswith(f"{entry.path}/") for program in programs):
            continue
        if not is_draft and spare < _SPARE_COPIES:
            spare += 1
        else:
            _remove(entry.path)


def _remove(folder: str) -> None:
    """Give up a folder's name first, so that nobody starts from half of it."""
    doomed = f"{folder}.{os.getpid()}"
    with suppress(FileNotFoundError):
        os.rename(folder, doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def main() -> None:
    draft, copy = sys.argv[1:]
    with open(os.path.join(draft, MANIFEST)) as file:
        mentions = json.load(file)["mentions"]
    for name, paths in mentions.items():
        _mend(draft + name, paths, copy)
    if os.path.exists(copy) and not os.path.exists(f"{copy}/complete"):
        _remove(copy)
    try:
        os.rename(draft, copy)
    except OSError:
        if not os.path.exists(f"{copy}/complete"):  # Otherwise another process has been quicker.
            raise
    with suppress(FileNotFoundError):  # Another process is doing the same.
        _remove_old_copies(os.path.dirname(copy))


if __name__ == "__main__":
    main()
