"""This module decides, for a run with no routing policy, which child gets how many tasks, and which gives some back.

It does for whole shapes what policies.Adaptive does for one block at a time, and is faster.
"""

import math
from typing import Literal

from covey.core.children.record import ChildRecord
from covey.model.apportion import apportion
from covey.model.task_spec import Needs

Delivery = Literal["push", "prefetch", "idle_only"]
"""How many tasks a child may get: its whole share at once; a few more than it can start; or only what it can start."""

_MOST_ROUNDS = 32
_LEAST_STRIPE = 1024  # in tasks


def share_out(
    needs: Needs, count: int, priority: float, children: list[ChildRecord], delivery: Delivery
) -> list[tuple[ChildRecord, int]]:
    """Return children with how many tasks each gets. Idle cores are filled first, the least loaded child's first."""
    if len(children) == 1 and delivery == "push":
        return [(children[0], count)]
    children = sorted(children, key=lambda child: child.load.utilisation(needs))
    to_start = apportion(count, [child.load.idle_slots(needs) for child in children], capped=True)
    shares = [(child, share) for child, share in zip(children, to_start, strict=True) if share]
    left = count - sum(to_start)
    if not left or delivery == "idle_only":
        return shares
    if delivery == "push":
        return shares + _deal_in_stripes(needs, left, children)
    rooms = [prefetch_room(child, needs, priority, given) for child, given in zip(children, to_start, strict=True)]
    to_wait = apportion(left, rooms, capped=True)
    return shares + [(child, share) for child, share in zip(children, to_wait, strict=True) if share]


def _deal_in_stripes(needs: Needs, count: int, children: list[ChildRecord]) -> list[tuple[ChildRecord, int]]:
    """Divide tasks that must wait among children, of which the least loaded comes first.

    Large shares are dealt in several rounds, so that tasks start in about the order of their ids, whoever gets them.
    A few tasks go to only some children if all have much to do, so that a stream of submissions is not cut into crumbs.
    """
    least = min(_LEAST_STRIPE, children[0].load.waiting(needs) // 8) or 1
    children = children[: math.ceil(count / least)]
    shares = apportion(count, [child.subtree.slots(needs) or 1 for child in children], capped=False)
    rounds = min(_MOST_ROUNDS, max(shares) // _LEAST_STRIPE) or 1
    return [
        (child, stripe)
        for number in range(rounds)
        for child, share in zip(children, shares, strict=True)
        if (stripe := (share + number) // rounds)
    ]


def prefetch_room(child: ChildRecord, needs: Needs, priority: float, given: int = 0) -> int:
    """Return how many more such tasks a child that pulls will take, beyond those just `given`.

    It has enough to fill its cores twice, and what it has asked for. The rest can still go to a faster node.
    """
    slots = child.subtree.slots(needs) or 1
    limit = 2 * slots + child.load.prefetch_target
    lowest, highest = child.load.priorities.get(needs, (priority, priority))
    if priority > lowest:  # These must not wait until what they outrank is used up, so they have a limit of their own.
        limit *= 2
    room = limit - child.load.assigned.get(needs, 0) - given
    return max(room, slots if priority > highest else 0)


def choose_donors(needs: Needs, count: int, children: list[ChildRecord]) -> list[tuple[ChildRecord, int]]:
    """Return children with how many tasks each is to give back, for at least `count` in all if that is possible.

    Those with the most waiting give first. Each gives half, or all if it can no longer run them.
    """
    donors = []
    for child in sorted(children, key=lambda child: -child.load.waiting(needs)):
        waiting = child.load.waiting(needs)
        if count <= 0 or not waiting:
            break
        share = (waiting + 1) // 2 if child.subtree.slots(needs) else waiting
        donors.append((child, share))
        count -= share
    return donors
