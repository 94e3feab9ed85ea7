"""Writes to the run's log what happens to its nodes and pilots, as the root learns of it."""

from covey.core.events import WriteStatus
from covey.model.journal_records import PilotStateChanged
from covey.model.nodes import Node, TreeSpec
from covey.system import log


class EventLog:
    """Compares each status of the run with the one before, and logs the differences that matter to an operator.

    The first start of the nodes that the root plans on its own machine is no news. So a local run in which nothing goes
    wrong logs nothing.
    """

    def __init__(self, plan: TreeSpec) -> None:
        self._local = {plan.name} | {each.name for each in plan.walk() if not each.host}
        self._nodes: dict[str, Node] = {}
        self._last_up: dict[str, Node] = {}  # each node as it was when it last worked
        self._pilot_states: dict[str, str] = {}

    def update(self, status: WriteStatus) -> None:
        if status.nodes and status.counts.state == "running":  # At the end of the run all nodes stop, as they should.
            for node in status.nodes:
                if node is not self._nodes.get(node.name):
                    self._log_node(node)
        if status.pilots:
            for pilot in status.pilots:
                if pilot.state != self._pilot_states.get(pilot.name):
                    self._log_pilot(pilot)

    def _log_node(self, node: Node) -> None:
        before = self._nodes.get(node.name)
        self._nodes[node.name] = node
        subject = f"{node.role} {node.name} on {node.host}" if node.host else f"{node.role} {node.name}"
        if node.state == "up":
            self._log_node_up(subject, node, before)
        elif before and before.state == node.state:
            return
        elif node.state == "lost":
            log.warning(f"{subject} is lost")
        elif node.state == "sick":
            log.warning(f"{subject} is quarantined, because tasks that fail there succeed elsewhere")
        elif node.state == "stopped":
            log.info(f"{subject} has stopped")

    def _log_node_up(self, subject: str, node: Node, before: Node | None) -> None:
        last_up = self._last_up.get(node.name)
        self._last_up[node.name] = node
        if last_up is None:
            if node.name not in self._local:
                log.info(f"{subject} has started")
        elif last_up.pid != node.pid:
            log.info(f"{subject} has been restarted")
        elif before and before.state in ("lost", "sick", "stopped"):
            log.info(f"{subject} is back")

    def _log_pilot(self, pilot: PilotStateChanged) -> None:
        self._pilot_states[pilot.name] = pilot.state
        job = pilot.describe()["job"]
        message = f"pilot {pilot.name}: {pilot.state}"
        if job:
            message += f", job {job}"
        if pilot.detail:
            summary, *_ = pilot.detail.splitlines()  # The other lines quote the pilot's own log.
            message += f": {summary}"
        if pilot.state == "failed":
            log.warning(message)
        else:
            log.info(message)
