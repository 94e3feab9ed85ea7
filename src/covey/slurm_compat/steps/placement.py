"""Where a step's tasks go within what its job holds."""

from collections.abc import Sequence
from itertools import count, islice
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode
from covey.model.slurm_job import JobPart, deal
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resources import ResourceRequest


class FreeResources:
    """What no step has of one seat. Cores and GPUs are positions among the seat's."""

    def __init__(self, seat: JobNode, part: JobPart) -> None:
        self.seat = seat
        self.cores, self.gpus = list(range(seat.member.cores)), list(range(len(seat.member.gpus)))
        self.memory = part.memory or 1 << 40


class StepShare(NamedTuple):
    """What a step has on one node."""

    room: FreeResources
    ranks: list[int]
    cores: list[int]
    gpus: list[int]
    memory: int

    def take(self) -> None:
        room = self.room
        room.cores = [core for core in room.cores if core not in self.cores]
        room.gpus = [gpu for gpu in room.gpus if gpu not in self.gpus]
        room.memory -= self.memory

    def give_back(self) -> None:
        room = self.room
        room.cores, room.gpus = sorted(room.cores + self.cores), sorted(room.gpus + self.gpus)
        room.memory += self.memory


def lay_out(ask: ResourceRequest, rooms: Sequence[FreeResources], job: int) -> list[StepShare]:
    """Raises SlurmError if the step does not fit in these rooms."""
    refusal = f"Unable to create step for job {job}"
    options, names = ask.options, [room.seat.name for room in rooms]
    if ask.nodes > len(rooms):
        raise SlurmError(f"Only allocated {len(rooms)} nodes asked for {ask.nodes}")
    if outside := [name for name in ask.named if name not in names]:
        raise SlurmError(f"{refusal}: Requested node configuration is not available: the job has no {outside[0]}")
    exact = bool(options.keys() & {"exact", "exclusive"} or ask.cpus) and "whole" not in options
    allowed = [room for room in rooms[int(options.get("relative", 0)) :] if room.seat.name not in ask.excluded]
    slots = {room: n for room in allowed if (n := _slots(ask, room, exact))}
    least = max(1, ask.nodes, len(ask.named))
    tasks = ask.tasks or least * (ask.per_node or 1)
    least, most = min(least, tasks), min(tasks, max(least, ask.most_nodes or len(rooms)))
    first = [room for room in slots if room.seat.name in ask.named]
    others = [room for room in slots if room.seat.name not in ask.named]
    choices = (
        (first + order)[:nodes]
        for nodes in range(least, most + 1)
        for order in (others, sorted(others, key=lambda room: -slots[room]))
    )
    enough = (each for each in choices if len(each) >= least and sum(slots[room] for room in each) >= tasks)
    if not (chosen := next(enough, None)) or len(first) < len(ask.named):
        short = "Invalid generic resource (gres) specification" if _lacks_gpus(ask, rooms, tasks) else ""
        short = short or ("Memory specification can not be satisfied" if ask.megabytes(1, 0) > rooms[0].memory else "")
        raise SlurmError(f"{refusal}: {short or 'More processors requested than permitted'}")
    chosen.sort(key=rooms.index)
    way = options.get("distribution", "block").lower()
    counts = deal(tasks, [min(slots[room], max(1, len(room.cores))) for room in chosen])
    asked = ask.gpus_on(counts) if options.keys() & {"gres", "gpus", "gpus-per-node", "gpus-per-task"} else None
    slices = []
    for at, (room, ranks) in enumerate(zip(chosen, _ranks(way, counts), strict=True)):
        cores = room.cores[: len(ranks) * (ask.cpus or 1)] if exact else room.cores
        gpus = room.gpus[: asked[at]] if asked else room.gpus
        if asked and len(gpus) < asked[at]:
            raise SlurmError(f"{refusal}: Invalid generic resource (gres) specification")
        slices.append(StepShare(room, ranks, list(cores), list(gpus), ask.megabytes(len(cores), len(gpus))))
    return slices


def _lacks_gpus(ask: ResourceRequest, rooms: Sequence[FreeResources], tasks: int) -> bool:
    held = [len(room.gpus) for room in rooms]
    return ask.gpus_per_node > max(held) or max(ask.gpus, ask.gpus_per_task * tasks) > sum(held)


def _slots(ask: ResourceRequest, room: FreeResources, exact: bool) -> int:
    """A step that does not ask for exact amounts takes all that the job has on its nodes."""
    member, cpus = room.seat.member, ask.cpus or 1
    all_gpus = not ask.options.keys() & {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
    if (not exact and len(room.cores) < member.cores) or (all_gpus and len(room.gpus) < len(member.gpus)):
        return 0
    if len(room.gpus) < max(ask.gpus_per_node, bool(ask.gpus)) or ask.megabytes(cpus, 0) > room.memory:
        return 0
    slots = 1 << 30 if "overcommit" in ask.options and room.cores else len(room.cores) // cpus
    slots = min(slots, len(room.gpus) // ask.gpus_per_task) if ask.gpus_per_task else slots
    slots = min(slots, room.memory // (ask.memory[1] * cpus)) if ask.memory[1] else slots
    return min(slots, ask.per_node or slots)


def _ranks(way: str, counts: list[int]) -> list[list[int]]:
    """Each node's. They are dealt in blocks, which are as large as can be unless the way is cyclic or plane."""
    plane = way.removeprefix("plane=").partition(":")[0].partition(",")[0]
    size = int(plane) if plane.isdecimal() else 1 if plane == "cyclic" else max(counts)
    numbers, total = count(), sum(counts)
    ranks: list[list[int]] = [[] for _ in counts]
    while sum(map(len, ranks)) < total:
        for own, wanted in zip(ranks, counts, strict=True):
            own += islice(numbers, min(size, wanted - len(own)))
    return ranks
