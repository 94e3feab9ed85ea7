"""This module turns a finished run into a workload, to see what other nodes or another policy would make of it."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from covey.model.errors import InputError, RunError
from covey.model.nodes import Capacity
from covey.model.task_spec import Block, Condition, Function, Needs, Submission, Template, When
from covey.policies.lookup import resolve
from covey.sim.cpu_costs import Costs
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import Workload
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader, read_counts

_COSTS = Costs()

_INSTANT = 1e-9
"""No task that has run is shorter than this, since a length of 0 stands for one that never ran."""


def workload_from_run(run: RunDir, foreknown: bool = False) -> Workload:
    """Return a run's tasks, each of which succeeds and takes as long as its last attempt did.

    The cost of starting a task is taken off its length, since that is simulated. If `foreknown`, the length is also the
    task's estimate. A task that never ran takes no time, and one core.
    """
    reader = RunReader(run)
    replayed = reader.state
    seconds = array("d", [0.0]) * replayed.next_id
    submissions: list[Submission] = []
    for first, end, (block, original) in replayed.submitted:
        overhead = _COSTS.function if isinstance(block.template.work, Function) else _COSTS.command
        for row in reader.rows(first, end, live=False):
            if row.start is not None and row.end is not None:
                seconds[row.id] = max(row.end - row.start - overhead, _INSTANT)
        submissions += _resubmissions(block.part(first, end), original, seconds[first:end], foreknown)
    if not any(seconds):
        raise InputError(f"no task of {run.path} has run, so there is nothing to simulate")
    return Workload(submissions, seconds)


def _resubmissions(
    block: Block, original: Submission, seconds: Sequence[float], foreknown: bool
) -> Iterator[Submission]:
    """Yield a block's tasks as submissions, cut wherever two neighbours need different templates."""
    # One client submits the whole workload at once, so it names earlier tasks by negative numbers.
    needed = [*original.after, *((id, 1) for id, _ in original.inputs)]
    after = tuple((-id, count) for id, count in needed)
    base = _portable(block.template)

    # Neighbours can share a template if they have the same estimate, or else if both ran or neither did.
    first = block.first
    for _, group in groupby(seconds, key=None if foreknown else bool):
        lengths = list(group)
        if not lengths[0]:
            template = replace(base, needs=Needs(), estimate=_INSTANT)
        elif foreknown:
            template = replace(base, estimate=lengths[0])
        else:
            template = base
        part = block.part(first, first + len(lengths))
        yield Submission(template, part.count, part.args, part.index, after)
        first = part.end


def _portable(template: Template) -> Template:
    """Return a template without what ties it to one run: failures, the time of day, and the names of nodes."""
    when = None
    if template.when and template.when.clauses:
        when = When(tuple(tuple(map(_portable_condition, clause)) for clause in template.when.clauses))
    return replace(template, needs=replace(template.needs, only=(), avoid=()), halts_on_failure=False, when=when)


def _portable_condition(condition: Condition) -> Condition:
    """Return a condition that can be met although no task fails, and that names its tasks by negative numbers."""
    kind = "afterany" if condition.kind == "afternotok" else condition.kind
    return replace(condition, kind=kind, first=-condition.first)


def nodes_of(run: RunDir) -> list[Capacity]:
    """Return what each of the run's nodes had."""
    nodes = [node.capacity for node in run.nodes() if node.capacity]
    if not nodes:
        raise InputError(f"{run.path} does not say what its nodes were; give --nodes and --cores")
    return nodes


def makespans_by_order(run: RunDir, orders: Sequence[str], most: int = 20_000) -> dict[str, float]:
    """Return the seconds that the run would take on its own nodes under each order, had every length been known.

    The result is empty if the run has more than `most` tasks, or cannot be simulated.
    """
    counts = read_counts(run)
    config = run.config()
    if counts.waiting + counts.running + counts.done + counts.failed + counts.cancelled > most:
        return {}
    try:
        workload = workload_from_run(run, foreknown=True)
        cluster = Cluster(nodes_of(run), resources=tuple(config.total_resources.items()))
        return {name: simulate(workload, cluster, orders=[resolve("order", name)]).makespan_s for name in orders}
    except (InputError, RunError):
        return {}
