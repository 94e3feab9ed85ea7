"""What Pegasus's two formats say of a job in the same words."""

from covey.formats.abstract_workflow import WorkflowTask, amount


def job_label(name: str, id: str) -> str:
    return id if id.startswith(name) else f"{name}_{id}"


def add_use(task: WorkflowTask, name: str, link: str, wanted: bool, optional: bool) -> bool:
    """Tell whether there is such a link."""
    if link in ("input", "inout"):
        task.inputs.append(name)
    if link in ("output", "inout", "checkpoint"):
        task.outputs.append(name)
        if not wanted or link == "checkpoint":
            task.temporary.add(name)
    elif link not in ("input", "none"):
        return False
    if link == "checkpoint":
        task.checkpoints += (name,)
    if optional or link == "checkpoint":
        task.optional += (name,)
    return True


def take_runtime(task: WorkflowTask) -> None:
    """Jobs whose profiles differ only in this can then share all that is made of them."""
    if task.profiles and (runtime := amount(task.profiles.get("pegasus.runtime"))) is not None:
        del task.profiles["pegasus.runtime"]
        task.runtime = runtime
