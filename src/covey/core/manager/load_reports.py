"""This module tells the root how busy each node is, when the root is not the node's parent.

The root chooses the node for each copy of a replicated task, so only while there are copies does it ask for reports.
A report leaves out the tasks that are pinned to a node, such as the copies: the root counts those itself, and is never
behind with them.
"""

from collections.abc import Mapping

from covey.core.children.record import ChildRecord
from covey.model.nodes import Amounts
from covey.model.tree_messages import NodeLoads, ReportLoads


class LoadReports:
    """Asks the managers below for reports, and makes those that go to the parent."""

    def __init__(self, children: Mapping[str, ChildRecord]) -> None:
        self.are_on = False
        self._children = children
        self._told: dict[str, Amounts] = {}  # about this dispatcher's own launchers
        self._from_below: dict[str, Amounts] = {}  # The parent has yet to hear these.

    def switch(self, on: bool) -> None:
        """Begin or end the reports. The first one tells of every node."""
        self.reset()
        self.are_on = on
        for child in self._children.values():
            if not child.is_launcher:
                child.link.send(ReportLoads(on))

    def reset(self) -> None:
        """End the reports without telling the children, as is right when they are about to be audited."""
        self.are_on = False
        self._told.clear()
        self._from_below.clear()
        for child in self._children.values():
            child.load.forget_reports()

    def ask_again(self, child: ChildRecord) -> None:
        """Repeat the request to a child that has been audited, and so has forgotten it."""
        if self.are_on and not child.is_launcher:
            child.link.send(ReportLoads(True))

    def accept(self, child: ChildRecord, report: NodeLoads) -> None:
        if self.are_on:
            child.load.note_report(report.loads)
            self._from_below.update(report.loads)

    def next_report(self) -> NodeLoads | None:
        """Return what has changed since the last report, if anything has."""
        changes = self._from_below
        self._from_below = {}
        for child in self._children.values():
            if child.is_launcher:
                used = child.load.unpinned_use()
                if self._told.get(child.name) != used:
                    changes[child.name] = self._told[child.name] = used
        return NodeLoads(changes) if changes else None
