"""Run millions of functions, commands and MPI programs through a tree of small schedulers.

The names in `__all__` are public, and all else is internal. They load on first use, so that covey's own processes
import only what they need.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.client.ensemble import Ensemble, connect
    from covey.client.results import results
    from covey.executors.calls import current
    from covey.model.errors import InputError, RunError, TaskFailed
    from covey.sites.pilots import Pilot

__all__ = ["Ensemble", "InputError", "Pilot", "RunError", "TaskFailed", "connect", "current", "results"]

_HOMES = {
    "Ensemble": "client.ensemble",
    "connect": "client.ensemble",
    "results": "client.results",
    "current": "executors.calls",
    "InputError": "model.errors",
    "RunError": "model.errors",
    "TaskFailed": "model.errors",
    "Pilot": "sites.pilots",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"covey.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
