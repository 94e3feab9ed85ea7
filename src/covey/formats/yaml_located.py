"""The loader of covey's own YAML files, which gives a tree of text in which every value knows its line.

No scalar is converted, so `1.10`, `007` and `no` stay as they were typed. The tree is composed here, from
the parser's events, because the library's composer recurses in C and deep nesting can crash it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import yaml

from covey.formats.text_input import line_at
from covey.model import limits
from covey.model.errors import InputError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAGS = frozenset(
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map", "merge")
)
_QUOTE_IT = 'put quotes around text that starts with a brace, holds ": ", or has braces inside [...]'


@dataclass(slots=True)
class Node:
    """A scalar, a list or a mapping. In its methods, `what` is what an error should call it."""

    value: "str | list[Node] | dict[str, Node]"
    file: str
    line: int  # The line of its key, if it has one.
    size: int = 1  # In characters, as if every alias were written out.
    plain: bool = False  # It is a scalar without quotes.
    anchored: bool = False

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def text(self, what: str) -> str:
        """Return the text of a scalar, and refuse anything else."""
        if not isinstance(self.value, str):
            found = "a list" if isinstance(self.value, list) else "a mapping"
            raise self.error(f"{what} must be one value, not {found}; put quotes around it if it is text")
        if "\0" in self.value:
            raise self.error(f"{what} holds a NUL, which no program can be given; remove it")
        return self.value

    def items(self) -> "list[Node]":
        """Return the members of a list. One value alone counts as a list of one, and null as an empty list."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.null else [self]

    def mapping(self, what: str, example: str) -> "dict[str, Node]":
        """Return the entries of a mapping, and refuse anything else with this example of an entry."""
        if not isinstance(self.value, dict):
            raise self.error(f'{what} must be a mapping; write entries such as "{example}" under it')
        return self.value


def compose(text: str, file: str) -> Node:
    """Return the tree of the one document in a YAML file. An empty file gives an empty mapping."""
    with yaml_errors(text, file):
        return _Composer(yaml.parse(text, LOADER), file).document()


@contextmanager
def yaml_errors(text: str, file: str) -> Iterator[None]:
    """Turn the YAML library's errors into input errors that name the line and a way out."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        index = _index_of_faulty_line(error, lines)
        way_out = _way_out(error, lines, index)
        raise InputError(f"{file}:{index + 1}: not valid YAML ({error.problem}); {way_out}") from None
    except yaml.reader.ReaderError as error:
        code = error.character
        line = line_at(text, max(0, text.find(chr(code))))
        raise InputError(f"{file}:{line}: YAML does not allow the character U+{code:04X}; remove it") from None


def _index_of_faulty_line(error: yaml.MarkedYAMLError, lines: list[str]) -> int:
    mark = error.problem_mark
    is_at_end = not mark or not "".join(lines[mark.line :]).strip()
    if is_at_end and error.context_mark:  # An open quote or bracket is noticed only at the end of the file.
        mark = error.context_mark
    return min(mark.line, len(lines) - 1) if mark else 0


def _way_out(error: yaml.MarkedYAMLError, lines: list[str], index: int) -> str:
    line = lines[index]
    line_above = lines[index - 1] if index else ""
    indentation = line.removesuffix(line.lstrip())
    if "\t" in indentation:
        return "indent with spaces, not tabs"
    if "\xa0" in line_above + line:
        return "replace the no-break spaces here or on the line above with plain ones"
    # Some builds of libyaml notice deep nesting before `_Composer` does, and say so only in their message.
    if "nesting" in str(error.problem):
        return f"keep within {limits.NESTING} levels"
    return f"check the indentation and the quotes, and {_QUOTE_IT}"


class _Composer:
    """Builds nodes from the parser's events, within the limits on depth and size."""

    def __init__(self, events: Iterator[yaml.Event], file: str) -> None:
        self.events = events
        self.file = file
        self.anchors: dict[str | None, Node] = {}

    def document(self) -> Node:
        roots = [self.node(event, 1) for event in self.events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if not root.null]
        if len(roots) > 1:
            raise roots[1].error('a second YAML document starts here; remove the "---" before it')
        return roots[0] if roots else Node({}, self.file, 1)

    def node(self, event: yaml.NodeEvent, depth: int) -> Node:
        """Return the node that starts with this event, consuming the events of all that it holds."""
        node = Node("", self.file, event.start_mark.line + 1 if event.start_mark else 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise node.error(f"no anchor &{event.anchor} ends before here; define it, or quote the text")
            return replace(self.anchors[event.anchor], line=node.line, anchored=False)
        tag = getattr(event, "tag", None)
        if tag and tag not in _TAGS:
            raise node.error(f'"{tag}" is read as a YAML tag; put quotes around text that starts with "!"')
        if isinstance(event, yaml.ScalarEvent):
            node.value = event.value
            node.size = len(event.value) + 1
            node.plain = not event.style
        else:
            members = self.members(node, depth)
            node.value = _mapping(members) if isinstance(event, yaml.MappingStartEvent) else members
        if event.anchor:
            node.anchored = True
            self.anchors[event.anchor] = node
        return node

    def members(self, collection: Node, depth: int) -> list[Node]:
        """Return the nodes up to the end of a list or mapping, and add their sizes to its own."""
        if depth > limits.NESTING:
            raise collection.error(f"nested more than {limits.NESTING} levels deep; flatten it")
        members = []
        for event in self.events:
            if not isinstance(event, yaml.NodeEvent):
                break
            member = self.node(event, depth + 1)
            members.append(member)
            collection.size += member.size
            if collection.size > limits.YAML_BYTES:
                raise member.error("with its aliases written out the file is too large; use fewer")
        return members


def _mapping(members: list[Node]) -> dict[str, Node]:
    """Return the mapping whose keys and values alternate in `members`, with what its `<<` merges."""
    entries: dict[str, Node] = {}
    lines: dict[str, int] = {}
    for key, value in zip(members[::2], members[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error(f"a key must be text; {_QUOTE_IT}")
        if key.value in lines:
            raise key.error(f'"{key.value}" is given twice, first on line {lines[key.value]}; keep one')
        lines[key.value] = value.line = key.line
        if key.value == "<<" and key.plain:
            for merged in value.items():
                for name, entry in merged.mapping('what "<<" merges', "cores: 2").items():
                    entries.setdefault(name, entry)
        else:
            entries[key.text("a key")] = value
    return entries
