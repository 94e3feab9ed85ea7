"""Users' text and counts, as they are shown."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def printable(text: str) -> str:
    """A user's text on one line, and with no way to command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, width: int) -> str:
    return printable(text if len(text) <= width else f"{text[: width - 3]}...")


def last_lines(output: bytes, count: int = 5) -> list[str]:
    text = _COLOUR.sub("", output.decode(errors="replace")).rstrip().expandtabs()
    return [clipped(line, 300) for line in text.splitlines()[-count:]]


def show_count(count: int, noun: str = "task") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
