"""The flags that say what a run runs on."""

from argparse import Namespace

from msgspec.structs import replace

from covey.cli.parsing import Parser, parse_pairs, split_commas
from covey.client.run_config import make_setup
from covey.formats.sources import located
from covey.model.option_parsers import parse_resources
from covey.store.run_directory import RunConfig


def add_setup_flags(parser: Parser) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("-j", "--max-workers", type=int, metavar="N", help="cores to use here (default: all)")
    add("--pilot", action="append", metavar="SPEC", help="nodes to run on, such as slurm:nodes=4,walltime=1h; repeats")
    add("--batch", metavar="SPEC", help="queue the whole run as a chain of batch jobs, and return")
    add("--depth", type=int, metavar="N", help="levels of managers, 0 to 3 (default: by node count)")
    add("--total-resources", action="append", metavar="NAME=N", help="what the whole run has, such as licence=4")
    add("--routing", action="append", metavar="POLICY", help="adaptive, uniform, static, bin-packing or MODULE:NAME")
    add("--order", action="append", metavar="POLICY", help="fifo, longest, critical-path and others, or MODULE:NAME")
    add("--detach", action="store_true", help="return at once, and leave the run going")


def read_setup(args: Namespace, base: RunConfig) -> RunConfig:
    """What no flag names is as in `base`."""
    with located("--total-resources"):
        totals = dict(parse_resources(parse_pairs(split_commas(args.total_resources or []))))
    if args.batch:
        base = replace(base, max_workers=None, pilots=())
    return make_setup(
        base.max_workers if args.max_workers is None else args.max_workers,
        args.pilot or base.pilots,
        base.depth if args.depth is None else args.depth,
        base.total_resources | totals,
        standing=base.standing,
        batch=args.batch or (None if args.pilot or args.max_workers else base.batch),
        routing=args.routing or base.routing,
        order=args.order or base.order,
    )
