"""Works out how many tasks a run can hold at once, and where. Dask and joblib keep about that many in flight."""

import os
from collections import Counter

from covey.client.session import Session
from covey.model.gangs import count_slots
from covey.model.nodes import Capacity
from covey.model.task_spec import Needs
from covey.sites.pilot_spec import pilot_template_of
from covey.store.run_directory import RunDir
from covey.system.processes import wait_until

_UNKNOWN_NODE = Capacity(cores=64, gpus=4, memory=512 << 30)
"""The guess for a node whose size is not known yet. If it is too large, some tasks only wait in the run's queue."""

_PUBLISHING_TIMEOUT = 10


def count_concurrent(session: Session, needs: Needs) -> int:
    """Return how many tasks with these needs fit at once.

    Pilots are asked for only while tasks wait, so those that the run may have count as if they were there.
    """
    run = session.run
    session.synchronise()
    wait_until(run.nodes, _PUBLISHING_TIMEOUT)
    present: Counter[Capacity] = Counter()
    seen_at_site = {}
    for node in run.nodes():
        if node.capacity:
            seen_at_site[node.capacity.site] = node.capacity
            if node.state not in ("lost", "sick", "stopped"):
                present[node.capacity] += 1
    larger_of_each = present | _nodes_of_pilots(run, seen_at_site)
    return count_slots(needs, larger_of_each) or _UNKNOWN_NODE.cores


def stays_on_this_host(session: Session) -> bool:
    """Tell whether all the nodes that the run has, and all that its pilots would bring, are on this host."""
    run = session.run
    session.synchronise()
    wait_until(run.nodes, _PUBLISHING_TIMEOUT)
    if any(map(pilot_template_of, _pilot_specs(run))):
        return False
    return {node.host for node in run.nodes()} <= {"", os.uname().nodename}


def _pilot_specs(run: RunDir) -> set[str]:
    return {*run.config().pilots, *(pilot.spec for pilot in run.pilots())}


def _nodes_of_pilots(run: RunDir, seen_at_site: dict[str, Capacity]) -> Counter[Capacity]:
    """Return the nodes that the run would have with as many pilots as it may."""
    nodes: Counter[Capacity] = Counter()
    for pilot in filter(None, map(pilot_template_of, _pilot_specs(run))):
        guess = Capacity(
            cores=pilot.cores or _UNKNOWN_NODE.cores,
            gpus=_UNKNOWN_NODE.gpus if pilot.gpus is None else pilot.gpus,
            memory=pilot.memory or _UNKNOWN_NODE.memory,
            site=pilot.site,
        )
        nodes[seen_at_site.get(pilot.site, guess)] += (pilot.nodes or 1) * pilot.max
    return nodes
