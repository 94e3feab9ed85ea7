"""Defines the flags that steer the planner. They are read elsewhere, so that only a workflow loads the planner."""

from argparse import Namespace

from covey.cli.parsing import Parser

_FLAGS = ("cluster", "select", "catalog", "force", "rerun", "replay", "input_dir", "output_dir")


def add_planning_flags(parser: Parser, *, simulated: bool = False) -> None:
    """Add the flags. A simulation lacks those about real files and programs, which then count as not given."""
    add = parser.add_argument_group("planning a workflow").add_argument
    add("--set", action="append", metavar="NAME=VALUE", help="change one of the file's params; repeats")
    add("--cluster", action="append", metavar="KIND", help="size=N, number=N, runtime[=TIME], horizontal or label")
    add("--select", metavar="SELECTOR", help="of sites: late, random, round-robin, group, heft or MODULE:NAME")
    add("--catalog", action="append", metavar="FILE", help="a Pegasus replica, transformation or site catalog; repeats")
    if simulated:
        parser.set_defaults(force=None, rerun=None, replay=None, input_dir=None, output_dir=None)
        return
    add("--force", action="store_true", default=None, help="reuse nothing")
    add("--rerun", action="append", metavar="STEP", help="run this step again, and all that follows from it; repeats")
    add("--replay", metavar="SCALE", help="run no program: sleep its recorded runtime times SCALE")
    add("--input-dir", action="append", metavar="DIR", help="holds logical files that no catalog lists; repeats")
    add("--output-dir", metavar="DIR", help="or URL, to deliver logical files to (default: output)")


def first_planning_flag(args: Namespace) -> str | None:
    """Return the first of the flags that call for a plan, or None."""
    for name in _FLAGS:
        if getattr(args, name) is not None:
            return f"--{name.replace('_', '-')}"
    return None
