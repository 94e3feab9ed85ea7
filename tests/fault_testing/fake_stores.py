"""This module fakes the nodes' stores and the run directory's values. A value's content is the id of its task."""

from collections import defaultdict
from random import Random

from covey.core import events as e
from covey.core.replay import ReplayedState
from covey.model.journal_records import Finished
from covey.model.value_refs import Extent, Holder, LargeValue, extent_of, pack_value
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_INLINE = b"\x80"
_SYNC_SECONDS = 5.0


class FakeStores:
    """Performs the actions that concern values. A store goes with its launcher, and a power cut takes late copies."""

    def __init__(self, rng: Random, tree: SimulatedTree) -> None:
        self.has_had_power_cut = False
        self._rng = rng
        self._tree = tree
        self._writes_to_run = rng.random() < 0.2
        self._copy_seconds = rng.choice([0.01, 0.5, 6.0])
        self._stores: dict[SimulatedProcess, dict[str, int]] = defaultdict(dict)  # Contents, by the extent's name.
        self._in_run: dict[str, tuple[int, float]] = {}  # The content, and when it was written.
        self._ever_in_run: set[str] = set()
        self._unkept: set[str] = set()

    def store(self, launcher: SimulatedProcess, id: int, epoch: int, size: int, keep: bool) -> bytes:
        """Store a task's result as its worker would, and return what it travels as."""
        if not size:
            return _INLINE + b"%d" % id
        file = f"{launcher.name}/{id}@{epoch}@{launcher}"
        if keep and self._writes_to_run:
            extent = Extent(file, 0, size, b"digest")
            self._write_to_run(extent.name, id)
        else:
            extent = Extent(file, 0, size, b"digest" if keep else b"", Holder(launcher.name, launcher.incarnation, ""))
            self._stores[launcher][extent.name] = id
        if not keep:
            self._unkept.add(extent.name)
        return pack_value(LargeValue(extent))

    def _write_to_run(self, name: str, content: int) -> None:
        self._in_run[name] = content, self._tree.clock.now
        self._ever_in_run.add(name)

    def load(self, value: bytes) -> int | None:
        """Return a value's content, or None if it is lost."""
        if value.startswith(_INLINE):
            return int(value[1:])
        extent = extent_of(value)
        if extent is None:
            return None
        if extent.name in self._in_run:
            return self._in_run[extent.name][0]
        if extent.holder is None:
            return None
        launcher = self._tree.incarnations[extent.holder.node][extent.holder.pid - 1]
        return self._stores[launcher].get(extent.name) if launcher.alive else None

    def lacks(self, value: bytes) -> bool:
        """Return whether a result should be in the run directory, and is not."""
        extent = extent_of(value)
        return bool(extent and extent.digest and extent.name not in self._in_run)

    def was_never_kept(self, value: bytes) -> bool:
        extent = extent_of(value)
        return bool(extent and extent.digest and extent.name not in self._ever_in_run)

    def holds_unkept_values(self) -> bool:
        return any(self._unkept & store.keys() for store in self._stores.values())

    def on_power_cut(self) -> None:
        self.has_had_power_cut = True
        synced = self._tree.clock.now - _SYNC_SECONDS
        self._in_run = {
            name: kept for name, kept in self._in_run.items() if kept[1] < synced or self._rng.random() < 0.5
        }

    # The journals.

    def journalled(self, id: int, replayed: ReplayedState | None = None) -> bytes | None:
        """Return the result of a task that has succeeded."""
        ended = (replayed or self._tree.replay()).ended.at(id)
        if ended is None or ended.failure:
            return None
        for process in self._tree.processes():
            for record in process.journal:
                if type(record) is Finished and record.epoch == ended.epoch and record.first <= id < record.end:
                    return record.values[id - record.first] if record.values else None
        return None

    def note_what_is_not_kept(self, replayed: ReplayedState) -> None:
        results = {id: self.journalled(id, replayed) for id in range(1, replayed.next_id)}
        replayed.not_kept = {id: value for id, value in results.items() if value and self.lacks(value)}

    # Actions.

    def perform(self, process: SimulatedProcess, action: e.Action) -> None:
        clock = self._tree.clock
        match action:
            case e.KeepExtents():
                for extent in action.extents:
                    clock.after(self._copy_seconds * self._rng.random(), self._keep, process, extent.name)
            case e.FreeExtents():
                for name in action.names:
                    self._stores[process].pop(name, None)
            case e.CheckKept():
                absent = {id: value for id, value in action.values.items() if self.lacks(value)}
                process.post(e.KeptChecked([id for id in action.values if id not in absent], absent))
            case e.ReadLineage():  # The records of this turn have yet to be written.
                clock.after(0.0, self._read_lineage, process, action.ids)

    def _keep(self, launcher: SimulatedProcess, name: str) -> None:
        if launcher.alive:
            assert name in self._stores[launcher], "a result was freed before it had been kept"
            self._write_to_run(name, self._stores[launcher][name])
            launcher.post(e.ExtentsKept([name]))

    def _read_lineage(self, root: SimulatedProcess, ids: list[int]) -> None:
        if not root.alive:
            return
        replayed = self._tree.replay()
        inputs = {maker for id in ids for _, each in replayed.blocks(id, id + 1) for maker, _ in each.inputs}
        tasks = (task for id in sorted(inputs.union(ids)) for task in replayed.blocks(id, id + 1))
        lineages = [e.Lineage(block, submission, self.journalled(block.first, replayed)) for block, submission in tasks]
        root.post(e.LineageRead(lineages))
