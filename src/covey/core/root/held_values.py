"""The root's record of the large results that lie on nodes. It knows where they are, and carries none.

- A kept result is here until the run directory has it. Its dependants may start before that, and no client is told.
- A result with `keep=False` is here for as long as a client holds it or an unended task takes it. It is then freed.
  So is a very large kept one, whose node then frees the memory that it has taken, while the run directory keeps it.
- Nothing here has to be complete, and none of it is journalled. A result that turns out to be missing is made again;
  see lost_values.py.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from covey.core.dependency_graph import DependencyGraph
from covey.core.events import Action, CheckKept
from covey.core.root.clients import Clients
from covey.core.root.node_table import NodeTable
from covey.model import limits
from covey.model import tree_messages as m
from covey.model.id_ranges import RangeMultiMap
from covey.model.task_spec import Block, Command, Submission
from covey.model.units import show_size
from covey.model.value_refs import Extent, are_pickles, bytes_behind, extent_of

_CHECK_INTERVAL = 2.0
"""A launcher's word that it has kept a result may be lost, so this often the root looks in the run directory itself."""

_HOLDING_STATES = ("up", "quiet", "sick")


class _InUse:
    """A result that its node is to free once nothing refers to it, and the clients that hold it."""

    __slots__ = ("clients", "extent", "value")

    def __init__(self, value: bytes, extent: Extent, clients: set[int]) -> None:
        self.value = value
        self.extent = extent
        self.clients = clients


