"""Plans the launchers of a run or a pilot: how many there are, on which hosts, and with what hardware."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from covey.model.nodes import BOUNDLESS, Capacity, Hardware, TreeSpec
from covey.model.pilots import Allocation, Host
from covey.sites.allocations import own_host
from covey.sites.hardware.cpus import granted_cores
from covey.sites.hardware.gpus import find_gpus
from covey.sites.hardware.launcher_shares import ShareRequest, divide_machine
from covey.sites.pilot_spec import local_nodes
from covey.system import log


def plan_launchers(max_workers: int | None, pilots: Sequence[str]) -> list[TreeSpec]:
    """Return the launchers on this machine: the run's own, and those of `local` pilots."""
    requests = [
        ShareRequest(node.site, node.options.get("cores"), node.options.get("gpus"), node.options.get("memory"))
        for node in local_nodes(max_workers, pilots)
    ]
    if not requests:
        return []
    shares = divide_machine(requests, find_gpus(os.environ))
    return [TreeSpec(f"n{number}", hardware) for number, hardware in enumerate(shares, 1)]


def plan_allocation(allocation: Allocation, site: str) -> list[TreeSpec]:
    """Return one launcher for each host.

    Each examines its host when it starts, and until then counts as having any amount of what is not known. Only if
    this host is the whole allocation is it examined now.
    """
    hosts = allocation.hosts
    if len(hosts) == 1 and own_host(allocation, os.environ):
        return [TreeSpec("n1", find_hardware(hosts[0], site, allocation))]
    plans = []
    for number, host in enumerate(hosts, 1):
        cores = max(1, host.cores - allocation.reserve) if host.cores else BOUNDLESS.cores
        gpus = BOUNDLESS.gpus if host.gpus is None else host.gpus
        capacity = Capacity(cores, gpus, host.memory or BOUNDLESS.memory, site=site, gpu_types=host.gpu_types)
        plans.append(TreeSpec(f"n{number}", Hardware(capacity), host=host.name))
    return plans


def find_hardware(host: Host, site: str, allocation: Allocation | None = None, root: str = "") -> Hardware:
    """Return the hardware of the one launcher on this host.

    A user's word on its GPUs is taken. Of those that a batch system has granted, only the ones count that are there.
    """
    reserve = allocation.reserve if allocation else 0
    is_granted = allocation is not None and allocation.system != "ssh"
    gpus = find_gpus(os.environ, root, believe_mask=not is_granted)
    count, types = host.gpus, host.gpu_types
    if is_granted and count and count > len(gpus.names):
        log.warning(f"{host.name} was granted {count} GPUs, and only {len(gpus.names)} can be used; see `covey doctor`")
        count = len(gpus.names)
        types = types[:count] if len(set(types)) <= 1 else ("unknown",) * count
    cores = max(1, (host.cores or granted_cores(root)) - reserve)
    [hardware] = divide_machine([ShareRequest(site, cores, count, host.memory or None)], gpus, reserve, root)
    return replace(hardware, capacity=replace(hardware.capacity, gpu_types=types))
