"""Which child gets how many of the waiting tasks of one shape, and which child gives some back."""

from covey.core.manager.child import ChildRecord
from covey.model.apportion import apportion
from covey.model.task_spec import Needs


def share_out(
    needs: Needs, count: int, priority: float, children: list[ChildRecord], push: bool, lean: bool = False
) -> list[tuple[ChildRecord, int]]:
    """Fill idle cores first, the least loaded child's before the others'. Then stock the children up.

    A manager is pushed its whole share at once. A launcher pulls: it holds enough to fill its cores twice, and
    what its appetite asks for, so that the rest can still go to whichever node turns out to be faster.
    If `lean`, it holds only what it can start.
    """
    if len(children) == 1 and push:
        return [(children[0], count)]
    children = sorted(children, key=lambda child: child.use(needs))
    idle = apportion(count, [child.spare(needs) for child in children], capped=True)
    if push:
        stock = apportion(count - sum(idle), [child.slots(needs) or 1 for child in children], capped=False)
    elif lean:
        stock = [0] * len(children)
    else:
        rooms = [room_of(child, needs, priority, given) for child, given in zip(children, idle, strict=True)]
        stock = apportion(count - sum(idle), rooms, capped=True)
    return [(child, n) for counts in (idle, stock) for child, n in zip(children, counts, strict=True) if n]


def room_of(child: ChildRecord, needs: Needs, priority: float, given: int) -> int:
    slots = child.slots(needs) or 1
    stock = 2 * slots + child.appetite
    low, high = child.priorities.get(needs, (priority, priority))
    # What outranks the child's stock must not wait for that stock to be used up, so it gets a stock of its own.
    room = (2 * stock if priority > low else stock) - child.held.get(needs, 0) - given
    return max(room, slots if priority > high else 0)


def choose_donors(needs: Needs, count: int, children: list[ChildRecord]) -> list[tuple[ChildRecord, int]]:
    """Take at least `count` tasks if possible, from those with the most waiting, and half of what each has."""
    donors = []
    for child in sorted(children, key=lambda child: -child.surplus(needs)):
        surplus = child.surplus(needs)
        if count <= 0 or not surplus:
            break
        donors.append((child, (surplus + 1) // 2 if child.slots(needs) else surplus))
        count -= donors[-1][1]
    return donors
