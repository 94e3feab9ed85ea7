"""The parts of a job that mean the same in Pegasus's two formats, DAX and YAML."""

from covey.formats.abstract_workflow import WorkflowTask, parse_amount

LINKS = frozenset(("input", "output", "inout", "checkpoint", "none"))
"""The ways in which a job can use a file."""


def job_label(name: str, id: str) -> str:
    """Return what listings call a job: its id, with its name in front unless the id starts with that."""
    return id if id.startswith(name) else f"{name}_{id}"


def add_use(task: WorkflowTask, name: str, link: str, staged_out: bool, optional: bool) -> None:
    """Record that a task uses a file in one of the `LINKS`."""
    if link in ("input", "inout"):
        task.inputs.append(name)
    if link in ("output", "inout", "checkpoint"):
        task.outputs.append(name)
        if not staged_out:
            task.temporary.add(name)
    if link == "checkpoint":
        task.checkpoints += (name,)
    if optional or link == "checkpoint":
        task.optional += (name,)


def take_runtime(task: WorkflowTask) -> None:
    """Move a task's runtime out of its profiles, so that tasks which differ only in that can share a binding."""
    if not task.profiles:
        return
    runtime = parse_amount(task.profiles.get("pegasus.runtime"))
    if runtime is not None:
        del task.profiles["pegasus.runtime"]
        task.runtime = runtime
