"""The reader of Pegasus's XML format, DAX, in versions 2.0 to 3.6. It reads as it parses, so no tree is held."""

from collections.abc import Callable
from pyexpat import ErrorString, ExpatError, ParserCreate
from shlex import quote
from typing import Any, NoReturn

from covey.formats.abstract_workflow import Workflow, WorkflowTask, parse_amount
from covey.formats.pegasus_catalogs import (
    Installation,
    Profiles,
    ReplicaEntry,
    Transformation,
    profile_key,
    program_name,
    resolve_location,
)
from covey.formats.pegasus_jobs import LINKS, add_use, job_label, take_runtime
from covey.model import limits
from covey.model.errors import InputError

_Attributes = dict[str, str]
_TRUE = ("true", "1")
_FALSE = ("false", "0")
_STREAMS = ("stdin", "stdout", "stderr")
_JOB_TAGS = ("job", "dax", "dag")
_TEXT_TAGS = ("argument", "profile", "metadata")  # Only the text inside these elements is read.
_SECTION_DEPTH = 2


def read_dax(text: str, file: str) -> Workflow:
    """Return the workflow in a DAX, with the catalogs that it has inline."""
    return _DaxReader(file).read(text)


class _DaxReader:
    """Builds a workflow from expat's events.

    A section is a child of the root, <adag>. Each kind has a method `_in_...`, which is called for the section's own
    start tag and for those inside it. A KeyError from there means that an attribute is missing.
    """

    def __init__(self, file: str) -> None:
        self._workflow = Workflow(file, "", logical=True)
        self._catalogs = self._workflow.catalogs
        self._parser = ParserCreate()
        self._edges: list[tuple[str, str, int]] = []  # The child's id, the parent's id, and the line.
        self._handlers: dict[str, Callable[[str, _Attributes], None]] = {
            **dict.fromkeys(_JOB_TAGS, self._in_job),
            "child": self._in_child,
            "file": self._in_file,
            "executable": self._in_executable,
            "transformation": self._in_transformation,
        }

        # These describe the elements that are open.
        self._open_tags: list[str] = []
        self._section = ""
        self._task: WorkflowTask
        self._name = ""  # The name of a file, or the id of a child.
        self._key = ""  # The key of a profile or of metadata.
        self._text: list[str] = []
        self._transformation = Transformation()

        # These describe the open <executable>.
        self._installed = True
        self._checksum = ""
        self._installations: list[Installation] = []
        self._profiles: Profiles = {}

    def read(self, text: str) -> Workflow:
        parser, workflow = self._parser, self._workflow
        parser.buffer_text = True
        parser.StartElementHandler = self._on_start
        parser.EndElementHandler = self._on_end
        parser.EntityDeclHandler = parser.AttlistDeclHandler = self._refuse_declaration
        try:
            parser.Parse(text, True)
        except ExpatError as error:
            raise InputError(f"{workflow.file}:{error.lineno}: not valid XML ({ErrorString(error.code)})") from None
        positions = workflow.positions_by_id()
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

    def _on_start(self, tag: str, attributes: _Attributes) -> None:
        if ":" in tag:
            tag = tag.rpartition(":")[2]  # The namespace makes no difference.
        self._open_tags.append(tag)
        depth = len(self._open_tags)
        if depth < _SECTION_DEPTH:
            self._start_root(tag, attributes)
            return
        if depth == _SECTION_DEPTH:
            self._section = tag
        elif depth > limits.NESTING:
            self._fail(f"nested more than {limits.NESTING} levels deep")
        try:
            if tag in _TEXT_TAGS:
                self._start_text(tag, attributes)
            elif tag in ("file", "filename") and self._open_tags[-2] in ("argument", "profile"):
                name = attributes.get("file") or attributes["name"]
                self._text.append(quote(name) if self._open_tags[-2] == "argument" else name)
            elif tag == "invoke":
                self._catalogs.ignored["notifications (<invoke>)"] = None
            elif handler := self._handlers.get(self._section):
                handler(tag, attributes)
        except KeyError as error:
            self._fail(f'<{tag}> has no "{error.args[0]}"; add that attribute')

    def _start_root(self, tag: str, attributes: _Attributes) -> None:
        if tag != "adag":
            self._fail(f"this XML starts with <{tag}>, and a Pegasus DAX with <adag>")
        self._workflow.name = attributes.get("name", "")

    def _start_text(self, tag: str, attributes: _Attributes) -> None:
        self._text = []
        self._parser.CharacterDataHandler = self._text.append
        if tag == "profile":
            self._key = profile_key(attributes["namespace"], attributes["key"])
        else:
            self._key = attributes.get("key", "")

    def _on_end(self, _: str) -> None:
        tag = self._open_tags.pop()
        if tag in _TEXT_TAGS:
            self._parser.CharacterDataHandler = None
            self._end_text(tag, "".join(self._text).strip())
        elif tag == "executable":
            for installation in self._installations:
                installation.profiles = self._profiles | installation.profiles
                installation.sha256 = self._checksum

    def _end_text(self, tag: str, text: str) -> None:
        """Give the text of an argument, of metadata or of a profile to the element that holds it."""
        parent = self._open_tags[-1]
        in_job = parent in _JOB_TAGS and len(self._open_tags) == _SECTION_DEPTH
        if tag == "argument" and in_job:
            self._task.arguments = text
        elif tag == "metadata":
            self._take_metadata(parent, text)
        elif in_job:
            self._task.profiles = (self._task.profiles or {}) | {self._key: text}
            take_runtime(self._task)
        elif parent == "executable":
            self._profiles[self._key] = text
        elif parent == "pfn" and self._section == "executable" and self._installations:
            self._installations[-1].profiles[self._key] = text
        elif parent == "adag":
            self._workflow.profiles[self._key] = text

    def _take_metadata(self, parent: str, text: str) -> None:
        if self._key == "checksum.value" and parent == "file":
            self._catalogs.checksums[self._name] = text.lower()
        elif self._key == "checksum.value" and parent == "executable":
            self._checksum = text.lower()
        elif self._key == "size" and parent in ("file", "uses"):
            self._workflow.sizes[self._name] = parse_amount(text) or 0

    def _in_job(self, tag: str, attributes: _Attributes) -> None:
        if len(self._open_tags) == _SECTION_DEPTH:
            self._start_job(tag, attributes)
        elif tag == "uses":
            self._take_use(attributes)
        elif tag in _STREAMS:
            streams = dict(zip(_STREAMS, self._task.streams, strict=True))
            streams[tag] = attributes.get("file") or attributes["name"]
            self._task.streams = streams["stdin"], streams["stdout"], streams["stderr"]

    def _start_job(self, tag: str, attributes: _Attributes) -> None:
        get = attributes.get
        id = attributes["id"]
        name = attributes["name"] if tag == "job" else (get("name") or attributes["file"])
        task = WorkflowTask(id, job_label(name, id), name, self._parser.CurrentLineNumber, [], [], [], cache=True)
        if tag == "job":
            task.program = program_name(get("namespace"), name, get("version"))
        else:
            task.kind = "workflow" if tag == "dax" else "dag"
            task.program = get("file") or name
        if "runtime" in attributes:
            task.runtime = self._workflow.parse_runtime(attributes["runtime"])
        self._task = task
        self._workflow.tasks.append(task)

    def _take_use(self, attributes: _Attributes) -> None:
        get = attributes.get
        name = self._name = get("file") or attributes["name"]
        if get("executable") in _TRUE or get("type") == "executable":
            self._task.requires += (program_name(get("namespace"), name, get("version")),)
            return
        link = get("link", "none")
        if link not in LINKS:
            self._fail(f'link="{link}" is none of input, output, inout, checkpoint and none')
        staged_out = get("transfer") not in _FALSE and get("dontTransfer") not in _TRUE
        add_use(self._task, name, link, staged_out, get("optional") in _TRUE)
        if link != "input" and (get("register") in _FALSE or get("dontRegister") in _TRUE):
            self._workflow.unregistered.add(name)
        if "size" in attributes:
            self._workflow.sizes[name] = parse_amount(attributes["size"]) or 0

    def _in_child(self, tag: str, attributes: _Attributes) -> None:
        if tag == "child":
            self._name = attributes["ref"]
        elif tag == "parent":
            self._edges.append((self._name, attributes["ref"], self._parser.CurrentLineNumber))

    def _in_file(self, tag: str, attributes: _Attributes) -> None:
        if tag == "file":
            self._name = attributes.get("file") or attributes["name"]
        elif tag == "pfn":
            entry = ReplicaEntry(
                attributes.get("site", "local"), resolve_location(attributes["url"], self._workflow.file)
            )
            self._catalogs.replicas.setdefault(self._name, []).append(entry)

    def _in_executable(self, tag: str, attributes: _Attributes) -> None:
        if tag == "executable":
            self._enter_transformation(attributes)
            self._installed = attributes.get("installed") not in _FALSE
            self._installations = []
            self._profiles = {}
            self._checksum = ""
        elif tag == "pfn":
            installation = Installation(resolve_location(attributes["url"], self._workflow.file), self._installed)
            self._installations.append(installation)
            self._transformation.sites[attributes.get("site", "local")] = installation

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
