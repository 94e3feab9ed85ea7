"""Where a run's time went. It is summed by stretch, so a batch of quick tasks costs little more than one."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf

from covey.model.task_spec import Span
from covey.report.dependencies import dependencies
from covey.report.kinds import Kind, Kinds
from covey.report.series import BINS, Axis, Series, summed
from covey.report.timeline import TimedAttempts, Timeline, holdings

ROWS = 64
"""More nodes than this share rows of the timeline."""


class Piece:
    """Consecutive tasks of one kind and one submission."""

    __slots__ = ("after", "end", "first", "first_start", "kind", "last_start", "ready", "started")

    def __init__(self, first: int, end: int, kind: Kind, after: list[Span]) -> None:
        self.first, self.end, self.kind, self.after = first, end, kind, after
        self.started = 0
        self.first_start, self.last_start = inf, 0.0
        self.ready = inf  # when its dependencies had ended


class Row:
    """Of the timeline: one node, or several."""

    def __init__(self, nodes: list[str]) -> None:
        self.nodes = nodes
        self.cores = 0
        self.present, self.busy = Series(), Series()


class Account:
    def __init__(self, chronicle: Timeline) -> None:
        self.chronicle = chronicle
        self.lives = [life for life in chronicle.lives.values() if life.capacity]
        self.axis = Axis((life.start, life.end) for life in self.lives)
        submitted = [each for _, _, each in chronicle.history.submitted]
        kinds = Kinds([block for block, _ in submitted])
        self.pieces = [
            Piece(*part, after)
            for block, tasks in submitted
            for after in [dependencies(tasks)]
            for part in kinds.split(block)
        ]
        self._firsts = [piece.first for piece in self.pieces]
        self.stretches = list(self._split([*chronicle.finished, *chronicle.unfinished()]))
        self.failures: Counter[str] = Counter()  # attempts that failed, by node
        self.causes: Counter[str] = Counter()  # attempts that did not succeed
        self.wasted = 0.0  # core seconds of attempts that did not succeed
        self.surplus = 0.0  # core seconds of copies that were not needed
        self.succeeded, self.failed = [0] * (BINS + 1), [0] * (BINS + 1)  # attempts that ended in each bin
        self._lay_out_nodes()
        self._sum_attempts()
        self.kinds = kinds.ranked()

    def piece_of(self, id: int) -> Piece:
        return self.pieces[bisect_right(self._firsts, id) - 1]

    def _split(self, stretches: list[TimedAttempts]) -> Iterator[tuple[TimedAttempts, Piece]]:
        next_id = self.chronicle.history.next_id
        for stretch in stretches:
            first, end = stretch.first, min(stretch.first + len(stretch.ends), next_id)
            while first < end:
                piece = self.piece_of(first)
                yield stretch.part(first, piece.end), piece
                first = piece.end

    def _lay_out_nodes(self) -> None:
        names = sorted({life.node for life in self.lives}, key=_naturally)
        size = -(-len(names) // ROWS) or 1
        self.rows = [Row(names[at : at + size]) for at in range(0, len(names), size)]
        self.row_of = {name: row for row in self.rows for name in row.nodes}
        gpus, ends = Series(), dict.fromkeys(names, 0.0)
        for life in sorted(self.lives, key=lambda life: life.start):
            assert life.capacity
            # An incarnation that was only paused may outlast the start of its successor.
            start, row = max(self.axis.at(life.start), ends[life.node]), self.row_of[life.node]
            end = ends[life.node] = max(start, self.axis.at(life.end))
            row.present.add(start, end, life.capacity.cores)
            row.cores = max(row.cores, life.capacity.cores)
            gpus.add(start, end, life.capacity.gpus)
        self.cores, self.gpus = summed(row.present.values() for row in self.rows), gpus.values()

    def _sum_attempts(self) -> None:
        cores: dict[Kind, Series] = defaultdict(Series)
        gpus: dict[Kind, Series] = defaultdict(Series)
        at, row_of = self.axis.at, self.row_of
        copied: set[int] = set()
        for stretch, piece in self.stretches:
            kind, ends = piece.kind, stretch.ends
            start, end, held = at(stretch.start), at(ends[-1]), 0
            for node, own_cores, own_gpus in holdings(stretch, kind.needs):
                held += own_cores
                if row := row_of.get(node):
                    row.busy.add(start, end, own_cores)
                if own_gpus:
                    gpus[kind].add(start, end, own_gpus)
            cores[kind].add(start, end, held)
            kind.add(stretch, held)
            if stretch.attempt == 1:
                piece.started += 0 if stretch.first in copied else len(ends)
                piece.first_start = min(piece.first_start, stretch.start)
                piece.last_start = max(piece.last_start, ends[-2] if len(ends) > 1 else stretch.start)
            if stretch.copy:
                copied.add(stretch.first)
            if stretch.copy and self.chronicle.is_surplus(stretch):
                self.surplus += held * (ends[-1] - stretch.start)
            elif stretch.failure:
                self.wasted += held * (ends[-1] - stretch.start)
                self.causes[stretch.failure.cause] += 1
                if stretch.has_failed:
                    self.failed[int(end)] += 1
                    self.failures[stretch.life.node] += 1
            elif int(start) == int(end):
                self.succeeded[int(end)] += 0 if stretch.running else len(ends)
            elif not stretch.running:
                self._count_ends(stretch)
        self.busy_cores = {kind: series.values() for kind, series in cores.items()}
        self.busy_gpus = {kind: series.values() for kind, series in gpus.items()}

    def _count_ends(self, stretch: TimedAttempts) -> None:
        ends, at, done = stretch.ends, self.axis.at, 0
        while done < len(ends):
            bin = int(at(ends[done]))
            upto = max(done + 1, bisect_right(ends, bin + 1.0, done, key=at))
            self.succeeded[bin] += upto - done
            done = upto


def _naturally(name: str) -> list[object]:
    """So that n2 comes before n10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
