"""Messages go to stderr and results to stdout."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

from covey.model.display_text import printable, show_count

__all__ = ["emit", "is_terminal", "printable", "say", "show_count", "show_path"]


def say(text: str) -> None:
    """A run goes on even if nobody reads its messages."""
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.write(f"{text}\n")


def emit(lines: Iterable[str]) -> None:
    """Results, as they come. A path that is not UTF-8 stays as it is."""
    with open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False) as stdout:
        stdout.writelines(f"{line}\n" for line in lines)


def is_terminal(fd: int) -> bool:
    """One that can be drawn on."""
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


def show_path(path: str) -> str:
    """As it can be typed here."""
    with suppress(FileNotFoundError):
        path = path.removeprefix(f"{os.getcwd()}/")
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
