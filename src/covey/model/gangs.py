"""How a task that has several nodes, or whole ones, is divided among them."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Needs
from covey.model.units import show_size


def needs_gang(needs: Needs) -> bool:
    """Other tasks get one only if no single node can hold their ranks."""
    return bool(needs.nodes or needs.spread)


def _one_rank(needs: Needs) -> Needs:
    return Needs(needs.cores, needs.gpus, needs.memory, site=needs.site)


def _seats(needs: Needs) -> list[Needs]:
    return [replace(_one_rank(part), ranks=1, site=needs.site) for part in needs.parts for _ in range(part.nodes or 1)]


def parts_of(needs: Needs, ranks: Iterable[int]) -> list[Needs]:
    """What each member books, given its ranks."""
    whole = int(bool(needs.nodes) and not needs.spread)
    return _seats(needs) or [Needs(needs.cores, needs.gpus, needs.memory, count, whole) for count in ranks]


def divide(needs: Needs, free: Sequence[Capacity | None]) -> dict[int, int] | None:
    """Each member's position and ranks, on nodes that have this much free. The earlier a node, the more preferred."""
    if not needs.parts:
        rank = _one_rank(needs)
        return _divide(needs, [capacity.slots(rank) if capacity else 0 for capacity in free])
    seats, left = _seats(needs), {at: capacity for at, capacity in enumerate(free) if capacity}
    places = {}
    for number, seat in sorted(enumerate(seats), key=lambda item: (-item[1].gpus, -item[1].cores, -item[1].memory)):
        if (at := next((at for at, capacity in left.items() if capacity.slots(seat)), None)) is None:
            return None
        places[number] = at
        del left[at]
    return {places[number]: 1 for number in range(len(seats))}


def _divide(needs: Needs, rooms: Sequence[int]) -> dict[int, int] | None:
    usable = [at for at, room in enumerate(rooms) if room]
    wanted = needs.ranks or needs.nodes or 1
    if not needs.nodes:
        shares, left = {}, wanted
        for at in [at for at in usable if rooms[at] >= wanted][:1] or usable:
            shares[at] = min(left, rooms[at])
            if not (left := left - shares[at]):
                return shares
        return None
    even = -(-wanted // needs.nodes)
    chosen = sorted(usable, key=lambda at: -min(rooms[at], even))[: needs.nodes]
    if sum(rooms[at] for at in chosen) < wanted:
        chosen = sorted(usable, key=lambda at: -rooms[at])[: needs.nodes]
    if not len(chosen) == needs.nodes <= wanted <= sum(rooms[at] for at in chosen):
        return None
    shares = dict.fromkeys(chosen, 0)
    for done, at in enumerate(sorted(chosen, key=lambda at: (rooms[at], -at))):
        shares[at] = min(rooms[at], wanted // (needs.nodes - done))
        wanted -= shares[at]
    return shares if needs.ranks else dict.fromkeys(chosen, 0)


def count_slots(needs: Needs, capacities: Mapping[Capacity, int]) -> int:
    """About how many such tasks can run at once on these nodes, alone or in teams. It is 0 only if none can."""
    if not needs_gang(needs):
        alone = sum(capacity.slots(needs) * count for capacity, count in capacities.items())
        if alone or needs.ranks < 2:
            return alone
    if needs.parts:
        nodes = [capacity for capacity, count in capacities.items() for _ in range(count)]
        return len(nodes) // len(shares) if (shares := divide(needs, nodes)) else 0
    rank = _one_rank(needs)
    rooms = [room for c, count in capacities.items() if (room := c.slots(rank)) for _ in range(count)]
    if _divide(needs, rooms) is None:
        return 0
    whole = needs.nodes and not needs.spread
    return max(1, len(rooms) // needs.nodes if whole else sum(rooms) // (needs.ranks or needs.nodes or 1))


def why_unfit(needs: Needs, groups: Sequence[Mapping[Capacity, int]]) -> str:
    """Name the resource that keeps a task off each of these groups of nodes. No task spans two groups."""
    sites = {capacity.site for group in groups for capacity in group}
    if needs.site and needs.site not in sites:
        return f"needs site={needs.site}, and the run has only {', '.join(sorted(sites))}"
    groups = [{c: count for c, count in group.items() if needs.site in ("", c.site)} for group in groups]
    cores, gpus, memory = (max(c.amounts[n] for group in groups for c in group) for n in range(3))
    if needs.parts:
        return f"needs {len(_seats(needs))} nodes for its parts, and no allocation has so many that are large enough"
    if needs.gpus > gpus:
        return f"needs gpus={needs.gpus / GPU:g}, and no node has {f'more than {gpus // GPU}' if gpus else 'any'}"
    if needs.cores > cores:
        return f"needs cores={needs.cores}, and no node has more than {cores}"
    if needs.memory > memory:
        return f"needs memory={show_size(needs.memory)}, and no node has more than {show_size(memory)}"
    if not any(count_slots(_one_rank(needs), group) for group in groups):
        return "no one node has the cores, gpus and memory that it needs together"
    if 0 < needs.ranks < needs.nodes:
        return f"needs nodes={needs.nodes} for only {needs.ranks} ranks; ranks counts those on all nodes"
    if needs.nodes > (most := max(sum(group.values()) for group in groups)):
        return f"needs nodes={needs.nodes}, and no allocation has more than {most}"
    where = f"{needs.nodes} node{'s' * (needs.nodes > 1)}" if needs.nodes else "the nodes of one allocation"
    for name, amount, alone in (
        ("cores", needs.cores * needs.ranks, replace(needs, gpus=0, memory=0)),
        ("gpus", f"{needs.gpus * needs.ranks / GPU:g}", replace(needs, memory=0)),
        ("memory", show_size(needs.memory * needs.ranks), needs),
    ):
        if needs.ranks and not any(count_slots(alone, group) for group in groups):
            return f"needs {name}={amount} for its {needs.ranks} ranks, which {where} cannot give"
    return f"needs {where} with its cores, gpus and memory, and no allocation has so many"
