"""What the root, managers and launchers all do as processes."""

import gc
import os
import resource
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.core.events import Event, Interrupted
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Node
from covey.store.run_directory import NodeRecord, RunDir
from covey.system.loop import Loop
from covey.system.processes import Identity, descriptors, python_command, spawn

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner


def begin(post: Callable[[Event], None]) -> Loop:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # Tasks inherit this limit, and some programs loop over all descriptors below it.
    wanted = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], min(most, 1 << 16))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    # Queues hold millions of small objects and no cycles, so frequent collections would find nothing.
    gc.set_threshold(100_000, 20, 100)
    loop = Loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        event = Interrupted(f"process {os.getpid()} got {number.name}")
        loop.on_signal(number, lambda event=event: post(event))  # type: ignore[misc]
    return loop


def incarnate(run: RunDir, name: str, presence: NodeRecord) -> int:
    """Become the node's newest incarnation, and give its number."""
    while not run.claim(name, number := run.latest(name)[0] + 1, presence):
        pass
    return number


def serve_stand_ins(run: RunDir, module: str) -> None:
    """In a run of `covey sbatch`, start the process that answers Slurm's commands on this host."""
    if os.path.exists(run / "slurm"):
        with open(run / "slurm/open", "w"):  # A stand-in waits for an answer only while this file is there.
            pass
        words = [*python_command(f"covey.slurm_compat.{module}"), run.path]
        with open(os.devnull) as null:
            spawn(words[0], words, os.environb, descriptors(null.fileno()))


def end_with(loop: Loop, process: Identity, post: Callable[[Event], None], reason: str) -> None:
    if process.is_alive:
        loop.later(0.5, lambda: end_with(loop, process, post, reason))
    else:
        post(Interrupted(reason))


def steering_of(node: Node, settings: TreeConfig, run: RunDir | None = None) -> "PolicyRunner | None":
    """With the default policies, none of their code is loaded."""
    if not settings.order and (not settings.routing or node.role == "launcher"):
        return None
    from covey.runtime.policy_loader import steer

    return steer(node, settings, run)
