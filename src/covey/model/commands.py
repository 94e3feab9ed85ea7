"""From a command's template and a task's values to the words that are run."""

import re
import shlex

import msgspec

from covey.model.task_spec import Block, Command, Pattern

SHELL = b"/bin/sh"
_PLAIN = re.compile(rb"[ \t]*[\w./+-]+(?:[ \t]+[\w./+,:@%=-]+)*[ \t]*")
_SHELLS_OWN = frozenset(
    b". alias bg break case cd command continue do done echo elif else esac eval exec exit export fc fg fi for "
    b"function getopts hash if jobs kill local printf pwd read readonly return set shift source test then time "
    b"times trap type ulimit umask unalias unset until wait while".split()
)
pack_values = msgspec.msgpack.Encoder().encode
_unpack_values = msgspec.msgpack.Decoder(list[bytes]).decode


def shell_words(line: bytes) -> list[bytes]:
    """The words that run a shell line. A line that a shell would only split is spared the shell's start-up."""
    if _PLAIN.fullmatch(line) and (words := line.split())[0] not in _SHELLS_OWN:
        return words
    return [SHELL, b"-c", line]


def values_of(block: Block, offset: int) -> list[bytes]:
    if block.args:
        return _unpack_values(block.args[offset])
    return [b"%d" % (block.index[0] + offset * block.index[1])] if block.index else []


def fill(pattern: Pattern, values: list[bytes]) -> bytes:
    return b"".join([values[part] if isinstance(part, int) else part for part in pattern])


def words_of(command: Command, values: list[bytes]) -> list[bytes]:
    return [fill(word, values) for word in command.words] if command.words else values


def name_of(block: Block, offset: int) -> str:
    """What a task is called in listings: its `name`, or else its function or command line."""
    work = block.template.work
    if not isinstance(work, Command):
        return block.template.name or work.name
    values = values_of(block, offset)
    if work.label:
        return fill(work.label, values).decode(errors="replace")
    if block.template.name:
        return block.template.name
    words = [word.decode(errors="replace") for word in words_of(work, values)]
    return words[2] if words[:2] == [SHELL.decode(), "-c"] and len(words) == 3 else shlex.join(words)
