"""Pegasus's DAX, versions 2.0 to 3.6. It is read as it is parsed, so no tree is held."""

from collections.abc import Callable
from pyexpat import ErrorString, ExpatError, ParserCreate
from shlex import quote
from typing import Any, NoReturn

from covey.formats.abstract_workflow import Workflow, WorkflowTask, amount
from covey.formats.pegasus_catalogs import (
    Installation,
    Profiles,
    ReplicaEntry,
    Transformation,
    location,
    profile_key,
    program_name,
)
from covey.formats.pegasus_common import add_use, job_label, take_runtime
from covey.model import limits
from covey.model.errors import InputError

_Attributes = dict[str, str]
_TRUE, _FALSE = ("true", "1"), ("false", "0")
_STREAMS = ("stdin", "stdout", "stderr")


def read_dax(text: str, file: str) -> Workflow:
    return _Reader(file).read(text)


class _Reader:
    def __init__(self, file: str) -> None:
        self._workflow = Workflow(file, "", logical=True)
        self._catalogs = self._workflow.catalogs
        self._parser = ParserCreate()
        self._open: list[str] = []
        self._section = ""  # the child of <adag> that is open
        self._edges: list[tuple[str, str, int]] = []
        self._words: list[str] = []
        self._name = self._key = ""  # of the open file or child, and of the open profile or metadata
        self._task: WorkflowTask
        self._transformation = Transformation()
        self._installed = True
        self._checksum = ""
        self._installations: list[Installation] = []
        self._profiles: Profiles = {}  # of the open executable
        self._sections: dict[str, Callable[[str, _Attributes], None]] = {
            "job": self._in_job,
            "dax": self._in_job,
            "dag": self._in_job,
            "child": self._in_child,
            "file": self._in_file,
            "executable": self._in_executable,
            "transformation": self._in_transformation,
        }

    def read(self, text: str) -> Workflow:
        parser, workflow = self._parser, self._workflow
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.EntityDeclHandler = parser.AttlistDeclHandler = self._refuse_declaration
        try:
            parser.Parse(text, True)
        except ExpatError as error:
            raise InputError(f"{workflow.file}:{error.lineno}: not valid XML ({ErrorString(error.code)})") from None
        positions = workflow.positions()
        for child, parent, line in self._edges:
            for id in (child, parent):
                if id not in positions:
                    raise InputError(f'{workflow.file}:{line}: no job has the id "{id}"; mend the reference')
            workflow.tasks[positions[child]].parents.append(positions[parent])
        return workflow

    def _fail(self, message: str) -> NoReturn:
        raise InputError(f"{self._workflow.file}:{self._parser.CurrentLineNumber}: {message}")

    def _refuse_declaration(self, *_: Any) -> None:
        self._fail("XML entities and other declarations are not read; remove the DOCTYPE, and write the text out")

    def _start(self, tag: str, attributes: _Attributes) -> None:
        if ":" in tag:
            tag = tag.rpartition(":")[2]
        self._open.append(tag)
        depth = len(self._open)
        if depth == 1:
            if tag != "adag":
                self._fail(f"this XML starts with <{tag}>, and a Pegasus DAX with <adag>")
            self._workflow.name = attributes.get("name", "")
            return
        if depth == 2:
            self._section = tag
        elif depth > limits.NESTING:
            self._fail(f"nested more than {limits.NESTING} levels deep")
        try:
            if tag in ("argument", "profile", "metadata"):
                self._words = []
                self._parser.CharacterDataHandler = self._words.append
                self._key = attributes.get("key", "")
                if tag == "profile":
                    self._key = profile_key(attributes["namespace"], attributes["key"])
            elif tag in ("file", "filename") and self._open[-2] in ("argument", "profile"):
                name = attributes.get("file") or attributes["name"]
                self._words.append(quote(name) if self._open[-2] == "argument" else name)
            elif tag == "invoke":
                self._catalogs.ignored["notifications (<invoke>)"] = None
            elif handler := self._sections.get(self._section):
                handler(tag, attributes)
        except KeyError as error:
            self._fail(f'<{tag}> has no "{error.args[0]}"; add that attribute')

    def _end(self, tag: str) -> None:
        tag = self._open.pop()
        if tag in ("argument", "profile", "metadata"):
            self._parser.CharacterDataHandler = None
            self._take_text(tag, "".join(self._words).strip())
        elif tag == "executable":
            for each in self._installations:
                each.profiles, each.sha256 = self._profiles | each.profiles, self._checksum

    def _take_text(self, tag: str, text: str) -> None:
        parent, key = self._open[-1], self._key
        in_job = parent in ("job", "dax", "dag") and len(self._open) == 2
        if tag == "argument" and in_job:
            self._task.arguments = text
        elif tag == "metadata":
            if key == "checksum.value" and parent == "file":
                self._catalogs.checksums[self._name] = text.lower()
            elif key == "checksum.value" and parent == "executable":
                self._checksum = text.lower()
            elif key == "size" and parent in ("file", "uses"):
                self._workflow.sizes[self._name] = amount(text) or 0
        elif in_job:
            self._task.profiles = (self._task.profiles or {}) | {key: text}
            take_runtime(self._task)
        elif parent == "executable":
            self._profiles[key] = text
        elif parent == "pfn" and self._section == "executable" and self._installations:
            self._installations[-1].profiles[key] = text
        elif parent == "adag":
            self._workflow.profiles[key] = text

    def _in_job(self, tag: str, attributes: _Attributes) -> None:
        get = attributes.get
        if len(self._open) == 2:
            id = attributes["id"]
            name = attributes["name"] if tag == "job" else get("name") or attributes["file"]
            task = WorkflowTask(id, job_label(name, id), name, self._parser.CurrentLineNumber, [], [], [], cache=True)
            if tag == "job":
                task.program = program_name(get("namespace"), name, get("version"))
            else:
                task.kind, task.program = "workflow" if tag == "dax" else "dag", get("file") or name
            task.runtime = self._workflow.seconds(attributes["runtime"]) if "runtime" in attributes else None
            self._task = task
            self._workflow.tasks.append(task)
        elif tag == "uses":
            name = self._name = get("file") or attributes["name"]
            if get("executable") in _TRUE or get("type") == "executable":
                self._task.requires += (program_name(get("namespace"), name, get("version")),)
                return
            wanted = get("transfer") not in _FALSE and get("dontTransfer") not in _TRUE
            if not add_use(self._task, name, get("link", "none"), wanted, get("optional") in _TRUE):
                self._fail(f'link="{get("link")}" is none of input, output, inout, checkpoint and none')
            if "size" in attributes:
                self._workflow.sizes[name] = amount(attributes["size"]) or 0
        elif tag in _STREAMS:
            streams = list(self._task.streams)
            streams[_STREAMS.index(tag)] = get("file") or attributes["name"]
            self._task.streams = streams[0], streams[1], streams[2]

    def _in_child(self, tag: str, attributes: _Attributes) -> None:
        if tag == "child":
            self._name = attributes["ref"]
        elif tag == "parent":
            self._edges.append((self._name, attributes["ref"], self._parser.CurrentLineNumber))

    def _in_file(self, tag: str, attributes: _Attributes) -> None:
        if tag == "file":
            self._name = attributes.get("file") or attributes["name"]
        elif tag == "pfn":
            replica = ReplicaEntry(attributes.get("site", "local"), location(attributes["url"], self._workflow.file))
            self._catalogs.replicas.setdefault(self._name, []).append(replica)

    def _in_executable(self, tag: str, attributes: _Attributes) -> None:
        if tag == "executable":
            self._enter_transformation(attributes)
            self._installed = attributes.get("installed") not in _FALSE
            self._installations, self._profiles, self._checksum = [], {}, ""
        elif tag == "pfn":
            self._installations.append(Installation(location(attributes["url"], self._workflow.file), self._installed))
            self._transformation.sites[attributes.get("site", "local")] = self._installations[-1]

    def _in_transformation(self, tag: str, attributes: _Attributes) -> None:
        get = attributes.get
        if tag == "transformation":
            self._enter_transformation(attributes)
        elif tag == "uses" and get("executable") in _FALSE:
            self._transformation.files.append(attributes["name"])
        elif tag == "uses":
            self._transformation.requires.append(program_name(get("namespace"), attributes["name"], get("version")))

    def _enter_transformation(self, attributes: _Attributes) -> None:
        name = program_name(attributes.get("namespace"), attributes["name"], attributes.get("version"))
        self._transformation = self._catalogs.transformations.setdefault(name, Transformation())