class HeldValues:
    """Follows each large result from its task's end until it is kept or freed."""

    def __init__(
        self,
        clients: Clients,
        graph: DependencyGraph,
        nodes: NodeTable,
        send: Callable[[m.FreeValues], None],
        actions: list[Action],
    ) -> None:
        self._clients = clients
        self._graph = graph
        self._nodes = nodes
        self._send = send
        self._actions = actions

        self._being_kept: dict[int, bytes] = {}  # By task id.
        self._ids_by_name: dict[str, int] = {}  # For the same, by the names of their extents.
        self._kept_bytes = 0
        self.alarm = math.inf  # When the root next looks in the run directory.
        self.has_had_large_results = False  # Until then, `advance` has nothing to do.

        self._in_use: dict[int, _InUse] = {}  # By task id.
        self._takers: Counter[int] = Counter()  # How many unended tasks take each of those.
        self._taken_by: RangeMultiMap[int] = RangeMultiMap()  # The same, from the side of those that take.
        self._to_free: dict[str, list[str]] = {}  # The names of extents, by node.

    @property
    def all_are_kept(self) -> bool:
        return not self._being_kept

    def is_being_kept(self, id: int) -> bool:
        return id in self._being_kept

    def value_of(self, id: int) -> bytes | None:
        """Return the reference to a result, if it is one that is followed here."""
        in_use = self._in_use.get(id)
        return in_use.value if in_use else self._being_kept.get(id)

    def is_on_its_node(self, id: int) -> bool:
        """Return whether a result with `keep=False` has neither been freed nor lost its launcher."""
        return id in self._in_use and self._has_live_holder(self._in_use[id].extent)

    def _has_live_holder(self, extent: Extent | None) -> bool:
        holder = extent.holder if extent else None
        node = self._nodes.get(holder.node) if holder else None
        return bool(holder and node and node.pid == holder.pid and node.state in _HOLDING_STATES)

    # Tasks.

    def on_admitted(self, block: Block, submission: Submission) -> None:
        """Note which of the results that are in use these tasks take. They may have been admitted before."""
        if not self._in_use:
            return
        earlier = self._taken_by.take(block.first, block.end)
        for id, _ in submission.inputs:
            if id in self._in_use:
                self._add_takers(id, block.first, block.end)
        self._drop_takers(earlier)

    def on_remaking(self, id: int) -> None:
        """Forget a lost result. The clients that held it will hold the new one."""
        if value := self._being_kept.pop(id, None):
            self._ids_by_name.pop(_name_of(value), None)

    def on_ended(self, block: Block, first: int, end: int, values: list[bytes] | None) -> bool:
        """Note the end of these tasks, before the graph does. Return whether any result is still being kept."""
        if self._takers:
            self._drop_takers(self._taken_by.take(first, end))
        if not values or type(block.template.work) is Command or are_pickles(values):
            return False
        any_is_being_kept = False
        for id, value in enumerate(values, first):
            extent = extent_of(value)
            if not extent or extent.digest:
                self._count_kept(value)
            if extent and extent.digest and extent.holder:
                self.await_copy(id, value)
                any_is_being_kept = True
            if extent and extent.is_freed_when_unused:
                self._begin_use(id, value, extent)
        return any_is_being_kept

    def _begin_use(self, id: int, value: bytes, extent: Extent) -> None:
        self.has_had_large_results = True
        clients = self._clients.collectors_of(id)
        if earlier := self._in_use.get(id):  # It has been made again.
            clients |= earlier.clients
            self._free(earlier.extent)
        self._in_use[id] = _InUse(value, extent, clients)
        for span in self._graph.takers_of(id):
            self._add_takers(id, *span)
        self._free_if_unused(id)

    def _add_takers(self, id: int, first: int, end: int) -> None:
        self._takers[id] += end - first
        self._taken_by.add(first, end, id)

    def _drop_takers(self, takers: Iterable[tuple[int, int, int]]) -> None:
        for first, end, id in takers:
            self._takers[id] -= end - first
            if not self._takers[id]:
                del self._takers[id]
                self._free_if_unused(id)

    # Results that are in use.

    def hold(self, id: int, client: int) -> None:
        if in_use := self._in_use.get(id):
            in_use.clients.add(client)

    def release(self, ids: list[int], client: int) -> None:
        for id in ids:
            if in_use := self._in_use.get(id):
                in_use.clients.discard(client)
                self._free_if_unused(id)

    def on_client_left(self, client: int) -> None:
        self.release(list(self._in_use), client)

    def _free_if_unused(self, id: int) -> None:
        in_use = self._in_use.get(id)
        if in_use and not in_use.clients and id not in self._takers and id not in self._being_kept:
            del self._in_use[id]
            self._free(in_use.extent)

    def _free(self, extent: Extent) -> None:
        assert extent.holder
        self._to_free.setdefault(extent.holder.node, []).append(extent.name)

    # Kept results.

    def _count_kept(self, value: bytes) -> None:
        size = bytes_behind(value)
        if size <= limits.INLINE_BYTES:
            return
        was_below = self._kept_bytes <= limits.KEPT_BYTES_NOTICE
        self._kept_bytes += size
        if was_below and self._kept_bytes > limits.KEPT_BYTES_NOTICE:
            self._clients.notify(
                f"the results in the run directory have passed {show_size(limits.KEPT_BYTES_NOTICE)}; "
                "give tasks keep=False if you need their results only while the run lasts"
            )

    def await_copy(self, id: int, value: bytes) -> None:
        """Note that the run directory does not yet have this result."""
        self.has_had_large_results = True
        self._being_kept[id] = value
        self._ids_by_name[_name_of(value)] = id

    def on_extents_kept(self, names: list[str]) -> None:
        self.on_kept([self._ids_by_name[name] for name in names if name in self._ids_by_name])

    def on_kept(self, ids: list[int]) -> None:
        """Tell the clients of these results, which the run directory has now."""
        for id in ids:
            if value := self._being_kept.pop(id, None):
                self._ids_by_name.pop(_name_of(value), None)
                self._clients.on_ended(id, id + 1, None, [value])
                self._free_if_unused(id)

    def can_still_be_kept(self, id: int, value: bytes) -> bool:
        """Return False if the run directory awaits this very result, and its launcher has gone."""
        return self._being_kept.get(id) != value or self._has_live_holder(extent_of(value))

    # The end of a turn.

    def advance(self, now: float, knows_nodes: bool) -> None:
        """Free what is no longer used, and look for the results that are overdue."""
        if self._to_free:
            for node, names in self._to_free.items():
                self._send(m.FreeValues(node, names))
            self._to_free = {}
        if not self._being_kept:
            self.alarm = math.inf
        elif now >= self.alarm or self.alarm == math.inf:
            if now >= self.alarm and knows_nodes:
                self._actions.append(CheckKept(dict(self._being_kept)))
            self.alarm = now + _CHECK_INTERVAL


def _name_of(value: bytes) -> str:
    extent = extent_of(value)
    return extent.name if extent else ""
