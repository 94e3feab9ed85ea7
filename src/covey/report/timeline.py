"""A run in time: when each node was there, and every attempt that it made."""

import resource
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from time import time
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from covey.model.commands import name_of
from covey.model.journal_records import Began, Clock, CopyPlaced, Ended, Finished, Record, Submitted, Usage
from covey.model.nodes import Capacity, Node
from covey.model.task_spec import COPIES, GPU, Failure, GangMember, Needs
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader

if TYPE_CHECKING:
    from covey.client.job_chain import JobChain

_CUT_OFF = "nothing more was heard of it"


def allow_many_files() -> None:
    """Readers keep each node's journal open, and the usual soft limit is 1,024 files."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class NodeIncarnation:
    """One incarnation of a node, from its first sign of life to its last."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.capacity: Capacity | None = None  # of a launcher
        self.start = self.end = 0.0
        self.unfinished: dict[tuple[int, int], Began] = {}  # by id and epoch


class TimedAttempts(Struct, gc=False):
    """Attempts at consecutive tasks, each starting as the one before it ended."""

    life: NodeIncarnation
    first: int
    epoch: int
    attempt: int
    start: float
    ends: Sequence[float]
    failure: Failure | None = None
    usage: list[Usage | None] | None = None
    team: tuple[GangMember, ...] = ()
    running: bool = False  # so its end is the present
    copy: CopyPlaced | None = None  # if this is one of several that its task ran as
    was_cut_off: bool = False  # so its end is only its node's last sign of life

    @property
    def end(self) -> int:
        return self.first + len(self.ends)

    @property
    def has_failed(self) -> bool:
        return bool(self.failure and self.failure.cause != "cancelled" and not self.was_cut_off)

    def part(self, first: int, end: int) -> "TimedAttempts":
        low, high = max(0, first - self.first), end - self.first
        if not low and high >= len(self.ends):
            return self
        start, usage = self.ends[low - 1] if low else self.start, self.usage and self.usage[low:high]
        return TimedAttempts(
            self.life, self.first + low, self.epoch, self.attempt, start, self.ends[low:high], None, usage
        )


