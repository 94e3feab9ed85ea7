"""Records the Pegasus workflows that a run's script has planned, each in a file of its own."""

import os

import msgspec

from covey.model.task_spec import Span
from covey.store.driver_script import PLANS_FOLDER
from covey.store.run_directory import RunDir


class GeneratedPlan(msgspec.Struct):
    """One workflow, over all starts of the script. It is stored by the names of these fields."""

    name: str
    start: str = ""  # Names the start of the script that last planned it.
    submit_dir: str = ""
    spans: list[Span] = []  # The tasks of each time that it was submitted. Only the last count.
    was_refused: bool = False


def generated_plans(run: RunDir) -> dict[str, GeneratedPlan]:
    """Return the plans by their ids."""
    if not run.has(PLANS_FOLDER):
        return {}
    ids = [name.removesuffix(".json") for name in os.listdir(run / PLANS_FOLDER) if name.endswith(".json")]
    return {id: plan for id in ids if (plan := run.load(f"{PLANS_FOLDER}/{id}.json", GeneratedPlan))}


def save_plan(run: RunDir, id: str, plan: GeneratedPlan) -> None:
    os.makedirs(run / PLANS_FOLDER, exist_ok=True)
    run.save(f"{PLANS_FOLDER}/{id}.json", plan)
