"""Finds an extent's bytes wherever they are nearest, and gives them to this process as memory of its own.

The places are tried in this order: a store on this host; the run directory, if it is on this host's own disk; the node
that has made the extent, or another that the maker names; and the run directory wherever it is. A worker maps what it
finds, and puts what it fetches into its node's store. Any other process copies, so that it depends on no file.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING

from covey.data import extents
from covey.data.node_store import NodeStore, open_extent
from covey.data.value_files import Unstorable, ValueLost
from covey.model.errors import RunError
from covey.model.nodes import ROOT
from covey.model.value_refs import WORTH_FREEING_BYTES, Extent
from covey.store.run_directory import RunDir
from covey.system.file_systems import is_on_local_disk, write_chunks

if TYPE_CHECKING:
    from covey.data.server_link import ServerLink

SPREAD_BYTES = 8 << 20
"""An extent above this size spreads from node to node as a tree."""

_PEER_TIMEOUT = 10.0
_SILENT_SECONDS = 5.0  # A node that has not answered is not asked again for so long.
_READ_BYTES = 8 << 20
_OPEN_LINKS = 32
_IDLE_LINK_SECONDS = 30.0  # Nothing says that a node has gone, so a link that is unused for so long is dropped.
_REMEMBERED_CHECKS = 100_000

_Source = Callable[[], Iterator[bytes]]
"""Yields an extent's bytes in order, and raises RunError or OSError if it cannot."""