class Timeline:
    def __init__(self, run: RunDir) -> None:
        allow_many_files()
        self.run = run
        self.lives: dict[str, NodeIncarnation] = {}  # by journal
        self.finished: list[TimedAttempts] = []
        self.verdicts: list[tuple[float, Ended]] = []  # on tasks that did not succeed
        self._submissions: list[tuple[int, float]] = []
        self._copies: list[TimedAttempts] = []  # whose tasks are not known yet: the root's journal is read first
        self._look()
        self.archive = RunReader(run, self._observe, proving=False)
        self.history = self.archive.history
        self._place_copies()
        self._extend_lives()

    def refresh(self) -> None:
        self._look()
        self.archive.refresh()
        self._place_copies()
        self._extend_lives()

    def _look(self) -> None:
        """Before the journals are read, so that they hold all there is of a run that seems to have ended."""
        self._chained = self.run.is_chained
        self.live = bool(self.run.live_root()[1]) and not self.run.has_ended()
        self.nodes: dict[str, Node] = {node.name: node for node in self.run.nodes()}

    def awaited(self) -> str:
        """The batch job that the run waits for, if its root lives in a chain of them."""
        return self._chain.awaited() if not self.live and self.run.is_chained else ""

    def goes_on(self) -> bool:
        """As of the last refresh. A chain whose job has vanished is seen to be over at the next."""
        self.awaited()
        return self.live or self._chained

    @cached_property
    def _chain(self) -> "JobChain":
        from covey.client.job_chain import JobChain

        return JobChain(self.run)

    def _place_copies(self) -> None:
        originals = self.history.originals
        self.finished += [self._under_task(each) for each in self._copies if each.first in originals]
        self._copies = [each for each in self._copies if each.first not in originals]

    def _under_task(self, stretch: TimedAttempts) -> TimedAttempts:
        copy = self.history.originals.get(stretch.first)
        return replace(stretch, first=copy.id, copy=copy) if copy else stretch

    def _extend_lives(self) -> None:
        self.now = time()
        latest = {life.node: life for life in self.lives.values()}
        up = [name for name, node in self.nodes.items() if node.state in ("up", "quiet", "sick")]
        self._present = {latest[name] for name in up if name in latest and self.live}
        if not self.live:  # The launchers of a detached run outlive its root.
            self._present = {life for life in latest.values() if life.unfinished and self._survives(life.node)}
        for life in self._present:
            life.end = max(life.end, self.now)

    def _survives(self, node: str) -> bool:
        presence = self.run.latest(node)[1]
        return bool(presence and presence.process.is_near and presence.process.is_alive)

    def _observe(self, node: str, path: str, records: list[Record]) -> None:
        life = self.lives.get(path) or self.lives.setdefault(path, NodeIncarnation(node))
        for record in records:
            if type(record) is Finished:
                ends = record.ends if len(record.ends) < 8 else array("d", record.ends)
                first, epoch, attempt, start = record.first, record.epoch, record.attempt, record.start
                (self.finished if first < COPIES else self._copies).append(
                    TimedAttempts(life, first, epoch, attempt, start, ends, record.failure, record.usage, record.team)
                )
                life.unfinished.pop((first, epoch), None)
                if ends[-1] > life.end:
                    life.end = ends[-1]
            elif type(record) is Began:
                life.unfinished[record.id, record.epoch] = record
            elif type(record) is Clock:
                life.start, life.end = life.start or record.time, record.time
                life.capacity = life.capacity or record.capacity
            elif type(record) is Ended and record.failure:
                self.verdicts.append((life.end, record))
            elif type(record) is Submitted:
                self._submissions.append((record.first, life.end))

    def unfinished(self) -> Iterator[TimedAttempts]:
        """Attempts that are running, and those that were cut off with their node or their run."""
        for life in self.lives.values():
            for (id, epoch), began in life.unfinished.items():
                ends, running = [max(life.end, began.start)], life in self._present
                failure = None if running else Failure("lost", _CUT_OFF, node=life.node)
                stretch = TimedAttempts(
                    life,
                    id,
                    epoch,
                    began.attempt,
                    began.start,
                    ends,
                    failure,
                    None,
                    began.team,
                    running,
                    was_cut_off=not running,
                )
                if id < COPIES or id in self.history.originals:
                    yield self._under_task(stretch)

    def running(self) -> list[TimedAttempts]:
        """The oldest first."""
        return sorted((each for each in self.unfinished() if each.running), key=lambda each: each.start)

    def role(self, stretch: TimedAttempts) -> str:
        """What a copy is to its task."""
        assert stretch.copy
        rank = stretch.copy.rank
        return "a spare" if rank < 0 else f"rank {rank}" if self.archive.size(stretch.first) else "a copy"

    def is_surplus(self, stretch: TimedAttempts) -> bool:
        """A copy that did nothing wrong, of a task that has succeeded without it."""
        if not stretch.copy or stretch.has_failed or stretch.was_cut_off:
            return False
        ended, lineup = self.history.ended.at(stretch.first), self.archive.lineups[stretch.first]
        if not ended or ended.failure or stretch.copy.copy in lineup.chosen:
            return False
        retired = lineup.retired.get(stretch.copy.copy)  # A value that came before the end was a vote in a quorum.
        return not retired or retired.value is None

    def submitted_at(self, id: int) -> float:
        return self._submissions[bisect_right(self._submissions, (id, float("inf"))) - 1][1]

    def name(self, id: int) -> str:
        found = self.history.submitted.at(id)  # A launcher's journal may have been read later than the root's.
        return name_of(found[0], id - found[0].first) if found else ""

    def needs(self, id: int) -> Needs:
        found = self.history.submitted.at(id)
        return found[0].template.needs if found else Needs()


def holdings(stretch: TimedAttempts, needs: Needs) -> list[tuple[str, int, float]]:
    """The nodes that these attempts were on, each with the cores and GPUs that they held there."""
    if stretch.team:
        share = needs.gpus / GPU if 0 < needs.gpus < GPU and (needs.spread or not needs.nodes) else 1
        return [(member.node, member.cores, len(member.gpus) * share) for member in stretch.team]
    cores, gpus, _ = (stretch.life.capacity or Capacity(1)).demand(needs)
    return [(stretch.life.node, cores, gpus / GPU)]
