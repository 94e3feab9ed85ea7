"""A run's counts, nodes and pilots, from what its root publishes. No journal is read while that can be trusted."""

from msgspec.structs import replace

from covey.model.display_text import clipped
from covey.model.journal_records import PilotStateChanged, RunCounts
from covey.model.nodes import Node
from covey.store.run_directory import RunDir

STATES = ("waiting", "running", "done", "failed", "cancelled", "reused")
NODE_FIELDS = ("name", "role", "host", "pid", "parent", "state")


def count_tasks(tally: RunCounts) -> int:
    return sum(getattr(tally, state) for state in STATES)


def show_counts(tally: RunCounts, waiting: bool = True) -> str:
    others = ("reused", "failed", "cancelled", "running", "waiting")[: None if waiting else -1]
    parts = [f"{count:,} {state}" for state in others if (count := getattr(tally, state))]
    return ", ".join([f"{tally.done:,} of {count_tasks(tally):,} done", *parts])


def read_nodes(run: RunDir, tally: RunCounts) -> list[Node]:
    """A root that died could not say that its nodes have stopped."""
    nodes = run.nodes()
    if tally.state == "running":
        return nodes
    return [node if node.state in ("lost", "sick") else replace(node, state="stopped") for node in nodes]


def by_interest(pilots: list[PilotStateChanged]) -> list[PilotStateChanged]:
    """Those that are not over first, then those that failed; of each, the newest first."""
    return sorted(pilots, key=lambda pilot: (pilot.state != "ended", pilot.state != "failed"))[::-1]


def show_pilot(pilot: PilotStateChanged) -> str:
    job, detail = pilot.describe()["job"], f": {pilot.detail}" if pilot.detail else ""
    verb = "has" if pilot.state in ("ended", "failed") else "is"
    return clipped(f"{pilot.name} ({pilot.site}{f', job {job}' if job else ''}) {verb} {pilot.state}{detail}", 400)


def describe_status(tally: RunCounts, nodes: list[Node]) -> dict[str, object]:
    """The object of `covey status --json`."""
    return {
        "state": tally.state,
        "tasks": {state: getattr(tally, state) for state in STATES},
        "nodes": [{field: getattr(node, field) for field in NODE_FIELDS} for node in nodes],
    }
