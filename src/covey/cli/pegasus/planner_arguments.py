"""Reads the arguments of `pegasus-plan`, as a generator or the job of a sub-workflow gives them."""

import os
from argparse import ArgumentError, ArgumentParser, Namespace

from covey.cli.parsing import split_commas
from covey.formats.pegasus_catalog_files import read_catalogs
from covey.formats.pegasus_catalogs import Catalogs, Installation, Transformation, program_name, resolve_location
from covey.model.errors import InputError
from covey.planner.clustering import parse_clustering
from covey.planner.plan_and_options import PlannerOptions

_WITH_VALUE = (
    *("--conf", "--dir", "--relative-dir", "--relative-submit-dir", "--output-dir -O", "--transformations-dir -t"),
    *("--dax -d", "--basename -b", "--job-prefix -j", "--group -g", "--staging-site", "--cleanup", "--forward"),
    "--reuse",
)
_WITH_LIST = ("--sites -s", "--output-sites -o", "--input-dir -I", "--cluster -C", "--cache -c", "--inherited-rc-files")


def parse_planner_arguments(argv: list[str]) -> Namespace:
    """Return the arguments by their names, with the `-D` ones as `properties`, and the last word as `workflow`."""
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    for names in _WITH_VALUE:
        parser.add_argument(*names.split())
    for names in _WITH_LIST:
        parser.add_argument(*names.split(), action="extend", type=lambda text: split_commas([text]), default=[])
    for names in ("--force -f", "--submit -S", "--json -J"):
        parser.add_argument(*names.split(), action="store_true")
    try:
        args, others = parser.parse_known_args([word for word in argv if not word.startswith("-D")])
    except ArgumentError as error:
        raise InputError(f"pegasus-plan: {error}") from None
    args.properties = dict(word[2:].partition("=")[::2] for word in argv if word.startswith("-D"))
    args.workflow = args.dax or next((word for word in reversed(others) if not word.startswith("-")), "workflow.yml")
    return args


def apply_planner_arguments(args: Namespace, options: PlannerOptions, folder: str) -> Catalogs:
    """Change the options as the arguments ask, and return the catalogs that they name or that lie in `folder`."""
    conf = args.conf or "pegasus.properties"
    if args.conf and not os.path.isfile(os.path.join(folder, conf)):
        conf = os.path.abspath(conf)
    catalogs = read_catalogs(args.cache, [folder], conf, args.properties)
    catalogs.add(read_catalogs(args.inherited_rc_files, []))
    # As in Pegasus, each file in this folder is a program that can be staged.
    programs = args.transformations_dir or "transformations"
    for entry in os.scandir(programs) if os.path.isdir(programs) else ():
        if entry.is_file():
            transformation = Transformation({"local": Installation(os.path.abspath(entry.path), installed=False)})
            catalogs.transformations.setdefault(program_name("", entry.name, ""), transformation)

    options.force = options.force or args.force
    options.input_dirs = [*map(os.path.abspath, args.input_dir), *options.input_dirs]
    options.execution_sites = tuple(args.sites) or options.execution_sites
    options.output_sites = tuple(args.output_sites) or options.output_sites
    if args.output_dir:
        options.output_dir = resolve_location(args.output_dir, "")
    kinds = [kind.lower() for kind in args.cluster if kind.lower() != "whole"]
    if catalogs.profiles.get("pegasus.clusterer.preference", "").lower() == "runtime":
        kinds = ["runtime" if kind == "horizontal" else kind for kind in kinds]
    options.clustering = parse_clustering(kinds) or options.clustering
    return catalogs
