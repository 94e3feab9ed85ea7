"""The chores that move a workflow's files in and out, and clear them away."""

import os
from itertools import count

import msgspec
from msgspec.structs import replace

from covey.files.catalog import CatalogRecord, FileLocation, key_of
from covey.files.outputs import delete
from covey.files.transfers import digest_of, filesystem, host_of, is_url, join, transfer, version_of
from covey.files.workdir import WorkDir, copies_key, delivery_key
from covey.model.file_ops import InputFile, StageIn, StageOut
from covey.system.channel import encode


def stage_in(chore: StageIn, folder: WorkDir) -> None:
    catalog, path = folder.catalog, folder.path(chore.name)
    sources = list(map(os.fsdecode, chore.sources))
    first, before = sources[0], catalog.get(chore.key)
    version = version_of(first, folder.env) if is_url(first) and not chore.sha256 else ""
    digest = chore.sha256 or (None if is_url(first) else catalog.digest(os.fsencode(first)))
    if version and before and before.version == version:
        digest = before.outputs[chore.name].sha256
    if not digest or catalog.digest(path) != digest:
        digest = transfer(sources, os.fsdecode(path), chore.sha256, catalog, folder.env)
    if chore.executable:
        os.chmod(path, os.stat(path).st_mode | 0o100)
    copy = replace(folder.copy(chore.name, digest), sources=tuple(chore.sources))
    folder.supersede(chore.key, before)
    catalog.put(chore.key, CatalogRecord(outputs={chore.name: copy}, version=version, result=encode(chore)))


def refresh(inputs: list[InputFile], folder: WorkDir) -> None:
    """Stage anew those whose originals can be seen to have changed, so that `covey resume` finds a mended script."""
    for file in inputs:
        if file.staged and (record := folder.catalog.get(file.origin)) and record.result:
            chore = msgspec.msgpack.decode(record.result, type=StageIn)
            if not chore.sha256 and folder.catalog.digest(chore.sources[0]) not in (
                None,
                record.outputs[file.name].sha256,
            ):
                stage_in(chore, folder)


def stage_out(chore: StageOut, folder: WorkDir) -> None:
    catalog, name, target = folder.catalog, chore.file.name, os.fsdecode(chore.target)
    copy = folder.origin(chore.file).outputs.get(name)
    if copy is None:  # an optional output
        return
    if (there := digest_of(target, catalog, folder.env)) != copy.sha256:
        ours = catalog.get(key_of("target", os.fsencode(target)))
        spare = None if there is None or (ours and ours.command == there) else _unused_name(target, folder)
        folder.send(name, copy, target, spare)
        catalog.put(key_of("target", os.fsencode(target)), CatalogRecord(command=copy.sha256))
    delivered = (
        FileLocation(copy.sha256, url=target) if is_url(target) else FileLocation(copy.sha256, os.fsencode(target))
    )
    version = version_of(target, folder.env) if is_url(target) else ""
    catalog.note(delivery_key(name, copy.sha256), CatalogRecord(outputs={name: delivered}, version=version))


def _unused_name(target: str, folder: WorkDir) -> str:
    names = (f"{target}.~{number}~" for number in count(1))
    return next(name for name in names if digest_of(name, folder.catalog, folder.env) is None)


def remove(file: InputFile, folder: WorkDir) -> None:
    """A copy that cannot be reached stays, since that harms no result."""
    record = folder.recorded(file)
    copy = record.outputs.get(file.name) if record else None
    if copy is None or copy.foreign:
        return
    if not folder.setting.scratch:
        if folder.catalog.digest(folder.path(file.name)) == copy.sha256:
            delete(folder.path(file.name))
        return
    places = folder.setting.places
    urls = {join(place.url, file.name) for place in places if place.url and not os.path.isdir(place.folder)}
    copies = [
        copy,
        *(note.outputs[file.name] for note in folder.catalog.take_notes(copies_key(file.origin, file.name))),
    ]
    urls |= {each.url for each in copies if each.url and each.url != folder.copy(file.name, "").url}
    for path in {*(each.path for each in copies), *(os.path.join(place.folder, file.name) for place in places)}:
        delete(path)
    for url in urls:
        silent = key_of("silent", host_of(url), folder.setting.plan)  # Only one task waits for such a host.
        try:
            if not folder.catalog.get(silent):
                system, there = filesystem(url, folder.env)
                system.rm(there)
        except (ConnectionError, TimeoutError):
            folder.catalog.put(silent, CatalogRecord())
        except Exception:  # Each protocol has errors of its own.
            continue
