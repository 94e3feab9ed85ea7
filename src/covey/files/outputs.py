"""What surrounds a program or function that has files: its inputs before it, its outputs and its record after it.

- An output that is covey's, from an earlier plan or attempt, is deleted first, so that it cannot pass for a new one.
- The record says that the task is unfinished from before its first output is touched until its last is hashed.
- A checkpoint is kept only for the command and inputs that left it unfinished.
"""

import os
import shutil
from contextlib import suppress

from covey.files.catalog import Catalog, CatalogRecord, key_of
from covey.files.errors import StagingError, quoted
from covey.files.workdir import WorkDir
from covey.model.file_ops import RunProgram


def is_intact(record: CatalogRecord, catalog: Catalog) -> bool:
    return all(catalog.digest(copy.path) == copy.sha256 for copy in record.outputs.values())


def delete(path: bytes) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


class OutputTracker:
    def __init__(self, chore: RunProgram, folder: WorkDir) -> None:
        self._chore, self._folder, self._catalog = chore, folder, folder.catalog
        self._before = self._catalog.get(chore.key) if chore.key else None
        self._inputs: dict[bytes, str] = {}
        self._foreign: dict[bytes, int] = {}  # the times of outputs that were there already, and are not covey's

    @property
    def is_finished(self) -> bool:
        """By an earlier attempt, or by a later plan. So a cluster repeats only its unfinished members."""
        return bool(self._before and self._before.plan >= self._folder.setting.plan > 0)

    def prepare(self) -> bytes | None:
        """Have the inputs here. Give the cached result, if it will do."""
        chore, before = self._chore, self._before
        self._inputs = {file.name: self._folder.bring(file, hashed=bool(chore.key)) for file in chore.inputs}
        if chore.cached and not chore.warning and before and before.command and before.inputs == self._inputs:
            return before.result if is_intact(before, self._catalog) else None
        return None

    def make_way(self) -> None:
        chore, folder = self._chore, self._folder
        if folder.setting.scratch:
            os.makedirs(folder.place.folder, exist_ok=True)
        stale, goes_on = [], self._before and self._before.version == self._version()
        for name in chore.outputs:
            if not os.path.lexists(path := folder.path(name)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            elif not folder.setting.scratch and not self._is_ours(name):
                self._foreign[name] = os.lstat(path).st_mtime_ns
            elif not (goes_on and name in chore.checkpoints) and name not in self._inputs:
                stale.append(path)
        if chore.key:
            folder.supersede(chore.key, self._before)
            ours = {name: folder.copy(name, "") for name in chore.outputs if name not in self._foreign}
            self._catalog.put(chore.key, CatalogRecord(outputs=ours, version=self._version()))
        for path in stale:
            delete(path)

    def _version(self) -> str:
        return key_of(self._chore.command, self._inputs)

    def _is_ours(self, name: bytes) -> bool:
        """Others may have added to a folder that was left unfinished."""
        copy, path = self._before and self._before.outputs.get(name), self._folder.path(name)
        if not copy or copy.foreign or name in self._inputs:
            return False
        return copy.sha256 == self._catalog.digest(path) if copy.sha256 else not os.path.isdir(path)

    def finish(self, result: bytes, installed: tuple[str, str] | None = None) -> None:
        chore, folder, outputs = self._chore, self._folder, {}
        for name in chore.outputs:
            path = folder.path(name)
            digest = self._catalog.digest(path) if name in chore.optional else folder.sight(name, bool(chore.key))
            if digest is None and name not in chore.optional:
                raise StagingError("output", f"did not write {quoted(name)}", 0)
            if digest:
                untouched = self._foreign.get(name) == os.lstat(path).st_mtime_ns
                foreign = name in self._foreign and (untouched or name in self._inputs or os.path.isdir(path))
                outputs[name] = folder.copy(name, digest, foreign)
        if not chore.key:
            return
        if folder.warned:
            self._catalog.put(chore.key, CatalogRecord(outputs=outputs, version=self._version()))
            return
        for name in self._inputs:  # A folder that it reads and writes into has not changed by that.
            if os.path.isdir(folder.path(name)) and any(output.startswith(name + b"/") for output in outputs):
                self._inputs[name] = self._catalog.digest(folder.path(name)) or ""
        plan = folder.setting.plan
        record = CatalogRecord(plan, chore.since, chore.command, installed, self._inputs, outputs, result=result)
        self._catalog.put(chore.key, record)
