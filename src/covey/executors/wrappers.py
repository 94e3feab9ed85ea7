"""Says which wrappers go round the launch spec of a task's program, and in which order.

Commands, Slurm scripts and the workers of functions all ask here. To add a wrapper, write a callable that turns one
`LaunchSpec` into another and list it below. If an option selects it, that option's row in model/option_table.py must
split workers, so that tasks which differ in it share neither a batch nor a warm worker.
"""

from typing import TYPE_CHECKING

from covey.core.events import StartBatch
from covey.executors.environment import NodeEnvironment
from covey.model.task_spec import Command, SlurmScript, Template
from covey.system.processes import SHIPPED_TO

if TYPE_CHECKING:
    from covey.system.launch_spec import Wrapper


def wrappers_for(template: Template, order: StartBatch, node: NodeEnvironment) -> "list[Wrapper]":
    """Return the wrappers for the tasks of one template in a batch, the innermost first.

    Each is imported only when it is needed, since every spawner loads this module.
    """
    wrappers: list[Wrapper] = []
    if SHIPPED_TO:
        from covey.sites.shipping.paths import with_shipped_program

        wrappers.append(with_shipped_program)
    is_command = isinstance(template.work, Command)
    if starts_ranks(template) and template.mpi == "none":
        from covey.executors.gang_wrapper import GangWrapper

        wrappers.append(GangWrapper(template, node.gang_of(order), node.allocation_of(order), order.software))
    elif starts_ranks(template):
        from covey.executors.mpi.launch import MpiWrapper

        # A function's workers may be given other cores for their next task, so they pin themselves.
        wrappers.append(
            MpiWrapper(template, node.gang_of(order), node.allocation_of(order), is_command, (), order.software)
        )
    elif order.software:  # The wrappers for ranks apply this one to each rank.
        from covey.executors.software.wrapper import SoftwareWrapper

        if (wrapper := SoftwareWrapper(order.software, is_command)).is_needed:
            wrappers.append(wrapper)
    return wrappers


def starts_ranks(template: Template) -> bool:
    """Tell whether covey starts these tasks as ranks. Others only have room for ranks, and start their own."""
    needs = template.needs
    return bool(needs.ranks) and not needs.spread and not isinstance(template.work, SlurmScript)
