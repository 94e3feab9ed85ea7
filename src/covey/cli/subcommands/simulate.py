"""Predict a run with covey's own schedulers on a virtual clock. Nothing is run.
The load is a number of like tasks (--tasks), a FILE as for `covey run`, or else
a finished run. The tasks of a FILE take as long as their estimates say.

examples:
  covey simulate --nodes 128 --cores 102 --tasks 130560 --duration 1
  covey simulate sweep.yaml --nodes 4 --cores 32 --compare
  covey simulate --dir campaign --nodes 64 --order critical-path
"""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from covey.cli.args.simulation import add_scenario_flags, read_scenario
from covey.cli.parsing import Parser
from covey.cli.terminal import EXIT_FAILED, align_columns, print_json, print_message, print_results
from covey.client.policies import find_history, resolve_levels
from covey.model.display_text import printable, show_count
from covey.model.errors import RunError
from covey.model.journal_records import PolicySpec
from covey.model.units import show_duration
from covey.policies.lookup import Kind
from covey.runtime.policy_loader import load_policies
from covey.sim.simulation import Cluster, Outcome, simulate
from covey.sim.workloads import Workload
from covey.store.run_directory import RunDir

_ORDERS = ("fifo", "shortest", "longest", "largest", "critical-path")
_ROUTINGS = ("adaptive", "uniform", "bin-packing")

_Policy = list[str] | PolicySpec
"""A policy is either the name that flags give for each level of the tree, or what a finished run stored."""


class _Trial(NamedTuple):
    """One simulated run, with the names of its policies."""

    outcome: Outcome
    routing: str
    order: str


def configure(parser: Parser) -> None:
    add_scenario_flags(parser)
    add = parser.add_argument_group("the policies").add_argument
    add("--routing", action="append", metavar="POLICY", help="as for `covey run`; repeats, for each level down")
    add("--order", action="append", metavar="POLICY", help="as for `covey run`; repeats, for each level down")
    add("--compare", action="store_true", help="rank the built-in policies, and those that are named")
    parser.add_argument("--json", action="store_true", help="print one JSON object; with --compare, a list")


def perform(args: Namespace) -> int:
    load, cluster, config = read_scenario(args)
    routing = args.routing or config.routing or ["adaptive"]
    order = args.order or config.order or ["fifo"]
    policy_pairs = _pairs_to_compare(routing, order, len(cluster.nodes)) if args.compare else [(routing, order)]
    try:
        trials = [_run_trial(load, cluster, *pair) for pair in policy_pairs]
    except RunError as error:
        print_message(f"covey: {error}")
        return EXIT_FAILED
    trials.sort(key=lambda trial: trial.outcome.makespan_s)
    best = trials[0]
    if args.json:
        print_json([list(map(_describe_trial, trials)) if args.compare else _describe_trial(best)])
    elif args.compare:
        print_results([_show_heading(best.outcome), *_show_comparison(trials)])
    else:
        print_results([_show_heading(best.outcome), *_show_figures(best.outcome)])
    return 0


def _name_of(policy: _Policy) -> str:
    return policy.text if isinstance(policy, PolicySpec) else " / ".join(policy)


def _pairs_to_compare(routing: _Policy, order: _Policy, nodes: int) -> list[tuple[_Policy, _Policy]]:
    """Pair the given routing with every order, and the given order with every routing if there is any to do."""
    pairs = [(routing, order)]
    pairs += [(routing, [name]) for name in _ORDERS if name != _name_of(order)]
    if nodes > 1:
        pairs += [([name], order) for name in _ROUTINGS if name != _name_of(routing)]
    return pairs


def _run_trial(load: Workload, cluster: Cluster, routing: _Policy, order: _Policy) -> _Trial:
    routings = _load_policy("routing", routing)
    orders = _load_policy("order", order)
    # An order may learn its estimates from an earlier run.
    history_path = os.fsdecode(order.history) if isinstance(order, PolicySpec) else find_history(orders)
    earlier_run = RunDir(history_path) if os.path.isdir(history_path) else None
    return _Trial(simulate(load, cluster, routings, orders, earlier_run), _name_of(routing), _name_of(order))


def _load_policy(kind: Kind, policy: _Policy) -> list[Any]:
    """Return the policy's object for each level of the tree."""
    return load_policies(kind, policy, "the run") if isinstance(policy, PolicySpec) else resolve_levels(kind, policy)


def _describe_trial(trial: _Trial) -> dict[str, object]:
    """Return the object that `--json` prints for a trial."""
    return {**msgspec.to_builtins(trial.outcome), "routing": trial.routing, "order": trial.order}


def _show_heading(outcome: Outcome) -> str:
    return f"Simulated: {show_count(outcome.tasks)} on {show_count(outcome.nodes, 'node')}, at depth {outcome.depth}"


def _show_seconds(seconds: float) -> str:
    """Return a time, with four digits if it is under ten minutes, so that close makespans can be told apart."""
    return f"{seconds:.4g}s" if seconds < 600 else show_duration(seconds)


def _show_figures(outcome: Outcome) -> Iterator[str]:
    yield f"makespan    {_show_seconds(outcome.makespan_s)}, of at least {_show_seconds(outcome.lower_bound_s)}"
    yield f"ideal       {_show_seconds(outcome.ideal_makespan_s)}, under a scheduler with no overhead"
    yield f"efficiency  {outcome.efficiency:.1%}"
    if outcome.gpu_use is not None:
        yield f"GPU use     {outcome.gpu_use:.1%}"
    yield f"start-up    {show_duration(outcome.startup_s)}, before that"
    yield f"root        {show_count(outcome.root_messages, 'message')}, busy {outcome.root_busy:.1%} of the time"


def _show_comparison(trials: list[_Trial]) -> Iterator[str]:
    """Yield a table of the trials, of which the best must be the first."""
    best = trials[0].outcome
    rows = [["ROUTING", "ORDER", "MAKESPAN", "OVER BEST", "EFFICIENCY", "GPU USE"]]
    for outcome, routing, order in trials:
        over_best = outcome.makespan_s / best.makespan_s - 1
        figures = [_show_seconds(outcome.makespan_s), f"+{over_best:.1%}", f"{outcome.efficiency:.1%}"]
        rows.append([printable(routing), printable(order), *figures, f"{outcome.gpu_use or 0:.1%}"])
    if best.gpu_use is None:
        rows = [row[:-1] for row in rows]
    yield from align_columns(rows)
    yield f"No schedule takes less than {_show_seconds(best.lower_bound_s)}."
