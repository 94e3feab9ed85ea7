"""Starts the agents of all hosts in a subtree with one command, and tries again if that command is refused."""

from collections.abc import Callable

from covey.runtime.child_processes import has_begun, start_host_agents, starts_hosts_one_by_one
from covey.runtime.node_config import NodeConfig
from covey.system import log, processes
from covey.system.loop import Loop

_RETRY_DELAYS = (1.0, 4.0, 15.0)


def start_whole_tree(loop: Loop, top: NodeConfig, on_failure: Callable[[str], object]) -> None:
    """Start the hosts, if their batch system does that with one command. `on_failure` hears if none can be started.

    Otherwise each manager starts those of its own children, in `ChildSupervisor`.
    """
    launchers = {plan.host: plan.name for plan in top.plan.walk() if plan.host and plan.hardware}
    if not top.allocation or not launchers or starts_hosts_one_by_one(top):
        return
    if processes.SHIPPED_TO:
        from covey.sites.shipping.delivery import spread

        spread(top.allocation)

    def start(hosts: list[str], delays: tuple[float, ...]) -> None:
        pids = start_host_agents(top, hosts, fresh=False)

        def on_exit(status: int) -> None:
            if status and pids:
                pids.clear()  # One more try covers all the commands of this one.
                loop.later(delays[0] if delays else 0, lambda: look_again(hosts, delays, status))

        loop.children.update(dict.fromkeys(pids, on_exit))

    def look_again(hosts: list[str], delays: tuple[float, ...], status: int) -> None:
        run = top.open_run()
        missing = [host for host in hosts if not has_begun(run, launchers[host], top.allocation_found)]
        problem = f"the command that starts the launchers {processes.describe_exit(status)}"
        if missing and delays:
            log.warning(f"{problem}, and is tried again")
            start(missing, delays[1:])
        elif len(missing) == len(launchers):
            on_failure(f"{problem}; its own message is in the run's log, and `covey doctor` may say more")

    start(list(launchers), _RETRY_DELAYS)
