"""The flags of `covey simulate` that say what runs, and on what."""

import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from covey.cli.args.planner import add_planning_flags, planning_flag
from covey.cli.parsing import Parser, parse_pairs, split_commas
from covey.formats.sources import located
from covey.model import limits
from covey.model.commands import name_of
from covey.model.errors import InputError, unknown
from covey.model.nodes import Capacity
from covey.model.option_parsers import parse_resources
from covey.model.task_spec import Block, Template
from covey.model.units import parse_count, parse_duration, parse_number, parse_size
from covey.sim import loads, reruns
from covey.sim.simulation import Cluster
from covey.store.run_directory import RunConfig, RunDir

NODES = 1 << 16
CORES = 1 << 24  # of all nodes together
TASKS = 10**8
DISTINCT_TASKS = 10**7
_PLENTY = 1 << 46  # bytes of memory
_SITE_KEYS = ("nodes", "cores", "gpus", "memory", "speed")
T = TypeVar("T")


def add_scenario_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] [FILE | --tasks N --duration TIME | --dir DIR]"
    add = parser.add_argument_group("the load").add_argument
    add("file", nargs="?", metavar="FILE", help="whatever `covey run` takes")
    add("--tasks", metavar="N", help="this many one-core commands, as an array")
    add("--duration", metavar="TIME", help="of each; in a FILE, of those with no estimate")
    add("--variance", metavar="S2", help="with --tasks: draw durations from a gamma distribution")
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
    add("--cpus", metavar="N", help="covey's processes share N CPUs, as in a local pilot")


def read_scenario(args: Namespace) -> tuple[loads.Load, Cluster, RunConfig]:
    """With the set-up of a finished run, for its policies."""
    sources = [name for name, given in (("FILE", args.file), ("--tasks", args.tasks), ("--dir", args.dir)) if given]
    if len(sources) > 1:
        raise InputError(f"{sources[0]} and {sources[1]} each give a load; leave one out")
    for flag in "variance", "seed", "distinct":
        if getattr(args, flag) and not args.tasks:
            raise InputError(f"--{flag} describes the tasks of --tasks; add that")
    if not args.file and (planning := planning_flag(args)):
        raise InputError(f"{planning} plans a FILE; add one")
    duration = _flag(args, "duration", parse_duration, math.nan)
    if args.file or args.tasks:
        cluster = _cluster(args, [Capacity(1, 0, _PLENTY)], RunConfig())
        load = _file(args, cluster, duration) if args.file else _synthetic(args, duration)
        return load, cluster, RunConfig()
    if args.duration:
        raise InputError("--duration describes the tasks of --tasks or of a FILE; add one")
    try:
        run = RunDir.find(args.dir)
    except InputError as error:
        raise InputError(str(error) if args.dir else "nothing to simulate; give a FILE, --tasks or --dir") from None
    setup = run.setup()
    nodes = [Capacity(1, 0, _PLENTY)] if args.site or (args.cores and not run.nodes()) else reruns.nodes_of(run)
    cluster = _cluster(args, nodes, setup)
    return reruns.recorded(run, foreknown=bool(args.order or args.compare)), cluster, setup


def _flag(args: Namespace, name: str, parse: Callable[[str], T], default: T) -> T:
    with located(f"--{name}"):
        return default if getattr(args, name) is None else parse(getattr(args, name))


def _synthetic(args: Namespace, duration: float) -> loads.Load:
    if args.duration is None:
        raise InputError("--tasks needs --duration, such as 90s")
    count = _flag(args, "tasks", lambda text: parse_count(text, 1, DISTINCT_TASKS if args.distinct else TASKS), 0)
    variance = _flag(args, "variance", parse_number, 0.0)
    if variance and not 1e-9 <= variance / duration**2 <= 1e3:
        raise InputError(f"--variance: expected up to 1,000 times the square of the duration, got {args.variance}")
    return loads.synthetic(count, duration, variance, args.distinct, _flag(args, "seed", parse_count, 0))


