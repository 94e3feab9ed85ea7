"""Lets a worker on a host that does not share the submitter's files import the user's modules and load results.

Both are fetched from the root's data server when they are first needed.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType

from msgspec.structs import replace

from covey.data.client import RemoteRun
from covey.data.loader import CommandResult, Loader
from covey.model.value_refs import CommandValue, StoreSpec

_DATA_SERVER_TIMEOUT = 600.0
"""A task waits this many seconds for the root, which may be being resumed."""


class _RemoteValueLoader(Loader):
    """Loads values, and asks the root for whatever a `Loader` would read from the journals."""

    _run: RemoteRun

    def journalled(self, id: int) -> bytes:
        return bytes(self._run.request("result", id))

    def _command(self, value: CommandValue) -> CommandResult:
        stdout, stderr = value.streams or self._run.request("streams", value)
        return CommandResult(replace(value, streams=(stdout, stderr)), None)


class _FetchedSource(SourceLoader):
    """Imports a module from source that is in memory. The module's `__file__` is its path on the root's host."""

    def __init__(self, path: str, source: bytes) -> None:
        self._path = path
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._source


class _RemoteFinder(MetaPathFinder):
    """Asks the root for a module. It is the last finder, so that what the host has installed wins."""

    def __init__(self, run: RemoteRun) -> None:
        self._run = run

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        last_name = name.rpartition(".")[2]
        search_path = sys.path if path is None else path
        found = self._run.request("module", last_name, list(search_path))
        if found is None:
            return None
        location, source = found
        if source is not None:
            return spec_from_loader(name, _FetchedSource(location, source))
        namespace_package = ModuleSpec(name, None, is_package=True)
        namespace_package.submodule_search_locations = [location]
        return namespace_package


def install_remote_importer(scratch: str, store: StoreSpec | None) -> Loader:
    """Make this process fetch the modules that it cannot find, and return a loader that fetches values."""
    run = RemoteRun(scratch, _DATA_SERVER_TIMEOUT)
    sys.meta_path.append(_RemoteFinder(run))
    return _RemoteValueLoader(run, store, maps=True)
