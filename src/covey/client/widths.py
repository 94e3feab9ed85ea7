"""How many tasks a run can hold at once. Dask and joblib keep about that many in flight."""

from collections import Counter

from covey.client.session import Session
from covey.model.requests import Wait
from covey.model.tasks import Needs
from covey.model.teams import count_slots
from covey.system.processes import wait_until


def count_width(session: Session, needs: Needs) -> int:
    session.ask(lambda ticket: Wait(ticket, []))
    wait_until(session.run.nodes, 10)
    nodes = [node for node in session.run.nodes() if node.state not in ("lost", "sick", "stopped")]
    return max(1, count_slots(needs, Counter(node.capacity for node in nodes if node.capacity)))
