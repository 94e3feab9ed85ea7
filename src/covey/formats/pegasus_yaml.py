"""The reader of Pegasus 5's workflows and catalogs, in YAML or JSON. Keys that covey has no use for are passed over."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from covey.formats.abstract_workflow import TaskKind, Workflow, WorkflowTask, parse_amount
from covey.formats.pegasus_catalogs import (
    CONTAINER_PROFILE,
    Catalogs,
    Installation,
    Profiles,
    ReplicaEntry,
    SiteEntry,
    Transformation,
    profile_key,
    program_name,
    resolve_location,
    split_program,
)
from covey.formats.pegasus_jobs import LINKS, add_use, job_label, take_runtime
from covey.model.errors import InputError, unknown

_Entry = dict[str, Any]
_KINDS: dict[str, TaskKind] = {
    "job": "program",
    "pegasusWorkflow": "workflow",
    "dax": "workflow",
    "condorWorkflow": "dag",
    "dag": "dag",
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = (None, "", "~", "null")
_INLINE_CATALOG_KEYS = ("replicaCatalog", "transformationCatalog", "siteCatalog")
_CATALOG_KEYS = ("replicas", "transformations", "sites")


def read_pegasus(document: Any, file: str, text: str = "") -> Workflow:
    """Return the workflow in a parsed document. For JSON, give its `text` too, in which lines are then searched."""
    return _PegasusReader(file).workflow(document, text)


def read_catalog(document: Any, file: str) -> Catalogs:
    """Return the catalogs in a parsed document."""
    reader = _PegasusReader(file)
    if not isinstance(document, dict) or document.keys().isdisjoint(_CATALOG_KEYS):
        raise InputError(f'{file}:1: not a Pegasus 5 catalog, which has "replicas", "transformations" or "sites"')
    reader.add_catalogs(document)
    return reader.catalogs


class _PegasusReader:
    """Reads the entries of one file, and collects the catalogs that it meets."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.catalogs = Catalogs()

    def workflow(self, top: Any, text: str) -> Workflow:
        if not isinstance(top, dict) or "jobs" not in top:
            is_catalog = isinstance(top, dict) and not top.keys().isdisjoint(_CATALOG_KEYS)
            self._fail({}, "this is a catalog; give it with --catalog" if is_catalog else 'there is no "jobs" to run')
        version = self._text(top, "pegasus", "5")
        if not version.startswith("5"):
            self._fail(top, f"this is version {version} of Pegasus's format, and covey reads version 5")
        workflow = Workflow(self._file, self._text(top, "name", ""), logical=True, catalogs=self.catalogs, text=text)
        workflow.isolates_jobs = True
        workflow.profiles = self._profiles(top)
        for key in _INLINE_CATALOG_KEYS:
            self.add_catalogs(self._mapping(top, key))
        workflow.tasks = [self._job(job, workflow) for job in self._entries(top, "jobs")]
        self._add_dependencies(top, workflow)
        return workflow

    def _add_dependencies(self, top: _Entry, workflow: Workflow) -> None:
        tasks = workflow.tasks
        positions = workflow.positions_by_id()
        for entry in self._entries(top, "jobDependencies"):
            parent_id = self._text(entry, "id")
            child_ids = self._texts(entry, "children")
            try:
                parent = positions[parent_id]
                for id in child_ids:
                    tasks[positions[id]].parents.append(parent)
            except KeyError as error:
                self._fail(entry, f'no job has the id "{error.args[0]}"; mend the dependency')

    def _job(self, job: _Entry, workflow: Workflow) -> WorkflowTask:
        text = self._text
        kind = _KINDS.get(text(job, "type", "job"))
        if kind is None:
            self._fail(job, unknown("type of job", text(job, "type"), _KINDS))
        id = text(job, "id")
        if kind == "program":
            name = text(job, "name")
            program = program_name(text(job, "namespace", ""), name, text(job, "version", ""))
        else:
            name = program = text(job, "file")
        line = getattr(job, "line", 0)
        task = WorkflowTask(id, job_label(name, id), name, line, [], [], [], cache=True, kind=kind, program=program)
        task.arguments = " ".join(self._texts(job, "arguments"))
        if "stdin" in job or "stdout" in job or "stderr" in job:
            task.streams = (
                text(job, "stdin", "") or None,
                text(job, "stdout", "") or None,
                text(job, "stderr", "") or None,
            )
        if "profiles" in job or "hooks" in job:
            task.profiles = self._profiles(job)
            take_runtime(task)
        self._add_uses(job, task, workflow)
        return task

    def _add_uses(self, job: _Entry, task: WorkflowTask, workflow: Workflow) -> None:
        text = self._text
        for use in self._entries(job, "uses"):
            name = text(use, "lfn")
            link = text(use, "type", "none")
            if "executable" in use and self._flag(use, "executable"):
                task.requires += (program_name(text(use, "namespace", ""), name, text(use, "version", "")),)
                continue
            staged_out = "stageOut" not in use or self._flag(use, "stageOut")
            optional = "optional" in use and self._flag(use, "optional")
            if link not in LINKS:
                self._fail(use, f'the type "{link}" is none of input, output, inout, checkpoint and none')
            add_use(task, name, link, staged_out, optional)
            if link != "input" and "registerReplica" in use and not self._flag(use, "registerReplica"):
                workflow.unregistered.add(name)
            if "size" in use or "metadata" in use:
                size = use.get("size") or self._mapping(use, "metadata").get("size")
                workflow.sizes[name] = parse_amount(size) or 0

    def add_catalogs(self, top: _Entry) -> None:
        if "$ref" in top:
            self.catalogs.ignored["a catalog that is given by $ref"] = None
        for entry in self._entries(top, "replicas"):
            self._add_replica(entry)
        containers = {self._text(entry, "name"): entry for entry in self._entries(top, "containers")}
        for entry in self._entries(top, "transformations"):
            self._add_transformation(entry, containers)
        for entry in self._entries(top, "sites"):
            self._add_site(entry)

    def _add_replica(self, entry: _Entry) -> None:
        name = self._text(entry, "lfn")
        pfns = [entry] if "pfn" in entry else self._entries(entry, "pfns")
        locations = [ReplicaEntry(self._text(pfn, "site", "local"), self._location(pfn, "pfn")) for pfn in pfns]
        if "regex" in entry and self._flag(entry, "regex"):
            try:
                self.catalogs.patterns.append((re.compile(name), locations))
            except (re.error, RecursionError, OverflowError) as error:
                self._fail(entry, f'"{name}" is not a regular expression ({error})')
            return
        self.catalogs.replicas.setdefault(name, []).extend(locations)
        if checksum := self._checksum(entry):
            self.catalogs.checksums[name] = checksum

    def _add_transformation(self, entry: _Entry, containers: dict[str, _Entry]) -> None:
        text = self._text
        name = program_name(text(entry, "namespace", ""), text(entry, "name"), text(entry, "version", ""))
        transformation = self.catalogs.transformations.setdefault(name, Transformation())
        transformation.profiles |= self._profiles(entry)
        transformation.requires += [program_name(*split_program(each)) for each in self._texts(entry, "requires")]
        for site in self._entries(entry, "sites"):
            installed = text(site, "type", "installed").lower() != "stageable"
            pfn = text(site, "pfn")
            is_on_path = installed and "/" not in pfn and "$" not in pfn
            if not is_on_path:
                pfn = resolve_location(pfn, self._file)
            installation = Installation(pfn, installed, self._profiles(site), self._checksum(entry))
            transformation.sites[text(site, "name")] = installation
            if container := text(site, "container", ""):
                if container not in containers:
                    self._fail(site, f'this catalog has no container "{container}"; add it under "containers"')
                installation.profiles = self._container_profiles(containers[container]) | installation.profiles

    def _container_profiles(self, container: _Entry) -> Profiles:
        """Return a container as profiles: its own, its image as Apptainer names it, and its mounts as variables."""
        image = re.sub(r"^(?:docker|shifter):/{2,}", "docker://", self._location(container, "image"))
        if image.startswith("/") and self._text(container, "type", "").lower() == "docker":
            image = f"docker-archive:{image}"
        profiles = self._profiles(container) | {CONTAINER_PROFILE: image}
        if mounts := ",".join(self._texts(container, "mounts")):
            profiles |= {"env.APPTAINER_BIND": mounts, "env.SINGULARITY_BIND": mounts}
        return profiles

    def _add_site(self, entry: _Entry) -> None:
        site = self.catalogs.sites[self._text(entry, "name")] = SiteEntry(profiles=self._profiles(entry))
        for folder in self._entries(entry, "directories"):
            kind = self._text(folder, "type")
            path = self._location(folder, "path")
            urls = self._urls_by_operation(folder)
            if kind == "sharedScratch" or (kind == "localScratch" and not site.scratch):
                site.scratch = path
                site.scratch_url = urls.get("all") or urls.get("get", "")
            elif kind.endswith("Storage"):
                site.storage = urls.get("all") or urls.get("put") or path

    def _urls_by_operation(self, folder: _Entry) -> dict[str, str]:
        """Return the URLs of a directory's file servers. A `file:` URL is only a path, and is left out."""
        urls = {}
        for server in self._entries(folder, "fileServers"):
            url = self._location(server, "url")
            if "://" in url:
                urls[self._text(server, "operation", "all")] = url
        return urls

    def _profiles(self, entry: _Entry) -> Profiles:
        if entry.get("hooks"):
            self.catalogs.ignored["hooks"] = None
        namespaces = self._mapping(entry, "profiles")
        profiles = {}
        for namespace in namespaces:
            if namespace.startswith("x-"):
                continue
            values = self._mapping(namespaces, namespace)
            for key in values:
                if not key.startswith("x-"):
                    profiles[profile_key(namespace, key)] = self._text(values, key, "")
        return profiles

    def _checksum(self, entry: _Entry) -> str:
        checksum = self._text(self._mapping(entry, "checksum"), "sha256", "").strip().lower()
        if checksum and not re.fullmatch("[0-9a-f]{64}", checksum):
            self._fail(entry, f'"{checksum[:80]}" is not a SHA-256, which has 64 hexadecimal digits')
        return checksum

    def _fail(self, entry: _Entry, message: str) -> NoReturn:
        raise InputError(f"{self._file}:{getattr(entry, 'line', 1)}: {message}")

    # The methods below each return the value of one key of an entry, and refuse a value of another type.

    def _text(self, entry: _Entry, key: str, default: str | None = None) -> str:
        """Return a key's value as text. Without a default, the key is required."""
        value = entry.get(key)
        if type(value) is str and value and "\0" not in value:
            return value
        if value is None or value == "":
            if default is None:
                self._fail(entry, f'this entry has no "{key}"; add it')
            return default
        return self._scalar(entry, key, value)

    def _scalar(self, entry: _Entry, key: str, value: Any) -> str:
        """Return as text a value that JSON gave as a number or a boolean."""
        if isinstance(value, dict | list) or "\0" in str(value):
            self._fail(entry, f'"{key}" must hold plain text')
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _location(self, entry: _Entry, key: str) -> str:
        return resolve_location(self._text(entry, key), self._file)

    def _flag(self, entry: _Entry, key: str) -> bool:
        flag = _BOOLEANS.get(self._text(entry, key).lower())
        if flag is None:
            self._fail(entry, f'"{key}" must be true or false')
        return flag

    def _list(self, entry: _Entry, key: str) -> list[Any]:
        value = entry.get(key)
        if type(value) is list:
            return value
        if value not in _NULLS:
            self._fail(entry, f'"{key}" must be a list')
        return []

    def _texts(self, entry: _Entry, key: str) -> list[str]:
        values = self._list(entry, key)
        return [each if type(each) is str and "\0" not in each else self._scalar(entry, key, each) for each in values]

    def _entries(self, entry: _Entry, key: str) -> Iterator[_Entry]:
        for each in self._list(entry, key):
            if not isinstance(each, dict):
                self._fail(entry, f'each item of "{key}" must be a mapping')
            yield each

    def _mapping(self, entry: _Entry, key: str) -> _Entry:
        value = entry.get(key)
        if isinstance(value, dict):
            return value
        if value not in _NULLS:
            self._fail(entry, f'"{key}" must be a mapping')
        return {}
