"""From a workflow and the command line to a plan, and from that to the tasks of a run or a simulation."""

import gc
import os
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from covey.cli.parsing import split_commas
from covey.cli.terminal import printable, say
from covey.formats.abstract_workflow import Workflow
from covey.formats.catalog_files import read_catalogs
from covey.formats.pegasus_catalogs import location
from covey.formats.sources import located
from covey.model.errors import InputError
from covey.model.task_spec import Submission, Template
from covey.model.units import parse_number
from covey.planner.clustering import parse_clustering
from covey.planner.plan_state import Plan, PlannerOptions, Site
from covey.planner.planning import make_plan
from covey.planner.site_storage import sites_of
from covey.store.run_directory import RunConfig

if TYPE_CHECKING:
    from covey.sim.simulation import Cluster


def read_choices(workflow: Workflow, args: Namespace, base: Template, sites: list[Site]) -> PlannerOptions:
    given = vars(args).get
    choices = PlannerOptions(sites, base, bool(given("force")), selector=args.select or "late")
    with located("--cluster"):
        choices.clustering = parse_clustering(split_commas(args.cluster or []))
    with located("--replay"):
        choices.replay = None if given("replay") is None else parse_number(args.replay)
        if not 0 <= (choices.replay or 0) <= 1e6:
            raise InputError(f"expected a scale from 0 to 1,000,000, got {args.replay}")
    if not workflow.logical:
        for flag in ("catalog", "input_dir", "output_dir"):
            if given(flag):
                name = flag.replace("_", "-")
                raise InputError(f"--{name} is for logical files, and {workflow.file} names paths; leave it out")
        return choices
    for folder in given("input_dir") or ():
        if not os.path.isdir(folder):
            raise InputError(f'--input-dir: there is no directory "{folder}"')
        choices.input_dirs.append(os.path.abspath(folder))
    choices.output_dir = location(args.output_dir, "") if given("output_dir") else ""
    choices.catalogs = read_catalogs(args.catalog or [], [os.path.dirname(workflow.file), ""])
    return choices


def prepare(plan: Plan) -> list[Submission]:
    """The tasks of a plan that can be run."""
    from covey.planner.submissions import tasks_of

    if plan.faults:
        raise InputError("\n".join(map(printable, "\n".join(plan.faults).split("\n"))))
    for note in plan.notes:
        say(f"covey: {printable(note)}")
    if not plan.pretends:
        plan.catalog.create()
        if any(task.kind == "workflow" for task in plan.workflow.tasks):
            from covey.planner.subworkflows import bequeath

            bequeath(plan)
    return tasks_of(plan)


def plan_to_run(workflow: Workflow, args: Namespace, base: Template, setup: RunConfig) -> list[Submission]:
    gc.freeze()  # A large workflow is millions of objects, none of them garbage.
    return prepare(make_plan(workflow, read_choices(workflow, args, base, sites_of(setup))))


def plan_to_simulate(
    workflow: Workflow, args: Namespace, cluster: "Cluster", duration: float | None
) -> list[Submission]:
    for task in workflow.tasks:
        task.runtime = duration if task.runtime is None else task.runtime
    cores: Counter[str] = Counter()
    for node in cluster.nodes:
        cores[node.site] += node.cores
    nodes = {node.site: node for node in cluster.nodes}
    sites = [Site(name, count, nodes[name], cluster.speeds.get(name, 1.0)) for name, count in cores.items()]
    choices = replace(read_choices(workflow, args, Template(), sites), replay=1.0, simulated=True)
    return prepare(make_plan(workflow, choices))
