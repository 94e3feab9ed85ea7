"""When tasks became ready, the longest chain of dependencies, and what idle cores were waiting for."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from math import inf
from operator import sub
from typing import NamedTuple

from covey.model.task_spec import Span
from covey.report.series import Series, summed
from covey.report.timeline import TimedAttempts
from covey.report.utilisation import Account, Piece


class Link(NamedTuple):
    """A task at the end of a chain."""

    length: float  # of the whole chain: the sum of its tasks' durations
    id: int
    start: float
    end: float


_NONE = Link(0.0, 0, 0.0, 0.0)


class Chains:
    """Sets each piece's `ready`. A piece starts after its dependencies, so that order finds them settled."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._before: dict[Piece, Link] = {}
        self._known: dict[Span, tuple[float, Link]] = {}
        lasts = {stretch.first: (stretch, piece) for stretch, piece in _by_epoch(account)}
        self._lasts = [lasts[first] for first in sorted(lasts)]
        self._firsts = sorted(lasts)
        for piece in sorted(account.pieces, key=lambda piece: piece.first_start):
            piece.ready = account.chronicle.submitted_at(piece.first)
            for span in piece.after:
                ended, link = self._known.get(span) or self._known.setdefault(span, self._over(*span))
                piece.ready = max(piece.ready, ended)
                self._before[piece] = max(link, self._before.get(piece, _NONE))
            piece.ready = min(piece.ready, piece.first_start)

    def longest(self) -> list[Link]:
        """From its first task to its last."""
        chain, link = {}, self._over(1, self._account.chronicle.history.next_id)[1]
        while link.id and link.id not in chain:
            chain[link.id] = link
            link = self._before.get(self._account.piece_of(link.id), _NONE)
        return list(reversed(chain.values()))

    def _over(self, first: int, end: int) -> tuple[float, Link]:
        """When these tasks had all ended, and the longest chain that ends in one of them."""
        ended, best, count = 0.0, _NONE, 0
        for whole, piece in self._lasts[max(0, bisect_right(self._firsts, first) - 1) : bisect_left(self._firsts, end)]:
            if whole.end <= first:
                continue
            stretch = whole.part(first, end)
            ends, base = stretch.ends, self._before.get(piece, _NONE).length
            count += 0 if stretch.running else len(ends)
            ended = max(ended, ends[-1])
            if base + ends[-1] - stretch.start > best.length:
                starts = [stretch.start, *ends[:-1]]
                durations = list(map(sub, ends, starts))
                at = durations.index(max(durations))
                best = max(best, Link(base + durations[at], stretch.first + at, starts[at], ends[at]))
        return ended if count >= end - first else inf, best


def _by_epoch(account: Account) -> list[tuple[TimedAttempts, Piece]]:
    """A task's last attempt comes last, and of its copies the one that it waited for longest."""
    stretches = account.stretches
    if account.chronicle.archive.lineups:
        needed = (each for each in stretches if not account.chronicle.is_surplus(each[0]))
        stretches = sorted(needed, key=lambda each: (each[0].running, not each[0].failure, each[0].ends[-1]))
    return sorted(stretches, key=lambda each: each[0].epoch)


class Idleness:
    """The core seconds in which nothing ran, by what the run was doing then.

    `ready`: some task could have started, had it fitted or got there. `blocked`: all that waited had dependencies.
    `tail`: nothing waited, and some tasks ran. `empty`: the run had no task.
    """

    def __init__(self, account: Account) -> None:
        axis, chronicle = account.axis, account.chronicle
        ready, blocked = Series(), Series()
        given_up: dict[Piece, float] = {}
        for time, verdict in chronicle.verdicts:
            first = verdict.first
            while first < verdict.end:
                given_up[piece := account.piece_of(first)] = time
                first = piece.end
        for piece in account.pieces:
            until = piece.last_start
            if piece.started < piece.end - piece.first:
                unended = chronicle.history.ended.gaps(piece.first, piece.end)
                until = inf if unended else max(until, given_up.get(piece, 0.0))
            submitted, since = axis.at(chronicle.submitted_at(piece.first)), axis.at(min(piece.ready, until))
            blocked.add(min(submitted, since), since, 1)
            ready.add(since, axis.at(until), 1)
        self.seconds = dict.fromkeys(("ready", "blocked", "tail", "empty"), 0.0)
        tails = []
        busy = summed(account.busy_cores.values())
        for cores, used, has_ready, has_blocked in zip(
            account.cores, busy, ready.values(), blocked.values(), strict=True
        ):
            rest = idle = max(0.0, cores - used) * axis.step
            for reason, share in ("ready", has_ready), ("blocked", has_blocked):
                self.seconds[reason] += (part := min(rest, idle * share))
                rest -= part
            self.seconds["tail" if used else "empty"] += rest
            tails.append(rest if used else 0.0)
        # Those that ran when half of the tail's idle time had passed stand for it.
        middle = bisect_left(list(accumulate(tails)), sum(tails) / 2) + 0.5
        self.stragglers = sorted(
            (each for each, _ in account.stretches if axis.at(each.start) <= middle <= axis.at(each.ends[-1])),
            key=lambda each: each.start - each.ends[-1],
        )
