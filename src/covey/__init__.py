"""Run millions of functions, commands and MPI programs through a tree of small schedulers.

The names in `__all__` are public, and all else is internal. They load on first use, so that covey's own processes
import only what they need.
"""

from covey import stored as stored  # Importing it lets the names in old pickles and job scripts resolve.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.client.ensemble import Ensemble, connect
    from covey.client.stored_results import results
    from covey.executors.task_context import current
    from covey.model.errors import InputError, RunError, TaskFailed
    from covey.sites.pilot_spec import Pilot

__all__ = ["Ensemble", "InputError", "Pilot", "RunError", "TaskFailed", "connect", "current", "results"]

_HOMES = {
    "Ensemble": "client.ensemble",
    "connect": "client.ensemble",
    "results": "client.stored_results",
    "current": "executors.task_context",
    "InputError": "model.errors",
    "RunError": "model.errors",
    "TaskFailed": "model.errors",
    "Pilot": "sites.pilot_spec",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"covey.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
