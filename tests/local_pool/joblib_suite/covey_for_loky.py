"""A pytest plug-in that runs each of joblib's tests that takes the back end "loky" with covey's in its place.

It takes one case of each test, and none that limits the time, unless the variable JOBLIB_CASES is `all`.
"""

import inspect
import os
import subprocess

import pytest

_WARNS = "It expects loky's warning that it cannot run within a thread or a daemon process. covey can."
_MEMMAPS = "It expects large arguments as `numpy.memmap` files in joblib's folder. covey maps its own, as plain arrays."

CANNOT_APPLY = {
    "test_nested_parallel_warnings": _WARNS,
    "test_error_capture": "It expects an error to replace the back end's private pool. covey keeps its workers.",
    "test_parallel_as_context_manager": "It looks at the back end's private pool.",
    "test_nested_backend_in_sequential": "It expects the class of a back end where covey's factory is registered.",
    "test_nested_parallelism_limit": "It expects the back end's class to be named after it.",
    "test_auto_memmap_on_arrays_from_generator": _MEMMAPS,
    "test_memmapping_leaks": _MEMMAPS,
    "test_parallel_isolated_temp_folders": _MEMMAPS,
    "test_managed_backend_reuse_temp_folder": _MEMMAPS,
    "test_child_raises_parent_exits_cleanly": _MEMMAPS,
    "test_memmap_returned_as_regular_array": _MEMMAPS,
}


@pytest.fixture(autouse=True)
def keep_the_back_end_in_scripts(monkeypatch):
    """Some tests replace PYTHONPATH for the scripts that they start, which would lose sitecustomize.py."""
    start = subprocess.Popen.__init__

    def start_with_path(self, *args, env=None, **options):
        if env and "PYTHONPATH" in env:
            env = {**env, "PYTHONPATH": f"{env['PYTHONPATH']}:{os.path.dirname(__file__)}"}
        start(self, *args, env=env, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_with_path)


def pytest_collection_modifyitems(items):
    chosen = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        names = [name for name, value in parameters.items() if isinstance(value, str) and value == "loky"]
        parameters.update(dict.fromkeys(names, "covey"))
        if item.originalname == "test_multiple_generator_call_separated_gc":
            parameters["error"] = False  # Only loky's calls spoil each other. It expects this of the other back ends.
        if item.originalname in CANNOT_APPLY:
            item.add_marker(pytest.mark.skip(CANNOT_APPLY[item.originalname]))
        if names and os.environ.get("JOBLIB_CASES") == "all":
            chosen[item.nodeid] = item
        elif names and "time.time()" not in inspect.getsource(item.function) and parameters.get("n_jobs") != 1:
            chosen.setdefault(item.originalname, item)
    items[:] = chosen.values()
