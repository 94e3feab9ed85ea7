"""Nodes: what they have, and the tree that they form."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from covey.model.task_spec import GPU, Data, Needs
from covey.stored import stored_name

Amounts = tuple[int, int, int]
"""Cores, thousandths of a GPU, and bytes of memory."""

NodeState = Literal["starting", "up", "quiet", "lost", "sick", "stopped"]
Vendor = Literal["", "nvidia", "amd", "intel"]
MASKS: dict[Vendor, str] = {
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "amd": "ROCR_VISIBLE_DEVICES",
    "intel": "ZE_AFFINITY_MASK",
}
ROOT = "root"
VOLUNTEER = "volunteer"
"""The site of every machine that has joined by ticket."""

FANOUT = 96
"""By default a tree is deep enough that no manager has more children than this."""


@stored_name
class Capacity(Data, cache_hash=True):
    cores: int
    gpus: int = 0
    memory: int = 0
    domains: tuple[int, ...] = ()  # how many of the cores, taken in order, lie in each NUMA domain
    site: str = ""
    runs_mpi: bool = True  # whether it can start tasks that have ranks

    @property
    def amounts(self) -> Amounts:
        return self.cores, self.gpus * GPU, self.memory

    def demand(self, needs: Needs) -> Amounts:
        """What one task takes from this node."""
        if needs.nodes and not needs.spread:
            return self.amounts
        ranks = needs.ranks or 1
        return needs.cores * ranks, needs.gpus * ranks, needs.memory * ranks

    def slots(self, needs: Needs) -> int:
        """How many such tasks this node can run at once."""
        count = self.cores // needs.cores if needs.site in ("", self.site) else 0
        if needs.gpus:
            whole = needs.gpus >= GPU
            count = min(count, self.gpus * GPU // needs.gpus if whole else self.gpus * (GPU // needs.gpus))
        if needs.memory:
            count = min(count, self.memory // needs.memory)
        if needs.ranks:
            count = count // needs.ranks if self.runs_mpi and self.site != VOLUNTEER else 0
        return min(count, needs.nodes == 1) if needs.nodes else count


BOUNDLESS = Capacity(1 << 16, 1 << 10, 1 << 46)
"""Stands for what is not known of a node until its launcher has looked."""


class Hardware(Data):
    """A node's capacity, and the devices behind it."""

    capacity: Capacity
    cpus: tuple[int, ...] = ()  # the CPU behind each core; empty if tasks are not pinned
    gpus: tuple[str, ...] = ()  # each GPU as its vendor's mask names it
    vendor: Vendor = ""


class TreeSpec(Data):
    """A subtree to start: a launcher if it has hardware, and otherwise a manager."""

    name: str
    hardware: Hardware | None = None
    children: tuple["TreeSpec", ...] = ()
    host: str = ""  # of its allocation; empty for this machine

    def walk(self) -> Iterator["TreeSpec"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Node(Data):
    """What the root knows of one member of the tree."""

    name: str
    role: Literal["root", "manager", "launcher"]
    host: str = ""
    pid: int | None = None
    parent: str | None = None
    state: NodeState = "starting"
    capacity: Capacity | None = None
    ends: float | None = None  # when its launcher stops work, because the allocation is about to end
    speed: float = 0  # of one core, if it was measured. See system/speed.py.


def default_depth(nodes: int) -> int:
    return 1 if nodes <= FANOUT else 2 if nodes <= FANOUT**2 else 3


def plan_tree(launchers: Sequence[TreeSpec], depth: int, name: str = ROOT) -> TreeSpec:
    """Put `depth` levels of managers, the top one included, above the launchers."""
    if depth <= 1:
        return TreeSpec(name, None, tuple(launchers), launchers[0].host if launchers else "")
    count = len(launchers)
    width = math.ceil(count ** (1 / depth) - 1e-9)
    prefix = "m" if name == ROOT else f"{name}-"
    shares = [launchers[count * n // width : count * (n + 1) // width] for n in range(width)]
    children = tuple(plan_tree(part, depth - 1, f"{prefix}{n}") for n, part in enumerate(shares, 1))
    return TreeSpec(name, None, children, launchers[0].host if launchers else "")
