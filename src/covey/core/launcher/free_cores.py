"""This module chooses which of a node's free cores a task gets. To the scheduler, each hardware thread is a core.

- A second thread of a physical core is taken only when no physical core is idle.
- Within that rule, a GPU's task gets the GPU's own cores, and then others of its NUMA domain.
- Any other task stays within one domain if it can, and leaves whole domains for wide tasks.

`Capacity` says how the cores are numbered.
"""

from bisect import insort
from collections.abc import Sequence

from covey.model.nodes import Capacity


class FreeCores:
    """The cores of one node that no task has."""

    def __init__(self, capacity: Capacity) -> None:
        sizes = capacity.domains or (capacity.cores,)
        self._domain_of: list[int] = []  # by core
        self._threads_of: list[range] = []  # by core: all the threads of its physical core
        self._idle: list[list[int]] = []  # by domain, sorted: the first thread of each physical core that is unused
        self._spare: list[list[int]] = [[] for _ in sizes]  # the same for the free threads of the others
        for domain, (size, physical) in enumerate(zip(sizes, capacity.physical_cores or sizes, strict=True)):
            first = len(self._domain_of)
            self._domain_of += [domain] * size
            self._threads_of += [range(first + n % physical, first + size, physical) for n in range(size)]
            self._idle.append(list(range(first, first + physical)))
        self._has_threads = bool(capacity.physical_cores)
        self._gpu_domains = capacity.gpu_domains
        self._own_cores = [self._share_of_domain(gpu) for gpu in range(len(capacity.gpu_domains))]

    def _share_of_domain(self, gpu: int) -> set[int]:
        """Divide a domain's cores among its GPUs in order, which gives each die of an MI250X its own L3 cache."""
        domain = self._gpu_domains[gpu]
        if domain is None:
            return set()
        cores = self._idle[domain]
        position, count = self._gpu_domains[:gpu].count(domain), self._gpu_domains.count(domain)
        share = cores[len(cores) * position // count : len(cores) * (position + 1) // count]
        return {thread for core in share for thread in self._threads_of[core]}

    def is_crowded(self, gpu: int) -> bool:
        """Tell whether a GPU is known to have no idle core in its domain."""
        domain = self._gpu_domains[gpu] if self._gpu_domains else None
        return domain is not None and not self._idle[domain]

    def take(self, count: int, gpus: Sequence[int]) -> tuple[int, ...]:
        """Take cores for a task that has these GPUs. Equal parts of the result, in order, belong to each of those."""
        if gpus and self._gpu_domains:
            return self._take_near(count, gpus)
        taken = self._take_from(self._idle, count)
        if len(taken) < count:
            taken += self._take_from(self._spare, count - len(taken))
            taken.sort(key=self._physical_core)  # Ranks divide them in order, and should not share physical cores.
        return tuple(taken)

    def release(self, cores: Sequence[int]) -> None:
        for core in cores:
            domain = self._domain_of[core]
            if not self._has_threads:
                insort(self._idle[domain], core)
                continue
            spare, threads = self._spare[domain], self._threads_of[core]
            insort(spare, core)
            if all(thread in spare for thread in threads):
                for thread in threads:
                    spare.remove(thread)
                insort(self._idle[domain], threads[0])

    def _physical_core(self, core: int) -> int:
        return self._threads_of[core][0]

    def _take_from(self, domains: list[list[int]], count: int) -> list[int]:
        """Take up to so many cores, from the fullest domain that has enough or else from the emptiest ones."""
        taken: list[int] = []
        while count and any(domains):
            free = domains[0]
            if len(domains) > 1:
                enough = [cores for cores in domains if len(cores) >= count]
                free = min(enough, key=len) if enough else max(domains, key=len)
            part = free[:count]
            del free[:count]
            taken += part
            count -= len(part)
        if self._has_threads and domains is self._idle:
            self._make_siblings_spare(taken)
        return taken

    def _make_siblings_spare(self, first_threads: list[int]) -> None:
        for core in first_threads:
            for thread in self._threads_of[core][1:]:
                insort(self._spare[self._domain_of[core]], thread)

    def _take_near(self, count: int, gpus: Sequence[int]) -> tuple[int, ...]:
        """Take a part for each GPU. They choose in rounds, so that none takes what another has the better claim to."""
        sizes = [count * (n + 1) // len(gpus) - count * n // len(gpus) for n in range(len(gpus))]
        parts: list[list[int]] = [[] for _ in gpus]
        for domains in (self._idle, self._spare):
            for only_own in (True, False):
                for gpu, size, part in zip(gpus, sizes, parts, strict=True):
                    part += self._take_beside(gpu, domains, size - len(part), only_own)
            for size, part in zip(sizes, parts, strict=True):
                part += self._take_from(domains, size - len(part))
        return tuple([core for part in parts for core in sorted(part, key=self._physical_core)])

    def _take_beside(self, gpu: int, domains: list[list[int]], count: int, only_own: bool) -> list[int]:
        """Take up to so many cores in a GPU's domain."""
        domain = self._gpu_domains[gpu]
        if domain is None or not count:
            return []
        taken = [core for core in domains[domain] if not only_own or core in self._own_cores[gpu]][:count]
        for core in taken:
            domains[domain].remove(core)
        if domains is self._idle:
            self._make_siblings_spare(taken)
        return taken
