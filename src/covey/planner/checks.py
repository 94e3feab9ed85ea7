"""All that would keep a plan from running, found before anything runs."""

import os
import shlex
import shutil
import sys

from covey.formats.abstract_workflow import Workflow
from covey.model.errors import InputError
from covey.planner.file_locations import FileLocations
from covey.planner.plan_state import Plan
from covey.planner.staging import is_external


def check_locale(workflow: Workflow) -> None:
    """A workflow is UTF-8, and Python would spell its files' names in the locale's encoding."""
    for task in workflow.tasks if sys.getfilesystemencoding() != "utf-8" else ():
        words = [task.id, task.label, task.program, task.arguments, *task.inputs, *task.outputs]
        if not "".join([*words, *filter(None, task.streams), *(task.profiles or {}).values()]).isascii():
            raise InputError(f"{workflow.where(task)}: this is not ASCII, and the locale not UTF-8; set PYTHONUTF8=1")


def find_faults(plan: Plan, replicas: FileLocations) -> None:
    workflow = plan.workflow
    for task in workflow.tasks:
        if task.kind == "dag" and not plan.choices.simulated:
            plan.faults.append(
                f'{workflow.where(task)}: {task.id} is a <dag> node, and "{task.program}" needs HTCondor\'s DAGMan; '
                "write it as a sub-workflow"
            )
    if not plan.choices.simulated:
        what = "copies of a task would write the same files, so these cannot have both outputs or cache, and "
        _list(plan, _copied_writers(plan), what + "replicas or size; leave one out")
    if plan.pretends:
        plan.notes += plan.graph.rivalries()
        return
    plan.faults += [f"{line}; give each task a file of its own" for line in plan.graph.rivalries()]
    running = [position for position, runs in enumerate(plan.runs) if runs]
    if workflow.logical:
        _list(plan, _bad_names(plan), "logical names must stay inside the workflow's folders; rename these")
        _list(plan, _bad_arguments(plan, running), "the arguments of these jobs have an unmatched quote; mend them")
        way_out = "list them in the replica catalog, or name their folder with --input-dir"
    else:
        way_out = 'create them, or list them under some step\'s "outputs"'
    missing = _missing_inputs(plan, replicas, running)
    _list(plan, missing, f"these inputs do not exist and no other task makes them; {way_out}")
    if workflow.logical and not any(site.remote for site in plan.choices.sites):
        way_out = "mend the transformation catalog, or stand in for them with --replay"
        _list(plan, _missing_programs(plan, running), f"these programs are not installed; {way_out}")


def _list(plan: Plan, found: dict[str, int], what: str) -> None:
    if found:
        tasks = plan.workflow.tasks
        # Finding a line in JSON takes a search of the file.
        where = plan.workflow.where if len(found) <= 200 or tasks[0].line else lambda _: plan.workflow.file
        lines = "".join(f"\n  {where(tasks[position])}: {name}" for name, position in found.items())
        plan.faults.append(f"{plan.workflow.where(tasks[next(iter(found.values()))])}: {what}:{lines}")


def _copied_writers(plan: Plan) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, task in enumerate(plan.workflow.tasks):
        if (task.outputs or (task.cache and task.template)) and plan.has_copies(position):
            found.setdefault(task.name, position)
    return found


def _bad_names(plan: Plan) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, task in enumerate(plan.workflow.tasks):
        for name in (*task.inputs, *task.outputs):
            plain = "/" not in name and name not in ("", ".", "..") and "\0" not in name
            if not plain and (name.startswith("/") or "\0" in name or ".." in name.split("/") or not name.strip("./")):
                found.setdefault(name, position)
    return found


def _bad_arguments(plan: Plan, running: list[int]) -> dict[str, int]:
    found = {}
    for position in running:
        task = plan.workflow.tasks[position]
        try:
            split_arguments(task.arguments)
        except ValueError:
            found[task.label] = position
    return found


def split_arguments(text: str) -> list[str]:
    return shlex.split(text) if "'" in text or '"' in text or "\\" in text else text.split()


def _missing_inputs(plan: Plan, replicas: FileLocations, running: list[int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position in running:
        task = plan.workflow.tasks[position]
        for name in task.inputs:
            needed = is_external(plan, name, position) and name not in plan.graph.implied and name not in task.optional
            if needed and not replicas.sources(name):
                found.setdefault(name, position)
    listed = plan.workflow.catalogs.replicas
    return {
        f"{name} (not at {listed[name][0].location})" if listed.get(name) else name: at for name, at in found.items()
    }


def _missing_programs(plan: Plan, running: list[int]) -> dict[str, int]:
    programs: dict[str, int] = {}
    for position in running:
        task, binding, site = plan.workflow.tasks[position], plan.bindings[position], plan.sites[position]
        for at in [site] if site else binding.templates:
            program = binding.programs[at]
            own_path = "/" not in program and "env.PATH" in binding.profiles[at]
            if task.kind == "program" and os.path.normpath(program) not in task.inputs and not own_path:
                programs.setdefault(program, position)
    return {program: position for program, position in programs.items() if not shutil.which(program)}
