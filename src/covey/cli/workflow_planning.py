"""Calls the planner with the command line's flags, and turns its plan into submissions for a run or a simulation."""

import gc
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from covey.cli.parsing import read_settings, split_commas
from covey.cli.terminal import print_message
from covey.files.catalog import CatalogRecord
from covey.formats.abstract_workflow import Workflow
from covey.formats.pegasus_catalog_files import read_catalogs
from covey.formats.pegasus_catalogs import Catalogs, resolve_location
from covey.formats.text_input import encoded
from covey.model.display_text import printable, show_count
from covey.model.errors import InputError, located
from covey.model.task_spec import Submission, Template
from covey.model.units import parse_count, parse_number
from covey.planner.clustering import parse_clustering
from covey.planner.condor_sites import pilots_for_sites
from covey.planner.plan_and_options import Plan, PlannerOptions, Selection, Site
from covey.planner.site_storage import sites_of
from covey.planner.stages import plan_stage, planning_task
from covey.store.run_directory import RunConfig

if TYPE_CHECKING:
    from covey.sim.simulation import Cluster

_MOST_REPLAY_SCALE = 1e6


def read_planner_options(workflow: Workflow, args: Namespace, base: Template, sites: list[Site]) -> PlannerOptions:
    """Return the planner's options for a workflow, from the flags that `args/planner.py` defines."""
    options = PlannerOptions(sites, base, bool(args.force), selector=args.select or "late")
    with located("--cluster"):
        options.clustering = parse_clustering(split_commas(args.cluster or []))
    if args.replay is not None:
        with located("--replay"):
            options.replay = parse_number(args.replay)
            if not 0 <= options.replay <= _MOST_REPLAY_SCALE:
                raise InputError(f"expected a scale from 0 to {_MOST_REPLAY_SCALE:,.0f}, got {args.replay}")
    if not workflow.logical:
        _refuse_flags_for_logical_files(workflow, args)
        return options
    for folder in args.input_dir or ():
        if not os.path.isdir(folder):
            raise InputError(f'--input-dir: there is no directory "{folder}"')
        options.input_dirs.append(os.path.abspath(folder))
    options.output_dir = resolve_location(args.output_dir, "") if args.output_dir else ""
    options.catalogs = read_catalogs(args.catalog or [], [os.path.dirname(workflow.file), ""])
    return options


def with_catalog_sites(pilots: Sequence[str], workflow: Workflow, args: Namespace) -> tuple[str, ...]:
    """Return the pilots' specs, with what the workflow's site catalog says of HTCondor's sites."""
    if not workflow.logical:
        return tuple(pilots)
    catalogs = Catalogs(sites=workflow.catalogs.sites)
    catalogs.add(read_catalogs(args.catalog or [], [os.path.dirname(workflow.file), ""]))
    return tuple(pilots_for_sites(pilots, catalogs))


def _refuse_flags_for_logical_files(workflow: Workflow, args: Namespace) -> None:
    values = {"--catalog": args.catalog, "--input-dir": args.input_dir, "--output-dir": args.output_dir}
    for flag, value in values.items():
        if value:
            raise InputError(f"{flag} is for logical files, and {workflow.file} names paths; leave it out")


def prepare_submissions(plan: Plan) -> list[Submission]:
    """Return a plan's submissions, after making ready what they need on disk. A plan with faults is refused."""
    from covey.planner.plan_to_submissions import submissions_of

    if plan.faults:
        raise InputError("\n".join(printable(line) for fault in plan.faults for line in fault.split("\n")))
    for note in plan.notes:
        print_message(f"covey: {printable(note)}")
    if not plan.is_replay:
        plan.catalog.create()
        plan.catalog.note_plan(plan.time)
        for key, files in plan.workflow.listings.items():
            plan.catalog.put(key, CatalogRecord(inputs=dict.fromkeys(map(encoded, files), "")))
        if any(task.kind == "workflow" for task in plan.workflow.tasks):
            from covey.planner.subworkflows import store_subworkflow_configs

            store_subworkflow_configs(plan)
    return submissions_of(plan) + ([planning_task(plan)] if plan.has_later_stage else [])


def read_selection(args: Namespace, targets: list[str], is_awaited: bool = False) -> Selection:
    max_failures = parse_count(getattr(args, "max_failures", None) or 0)
    return Selection(tuple(targets), tuple(args.rerun or ()), max_failures, is_awaited)


def plan_to_run(
    workflow: Workflow, args: Namespace, base: Template, config: RunConfig, is_new_run: bool
) -> list[Submission]:
    gc.freeze()  # A large workflow is millions of objects, none of them garbage.
    options = read_planner_options(workflow, args, base, sites_of(config))
    return prepare_submissions(plan_stage(workflow, options, read_selection(args, args.files[1:], not is_new_run)))


def touch_outputs(args: Namespace, base: Template, config: RunConfig) -> int:
    """Carry out `covey run --touch`, and return its exit status."""
    from covey.formats.detect_format import read_file
    from covey.planner.touching import touch

    if not args.files or args.trailing or args.force or args.rerun or args.replay is not None:
        raise InputError("--touch takes a workflow's file and targets, and cannot go with --force, --rerun or --replay")
    workflow = read_file(args.files[0], base, whole=True, settings=read_settings(args))
    assert not isinstance(workflow, list)
    if not workflow.show_command:
        raise InputError(f"--touch is for a workflow in covey's YAML, and {workflow.file} is none")
    options = read_planner_options(workflow, args, base, sites_of(config))
    count, missing = touch(plan_stage(workflow, options, read_selection(args, args.files[1:]), looks_now=True))
    print_message(f"Nothing was run; {show_count(count)} that had changed will count as up to date.")
    if missing:
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        print_message(f"Tasks whose outputs do not exist still have to run: {printable(missing[0])}{others}")
    return 0


def plan_to_simulate(
    workflow: Workflow, args: Namespace, cluster: "Cluster", default_runtime: float | None
) -> list[Submission]:
    """Plan a workflow for a simulated cluster, with each task taking its recorded runtime, or else the default."""
    for task in workflow.tasks:
        if task.runtime is None:
            task.runtime = default_runtime
    options = read_planner_options(workflow, args, Template(), _simulated_sites(cluster))
    return prepare_submissions(plan_stage(workflow, replace(options, replay=1.0, simulated=True), Selection()))


def _simulated_sites(cluster: "Cluster") -> list[Site]:
    cores_of_site: Counter[str] = Counter()
    node_of_site = {}
    for node in cluster.nodes:
        cores_of_site[node.site] += node.cores
        node_of_site[node.site] = node
    return [
        Site(name, cores, node_of_site[name], cluster.speeds.get(name, 1.0)) for name, cores in cores_of_site.items()
    ]
