"""Defines and reads the flags of `covey simulate` that describe the simulated tasks and nodes."""

import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from covey.cli.args.planner import add_planning_flags, first_planning_flag
from covey.cli.args.run_config import read_total_resources
from covey.cli.parsing import Parser, parse_duration_or_zero, parse_flag, parse_pairs, read_settings, split_commas
from covey.model import limits
from covey.model.commands import name_of
from covey.model.errors import InputError, located, unknown
from covey.model.nodes import Capacity
from covey.model.task_spec import Block, Submission, Template
from covey.model.units import parse_count, parse_duration, parse_number, parse_size
from covey.sim import recorded_runs as reruns
from covey.sim import workloads as loads
from covey.sim.shared_file_system import OPERATIONS_PER_SECOND
from covey.sim.simulation import Cluster
from covey.store.run_directory import RunConfig, RunDir

_MOST_NODES = 1 << 16
_MOST_TOTAL_CORES = 1 << 24
_MOST_TASKS = 10**8
_MOST_DISTINCT_TASKS = 10**7
_MOST_SPREAD = 10
_MOST_RESULT_BYTES = 1 << 16  # A larger result would not travel through the tree.
_DEFAULT_NODE = Capacity(cores=1, gpus=0, memory=1 << 46)  # It has more memory than any task asks for.

# Each of these is both a flag and a key of --site.
_SIZE_PARSERS: dict[str, Callable[[str], int]] = {
    "nodes": lambda text: parse_count(text, 1, _MOST_NODES),
    "cores": lambda text: parse_count(text, 1, limits.CORES),
    "gpus": lambda text: parse_count(text, 0, limits.GPUS),
    "memory": parse_size,
}
_SITE_KEYS = (*_SIZE_PARSERS, "speed")


class Scenario(NamedTuple):
    """What to simulate, and on what."""

    load: loads.Workload
    cluster: Cluster
    config: RunConfig  # If the load is a finished run, this has its policies.


def add_scenario_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] [FILE | --tasks N --duration TIME | --dir DIR]"
    add = parser.add_argument_group("the load").add_argument
    add("file", nargs="?", metavar="FILE", help="whatever `covey run` takes")
    add("--tasks", metavar="N", help="this many one-core tasks")
    add("--duration", metavar="TIME", help="of each; in a FILE, of those with no estimate")
    add("--variance", metavar="S2", help="with --tasks: draw durations from a gamma distribution")
    add("--spread", metavar="SHARE", help="with --tasks: draw log-normal durations with this s.d., such as 0.5")
    add("--form", choices=("array", "table", "map"), help="with --tasks: how they are submitted (default: array)")
    add("--result", metavar="BYTES", help="with --form map: what each function returns")
    add("--seed", metavar="N", help="of those draws (default: 0)")
    add("--distinct", action="store_true", help="with --tasks: submit each by itself, with its estimate")
    add("--delay", metavar="TIME", help="for which each task holds its cores before it runs")
    add_planning_flags(parser, simulated=True)
    add = parser.add_argument_group("the nodes (default: a finished run's own, or else one)").add_argument
    add("--nodes", metavar="N")
    add("--cores", metavar="N", help="on each node (default: 1)")
    add("--gpus", metavar="N", help="on each node (default: 0)")
    add("--memory", metavar="SIZE", help="on each node (default: enough)")
    add("--site", action="append", metavar="SPEC", help="unlike nodes, such as fast:nodes=2,cores=8,speed=1.5; repeats")
    add("--depth", metavar="N", help="levels of managers, 0 to 3 (default: by node count)")
    add("--total-resources", action="append", metavar="NAME=N", help="what the whole run has, such as licence=4")
    add("--file-rate", metavar="N", help=f"operations a second of their file system (default: {OPERATIONS_PER_SECOND})")
    add("--cpus", metavar="N", help="covey's processes share N CPUs, as in a local pilot")


