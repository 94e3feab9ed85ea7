"""Turns a task's result into the bytes that it travels as, and stores it if it is large."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey.data.pickle_parts import Bytes
from covey.data.value_files import ValueWriter
from covey.model import limits
from covey.model.task_spec import Template
from covey.model.value_refs import StoreSpec
from covey.store.run_directory import RunDir

if TYPE_CHECKING:
    from covey.data.extent_writer import ExtentWriter


def longest_inline(template: Template) -> int:
    """Return the size up to which a result of such a task travels in messages, and is journalled."""
    return limits.INLINE_BYTES if template.keep else limits.REFERENCE_BYTES


def must_be_whole(template: Template) -> bool:
    """Return whether such a task's result is compared with others, or comes from a stranger, and so is not split."""
    return bool(template.plain or template.copy_of)


class ResultWriter:
    """Stores the large results of one worker."""

    def __init__(self, run: RunDir, node: str, store: StoreSpec | None) -> None:
        self.whole_values = ValueWriter(run, node)
        self._run = run
        self._node = node
        self._store = store
        self._extents: ExtentWriter | None = None

    def _new_writer(self, has_ranks: bool) -> "ExtentWriter":
        """Return the writer of extents. Ranks write straight to the run directory, since one value names them all."""
        from covey.data.extent_writer import ExtentWriter
        from covey.data.node_store import NodeStore
        from covey.system.file_systems import is_on_local_disk

        if self._store is None or has_ranks:
            return ExtentWriter(self._run, self._node)
        writes_to_run = not self._store.holder.address and is_on_local_disk(self._run.path)
        return ExtentWriter(self._run, self._node, NodeStore(self._store), writes_to_run)

    def pack(self, pickle: Sequence[Bytes], buffers: Sequence[Bytes], template: Template) -> bytes:
        """Return the result that has these parts, or a reference to it. Raise Unstorable if there is no room."""
        if must_be_whole(template):
            return self.whole_values.shrink(b"".join(pickle))
        if not buffers and sum(map(len, pickle)) <= longest_inline(template):
            return b"".join(pickle)
        self._extents = self._extents or self._new_writer(bool(template.needs.ranks))
        return self._extents.pack_bundle(pickle, buffers, template.keep)
