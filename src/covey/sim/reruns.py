"""A finished run as a load, to see what other nodes or another policy would have made of it."""

from array import array
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from covey.model.errors import InputError, RunError
from covey.model.nodes import Capacity
from covey.model.task_spec import Condition, Function, Needs, Submission, Template, When
from covey.policies.names import resolve
from covey.sim.costs import Costs
from covey.sim.loads import Load
from covey.sim.simulation import Cluster, simulate
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader, read_tally

_COSTS = Costs()


def recorded(run: RunDir, foreknown: bool = False) -> Load:
    """Each task takes as long as its last attempt did, and succeeds. One that never ran takes no time and one core.

    If `foreknown`, that length is also its estimate. The cost of starting it is left out, since that is simulated.
    """
    archive = RunReader(run)
    history = archive.history
    seconds = array("d", [0.0]) * history.next_id
    tasks: list[Submission] = []
    for first, end, (block, submitted) in history.submitted:
        overhead = _COSTS.function if isinstance(block.template.work, Function) else _COSTS.command
        for row in archive.rows(first, end, live=False):
            if row.start is not None and row.end is not None:
                seconds[row.id] = max(row.end - row.start - overhead, 1e-9)
        spans = [*submitted.after, *((id, 1) for id, _ in submitted.inputs)]
        after = tuple((-id, count) for id, count in spans)  # They are all in one submission, so they have no ids yet.
        base = _anywhere(block.template)
        for length, run_of in groupby(seconds[first:end], None if foreknown else bool):
            part = block.part(first, first + sum(1 for _ in run_of))
            template = base
            if not length:
                template = replace(template, needs=Needs(), estimate=1e-9)
            elif foreknown:
                template = replace(template, estimate=length)
            tasks.append(Submission(template, part.count, part.args, part.index, after))
            first = part.end
    if not any(seconds):
        raise InputError(f"no task of {run.path} has run, so there is nothing to simulate")
    return Load(tasks, seconds)


def _anywhere(template: Template) -> Template:
    """Without what ties it to one run: failures, the time of day, and the names of nodes."""
    clauses = tuple(tuple(map(_on_success, clause)) for clause in (template.when or When()).clauses)
    when = When(clauses) if clauses else None
    return replace(template, needs=replace(template.needs, only=(), avoid=()), cautious=False, when=when)


def _on_success(condition: Condition) -> Condition:
    kind = "afterany" if condition.kind == "afternotok" else condition.kind
    return replace(condition, kind=kind, first=-condition.first)


def nodes_of(run: RunDir) -> list[Capacity]:
    nodes = [node.capacity for node in run.nodes() if node.capacity]
    if not nodes:
        raise InputError(f"{run.path} does not say what its nodes were; give --nodes and --cores")
    return nodes


def makespans(run: RunDir, orders: Sequence[str], most: int = 20_000) -> dict[str, float]:
    """Seconds under each order, on the run's own nodes, had every task's length been known.

    Empty if the run has more than `most` tasks, or cannot be simulated.
    """
    tally, setup = read_tally(run), run.setup()
    if tally.waiting + tally.running + tally.done + tally.failed + tally.cancelled > most:
        return {}
    try:
        load = recorded(run, foreknown=True)
        cluster = Cluster(nodes_of(run), resources=tuple(setup.total_resources.items()))
        return {name: simulate(load, cluster, orders=[resolve("order", name)]).makespan_s for name in orders}
    except (InputError, RunError):
        return {}
