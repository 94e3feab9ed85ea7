"""Makes users' text, tasks' output and counts fit to be shown in a terminal."""

import re

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_ELLIPSIS = "..."
_OUTPUT_WIDTH = 300


def printable(text: str) -> str:
    """Return text on one line, with every character escaped that could command the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char).strip("'") for char in text)


def clipped(text: str, width: int) -> str:
    """Return text that is `printable`, and cut to about this many characters."""
    if len(text) > width:
        text = text[: width - len(_ELLIPSIS)] + _ELLIPSIS
    return printable(text)


def last_lines(output: bytes, count: int = 5) -> list[str]:
    """Return the last lines of a task's output, clipped and without colours."""
    text = _COLOUR_CODE.sub("", output.decode(errors="replace")).rstrip().expandtabs()
    return [clipped(line, _OUTPUT_WIDTH) for line in text.splitlines()[-count:]]


def show_count(count: int, noun: str = "task") -> str:
    """Return a count with its noun, as in `1 task` or `1,000 tasks`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
