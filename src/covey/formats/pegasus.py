"""Pegasus 5: a workflow or a catalog, from YAML or JSON. Keys that covey has no use for are passed over."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from covey.formats.abstract_workflow import Workflow, WorkflowTask, amount
from covey.formats.pegasus_catalogs import (
    Catalogs,
    Installation,
    Profiles,
    ReplicaEntry,
    SiteEntry,
    Transformation,
    location,
    profile_key,
    program_name,
    split_program,
)
from covey.formats.pegasus_common import add_use, job_label, take_runtime
from covey.model.errors import InputError, unknown

_Entry = dict[str, Any]
_KINDS: dict[str, Any] = {
    "job": "program",
    "pegasusWorkflow": "workflow",
    "dax": "workflow",
    "condorWorkflow": "dag",
    "dag": "dag",
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = (None, "", "~", "null")
_INLINE = ("replicaCatalog", "transformationCatalog", "siteCatalog")
_CATALOGS = ("replicas", "transformations", "sites")


def read_pegasus(document: Any, file: str, text: str = "") -> Workflow:
    """`text` is that of a JSON file."""
    return _Reader(file).workflow(document, text)


def read_catalog(document: Any, file: str) -> Catalogs:
    reader = _Reader(file)
    if not isinstance(document, dict) or document.keys().isdisjoint(_CATALOGS):
        raise InputError(f'{file}:1: not a Pegasus 5 catalog, which has "replicas", "transformations" or "sites"')
    reader.catalog(document)
    return reader.catalogs


class _Reader:
    def __init__(self, file: str) -> None:
        self._file = file
        self.catalogs = Catalogs()

    def workflow(self, top: Any, text: str) -> Workflow:
        if not isinstance(top, dict) or "jobs" not in top:
            is_catalog = isinstance(top, dict) and not top.keys().isdisjoint(_CATALOGS)
            self._fail({}, "this is a catalog; give it with --catalog" if is_catalog else 'there is no "jobs" to run')
        if not (version := self._text(top, "pegasus", "5")).startswith("5"):
            self._fail(top, f"this is version {version} of Pegasus's format, and covey reads version 5")
        workflow = Workflow(self._file, self._text(top, "name", ""), True, catalogs=self.catalogs, text=text)
        workflow.profiles = self._profiles(top)
        for key in _INLINE:
            self.catalog(self._mapping(top, key))
        workflow.tasks = tasks = [self._job(job, workflow) for job in self._entries(top, "jobs")]
        positions = workflow.positions()
        for entry in self._entries(top, "jobDependencies"):
            ids = [self._text(entry, "id"), *self._texts(entry, "children")]
            try:
                parent = positions[ids[0]]
                for id in ids[1:]:
                    tasks[positions[id]].parents.append(parent)
            except KeyError as error:
                self._fail(entry, f'no job has the id "{error.args[0]}"; mend the dependency')
        return workflow

    def _job(self, job: _Entry, workflow: Workflow) -> WorkflowTask:
        text = self._text
        if (kind := _KINDS.get(text(job, "type", "job"))) is None:
            self._fail(job, unknown("type of job", text(job, "type"), _KINDS))
        id, name = text(job, "id"), text(job, "name" if kind == "program" else "file")
        task = WorkflowTask(id, job_label(name, id), name, getattr(job, "line", 0), [], [], [], cache=True, kind=kind)
        task.program = (
            name if kind != "program" else program_name(text(job, "namespace", ""), name, text(job, "version", ""))
        )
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
        for use in self._entries(job, "uses"):
            name, link = text(use, "lfn"), text(use, "type", "none")
            if "executable" in use and self._flag(use, "executable"):
                task.requires += (program_name(text(use, "namespace", ""), name, text(use, "version", "")),)
                continue
            wanted = "stageOut" not in use or self._flag(use, "stageOut")
            if not add_use(task, name, link, wanted, "optional" in use and self._flag(use, "optional")):
                self._fail(use, f'the type "{link}" is none of input, output, inout, checkpoint and none')
            if "size" in use or "metadata" in use:
                workflow.sizes[name] = amount(use.get("size") or self._mapping(use, "metadata").get("size")) or 0
        return task

    def catalog(self, top: _Entry) -> None:
        if "$ref" in top:
            self.catalogs.ignored["a catalog that is given by $ref"] = None
        for entry in self._entries(top, "replicas"):
            self._replica(entry)
        for entry in self._entries(top, "transformations"):
            self._transformation(entry)
        for entry in self._entries(top, "sites"):
            self._site(entry)

    def _replica(self, entry: _Entry) -> None:
        name = self._text(entry, "lfn")
        copies = [entry] if "pfn" in entry else self._entries(entry, "pfns")
        replicas = [ReplicaEntry(self._text(each, "site", "local"), self._location(each, "pfn")) for each in copies]
        if "regex" in entry and self._flag(entry, "regex"):
            try:
                self.catalogs.patterns.append((re.compile(name), replicas))
            except (re.error, RecursionError, OverflowError) as error:
                self._fail(entry, f'"{name}" is not a regular expression ({error})')
            return
        self.catalogs.replicas.setdefault(name, []).extend(replicas)
        if checksum := self._checksum(entry):
            self.catalogs.checksums[name] = checksum

    def _transformation(self, entry: _Entry) -> None:
        text = self._text
        name = program_name(text(entry, "namespace", ""), text(entry, "name"), text(entry, "version", ""))
        found = self.catalogs.transformations.setdefault(name, Transformation())
        found.profiles |= self._profiles(entry)
        found.requires += [program_name(*split_program(each)) for each in self._texts(entry, "requires")]
        for site in self._entries(entry, "sites"):
            installed = text(site, "type", "installed").lower() != "stageable"
            where = text(site, "pfn")
            where = where if installed and "/" not in where and "$" not in where else self._location(site, "pfn")
            found.sites[text(site, "name")] = Installation(
                where, installed, self._profiles(site), self._checksum(entry)
            )
            if container := text(site, "container", ""):
                self.catalogs.ignored[f'the container "{container}"'] = None

    def _site(self, entry: _Entry) -> None:
        site = self.catalogs.sites[self._text(entry, "name")] = SiteEntry(profiles=self._profiles(entry))
        for folder in self._entries(entry, "directories"):
            kind, path = self._text(folder, "type"), self._location(folder, "path")
            urls = {
                self._text(server, "operation", "all"): url
                for server in self._entries(folder, "fileServers")
                if "://" in (url := self._location(server, "url"))
            }
            if kind == "sharedScratch" or (kind == "localScratch" and not site.scratch):
                site.scratch, site.scratch_url = path, urls.get("all") or urls.get("get", "")
            elif kind.endswith("Storage"):
                site.storage = urls.get("all") or urls.get("put") or path

    def _profiles(self, entry: _Entry) -> Profiles:
        if entry.get("hooks"):
            self.catalogs.ignored["hooks"] = None
        namespaces = self._mapping(entry, "profiles")
        profiles = {}
        for namespace in namespaces:
            values = {} if namespace.startswith("x-") else self._mapping(namespaces, namespace)
            for key in values:
                if not key.startswith("x-"):
                    profiles[profile_key(namespace, key)] = self._text(values, key, "")
        return profiles

    def _checksum(self, entry: _Entry) -> str:
        checksum = self._text(self._mapping(entry, "checksum"), "sha256", "").strip().lower()
        if checksum and not re.fullmatch("[0-9a-f]{64}", checksum):
            self._fail(entry, f'"{checksum[:80]}" is not a SHA-256, which has 64 hexadecimal digits')
        return checksum

    # One value of an entry.

    def _fail(self, entry: _Entry, message: str) -> NoReturn:
        raise InputError(f"{self._file}:{getattr(entry, 'line', 1)}: {message}")

    def _text(self, entry: _Entry, key: str, default: str | None = None) -> str:
        value = entry.get(key)
        if type(value) is str and value and "\0" not in value:
            return value
        if value is None or value == "":
            return self._fail(entry, f'this entry has no "{key}"; add it') if default is None else default
        return self._scalar(entry, key, value)

    def _scalar(self, entry: _Entry, key: str, value: Any) -> str:
        if isinstance(value, dict | list) or "\0" in str(value):
            self._fail(entry, f'"{key}" must hold plain text')
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _location(self, entry: _Entry, key: str) -> str:
        return location(self._text(entry, key), self._file)

    def _flag(self, entry: _Entry, key: str) -> bool:
        if (flag := _FLAGS.get(self._text(entry, key).lower())) is None:
            self._fail(entry, f'"{key}" must be true or false')
        return flag

    def _list(self, entry: _Entry, key: str) -> list[Any]:
        value = entry.get(key)
        if type(value) is list:
            return value
        return [] if value in _NULLS else self._fail(entry, f'"{key}" must be a list')

    def _texts(self, entry: _Entry, key: str) -> list[str]:
        values = self._list(entry, key)
        return [each if type(each) is str and "\0" not in each else self._scalar(entry, key, each) for each in values]

    def _entries(self, entry: _Entry, key: str) -> Iterator[_Entry]:
        for each in self._list(entry, key):
            yield each if isinstance(each, dict) else self._fail(entry, f'each item of "{key}" must be a mapping')

    def _mapping(self, entry: _Entry, key: str) -> _Entry:
        value = entry.get(key)
        if isinstance(value, dict):
            return value
        return {} if value in _NULLS else self._fail(entry, f'"{key}" must be a mapping')
