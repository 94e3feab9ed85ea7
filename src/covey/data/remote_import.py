"""What a worker needs on a host that does not share the submitter's files: results, and the user's own modules."""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType
from typing import Any

from covey.data.client import RemoteRun
from covey.data.loader import CommandResult, Loader
from covey.model.journal_records import CommandValue


class _Loader(Loader):
    _run: RemoteRun

    def _by_id(self, id: int) -> Any:
        return self.load(self._run.ask("value", id))

    def _command(self, value: CommandValue) -> CommandResult:
        streams = value.streams or self._run.ask("streams", value)
        return CommandResult(CommandValue(value.id, value.epoch, value.node, (streams[0], streams[1])), None)


class _Source(SourceLoader):
    def __init__(self, path: str, text: bytes) -> None:
        self._path, self._text = path, text

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._text


class _Finder(MetaPathFinder):
    """Comes last, so that what the host has installed wins."""

    def __init__(self, run: RemoteRun) -> None:
        self._run = run

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        found = self._run.ask("module", name.rpartition(".")[2], list(sys.path if path is None else path))
        if found is None:
            return None
        file, text = found
        if text is not None:
            return spec_from_loader(name, _Source(file, text))
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [file]
        return spec


def install_remote_importer(scratch: str) -> Loader:
    run = RemoteRun(scratch, patience=600)
    sys.meta_path.append(_Finder(run))
    return _Loader(run)
