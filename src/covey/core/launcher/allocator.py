"""This module decides which cores and GPUs of a node a task gets."""

from collections.abc import Sequence
from typing import NamedTuple

from covey.core.events import ResourceLease
from covey.core.launcher.free_cores import FreeCores
from covey.model.nodes import Amounts, Capacity, add_amounts
from covey.model.task_spec import GPU, Needs


class Shortages(NamedTuple):
    """Which resources a task would lack, in the order of Amounts."""

    cores: bool
    gpus: bool
    memory: bool


class NodeAllocator:
    """The free part of a node."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.free_cores = capacity.cores
        self._free_memory = capacity.memory
        self._free_gpus = [GPU] * capacity.gpus  # thousandths of each device
        self._cores = FreeCores(capacity)

    @property
    def free(self) -> Amounts:
        return self.free_cores, sum(self._free_gpus), self._free_memory

    def shortages(self, needs: Needs) -> Shortages:
        cores, gpus, memory = self.capacity.demand(needs)
        lacks_gpus = gpus > 0 and self._choose_gpus(needs) is None
        return Shortages(cores > self.free_cores, lacks_gpus, memory > self._free_memory)

    def allocate(self, needs: Needs) -> ResourceLease | None:
        """Take all that a task needs, or nothing if something is short."""
        cores, gpus, memory = self.capacity.demand(needs)
        if cores > self.free_cores or memory > self._free_memory:
            return None
        devices = self._choose_gpus(needs) if gpus else ()
        if devices is None:
            return None
        share = gpus // len(devices) if devices else 0
        for device in devices:
            self._free_gpus[device] -= share
        self._free_memory -= memory
        self.free_cores -= cores
        return ResourceLease(self._cores.take(cores, devices), devices, share, memory)

    def release(self, lease: ResourceLease) -> None:
        self._cores.release(lease.cores)
        for device in lease.gpus:
            self._free_gpus[device] += lease.share
        self.free_cores += len(lease.cores)
        self._free_memory += lease.memory

    def would_fit_beside(self, leases: list[ResourceLease], needs: Needs) -> bool:
        """Tell whether a task would fit if these were the only leases."""
        cores, gpus, memory = self.capacity.demand(needs)
        leased_cores, _, leased_memory = add_amounts(map(amounts_of, leases))
        if cores > self.capacity.cores - leased_cores or memory > self.capacity.memory - leased_memory:
            return False
        free_gpus = [GPU] * self.capacity.gpus
        for lease in leases:
            for device in lease.gpus:
                free_gpus[device] -= lease.share
        share = _gpu_share(needs)
        return not gpus or sum(free_gpus[device] // share for device in self._gpus_for(needs)) * share >= gpus

    def check(self, leases: list[ResourceLease]) -> None:
        """Assert that these leases and the free part add up to the node."""
        cores = [core for lease in leases for core in lease.cores]
        assert len(cores) == len(set(cores)), "a core is booked twice"
        leased = add_amounts(map(amounts_of, leases))
        assert min(self.free) >= 0 and add_amounts((leased, self.free)) == self.capacity.amounts, (
            "resources have leaked"
        )

    def _gpus_for(self, needs: Needs) -> Sequence[int]:
        """Return the devices that a task may get. One that has the whole node gets those of every type."""
        return range(self.capacity.gpus) if needs.nodes else self.capacity.gpus_of_types(needs.gpu_types)

    def _choose_gpus(self, needs: Needs) -> tuple[int, ...] | None:
        """Return a device for each whole GPU of a task, or for each rank's fraction, or None if there are too few."""
        _, total, _ = self.capacity.demand(needs)
        share = _gpu_share(needs)
        wanted = total // share
        chosen: list[int] = []
        # Fractions fill the fullest device first, so that whole ones stay free.
        candidates = [(self._free_gpus[each], self._cores.is_crowded(each), each) for each in self._gpus_for(needs)]
        for free, _, device in sorted(candidates):
            chosen += [device] * min(free // share, wanted - len(chosen))
        return tuple(chosen) if len(chosen) * share == total else None


def _gpu_share(needs: Needs) -> int:
    """Return how many thousandths of a device a task takes at a time."""
    return GPU if needs.nodes else min(needs.gpus, GPU)


def amounts_of(lease: ResourceLease) -> Amounts:
    return len(lease.cores), len(lease.gpus) * lease.share, lease.memory
