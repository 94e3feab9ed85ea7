"""From what a user has asked of a run, and where its root finds itself, to the tree and the pilots."""

import os
from collections.abc import Collection
from time import time
from typing import Any

from covey.model.errors import InputError
from covey.model.journal_records import PolicySpec, TreeConfig
from covey.model.nodes import ROOT, TreeSpec, default_depth, plan_tree
from covey.model.units import parse_duration
from covey.runtime.child_processes import live_local_nodes
from covey.runtime.node_config import NodeConfig
from covey.sites.batch_system import find_allocation
from covey.sites.local import plan_allocation, plan_launchers
from covey.sites.pilot_spec import offer_of
from covey.store.run_directory import RunDir
from covey.system.processes import Identity


def plan_subtree(launchers: list[TreeSpec], depth: int, routing: PolicySpec | None, name: str) -> TreeSpec:
    if routing is None:
        return plan_tree(launchers, depth, name)
    from covey.runtime.policy_loader import plan_routed

    return plan_routed(launchers, depth, routing, name)


def plan_run(run: RunDir, attached: Identity | None, flags: Collection[str]) -> NodeConfig:
    """The root's own assignment. `flags` are those of `Connection.start`."""
    setup = run.setup()
    offers = tuple(filter(None, map(offer_of, setup.pilots)))
    chain = offer_of(setup.batch) if setup.batch else None
    allocation = None if "parked" in flags else find_allocation(os.environ, setup.batch)
    site = chain.site if chain else allocation.system if allocation else "local"
    if "parked" in flags:
        launchers = []
    elif allocation and not setup.max_workers and not setup.pilots:
        launchers = plan_allocation(allocation, site)
    else:
        launchers = plan_launchers(setup.max_workers, setup.pilots)
    # A launcher in a process of its own outlives the root. Only a detached run has use for that, or leaves one.
    alone = len(launchers) == 1 and not launchers[0].host
    depth = setup.depth
    if depth is None or (depth == 0 and not alone):
        depth = 0 if alone and attached and not offers and not live_local_nodes(run) else default_depth(len(launchers))
    times: dict[str, Any] = {}
    for name in ("lost_after", "grace"):
        if text := os.environ.get(variable := f"COVEY_{name.upper()}"):
            try:
                times[name] = parse_duration(text)
            except InputError as error:
                raise InputError(f"{variable}: {error}") from None
    if attached:  # Nodes on other hosts cannot see the root die, and nobody will come back for them.
        times.setdefault("grace", 2 * times.get("lost_after", 30.0) if offers or allocation else 600.0)
    settings = TreeConfig(
        plan_subtree(launchers, depth, setup.routing, ROOT) if launchers else TreeSpec(ROOT),
        depth,
        tuple(setup.total_resources.items()),
        routing=setup.routing,
        order=setup.order,
        offers=offers,
        chain=chain,
        rescue="as-is" not in flags,
        pulled=bool(offers),
        invites=os.path.exists(run / "tickets.json"),
        **times,
    )
    reference = dict(os.environb) if allocation else None
    return NodeConfig(run.path, "", settings, attached, "temporary" in flags, allocation, site, reference, time())
