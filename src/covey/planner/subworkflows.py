"""What a sub-workflow takes over from the plan above it. It waits in the catalog until the sub-workflow is ready."""

import os
import pickle
from dataclasses import dataclass, replace

from covey.files.catalog import Catalog, CatalogRecord, key_of
from covey.formats.abstract_workflow import WorkflowTask
from covey.planner.file_locations import FileLocations
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan, PlannerOptions
from covey.planner.site_storage import output_dir
from covey.stored import stored_name


@stored_name
@dataclass
class SubworkflowConfig:
    choices: PlannerOptions
    task: WorkflowTask
    original: str  # of its file, if that is an input that lies on a shared disk
    private: bool  # other hosts may not see the folder in which its task runs


def bequeath(plan: Plan) -> None:
    identities = Identities(plan)
    replicas, choices = FileLocations(plan, identities), plan.choices
    folders = [*choices.input_dirs, os.path.abspath(os.path.dirname(plan.workflow.file))]
    shared = replace(choices, catalogs=plan.workflow.catalogs, input_dirs=folders, output_dir=output_dir(plan))
    private = any(place.private for place in plan.places.values())
    for position, task in enumerate(plan.workflow.tasks):
        if task.kind == "workflow" and plan.runs[position]:
            own = replace(shared, space=f"{plan.space}/{task.id}", kept=frozenset(task.outputs))
            sources = [] if task.program in plan.graph.producers else replicas.sources(task.program)
            original = sources[0].location if sources and os.path.exists(sources[0].location) else ""
            result = pickle.dumps(SubworkflowConfig(own, task, original, private))
            plan.catalog.put(key_of("bequest", identities.key(position)), CatalogRecord(result=result))


def inherit(catalog: Catalog, key: str) -> SubworkflowConfig | None:
    record = catalog.get(key_of("bequest", key))
    return pickle.loads(record.result) if record else None
