"""Plans the launchers of a run or a pilot: how many there are, on which hosts, and with what hardware."""

import os
from collections.abc import Sequence

from covey.model.nodes import BOUNDLESS, Capacity, Hardware, TreeSpec
from covey.model.pilots import Allocation, Host
from covey.sites.allocations import own_host
from covey.sites.hardware.cpus import granted_cores
from covey.sites.hardware.launcher_shares import ShareRequest, divide_machine
from covey.sites.pilot_spec import local_nodes


def plan_launchers(max_workers: int | None, pilots: Sequence[str]) -> list[TreeSpec]:
    """Return the launchers on this machine: the run's own, and those of `local` pilots."""
    requests = [
        ShareRequest(node.site, node.options.get("cores"), node.options.get("gpus"), node.options.get("memory"))
        for node in local_nodes(max_workers, pilots)
    ]
    if not requests:
        return []
    return [TreeSpec(f"n{number}", hardware) for number, hardware in enumerate(divide_machine(requests), 1)]


def plan_allocation(allocation: Allocation, site: str) -> list[TreeSpec]:
    """Return one launcher for each host.

    Each examines its host when it starts, and until then counts as having any amount of what is not known. Only if
    this host is the whole allocation is it examined now.
    """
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
    """Return the hardware of the one launcher on this host, which leaves `reserve` cores to the operating system."""
    cores = max(1, (host.cores or granted_cores()) - reserve)
    [hardware] = divide_machine([ShareRequest(site, cores, host.gpus, host.memory or None)], reserve)
    return hardware
