"""The folder in which a task finds its files, and where else they may be."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from covey.files.catalog import Catalog, CatalogRecord, FileLocation, key_of
from covey.files.errors import StagingError, quoted
from covey.files.transfers import join, transfer
from covey.model.file_ops import FileContext, InputFile

T = TypeVar("T")
_PATIENCE = 5.0


def await_sight(look: Callable[[], T | None], path: bytes, env: Mapping[bytes, bytes]) -> T | None:
    """NFS remembers for a while that a file was not there. Listing its folder makes it ask again."""
    if (found := look()) is not None:
        return found
    try:
        patience = float(env.get(b"COVEY_FILE_WAIT", _PATIENCE))
    except ValueError:
        patience = _PATIENCE
    start = time.monotonic()
    while found is None and (waited := time.monotonic() - start) < patience:
        time.sleep(0.01 + waited / 4)
        with suppress(OSError):
            os.listdir(os.path.dirname(path))
        found = look()
    return found


def delivery_key(name: bytes, sha256: str) -> str:
    """Of the notes on where a file has been delivered."""
    return key_of("delivered", name, sha256)


def copies_key(origin: str, name: bytes) -> str:
    """Of the notes on copies that the file's own record does not name, and that go when it does."""
    return key_of("copies", origin, name)


def sources_of(name: bytes, copy: FileLocation, setting: FileContext, catalog: Catalog) -> list[str]:
    """Every path and URL that may hold a file which covey has recorded, the nearest first."""
    copies = [copy, *(note.outputs[name] for note in catalog.notes(delivery_key(name, copy.sha256)))]
    paths = [each.path for each in copies] + [os.path.join(place.folder, name) for place in setting.places]
    urls = [each.url for each in copies] + [join(place.url, name) for place in setting.places if place.url]
    origins = map(os.fsdecode, copy.sources)
    return [source for source in dict.fromkeys([*map(os.fsdecode, paths), *urls, *origins]) if source]


class WorkDir:
    def __init__(self, setting: FileContext, env: Mapping[bytes, bytes]) -> None:
        self.setting, self.env = setting, env
        self.catalog = Catalog(setting.catalog)
        self.site = env.get(b"COVEY_SITE", b"").decode(errors="replace")
        self.place = next((place for place in setting.places if place.site == self.site), setting.places[0])
        self.warned = False  # the program was told that its time is nearly up, so it may have left work undone
        self._finished: dict[str, CatalogRecord] = {}

    def sees_catalog(self) -> bool:
        return bool(await_sight(lambda: self.catalog.exists or None, self.catalog.folder, self.env))

    def path(self, name: bytes) -> bytes:
        return os.path.join(self.place.folder, name)

    def copy(self, name: bytes, sha256: str, foreign: bool = False) -> FileLocation:
        """How other tasks can find a file that is here."""
        place, path = self.place, self.path(name)
        url = join(place.url, name) if place.url else ""
        if place.private and not url:
            url = f"sftp://{os.uname().nodename}{os.fsdecode(path)}"
        return FileLocation(sha256, path, url, foreign)

    def recorded(self, file: InputFile) -> CatalogRecord | None:
        """A task may read thousands of files that one record lists, so that of a finished task is kept."""
        record = self._finished.get(file.origin) or self.catalog.get(file.origin)
        if record and record.command:
            self._finished[file.origin] = record
        return record

    def origin(self, file: InputFile) -> CatalogRecord:
        record = await_sight(lambda: self.recorded(file), self.catalog.path(file.origin), self.env)
        if record is None:
            raise StagingError(
                "exit", f"has no record of {quoted(file.name)} in {quoted(self.catalog.folder)}; plan again"
            )
        return record

    def sight(self, name: bytes, hashed: bool) -> str | None:
        """A file's digest, or "" if that is not wanted. None if it does not turn up."""
        path = self.path(name)
        if hashed:
            return await_sight(lambda: self.catalog.digest(path), path, self.env)
        return await_sight(lambda: "" if os.path.exists(path) else None, path, self.env)

    def bring(self, file: InputFile, hashed: bool = True) -> str:
        """Have an input here, as it was made. Give its digest, or "" if it is optional and there is none."""
        path = self.path(file.name)
        if not self.setting.scratch or not file.origin:
            if (digest := self.sight(file.name, hashed)) is None:
                raise StagingError("exit", f"cannot read its input {quoted(file.name)}")
            return digest
        copy = self.origin(file).outputs.get(file.name)
        if copy is None:
            if file.optional:
                return ""
            raise StagingError("exit", f"needs {quoted(file.name)}, an optional output that was not written")
        if self.catalog.digest(path) != copy.sha256:
            self.send(file.name, copy, os.fsdecode(path))
            if self.place.private:
                self._note(file.origin, file.name, self.copy(file.name, ""))
        return copy.sha256

    def _note(self, origin: str, name: bytes, copy: FileLocation) -> None:
        self.catalog.note(
            copies_key(origin, name), CatalogRecord(outputs={name: FileLocation("", copy.path, copy.url)})
        )

    def supersede(self, key: str, before: CatalogRecord | None) -> None:
        """Before a record is replaced: remember what it has in other scratch folders."""
        for name, copy in before.outputs.items() if before and self.setting.scratch else ():
            if (copy.path, copy.url) != (self.path(name), self.copy(name, "").url):
                self._note(key, name, copy)

    def send(self, name: bytes, copy: FileLocation, target: str, spare: str | None = None) -> None:
        sources = sources_of(name, copy, self.setting, self.catalog)
        try:
            transfer(sources, target, copy.sha256, self.catalog, self.env, spare)
        except StagingError:
            if os.path.exists(copy.path) and self.catalog.digest(copy.path) != copy.sha256:
                raise
            if not await_sight(lambda: os.path.exists(copy.path) or None, copy.path, self.env):
                raise
            transfer(sources[:1], target, copy.sha256, self.catalog, self.env, spare)
