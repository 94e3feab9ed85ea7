"""How many tasks a run can hold at once. Dask and joblib keep about that many in flight.

Pilots are asked for only while tasks wait, so those that the run may have count as if they were there.
"""

from collections import Counter

from covey.client.session import Session
from covey.model.client_messages import Wait
from covey.model.gangs import count_slots
from covey.model.nodes import Capacity
from covey.model.task_spec import Needs
from covey.sites.pilot_spec import offer_of
from covey.system.processes import wait_until

_UNSEEN = Capacity(64, 4, 1 << 39)
"""Stands for a node whose size is not known yet. If it is too large, some tasks only wait in the run's queue."""


def count_width(session: Session, needs: Needs) -> int:
    run = session.run
    session.ask(lambda serial: Wait(serial, []))
    wait_until(run.nodes, 10)
    nodes = run.nodes()
    there = Counter(node.capacity for node in nodes if node.capacity and node.state not in ("lost", "sick", "stopped"))
    seen = {node.capacity.site: node.capacity for node in nodes if node.capacity}
    offered: Counter[Capacity] = Counter()
    for offer in filter(None, map(offer_of, {*run.setup().pilots, *(pilot.spec for pilot in run.pilots())})):
        gpus = _UNSEEN.gpus if offer.gpus is None else offer.gpus
        guess = Capacity(offer.cores or _UNSEEN.cores, gpus, offer.memory or _UNSEEN.memory, site=offer.site)
        offered[seen.get(offer.site, guess)] += (offer.nodes or 1) * offer.max
    return count_slots(needs, there | offered) or _UNSEEN.cores
