"""Messages go to stderr and results to stdout."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress


def say(text: str) -> None:
    """A run goes on even if nobody reads its messages."""
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.write(f"{text}\n")


def emit(lines: Iterable[str]) -> None:
    """Results, as they come. A path that is not UTF-8 stays as it is."""
    with open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False) as stdout:
        stdout.writelines(f"{line}\n" for line in lines)


def printable(text: str) -> str:
    """A user's text on one line, and with no way to command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show_path(path: str) -> str:
    """As it can be typed here."""
    with suppress(FileNotFoundError):
        path = path.removeprefix(f"{os.getcwd()}/")
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def show_count(count: int, noun: str = "task") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