def read_scenario(args: Namespace) -> Scenario:
    _check_flags_agree(args)
    duration = parse_flag(args, "duration", parse_duration, math.nan)
    if not args.file and not args.tasks:
        return _scenario_of_finished_run(args)
    cluster = _read_cluster(args, [_DEFAULT_NODE], RunConfig())
    load = _load_of_file(args, cluster, duration) if args.file else _synthetic_load(args, duration)
    return Scenario(load, cluster, RunConfig())


def _check_flags_agree(args: Namespace) -> None:
    sources = [name for name, given in (("FILE", args.file), ("--tasks", args.tasks), ("--dir", args.dir)) if given]
    if len(sources) > 1:
        raise InputError(f"{sources[0]} and {sources[1]} each give a load; leave one out")
    for name in ("variance", "spread", "form", "seed", "distinct"):
        if getattr(args, name) and not args.tasks:
            raise InputError(f"--{name} describes the tasks of --tasks; add that")
    for first, second in ("variance", "spread"), ("form", "distinct"):
        if getattr(args, first) and getattr(args, second):
            raise InputError(f"--{first} and --{second} cannot be combined; leave one out")
    if args.result and args.form != "map":
        raise InputError("--result describes the functions of --form map; add that")
    if not args.file and (flag := first_planning_flag(args) or (args.set and "--set")):
        raise InputError(f"{flag} plans a FILE; add one")


# The load.


def _scenario_of_finished_run(args: Namespace) -> Scenario:
    if args.duration:
        raise InputError("--duration describes the tasks of --tasks or of a FILE; add one")
    try:
        run = RunDir.find(args.dir)
    except InputError as error:
        raise InputError(str(error) if args.dir else "nothing to simulate; give a FILE, --tasks or --dir") from None
    config = run.config()
    flags_describe_nodes = args.site or (args.cores and not run.nodes())
    nodes = [_DEFAULT_NODE] if flags_describe_nodes else reruns.nodes_of(run)
    cluster = _read_cluster(args, nodes, config)
    return Scenario(reruns.workload_from_run(run, foreknown=bool(args.order or args.compare)), cluster, config)


def _synthetic_load(args: Namespace, duration: float) -> loads.Workload:
    if args.duration is None:
        raise InputError("--tasks needs --duration, such as 90s")
    most = _MOST_DISTINCT_TASKS if args.distinct else _MOST_TASKS
    count = parse_flag(args, "tasks", lambda text: parse_count(text, 1, most), 0)
    variance = parse_flag(args, "variance", parse_number, 0.0)
    if variance and not 1e-9 <= variance / duration**2 <= 1e3:
        raise InputError(f"--variance: expected up to 1,000 times the square of the duration, got {args.variance}")
    seed = parse_flag(args, "seed", parse_count, 0)
    spread = parse_flag(args, "spread", parse_number, 0.0)
    if not 0 <= spread <= _MOST_SPREAD:
        raise InputError(f"--spread: expected a share of the duration from 0 to {_MOST_SPREAD}, got {args.spread}")
    result_bytes = parse_flag(args, "result", lambda text: parse_count(text, 0, _MOST_RESULT_BYTES), 0)
    form: loads.Form = "distinct" if args.distinct else args.form or "array"
    return loads.synthetic_workload(loads.draw_lengths(count, duration, variance, spread, seed), form, result_bytes)


def _load_of_file(args: Namespace, cluster: Cluster, duration: float) -> loads.Workload:
    from covey.formats.detect_format import read_file

    if os.path.isdir(args.file):
        raise InputError(f"{args.file} is a directory; name a run with --dir {args.file}")
    submissions_or_workflow = read_file(
        args.file, Template(), first_planning_flag(args) is not None, settings=read_settings(args)
    )
    if isinstance(submissions_or_workflow, list):
        submissions = submissions_or_workflow
    else:
        from covey.cli.workflow_planning import plan_to_simulate

        default_runtime = None if args.duration is None else duration
        submissions = plan_to_simulate(submissions_or_workflow, args, cluster, default_runtime)
    if not submissions:
        raise InputError(f"{args.file} has no tasks")
    if args.duration is None:
        _require_estimates(args.file, submissions)
    return loads.workload_from_estimates(submissions, duration)