def _file(args: Namespace, cluster: Cluster, duration: float) -> loads.Load:
    from covey.formats.detect import read_file

    if os.path.isdir(args.file):
        raise InputError(f"{args.file} is a directory; name a run with --dir {args.file}")
    tasks = read_file(args.file, Template(), whole=planning_flag(args) is not None)
    if not isinstance(tasks, list):
        from covey.cli.plans import plan_to_simulate

        tasks = plan_to_simulate(tasks, args, cluster, None if args.duration is None else duration)
    if not tasks:
        raise InputError(f"{args.file} has no tasks")
    if args.duration is None and (vague := next((each for each in tasks if each.template.estimate is None), None)):
        name = name_of(Block(vague.template, 0, vague.count, vague.args, vague.index), 0)
        raise InputError(f'{args.file}: "{name[:60]}" has no estimate; give it one, or give --duration')
    return loads.estimated(tasks, duration)


def _cluster(args: Namespace, nodes: list[Capacity], setup: RunConfig) -> Cluster:
    given = {key: value for key in _SITE_KEYS[:-1] if (value := getattr(args, key)) is not None}
    speeds: dict[str, float] = {}
    if args.site:
        nodes = []
        for spec in args.site:
            with located(f"--site {spec}"):
                name, _, rest = spec.partition(":")
                keys = parse_pairs(split_commas([rest]) if rest else [])
                if not name or "=" in name or name in speeds:
                    raise InputError("expected a name of its own, as in fast:nodes=2,cores=8,speed=1.5")
                if wrong := [key for key in keys if key not in _SITE_KEYS]:
                    raise InputError(unknown("key", wrong[0], _SITE_KEYS))
                speeds[name] = parse_number(keys.get("speed", 1))
                if not 1e-6 <= speeds[name] <= 1e6:
                    raise InputError(f"expected a positive speed, got {keys['speed']}")
                nodes += _resize([Capacity(1, 0, _PLENTY, site=name)], given | keys, "")
    elif given:
        nodes = _resize(nodes, given, "--")
    if len(nodes) > NODES or sum(node.cores for node in nodes) > CORES:
        raise InputError(f"at most {NODES:,} nodes with {CORES:,} cores in all can be simulated")
    kept = setup.depth if not given and not args.site else None
    depth = _flag(args, "depth", lambda text: parse_count(text, 0, 3), kept)
    if depth == 0 and len(nodes) > 1:
        raise InputError(f"depth 0 is one launcher alone, and there are {len(nodes)} nodes; leave the depth out")
    with located("--total-resources"):
        named = parse_resources(parse_pairs(split_commas(args.total_resources or [])))
        totals = setup.total_resources | dict(named)
    delay = _flag(args, "delay", lambda text: 0.0 if text == "0" else parse_duration(text), 0.0)
    cpus = _flag(args, "cpus", lambda text: parse_count(text, 1, limits.CORES), None)
    return Cluster(nodes, depth, tuple(totals.items()), speeds, delay, cpus)


def _resize(nodes: list[Capacity], keys: dict[str, str], prefix: str) -> list[Capacity]:
    """With another number of nodes, all are like the commonest of these."""
    parsers: dict[str, Callable[[str], int]] = {
        "nodes": lambda text: parse_count(text, 1, NODES),
        "cores": lambda text: parse_count(text, 1, limits.CORES),
        "gpus": lambda text: parse_count(text, 0, 1024),
        "memory": parse_size,
    }
    values = {}
    for key in parsers.keys() & keys:
        with located(f"{prefix}{key}"):
            values[key] = parsers[key](keys[key])
    count = values.pop("nodes", len(nodes))
    if count != len(nodes):
        nodes = [Counter(nodes).most_common(1)[0][0]] * count
    resized = {node: replace(node, domains=(), **values) for node in set(nodes)}
    return [resized[node] for node in nodes]
