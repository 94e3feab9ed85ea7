"""A pytest plug-in that runs each of joblib's tests that takes the back end "loky" with covey's in its place."""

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
    "test_memmap_returned_as_regular_array": _MEMMAPS,
}


def pytest_collection_modifyitems(items):
    chosen = []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        names = [name for name, value in parameters.items() if isinstance(value, str) and value == "loky"]
        parameters.update(dict.fromkeys(names, "covey"))
        if names:
            chosen.append(item)
        if item.originalname in CANNOT_APPLY:
            item.add_marker(pytest.mark.skip(CANNOT_APPLY[item.originalname]))
    items[:] = chosen
