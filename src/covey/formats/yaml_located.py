"""YAML as a tree of text with line numbers.

No scalar is converted, so `1.10`, `007` and `no` stay as they were typed. The tree is composed here, from
the parser's events, because the library's composer recurses in C and deep nesting can crash it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import yaml

from covey.formats.sources import line_at
from covey.model import limits
from covey.model.errors import InputError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAGS = frozenset(
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map", "merge")
)
_QUOTE_IT = 'put quotes around text that starts with a brace, holds ": ", or has braces inside [...]'


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    file: str
    line: int  # of its key, if it has one
    size: int = 1  # in characters, were every alias written out
    plain: bool = False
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
        if not isinstance(self.value, str):
            found = "a list" if isinstance(self.value, list) else "a mapping"
            raise self.error(f"{what} must be one value, not {found}; put quotes around it if it is text")
        if "\0" in self.value:
            raise self.error(f"{what} holds a NUL, which no program can be given; remove it")
        return self.value

    def items(self) -> "list[Node]":
        """The members of a list. One value alone counts as a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.null else [self]

    def mapping(self, what: str, example: str) -> "dict[str, Node]":
        if not isinstance(self.value, dict):
            raise self.error(f'{what} must be a mapping; write entries such as "{example}" under it')
        return self.value


def compose(text: str, file: str) -> Node:
    with yaml_errors(text, file):
        return _Composer(yaml.parse(text, LOADER), file).document()


@contextmanager
def yaml_errors(text: str, file: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        # An open quote or bracket is noticed only at the end of the file.
        mark = error.problem_mark
        if error.context_mark and (not mark or not "".join(lines[mark.line :]).strip()):
            mark = error.context_mark
        line = min(mark.line if mark else 0, len(lines) - 1)
        if "\t" in lines[line][: len(lines[line]) - len(lines[line].lstrip())]:
            way_out = "indent with spaces, not tabs"
        elif "\xa0" in "".join(lines[max(0, line - 1) : line + 1]):
            way_out = "replace the no-break spaces here or on the line above with plain ones"
        elif "nesting" in str(error.problem):  # some builds of libyaml notice before `_Composer` does
            way_out = f"keep within {limits.NESTING} levels"
        else:
            way_out = f"check the indentation and the quotes, and {_QUOTE_IT}"
        raise InputError(f"{file}:{line + 1}: not valid YAML ({error.problem}); {way_out}") from None
    except yaml.reader.ReaderError as error:
        code = error.character
        line = line_at(text, max(0, text.find(chr(code))))
        raise InputError(f"{file}:{line}: YAML does not allow the character U+{code:04X}; remove it") from None


class _Composer:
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
        node = Node("", self.file, event.start_mark.line + 1 if event.start_mark else 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise node.error(f"no anchor &{event.anchor} ends before here; define it, or quote the text")
            return replace(self.anchors[event.anchor], line=node.line, anchored=False)
        if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
            raise node.error(f'"{tag}" is read as a YAML tag; put quotes around text that starts with "!"')
        if isinstance(event, yaml.ScalarEvent):
            node.value, node.size, node.plain = event.value, len(event.value) + 1, not event.style
        else:
            if depth > limits.NESTING:
                raise node.error(f"nested more than {limits.NESTING} levels deep; flatten it")
            members = []
            while isinstance(member := next(self.events), yaml.NodeEvent):
                members.append(self.node(member, depth + 1))
                node.size += members[-1].size
                if node.size > limits.YAML_BYTES:
                    raise members[-1].error("with its aliases written out the file is too large; use fewer")
            node.value = _mapping(members) if isinstance(event, yaml.MappingStartEvent) else members
        if event.anchor:
            node.anchored = True
            self.anchors[event.anchor] = node
        return node


def _mapping(members: list[Node]) -> dict[str, Node]:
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
