"""Predict a run with covey's own schedulers on a virtual clock. Nothing is run.
The load is --tasks like ones, a FILE as for `covey run`, whose tasks take as
long as their estimates say, or else a finished run.

examples:
  covey simulate --nodes 128 --cores 102 --tasks 130560 --duration 1
  covey simulate sweep.yaml --nodes 4 --cores 32 --compare
  covey simulate --dir campaign --nodes 64 --order critical-path
"""

import os
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

import msgspec

from covey.cli.args.simulate import add_scenario_flags, read_scenario
from covey.cli.parsing import Parser
from covey.cli.terminal import emit, printable, say, show_count
from covey.client.policies import find_history, resolve_levels
from covey.model.errors import RunError
from covey.model.journal_records import PolicySpec
from covey.model.units import show_duration
from covey.policies.names import Kind
from covey.runtime.policy_loader import unpickle
from covey.sim.loads import Load
from covey.sim.simulation import Cluster, Outcome, simulate
from covey.store.run_directory import RunDir

_ORDERS = ("fifo", "shortest", "longest", "largest", "critical-path")
_ROUTINGS = ("adaptive", "uniform", "bin-packing")
_Levels = list[str] | PolicySpec  # as named by flags, or as a finished run had them


def configure(parser: Parser) -> None:
    add_scenario_flags(parser)
    add = parser.add_argument_group("the policies").add_argument
    add("--routing", action="append", metavar="POLICY", help="as for `covey run`; repeats, for each level down")
    add("--order", action="append", metavar="POLICY", help="as for `covey run`; repeats, for each level down")
    add("--compare", action="store_true", help="rank the built-in policies, and those that are named")
    parser.add_argument("--json", action="store_true", help="print one JSON object; with --compare, a list")


def perform(args: Namespace) -> int:
    load, cluster, setup = read_scenario(args)
    routing, order = args.routing or setup.routing or ["adaptive"], args.order or setup.order or ["fifo"]
    trials = _rivals(routing, order, len(cluster.nodes)) if args.compare else [(routing, order)]
    try:
        results = [(_try(load, cluster, r, o), _label(r), _label(o)) for r, o in trials]
    except RunError as error:
        say(f"covey: {error}")
        return 1
    results.sort(key=lambda result: result[0].makespan_s)
    if args.json:
        rows = [msgspec.to_builtins(outcome) | {"routing": r, "order": o} for outcome, r, o in results]
        emit([msgspec.json.encode(rows if args.compare else rows[0]).decode()])
    else:
        emit([_heading(results[0][0]), *(_table(results) if args.compare else _figures(results[0][0]))])
    return 0


def _label(levels: _Levels) -> str:
    return levels.text if isinstance(levels, PolicySpec) else " / ".join(levels)


def _rivals(routing: _Levels, order: _Levels, nodes: int) -> list[tuple[_Levels, _Levels]]:
    """Every order under the given routing, and every routing under the given order."""
    orders: list[_Levels] = [order, *([name] for name in _ORDERS if name != _label(order))]
    routings: list[_Levels] = [[name] for name in _ROUTINGS if name != _label(routing) and nodes > 1]
    return [*product([routing], orders), *product(routings, [order])]


def _try(load: Load, cluster: Cluster, routing: _Levels, order: _Levels) -> Outcome:
    routings, orders = _resolve("routing", routing), _resolve("order", order)
    history = os.fsdecode(order.history) if isinstance(order, PolicySpec) else find_history(orders)
    return simulate(load, cluster, routings, orders, RunDir(history) if os.path.isdir(history) else None)


def _resolve(kind: Kind, levels: _Levels) -> list[Any]:
    return unpickle(kind, levels, "the run") if isinstance(levels, PolicySpec) else resolve_levels(kind, levels)


def _heading(outcome: Outcome) -> str:
    return f"Simulated: {show_count(outcome.tasks)} on {show_count(outcome.nodes, 'node')}, at depth {outcome.depth}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.4g}s" if seconds < 600 else show_duration(seconds)


def _figures(outcome: Outcome) -> Iterator[str]:
    yield f"makespan    {_seconds(outcome.makespan_s)}, of at least {_seconds(outcome.lower_bound_s)}"
    yield f"efficiency  {outcome.efficiency:.1%}"
    if outcome.gpu_use is not None:
        yield f"GPU use     {outcome.gpu_use:.1%}"
    yield f"start-up    {show_duration(outcome.startup_s)}, before that"
    yield f"root        {show_count(outcome.root_messages, 'message')}, busy {outcome.root_busy:.1%} of the time"


def _table(results: list[tuple[Outcome, str, str]]) -> Iterator[str]:
    best = results[0][0]
    rows = [["ROUTING", "ORDER", "MAKESPAN", "OVER BEST", "EFFICIENCY", "GPU USE"]]
    for outcome, routing, order in results:
        over = outcome.makespan_s / best.makespan_s - 1
        figures = [_seconds(outcome.makespan_s), f"+{over:.1%}", f"{outcome.efficiency:.1%}"]
        rows.append([printable(routing), printable(order), *figures, f"{outcome.gpu_use or 0:.1%}"])
    rows = [row if best.gpu_use is not None else row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield f"No schedule takes less than {_seconds(best.lower_bound_s)}."
