"""Which cores and GPUs of a node a task gets, and which tasks may pass one that has to wait."""

from bisect import insort
from collections.abc import Iterable

from covey.core.events import ResourceLease
from covey.model.nodes import Amounts, Capacity
from covey.model.task_spec import GPU, Needs


class NodeAllocator:
    """The free part of a node."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.cores = capacity.cores
        self.memory = capacity.memory
        self._gpus = [GPU] * capacity.gpus
        sizes = capacity.domains or (capacity.cores,)
        self._domain_of = [domain for domain, size in enumerate(sizes) for _ in range(size)]
        self._domains: list[list[int]] = [[] for _ in sizes]
        for core, domain in enumerate(self._domain_of):
            self._domains[domain].append(core)

    @property
    def free(self) -> Amounts:
        return self.cores, sum(self._gpus), self.memory

    def lacks(self, needs: Needs) -> tuple[bool, bool, bool]:
        """Whether cores, GPUs and memory are short."""
        cores, gpus, memory = self.capacity.demand(needs)
        return cores > self.cores, gpus > 0 and self._choose_gpus(needs) is None, memory > self.memory

    def book(self, needs: Needs) -> ResourceLease | None:
        cores, gpus, memory = self.capacity.demand(needs)
        if cores > self.cores or memory > self.memory:
            return None
        devices = self._choose_gpus(needs) if gpus else ()
        if devices is None:
            return None
        share = gpus // len(devices) if devices else 0
        for device in devices:
            self._gpus[device] -= share
        self.memory -= memory
        self.cores -= cores
        return ResourceLease(self._take_cores(cores), devices, share, memory)

    def release(self, booking: ResourceLease) -> None:
        for core in booking.cores:
            insort(self._domains[self._domain_of[core]], core)
        for device in booking.gpus:
            self._gpus[device] += booking.share
        self.cores += len(booking.cores)
        self.memory += booking.memory

    def _take_cores(self, count: int) -> tuple[int, ...]:
        """From the fullest domain that holds them all, which keeps whole domains for wide tasks."""
        taken: list[int] = []
        while count:
            domain = self._domains[0]
            if len(self._domains) > 1:
                enough = [cores for cores in self._domains if len(cores) >= count]
                domain = min(enough, key=len) if enough else max(self._domains, key=len)
            part = domain[:count]
            del domain[:count]
            taken += part
            count -= len(part)
        return tuple(taken)

    def _choose_gpus(self, needs: Needs) -> tuple[int, ...] | None:
        total = self.capacity.demand(needs)[1]
        share = GPU if needs.nodes else min(needs.gpus, GPU)
        chosen: list[int] = []
        # Fractions fill the fullest device first, so that whole ones stay free.
        for left, device in sorted((left, device) for device, left in enumerate(self._gpus)):
            chosen += [device] * min(left // share, total // share - len(chosen))
        return tuple(chosen) if len(chosen) * share == total else None


class BackfillReservation:
    """Protects the first task in the queue that does not fit.

    Another task may pass it if it will be over before the first could possibly start, or if it uses only what the
    first will not need, in whatever order the running tasks end.
    """

    def __init__(
        self, pool: NodeAllocator, needs: Needs, running: Iterable[tuple[float, ResourceLease]], now: float
    ) -> None:
        """`running` gives each booking with the time when it is expected back; unknown counts as now."""
        self._capacity = pool.capacity
        demand, lacks, free = pool.capacity.demand(needs), pool.lacks(needs), list(pool.free)
        held = sorted((due, (len(b.cores), len(b.gpus) * b.share, b.memory)) for due, b in running)

        # Some holder of a scarce resource must end first, and gives back all else that it holds.
        holders = [amounts for _, amounts in held if amounts[lacks.index(True)]]
        self._spare = [
            0 if lacks[n] else free[n] - demand[n] + min((amounts[n] for amounts in holders), default=0)
            for n in range(3)
        ]
        if demand[1]:  # Thousandths that add up need not lie on the right devices, so none are spare.
            self._spare[1] = 0
        self._time_left = 0.0
        for due, amounts in held:
            if all(have >= need for have, need in zip(free, demand, strict=True)):
                break
            free = [have + back for have, back in zip(free, amounts, strict=True)]
            self._time_left = due - now

    def spares(self, needs: Needs) -> bool:
        """Take what this task needs from the spare part, if it is there."""
        left = [spare - need for spare, need in zip(self._spare, self._capacity.demand(needs), strict=True)]
        if min(left) < 0:
            return False
        self._spare = left
        return True

    def outlasts(self, duration: float | None) -> bool:
        return duration is not None and duration <= self._time_left
