"""The steps of planning, in their order. Each reads what those before it have put in the plan, and adds its own."""

import os
import time

from covey.formats.abstract_workflow import Workflow
from covey.planner.bindings import bind
from covey.planner.checks import check_locale, find_faults
from covey.planner.clustering import cluster
from covey.planner.file_locations import FileLocations
from covey.planner.graph import Graph
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan, PlannerOptions
from covey.planner.reuse import reuse
from covey.planner.site_selection import select_sites
from covey.planner.site_storage import find_places
from covey.planner.staging import add_data_tasks


def make_plan(workflow: Workflow, choices: PlannerOptions) -> Plan:
    """Nothing is run or moved. What would keep the plan from running is in its `faults`."""
    check_locale(workflow)
    graph = Graph(workflow)
    workflow.catalogs.add(choices.catalogs)
    plan = Plan(workflow, choices, graph, graph.figures(), time.time_ns(), os.getcwd())
    find_places(plan)
    bind(plan)
    identities = Identities(plan)
    replicas = FileLocations(plan, identities)
    reuse(plan, identities, replicas)
    select_sites(plan)
    cluster(plan)
    add_data_tasks(plan, identities, replicas)
    find_faults(plan, replicas)
    return plan
