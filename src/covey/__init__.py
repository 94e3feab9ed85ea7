"""Run millions of functions, commands and MPI programs through a tree of small schedulers.

The names in `__all__` are public, and so is `covey.policies`. All else is internal. The public names are loaded on
first use, so that covey's own processes import only what they need.
"""

import gc

# Importing this also lets the names in old pickles and job scripts resolve.
from covey import stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.client.ensemble import Ensemble, connect
    from covey.client.stored_results import results
    from covey.executors.actor.methods import batched
    from covey.executors.task_context import current
    from covey.model.errors import InputError, RunError, TaskFailed
    from covey.sites.pilot_spec import Pilot

__all__ = ["Ensemble", "InputError", "Pilot", "RunError", "TaskFailed", "batched", "connect", "current", "results"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    try:
        globals()[name] = getattr(stored, name)
    finally:
        if not gc.get_freeze_count():  # Together these two count all objects as old, which spares their first search.
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