class ExtentReader:
    """Reads the extents of one run. Several threads may use it."""

    def __init__(self, run: RunDir, store: NodeStore | None = None, maps: bool = False) -> None:
        self._run = run
        self._store = store
        self._maps = maps
        self._checked: set[tuple[str, int]] = set()  # These places in the run directory have matched their digests.
        self._links: dict[str, tuple[ServerLink, float]] = {}  # By address, with its last use. The oldest is first.
        self._silent: dict[str, tuple[float, str]] = {}  # By address: until when, and what went wrong.
        self._held_open: dict[str, int] = {}  # Descriptors, by the name of a file under `values/`.

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for fd in self._held_open.values():
            close(fd)

    @cached_property
    def uses_run_directly(self) -> bool:
        """Whether the run directory is on this host's own disk, so that its files serve as well as a store's."""
        return not (self._store and self._store.holder.address) and is_on_local_disk(self._run.path)

    def hold_open(self, file: str) -> None:
        """Keep a file under `values/` readable for as long as this reader lives, even if the run is deleted."""
        with self._run.open(f"values/{file}") as opened:  # On NFS, this also renews the size of one that is held.
            if file not in self._held_open:
                self._held_open[file] = os.dup(opened.fileno())

    def read(self, extent: Extent) -> memoryview:
        """Return an extent's bytes, which this process may change without anybody seeing it.

        Raise ValueLost if no place has them, and Unstorable if the node has no room for them.
        """
        if (memory := self._from_stores(extent, self._maps)) is not None:
            return memory
        is_worth_sharing = self._store and extent.length >= extents.MAPPED_BYTES
        if extent.digest and (self.uses_run_directly or not self._store):
            with suppress(OSError, EOFError, ValueLost):
                return self._from_run(extent)
        if not self._store or not is_worth_sharing:
            memory = extents.new_memory(extent.length)
            self._fetch(extent, partial(_copy_into, memory), passes_on=False)
            return memory
        return self._fetch_into_store(extent, self._store)

    def read_bundle(self, extent: Extent) -> list[memoryview]:
        """Return the parts of a bundle, as `read` would. The pickle is only for loading, and must not be held on to.

        Loading a pickle copies all that is in it. So any process maps a large one that has no buffers.
        """
        if not self._maps and extent.length >= WORTH_FREEING_BYTES and (memory := self._from_stores(extent, True)):
            parts = extents.unbundle(memory)
            if len(parts) == 1:
                return parts
        return extents.unbundle(self.read(extent))

    def _from_stores(self, extent: Extent, maps: bool) -> memoryview | None:
        for folder in dict.fromkeys(each.folder for each in (extent.holder, self._store) if each):
            fd = open_extent(folder, extent.name)
            if fd is not None:
                try:
                    with suppress(EOFError):
                        return (extents.map_private if maps else extents.read_copy)(fd, 0, extent.length)
                finally:
                    os.close(fd)
        return None

    def _from_run(self, extent: Extent) -> memoryview:
        """Read or map the extent's place in the run directory. A mapping is checked only the first time."""
        is_mapped = self._maps and self.uses_run_directly
        held = self._held_open.get(extent.file)
        fd = os.open(self._run / f"values/{extent.file}", os.O_RDONLY) if held is None else os.dup(held)
        try:
            memory = (extents.map_private if is_mapped else extents.read_copy)(fd, extent.offset, extent.length)
        finally:
            os.close(fd)
        place = extent.file, extent.offset
        if place not in self._checked and extents.digest_of([memory]) != extent.digest:
            raise ValueLost
        if is_mapped:
            if len(self._checked) > _REMEMBERED_CHECKS:
                self._checked.clear()
            self._checked.add(place)
        return memory

    # Fetching.

    def _fetch_into_store(self, extent: Extent, store: NodeStore) -> memoryview:
        try:
            with store.sole_fetcher(extent.name):
                if (memory := self._from_stores(extent, self._maps)) is not None:
                    return memory
                with store.new_copy(extent.name, extent.length) as fd:
                    self._fetch(extent, lambda offset, chunk: write_chunks(fd, [chunk], offset), passes_on=True)
                    return extents.map_private(fd, 0, extent.length)
        except OSError as error:
            raise Unstorable(
                f"{store.holder.node} has no room for a value of {extent.length:,} bytes: {error.strerror}; "
                "name a larger local folder in TMPDIR"
            ) from None

    def _fetch(self, extent: Extent, write: Callable[[int, bytes], None], passes_on: bool) -> None:
        """Give `write` the extent's chunks with their offsets, from the first source that has it whole and right."""
        problems = []
        for source in self._sources(extent, passes_on):
            problem = self._copy(extent, source(), write)
            if problem is None:
                return
            problems.append(problem)
        if extent.holder and not extent.digest:
            problems.insert(0, f"its task has keep=False, so it was held only on {extent.holder.node}")
        raise ValueLost("; ".join(dict.fromkeys(problems)))

    def _copy(self, extent: Extent, chunks: Iterator[bytes], write: Callable[[int, bytes], None]) -> str | None:
        """Pass on one source's chunks. Return what is wrong with it, if anything is."""
        from xxhash import xxh3_128

        digest = xxh3_128()
        offset = 0
        try:
            for chunk in chunks:
                write(offset, chunk)
                digest.update(chunk)
                offset += len(chunk)
        except RunError as error:
            return str(error)
        if offset == extent.length and extent.digest in (b"", digest.digest()):
            return None
        return f"{self._run / f'values/{extent.file}'} is damaged at offset {extent.offset}: a checksum does not match"

    def _sources(self, extent: Extent, passes_on: bool) -> Iterator[_Source]:
        holder = extent.holder
        is_elsewhere = holder and not os.path.isdir(holder.folder)
        is_on_a_cluster = is_elsewhere if holder else self._store and self._store.holder.address
        spreads = is_on_a_cluster and extent.length > SPREAD_BYTES
        origin = ((holder and holder.address) or self._root_address()) if is_elsewhere or spreads else ""
        if origin and spreads:
            with suppress(RunError):
                if peer := self._ask_for_source(origin, extent, passes_on):
                    address, folder = peer
                    yield partial(self._read_from_node, address, "another node", folder, extent)
        if holder and origin and is_elsewhere:
            yield partial(self._read_from_node, origin, holder.node, holder.folder, extent)
        if extent.digest:
            yield partial(self._read_from_run, extent)

    def _ask_for_source(self, origin: str, extent: Extent, passes_on: bool) -> tuple[str, str] | None:
        own = self._store.holder if self._store and passes_on else None
        link = self._link_to(origin, extent.holder.node if extent.holder else "the root")
        try:
            peer: tuple[str, str] | None = link.request(
                "source", extent.name, own.address if own else "", own.folder if own else ""
            )
        except RunError as error:
            self._silent[origin] = monotonic() + _SILENT_SECONDS, str(error)
            raise
        return peer

    def _read_from_node(self, address: str, name: str, folder: str, extent: Extent) -> Iterator[bytes]:
        link = self._link_to(address, name)
        began = monotonic()
        try:
            yield from link.read_extent(folder, extent.name, extent.length)
        except RunError as error:
            if monotonic() - began > _SILENT_SECONDS / 10:  # A node that has only refused costs nothing to ask again.
                self._silent[address] = monotonic() + _SILENT_SECONDS, str(error)
            raise

    def _read_from_run(self, extent: Extent) -> Iterator[bytes]:
        name = f"values/{extent.file}"
        end = extent.offset + extent.length
        for offset in range(extent.offset, end, _READ_BYTES):
            try:
                chunk = self._run.read(name, offset, min(_READ_BYTES, end - offset))
            except OSError as error:
                raise ValueLost(f"{self._run / name} cannot be read: {error.strerror}") from None
            yield chunk

    def _root_address(self) -> str:
        """Return where the root's host serves its values, or nothing if no other host is in the run."""
        with suppress(RunError):
            _, root = self._run.latest(ROOT)
            return root.data_address if root else ""
        return ""

    def _link_to(self, address: str, name: str) -> "ServerLink":
        from covey.data.server_link import ServerLink

        until, problem = self._silent.get(address, (0.0, ""))
        if monotonic() < until:
            raise RunError(problem)
        known = self._links.pop(address, None)
        link = known[0] if known else ServerLink(self._run, address, name, _PEER_TIMEOUT, patient=False)
        for other, (_, last_use) in list(self._links.items()):
            if len(self._links) >= _OPEN_LINKS or monotonic() - last_use > _IDLE_LINK_SECONDS:
                self._links.pop(other, None)
        self._links[address] = link, monotonic()
        return link


def _copy_into(memory: memoryview, offset: int, chunk: bytes) -> None:
    memory[offset : offset + len(chunk)] = chunk
