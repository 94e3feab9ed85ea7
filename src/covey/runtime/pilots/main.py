"""What a pilot's job runs: it finds the allocation, plans a subtree over it, and keeps that subtree's manager."""

import os
import sys
from time import time

from msgspec.structs import replace

from covey.model.errors import InputError, RunError
from covey.model.nodes import default_depth
from covey.runtime.child_processes import start_tree
from covey.runtime.node_config import NodeConfig, receive
from covey.runtime.pilots.host_agent import HostAgent, settle
from covey.runtime.tree_planning import plan_subtree
from covey.sites.batch_system import find_allocation
from covey.sites.local import plan_allocation, plan_launchers
from covey.sites.pilot_spec import read_spec
from covey.system.loop import Loop


def _plan(own: NodeConfig) -> NodeConfig:
    name, spec = own.settings.plan.name, read_spec(own.spec)
    if allocation := find_allocation(os.environ, own.spec):
        launchers = plan_allocation(allocation, spec.site)
    elif spec.kind == "local":
        launchers = plan_launchers(None, [own.spec])
    else:
        raise RunError(f"this job has none of the variables of a {spec.kind} allocation")
    launchers = [replace(plan, name=f"{name}-{plan.name}") for plan in launchers]
    depth = max(1, own.settings.depth - 1) if own.settings.depth else default_depth(len(launchers))
    plan = plan_subtree(launchers, depth, own.settings.routing, name)
    settings = replace(own.settings, plan=plan, depth=depth + 1)
    return replace(own, settings=settings, allocation=allocation, site=spec.site, began=time())


def main() -> None:
    protocol, source = sys.argv[1:]
    loop = Loop()
    try:
        own = _plan(receive(protocol, source))
    except (InputError, RunError) as error:
        sys.exit(f"covey: {error}")
    own, agent = settle(own), HostAgent(loop)

    def on_hang_up() -> None:
        """SSH leaves its command running, but closes its input. A Stop may be on its way down, so wait a moment."""
        loop.forget(0)
        loop.later(1, agent.end)

    if source == "-":
        loop.on_readable(0, on_hang_up)
    start_tree(own)
    agent.keep(own)
    agent.serve(own.scratch)
