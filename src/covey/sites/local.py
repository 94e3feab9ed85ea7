"""The launchers that a run or a pilot plans, and what each finds on its host."""

import os
import socket
from collections.abc import Sequence

from covey.model.nodes import BOUNDLESS, Capacity, Hardware, TreeSpec
from covey.model.pilots import Allocation, Host
from covey.sites.batch_system import own_host
from covey.sites.cpus import by_domain, granted_cores, granted_memory, thread_rank
from covey.sites.gpus import find_gpus
from covey.sites.pilot_spec import local_nodes, read_spec

_claims: list[socket.socket] = []


def plan_launchers(max_workers: int | None, pilots: Sequence[str]) -> list[TreeSpec]:
    """Those on this machine: the run's own, and those of `local` pilots."""
    wishes = local_nodes(max_workers, pilots)
    sites = [read_spec(pilot).site for pilot in pilots for _ in local_nodes(None, [pilot])]
    hardware = _share_out(wishes, ["local"] * (len(wishes) - len(sites)) + sites) if wishes else []
    return [TreeSpec(f"n{number}", each) for number, each in enumerate(hardware, 1)]


def plan_allocation(allocation: Allocation, site: str) -> list[TreeSpec]:
    """One on each host. It looks at its host when it starts, unless that is this one and there is no other."""
    hosts = allocation.hosts
    if len(hosts) == 1 and own_host(allocation, os.environ):
        return [TreeSpec("n1", find_hardware(hosts[0], allocation.reserve, site))]
    plans = []
    for number, host in enumerate(hosts, 1):
        cores = max(1, host.cores - allocation.reserve) if host.cores else BOUNDLESS.cores
        gpus = BOUNDLESS.gpus if host.gpus is None else host.gpus
        capacity = Capacity(cores, gpus, host.memory or BOUNDLESS.memory, site=site)
        plans.append(TreeSpec(f"n{number}", Hardware(capacity), host=host.name))
    return plans


def find_hardware(host: Host, reserve: int, site: str) -> Hardware:
    """The system keeps the lowest CPUs, where interrupts and daemons mostly run."""
    wish = {"cores": max(1, (host.cores or granted_cores()) - reserve)}
    wish |= {} if host.gpus is None else {"gpus": host.gpus}
    wish |= {"memory": host.memory} if host.memory else {}
    return _share_out([wish], [site], reserve)[0]


def _share_out(wishes: Sequence[dict[str, int]], sites: Sequence[str], reserve: int = 0) -> list[Hardware]:
    """What is asked beyond the machine is pretended, and then nothing is pinned."""
    cores, memory = granted_cores(), granted_memory()
    vendor, gpus = find_gpus(os.environ)
    counts = [wish.get("cores", max(1, cores // len(wishes))) for wish in wishes]
    # Under a CPU quota the machine is shared with others, whose CPUs are not known.
    pinned = sum(counts) <= cores == len(os.sched_getaffinity(0))
    cpus = _claim_cpus(sum(counts), min(reserve, cores - sum(counts))) if pinned else []
    gpu_counts = [wish.get("gpus", len(gpus) // len(wishes)) for wish in wishes]
    real = sum(gpu_counts) <= len(gpus)
    shares = []
    for wish, site, count, gpu_count in zip(wishes, sites, counts, gpu_counts, strict=True):
        domains, cpus = by_domain(cpus[:count]), cpus[count:]
        devices, gpus = gpus[:gpu_count] if real else tuple(map(str, range(gpu_count))), gpus[gpu_count:]
        sizes = tuple(map(len, domains))
        capacity = Capacity(count, gpu_count, wish.get("memory", memory // len(wishes)), sizes, site)
        order = tuple(cpu for domain in domains for cpu in domain)
        shares.append(Hardware(capacity, order, devices, vendor or ("" if real else "nvidia")))
    return shares


def _claim_cpus(count: int, skip: int = 0) -> list[int]:
    """Prefer CPUs that no other run on this host has claimed. A claim is a socket's name, and ends with its process."""
    granted = sorted(os.sched_getaffinity(0), key=lambda cpu: (thread_rank(cpu), cpu))[skip:]
    ours: list[int] = []
    for cpu in granted:
        if len(ours) < count:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0covey-cpu-{cpu}")
            except OSError:
                claim.close()
            else:
                _claims.append(claim)
                ours.append(cpu)
    # Cores are booked from the front. The other run starts from there too, so take what must be shared from the back.
    return ours + [cpu for cpu in reversed(granted) if cpu not in ours][: count - len(ours)]
