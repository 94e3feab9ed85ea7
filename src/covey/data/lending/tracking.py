"""Keeps a worker's end from unlinking shared memory that is not its own.

Python notes each block that a process opens with a resource tracker, which unlinks it once its processes have ended.
A pool's workers share their parent's tracker. covey's use it too if they are on its host. Any other has a tracker of
its own, which is told only of the blocks that this worker has made.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from covey.model.program import Tracker
from covey.system.processes import Identity, identify


def own_tracker() -> Tracker | None:
    """Return the way to this program's resource tracker, which is started if the program may use shared memory."""
    if "multiprocessing.shared_memory" not in sys.modules:
        return None
    fd = sys.modules["multiprocessing.resource_tracker"].getfd()
    process = identify(os.getpid())
    return process.space, process.pid, process.born, fd


def track_with(tracker: Tracker | None, module: Any) -> None:
    """Change the functions of `multiprocessing.resource_tracker`, which is the module, for this worker."""
    made_here: set[str] = set()

    def register(original: Callable[[str, str], None], name: str, kind: str) -> None:
        if kind != "shared_memory":
            original(name, kind)
        elif not _tell(tracker, module, "register", name) and sys._getframe(1).f_locals.get("create"):
            made_here.add(name)
            original(name, kind)

    def unregister(original: Callable[[str, str], None], name: str, kind: str) -> None:
        if kind != "shared_memory" or name in made_here:
            made_here.discard(name)
            original(name, kind)
        else:
            _tell(tracker, module, "unregister", name)

    module.register = partial(register, module.register)
    module.unregister = partial(unregister, module.unregister)


def _tell(tracker: Tracker | None, module: Any, verb: str, name: str) -> bool:
    """Tell the program's tracker of a block, and return whether it is within reach.

    Its pipe is open only meanwhile, since the tracker lives for as long as any process has that open.
    """
    if tracker is None:
        return False
    space, pid, born, fd = tracker
    program = Identity("", space, pid, born)
    if not program.is_on_this_host or not program.is_alive:
        return False
    link = module.ResourceTracker()
    try:
        link._fd = os.open(f"/proc/{pid}/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.set_blocking(link._fd, True)
        getattr(link, verb)(name, "shared_memory")
    finally:
        os.close(link._fd)
        link._fd = None
    return True
