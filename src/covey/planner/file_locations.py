"""Where a workflow's files can be had, and what they hold now.

A URL is opened here only if covey has used it before.
"""

import os

from covey.files.catalog import FileLocation
from covey.files.transfers import is_url, join, version_of
from covey.files.workdir import delivery_key, sources_of
from covey.formats.pegasus_catalogs import ReplicaEntry
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan
from covey.planner.site_storage import output_dir


class FileLocations:
    def __init__(self, plan: Plan, identities: Identities) -> None:
        self._plan, self._identities, self._catalog = plan, identities, plan.catalog
        self._remote = {site.name for site in plan.choices.sites if site.remote}
        beside = os.path.abspath(os.path.dirname(plan.workflow.file))
        self._folders = list(dict.fromkeys([*plan.choices.input_dirs, beside, plan.home]))
        self._output_dir = output_dir(plan)
        self._sources: dict[str, list[ReplicaEntry]] = {}
        self._digests: dict[str, str | None] = {}

    def listed(self, name: str, by_pattern: bool = True) -> list[ReplicaEntry]:
        """Those in the replica catalog that may exist: files here, files at the run's other sites, and then URLs."""
        replicas = self._plan.workflow.catalogs.replicas_of(name, by_pattern)
        ranked = [(0 if os.path.exists(each.location) else 1 + is_url(each.location), each) for each in replicas]
        ranked.sort(key=lambda item: item[0])
        return [each for rank, each in ranked if rank != 1 or each.site in self._remote]

    def sources(self, name: str) -> list[ReplicaEntry]:
        """Of an input that no task is to make."""
        if name not in self._sources:
            folders = self._folders if self._plan.workflow.logical else [self._plan.home]
            if name in self._plan.workflow.catalogs.replicas:  # Another file of that name is not what was meant.
                folders = self._plan.choices.input_dirs
            paths = filter(os.path.exists, (os.path.join(folder, name) for folder in folders))
            self._sources[name] = self.listed(name) or [ReplicaEntry("local", path) for path in paths][:1]
        return self._sources[name]

    def digest(self, name: str) -> str | None:
        """Of such an input. None if it is missing or is known to have changed."""
        if name not in self._digests:
            self._digests[name] = self._find_digest(name)
        return self._digests[name]

    def _find_digest(self, name: str) -> str | None:
        if stated := self._plan.workflow.catalogs.checksums.get(name):
            return stated
        if not (sources := self.sources(name)):
            return None
        if os.path.exists(first := sources[0].location):
            return self._catalog.digest(os.fsencode(first))
        staged = self._catalog.get(self._identities.staged_key(name))
        copy = staged and staged.outputs.get(os.fsencode(name))
        if not staged or not copy or copy.sources[:1] != (os.fsencode(first),):
            return None
        same = not is_url(first) or version_of(first, os.environb) in ("", staged.version)
        return copy.sha256 if same else None

    def target(self, name: str) -> str:
        folder = self._output_dir
        return join(folder, os.fsencode(name)) if is_url(folder) else os.path.join(folder, name)

    def is_delivered(self, name: str, sha256: str | None) -> bool:
        if not is_url(target := self.target(name)):
            return sha256 is not None and self._catalog.digest(os.fsencode(target)) == sha256
        return self._is_at_url(name, sha256 or "", target)

    def _is_at_url(self, name: str, sha256: str, only: str = "") -> bool:
        """Whether a URL to which it was delivered is as it was then."""
        notes = self._catalog.notes(delivery_key(os.fsencode(name), sha256))
        urls = ((note.outputs[os.fsencode(name)].url, note.version) for note in notes if note.version)
        return any(version_of(url, os.environb) == version for url, version in urls if only in ("", url))

    def has(self, name: str, copy: FileLocation) -> bool:
        """Whether a file that covey made is still to be had. One on another host is verified when it is fetched."""
        if not self._plan.workflow.logical:
            return self._catalog.digest(os.fsencode(os.path.join(self._plan.home, name))) == copy.sha256
        sources = sources_of(os.fsencode(name), copy, self._plan.setting, self._catalog)
        if any(self._catalog.digest(os.fsencode(path)) == copy.sha256 for path in sources if not is_url(path)):
            return True
        if self._is_at_url(name, copy.sha256):
            return True
        return bool(copy.url and not os.path.exists(copy.path) and version_of(copy.url, os.environb))
