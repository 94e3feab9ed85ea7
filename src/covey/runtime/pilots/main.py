"""The program that a pilot's job runs. It finds the allocation, plans a subtree over it, and supervises its manager."""

import os
import sys
from time import time

from msgspec.structs import replace

from covey.model.errors import InputError, RunError
from covey.model.nodes import default_depth
from covey.runtime.node_config import STDIN, NodeConfig, read_config, with_own_limits
from covey.runtime.pilots.host_agent import HostAgent, arrive
from covey.runtime.tree_planning import plan_subtree
from covey.runtime.tree_start import start_whole_tree
from covey.sites.allocations import find_allocation
from covey.sites.launcher_plans import plan_allocation, plan_launchers
from covey.sites.pilot_spec import read_spec
from covey.system import log
from covey.system.loop import Loop
from covey.system.ports import PORTS

_HANG_UP_DELAY = 1.0
"""The seconds that a pilot stays after SSH has hung up, since an orderly `Stop` may be on its way down the tree."""


def _plan_pilot(config: NodeConfig) -> NodeConfig:
    """Return the configuration of the pilot's manager, with a launcher below it for each host of the allocation."""
    spec = read_spec(config.pilot_spec)
    allocation = find_allocation(os.environ, config.pilot_spec, config.dir)
    if allocation:
        launchers = plan_allocation(allocation, spec.site)
    elif spec.kind == "local":
        launchers = plan_launchers(None, [config.pilot_spec])
    else:
        raise RunError(f"this job has none of the variables of a {spec.kind} allocation")
    launchers = [replace(plan, name=f"{config.name}-{plan.name}") for plan in launchers]
    # The depth that the user may have asked for counts the root, which is above this subtree.
    depth = max(1, config.tree.depth - 1) if config.tree.depth else default_depth(len(launchers))
    plan = plan_subtree(launchers, depth, config.tree.routing, config.name)
    tree = replace(config.tree, tree=plan, depth=depth + 1)
    variables = (*config.variables, *([(PORTS, spec.options["ports"])] if "ports" in spec.options else []))
    return replace(
        config, tree=tree, allocation=allocation, site=spec.site, allocation_found=time(), variables=variables
    )


def _stop_on_hang_up(loop: Loop, agent: HostAgent) -> None:
    """Stop the agent when standard input closes. When SSH ends, it does that and leaves its command running."""
    stdin = sys.stdin.fileno()

    def on_hang_up() -> None:
        loop.forget(stdin)
        loop.later(_HANG_UP_DELAY, agent.stop)

    loop.on_readable(stdin, on_hang_up)


def main() -> None:
    protocol, source = sys.argv[1:]
    loop = Loop()
    config = read_config(protocol, source)
    log.begin(f"agent@{os.uname().nodename}")
    try:
        config = with_own_limits(_plan_pilot(config))
    except (InputError, RunError) as error:
        log.error(str(error))
        sys.exit(1)
    config = arrive(config)
    agent = HostAgent(loop)
    if source == STDIN:
        _stop_on_hang_up(loop, agent)
    start_whole_tree(loop, config, agent.fail)
    agent.supervise(config)
    agent.serve(config.scratch)
