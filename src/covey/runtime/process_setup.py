"""The steps of starting up that the processes of the root, of managers and of launchers have in common."""

import gc
import os
import resource
import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from covey.core.events import Event, Interrupted
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Node
from covey.store.run_directory import NodeRecord, RunDir
from covey.system.loop import Loop
from covey.system.processes import Identity

if TYPE_CHECKING:
    from covey.core.policy.runner import PolicyRunner

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_OPEN_FILES = 1 << 16
"""The limit is raised no further, because tasks inherit it, and some programs loop over all descriptors below it."""

_LIVENESS_INTERVAL = 0.5
_M_ARENA_MAX = -8


def open_loop(post: Callable[[Event], None]) -> Loop:
    """Tune this process for serving a node, and return its event loop. A signal to stop is posted as `Interrupted`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # Queues hold millions of small objects and no cycles, so frequent collections would find nothing.
    gc.set_threshold(100_000, 20, 100)
    loop = Loop()
    for number in STOP_SIGNALS:
        loop.on_signal(number, partial(post, Interrupted(f"process {os.getpid()} got {number.name}")))
    return loop


def share_one_heap() -> None:
    """Have glibc make no further heaps for threads. Each would keep megabytes of what its threads have freed."""
    from ctypes import CDLL

    if mallopt := getattr(CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def claim_incarnation(run: RunDir, name: str, record: NodeRecord) -> int:
    """Become the node's newest incarnation, and return its number."""
    while True:
        latest, _ = run.latest(name)
        if run.claim(name, latest + 1, record):
            return latest + 1


def when_ended(loop: Loop, process: Identity, callback: Callable[[], object]) -> None:
    """Call back once a process on this host has ended. It need not be a child of this one."""
    if process.is_alive:
        loop.later(_LIVENESS_INTERVAL, lambda: when_ended(loop, process, callback))
    else:
        callback()


def end_with(loop: Loop, process: Identity, post: Callable[[Event], None], reason: str) -> None:
    """Post `Interrupted` with this reason once another process on this host has ended."""
    when_ended(loop, process, lambda: post(Interrupted(reason)))


def load_policies_if_any(node: Node, tree: TreeConfig, run: RunDir | None = None) -> "PolicyRunner | None":
    """Return the runner of a node's policies, or None if it has only the defaults, whose code is then not imported."""
    has_routing = tree.routing and node.role != "launcher"
    if not tree.order and not has_routing:
        return None
    from covey.runtime.policy_loader import make_runner

    return make_runner(node, tree, run)