def _require_estimates(path: str, submissions: list[Submission]) -> None:
    for submission in submissions:
        if submission.template.estimate is None:
            block = Block(submission.template, 0, submission.count, submission.args, submission.index)
            raise InputError(f'{path}: "{name_of(block, 0)[:60]}" has no estimate; give it one, or give --duration')


# The nodes.


def _read_cluster(args: Namespace, nodes: list[Capacity], config: RunConfig) -> Cluster:
    """Return a cluster of these nodes with this configuration, as far as the flags do not change them."""
    sizes = {key: getattr(args, key) for key in _SIZE_PARSERS if getattr(args, key) is not None}
    speeds: dict[str, float] = {}
    default_depth = None
    if args.site:
        nodes, speeds = _read_sites(args.site, sizes)
    elif sizes:
        nodes = _resize(nodes, sizes, error_prefix="--")
    else:
        default_depth = config.depth
    if len(nodes) > _MOST_NODES or sum(node.cores for node in nodes) > _MOST_TOTAL_CORES:
        raise InputError(f"at most {_MOST_NODES:,} nodes with {_MOST_TOTAL_CORES:,} cores in all can be simulated")
    depth = parse_flag(args, "depth", lambda text: parse_count(text, 0, 3), default_depth)
    if depth == 0 and len(nodes) > 1:
        raise InputError(f"depth 0 is one launcher alone, and there are {len(nodes)} nodes; leave the depth out")
    total_resources = config.total_resources | read_total_resources(args)
    delay = parse_flag(args, "delay", parse_duration_or_zero, 0.0)
    cpus = parse_flag(args, "cpus", lambda text: parse_count(text, 1, limits.CORES), None)
    file_rate = parse_flag(args, "file-rate", lambda text: parse_count(text, 1, 10**9), OPERATIONS_PER_SECOND)
    return Cluster(nodes, depth, tuple(total_resources.items()), speeds, delay, cpus, file_rate=file_rate)


def _read_sites(specs: list[str], default_sizes: dict[str, str]) -> tuple[list[Capacity], dict[str, float]]:
    """Return the nodes of all the `--site` flags, and each site's speed."""
    nodes = []
    speeds: dict[str, float] = {}
    for spec in specs:
        with located(f"--site {spec}"):
            name, _, pairs = spec.partition(":")
            values = parse_pairs(split_commas([pairs])) if pairs else {}
            if not name or "=" in name or name in speeds:
                raise InputError("expected a name of its own, as in fast:nodes=2,cores=8,speed=1.5")
            for key in values:
                if key not in _SITE_KEYS:
                    raise InputError(unknown("key", key, _SITE_KEYS))
            speeds[name] = parse_number(values.get("speed", 1))
            if not 1e-6 <= speeds[name] <= 1e6:
                raise InputError(f"expected a positive speed, got {values['speed']}")
            nodes += _resize([replace(_DEFAULT_NODE, site=name)], default_sizes | values, error_prefix="")
    return nodes, speeds


def _resize(nodes: list[Capacity], sizes: dict[str, str], error_prefix: str) -> list[Capacity]:
    """Return the nodes with the given sizes. If their number changes, all are made like the commonest of them."""
    values = {}
    for key, parse in _SIZE_PARSERS.items():
        if key in sizes:
            with located(f"{error_prefix}{key}"):
                values[key] = parse(sizes[key])
    count = values.pop("nodes", len(nodes))
    if count != len(nodes):
        [(commonest, _)] = Counter(nodes).most_common(1)
        nodes = [commonest] * count
    resized = {
        node: replace(node, domains=(), physical_cores=(), gpu_domains=(), gpu_types=(), **values)
        for node in set(nodes)
    }
    return [resized[node] for node in nodes]
